"""The inputs and the times that a model was trained on, to compare a new file with."""

from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from .readers import SeriesData
from .scaling import ranges, spacing


class Conditions(eqx.Module):
    input_ranges: tuple[tuple[float, float], ...]
    # For each input, the largest share of a series' rows in which it was blank.
    blank_shares: tuple[float, ...]
    spacing: float
    duration: float  # of the longest series

    @classmethod
    def of(cls, records: SeriesData) -> Self:
        shares = blank_counts(records) / records.lengths[:, None]
        durations = records.times[records.bounds[1:] - 1] - records.times[records.bounds[:-1]]
        return cls(
            ranges(records.inputs),
            tuple(shares.max(axis=0).tolist()),
            spacing(records) if durations.any() else 0.0,
            float(durations.max()),
        )


def blank_counts(records: SeriesData) -> Float[np.ndarray, "series inputs"]:
    if records.was_blank is None:
        return np.zeros((len(records.ids), len(records.input_names)))
    return np.add.reduceat(records.was_blank, records.bounds[:-1], dtype=float)
