"""Series as one flat list of fixed solver steps, whose shape does not depend on their lengths."""

import dataclasses
import itertools
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.interpolate import make_interp_spline

from ..readers import SeriesData
from ..scaling import Scaling

DEGREES = {"hold": 0, "linear": 1, "cubic": 3}
MAX_STEPS = 20_000_000
# A gap that jitter makes a little longer than the step is still taken in one.
_SLACK = 0.2


class Steps(NamedTuple):
    """Each step ends at a row or between two. A series' first step takes no time."""

    time: Float[Any, "*steps"]  # at the end, in the user's units
    span: Float[Any, "*steps"]  # in the user's units
    # Scaled: at the start, the middle and the end, and from the end on, which differs if held.
    inputs: Float[Any, "*steps 4 inputs"]
    doses: Float[Any, "*steps 2 doses"]  # given at the start and at the end
    observed: Float[Any, "*steps observed"]  # scaled, and NaN where there is nothing
    is_first: Bool[Any, "*steps"]


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    records: SeriesData
    steps: Steps
    rows: Int[np.ndarray, " rows"]  # the step that ends at each row

    @classmethod
    def of(cls, records: SeriesData, scaling: Scaling, interpolation: str, step: float) -> Self:
        is_first = records.offsets == 0
        gaps = np.where(is_first, 0, np.diff(records.times, prepend=0))
        counts = np.maximum(np.ceil(gaps / step - _SLACK), 1)
        if counts.sum() > MAX_STEPS:
            raise ValueError(
                f"These series take {counts.sum():.3g} solver steps of {step:.3g}, and the limit "
                f"is {MAX_STEPS:,}. The longest gap is {gaps.max():g}, before time "
                f"{records.times[gaps.argmax()]:g}. Split the series there, or set solver.dt."
            )
        counts = counts.astype(int)
        rows = np.cumsum(counts) - 1
        row = np.repeat(np.arange(len(rows)), counts)
        span = (gaps / counts)[row]
        time = records.times[row] - (rows[row] - np.arange(len(row))) * span

        observed = np.full((len(row), len(records.observed_names)), np.nan)
        observed[rows] = scaling.observed(records)
        doses = np.zeros((len(row), 2, 0 if records.doses is None else records.doses.shape[2]))
        if records.doses is not None:
            doses[rows, 1] = records.doses[:, 0]
            later = np.flatnonzero(~is_first)
            doses[rows[later - 1] + 1, 0] = records.doses[later - 1, 1]

        values = scaling.inputs(records)
        inputs = np.repeat(values[np.where(is_first[row], row, row - 1), None], 4, axis=1)
        if DEGREES[interpolation] and records.input_names:
            at = time[:, None] - span[:, None] * np.array([1, 0.5, 0, 0])
            for start, end in itertools.pairwise(records.bounds):
                own, origin = slice(rows[start], rows[end - 1] + 1), records.times[start]
                if degree := min(DEGREES[interpolation], end - start - 1):
                    times = records.times[start:end] - origin
                    spline = make_interp_spline(times, values[start:end], degree)
                    inputs[own] = spline(at[own] - origin)
        inputs[rows, 3] = values
        return cls(records, Steps(time, span, inputs, doses, observed, is_first[row]), rows)

    @property
    def observed(self) -> Float[np.ndarray, "rows observed"]:
        return self.steps.observed[self.rows]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.steps) + self.rows.nbytes

    def starts(self, window: int) -> Int[np.ndarray, " windows"]:
        """The first rows of windows that meet end to end. A short remainder joins the last."""
        records = self.records
        left = records.lengths[records.series] - records.offsets
        is_start = (records.offsets % window == 0) & (2 * left > window)
        return np.flatnonzero(is_start | (records.offsets == 0))

    def openings(self, starts: Int[np.ndarray, " windows"], rows: int) -> tuple[Self, np.ndarray]:
        """Only the first `rows` rows of each window, and where the windows start among those."""
        every = np.arange(len(self.rows))
        offsets = every - starts[np.searchsorted(starts, every, side="right") - 1]
        keep = offsets < rows
        kept = np.repeat(keep & (offsets > 0), np.diff(self.rows, prepend=-1))
        kept[self.rows[starts]] = True
        steps = Steps(*(x[kept] for x in self.steps))
        places = (np.cumsum(kept) - 1)[self.rows[keep]]
        return type(self)(self.records.select(keep), steps, places), np.flatnonzero(
            offsets[keep] == 0
        )
