"""Reads windows of frames, and gives the training batch of each step as its horizon grows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from ...data.grids import Runs
from ...sizes import require_room
from ..task import shuffled
from .model import Surrogate, TimeOfDay
from .parts import Part

# Each horizon is a shape of its own to compile.
_MOST_HORIZONS = 4
# The share of windows whose time of day is hidden, so that a rollout can do without it.
_UNTIMED_SHARE = 0.1


class Windows(NamedTuple):
    """Standardised frames: the first of each window, and those that follow it."""

    first: Float[ArrayLike, "windows channels *space"]
    targets: Float[ArrayLike, "windows horizon channels *space"]
    time: TimeOfDay


def read_windows(
    source: Runs, model: Surrogate, horizon: int, starts: Int[np.ndarray, "windows 2"]
) -> Windows:
    """Read the windows that begin at these pairs of a run and a frame."""
    real = jax.dtypes.canonicalize_dtype(float)
    frames = np.empty((len(starts), 1 + horizon, len(source.channels), *source.space), real)
    for window, (run, start) in zip(frames, starts.tolist(), strict=True):
        for first, stop in source.blocks(start, start + 1 + horizon):
            window[first - start : stop - start] = model.standardised(
                source.frames(run, first, stop)
            )
    phases = (source.clock.first_phase + starts[:, 1] * (model.step_days or 0.0)) % 1
    return Windows(frames[:, 0], frames[:, 1:], TimeOfDay(phases, np.ones(len(starts))))


def horizons_up_to(horizon: int) -> list[int]:
    """Return a few horizons from 1 to `horizon`, which grow by about one factor of at least two."""
    count = min(1 + math.floor(math.log2(horizon)), _MOST_HORIZONS)
    return np.geomspace(1, horizon, count).round().astype(int).tolist()


def growing_windows(
    part: Part, model: Surrogate, horizon: int, grow_steps: int, batch_size: int, seed: int
) -> Callable[[int], Windows]:
    """Return each step's batch. The horizons have equal shares of the first `grow_steps` steps."""
    frame_bytes = 4 * part.source.frame_size
    sizes = {"batch_size": batch_size, "task.horizon": horizon}
    require_room("A batch", batch_size * (1 + horizon) * frame_bytes, sizes)
    horizons = horizons_up_to(horizon) if grow_steps else [horizon]
    draws = [shuffled(part.starts(each), batch_size, seed) for each in horizons]

    def batch(step: int) -> Windows:
        stage = min((step - 1) * len(horizons) // max(grow_steps, 1), len(horizons) - 1)
        windows = read_windows(part.source, model, horizons[stage], draws[stage](step))
        is_known = np.random.default_rng([seed, step, 1]).random(batch_size) > _UNTIMED_SHARE
        return windows._replace(time=windows.time._replace(is_known=is_known.astype(float)))

    return batch
