"""A record's time scales and noise, which size the search whatever the sampling rate."""

import itertools

import numpy as np
from jaxtyping import Float

from ..readers import SeriesData
from ..scaling import Scaling, spacing

_TIME_UNITS, _GROWTH = 4, 6
# A shortened window keeps so many rows, and bends this many times as much as the noise does.
_FEWEST_SHORTENED_ROWS, _BEND = 64, 3


def rows_of_a_swing(records: SeriesData, scaling: Scaling) -> int:
    """About as many as the fastest output takes to rise and fall."""
    return round(_TIME_UNITS * scaling.time_unit / spacing(records))


def rows_of_a_bend(records: SeriesData, scaling: Scaling) -> int:
    """A swing, or fewer where the outputs still bend by more than their noise.

    An output that integrates moves far more slowly than what drives it. Over a whole swing of it, a
    first model drifts so far that the fit finds a poor minimum.
    """
    rows, noise_bends = rows_of_a_swing(records, scaling), _bends(records, scaling, 1)
    while (fewer := rows // _GROWTH) >= _FEWEST_SHORTENED_ROWS:
        if not (_bends(records, scaling, fewer // 2) > _BEND * noise_bends).any():
            break
        rows = fewer
    return rows


def noise(records: SeriesData, scaling: Scaling) -> float:
    """Of the scaled outputs, or 0 if the rows are too far apart to tell it from signal."""
    near, further = (_bends(records, scaling, lag) for lag in (1, 2))
    # A signal bends four times as much over twice the rows, and noise no more.
    return float(np.sqrt(np.mean(np.where(further < 1.5 * near, near, 0) ** 2) / 6))


def _bends(records: SeriesData, scaling: Scaling, lag: int) -> Float[np.ndarray, " observed"]:
    """The root mean square of second differences, which is NaN if there are none."""
    values, series = scaling.observed(records), records.series
    second = values[2 * lag :] - 2 * values[lag:-lag] + values[: -2 * lag]
    second = second[series[2 * lag :] == series[: -2 * lag]]
    with np.errstate(invalid="ignore"):
        return np.sqrt(np.nansum(second**2, axis=0) / np.isfinite(second).sum(axis=0))


def windows(first: int, longest: int) -> list[int]:
    growing = (first * _GROWTH**n for n in itertools.count())
    return [*itertools.takewhile(lambda rows: 2 * rows <= longest, growing), longest]


def opening_rows(records: SeriesData, scaling: Scaling) -> int:
    """Inputs soon outweigh an error in the first state, but a free swing carries it for good."""
    swing = rows_of_a_swing(records, scaling)
    if records.input_names:
        return min(swing // _TIME_UNITS, rows_of_a_bend(records, scaling) // 2)
    return swing
