"""Training windows, drawn by step number."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from ..parts import has_observation
from ..readers import SeriesData
from .windows import Window, WindowSampler


class Draw(NamedTuple):
    opening: Window
    window: Window
    start: Int[np.ndarray, "*batch"]  # which of the starts, and so which learned state
    joined: Bool[np.ndarray, "*batch"]  # whether the window ends where the next start is


def sliding_starts(records: SeriesData, sampler: WindowSampler) -> Int[np.ndarray, " starts"]:
    """Every observed row that leaves something to predict."""
    rows = np.arange(len(records.times))
    starts = rows[has_observation(records) & (sampler.ends - rows > sampler.warmup_rows)]
    # Few windows cover the beginning of a series, which is where every prediction begins.
    extra = np.minimum(records.lengths, sampler.window) // 8
    return np.append(starts, np.repeat(sampler.firsts, extra))


def abutting_starts(records: SeriesData, sampler: WindowSampler) -> Int[np.ndarray, " starts"]:
    """The starts of windows that meet end to end."""
    rows = np.arange(len(records.times))
    offsets = rows - sampler.firsts[records.series]
    return rows[(offsets % (sampler.window - 1) == 0) & (sampler.ends - rows > 1)]


def draw(
    step: int,
    *,
    sampler: WindowSampler,
    starts: Int[np.ndarray, " starts"],
    batch_size: int,
    seed: int,
    grow_steps: int,
) -> Draw:
    # No start is drawn twice until all have been, so a small data set gives exact gradients.
    rng = np.random.default_rng([seed, step])
    index = rng.choice(len(starts), min(batch_size, len(starts)), replace=False)
    index = np.resize(index, batch_size)
    shortest = min(max(sampler.warmup + 2, sampler.window // 8), sampler.window)
    # The plan is made on the first batch, so that one has the full horizon.
    grown = step / grow_steps if 1 < step < grow_steps else 1
    rows = shortest + int(grown * (sampler.window - shortest))
    first, following = starts[index], starts[np.minimum(index + 1, len(starts) - 1)]
    joined = (following == first + rows - 1) & (following < sampler.ends[first])
    return Draw(sampler.opening(first), sampler.cut(first, rows), index.astype(np.int32), joined)
