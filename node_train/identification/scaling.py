"""The map between a user's units and those that the solver and the networks work in."""

import functools
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from ..data.spread import is_constant
from .readers import SeriesData

# Scaled: the observed columns, and then the hidden states.
State = Float[Array, " state"]


class Scaling(eqx.Module):
    """Python numbers only, so that training leaves them alone and they keep 64 bits."""

    log: bool
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    input_centre: tuple[float, ...]
    input_spread: tuple[float, ...]
    time_unit: float
    time_centre: float
    time_spread: float

    @classmethod
    def fit(cls, training: SeriesData, log: bool, finds_constants_by_range: bool = True) -> Self:
        """Return the scaling that standardises the training part."""
        moments = functools.partial(_moments, finds_constants_by_range=finds_constants_by_range)
        observed = _logged(training) if log else training.observed
        centre, spread = moments(observed)
        (time_centre,), (time_spread,) = moments(training.times[:, None])
        unit = spacing(training) * _rows_to_change(observed / np.array(spread), training)
        return cls(log, centre, spread, *moments(training.inputs), unit, time_centre, time_spread)

    def observed(self, records: SeriesData) -> Float[np.ndarray, "rows observed"]:
        values = _logged(records) if self.log else records.observed
        return (values - np.array(self.centre)) / np.array(self.spread)

    def inputs(self, records: SeriesData) -> Float[np.ndarray, "rows inputs"]:
        return (records.inputs - np.array(self.input_centre)) / np.array(self.input_spread)

    def restore(
        self, scaled: Float[np.ndarray, "rows observed"]
    ) -> Float[np.ndarray, "rows observed"]:
        values = scaled * np.array(self.spread) + np.array(self.centre)
        with np.errstate(over="ignore"):
            return np.exp(values) if self.log else values


def state_scales(scaling: Scaling, size: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Centres and spreads of the state. Hidden states borrow those of the first observed column."""
    hidden = size - len(scaling.centre)
    centre, spread = scaling.centre, scaling.spread
    return centre + centre[:1] * hidden, spread + spread[:1] * hidden


def spacing(records: SeriesData) -> float:
    """The median time from one row to the next."""
    return float(np.median(np.diff(records.times)[np.diff(records.series) == 0]))


def ranges(values: Float[np.ndarray, "rows columns"]) -> tuple[tuple[float, float], ...]:
    """The least and the greatest value of each column."""
    return tuple((float(np.nanmin(x)), float(np.nanmax(x))) for x in values.T)


def _moments(
    values: Float[np.ndarray, "rows columns"], finds_constants_by_range: bool
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    centre, spread = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
    constant = spread <= 1e-12 * np.abs(centre)
    if finds_constants_by_range:
        constant |= is_constant(values, 0)
    spread = np.where(constant, np.where(centre == 0, 1, np.abs(centre)), spread)
    return tuple(centre.tolist()), tuple(spread.tolist())


def _logged(records: SeriesData) -> Float[np.ndarray, "rows observed"]:
    if (bad := np.argwhere(records.observed <= 0)).size:
        row, column = bad[0]
        raise ValueError(
            f"Column {records.observed_names[column]!r} is {records.observed[row, column]:g} at "
            f"time {records.times[row]:g}, and task.log=true needs values above zero."
        )
    return np.log(records.observed)


def _rows_to_change(values: Float[np.ndarray, "rows observed"], records: SeriesData) -> int:
    """About how many rows the fastest column takes to move by one standard deviation.

    Slopes between neighbouring rows would measure the noise instead. A power of two keeps evenly
    spaced times exact in float32, so that fixed solver steps land on them.
    """
    series, lag = records.series, 1
    while 4 * lag <= records.lengths.max():
        change = (values[lag:] - values[:-lag])[series[lag:] == series[:-lag]]
        pairs = np.isfinite(change).sum(axis=0)
        if (np.nansum(change**2, axis=0) > 0.5 * pairs).any():
            break
        lag *= 2
    return lag
