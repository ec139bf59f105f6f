"""Stretches of ragged series as arrays of one shape."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..readers import SeriesData
from ..scaling import Scaling


class Window(NamedTuple):
    """Scaled rows. Padding repeats the last row, unseen, so it takes no time and no solver step."""

    origin: Float[Array, "*batch"]  # the first row's time, in standard deviations from the mean
    times: Float[Array, "*batch rows"]  # from zero, which keeps float32 precise in long records
    observed: Float[Array, "*batch rows observed"]  # zero where not seen
    seen: Bool[Array, "*batch rows observed"]
    inputs: Float[Array, "*batch rows inputs"]


class WindowSampler:
    """Cuts windows out of records, on the host."""

    def __init__(self, records: SeriesData, scaling: Scaling, window: int, warmup: int) -> None:
        self._real = jax.dtypes.canonicalize_dtype(float)
        self._scaling, self._times = scaling, records.times
        observed = scaling.observed(records)
        self._seen = ~np.isnan(observed)
        self._observed = np.where(self._seen, observed, 0).astype(self._real)
        self._inputs = scaling.inputs(records).astype(self._real)
        self.window, self.warmup = window, warmup
        self.firsts = records.bounds[:-1]
        self.ends = records.bounds[1:][records.series]
        # At least half of a short series is left to predict.
        self.warmup_rows = np.clip(records.lengths // 2, 1, warmup)[records.series]

    def opening(self, starts: Int[np.ndarray, "*batch"]) -> Window:
        """The rows that may set the initial state."""
        return self._cut(starts, self.warmup_rows[starts], self.warmup)

    def cut(self, starts: Int[np.ndarray, "*batch"], rows: int | None = None) -> Window:
        """Full-sized windows with at most `rows` real rows."""
        return self._cut(starts, rows or self.window, self.window)

    def scored(self, starts: Int[np.ndarray, " batch"], pieces: int) -> Window:
        """Windows [batch, pieces], end to end, with each row after the opening seen once."""
        rows = starts[:, None] + np.arange(pieces) * (self.window - 1)
        rows = np.minimum(rows, self.ends[starts, None] - 1)
        windows = self.cut(rows)
        offset = np.arange(self.window)
        after = rows[..., None] + offset >= (starts + self.warmup_rows[starts])[:, None, None]
        return windows._replace(seen=windows.seen & (after & (offset > 0))[..., None])

    def pieces(self, starts: Int[np.ndarray, " batch"]) -> int:
        """How many windows it takes to reach the end of the longest of these series."""
        return max(1, -(-int((self.ends[starts] - starts).max() - 1) // (self.window - 1)))

    def _cut(self, starts: np.ndarray, rows: np.ndarray | int, size: int) -> Window:
        last = np.minimum(starts + rows, self.ends[starts])[..., None] - 1
        wanted = starts[..., None] + np.arange(size)
        index = np.minimum(wanted, last)
        origin, scaling = self._times[starts], self._scaling
        # NumPy arrays until they are handed to a compiled function.
        arrays: tuple[Any, ...] = (
            ((origin - scaling.time_centre) / scaling.time_spread).astype(self._real),
            ((self._times[index] - origin[..., None]) / scaling.time_unit).astype(self._real),
            self._observed[index],
            self._seen[index] & (wanted <= last)[..., None],
            self._inputs[index],
        )
        return Window(*arrays)
