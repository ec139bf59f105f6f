"""Decides from the samples' step counts whether a batch should narrow as its samples finish."""

import itertools
import math

from ..strategies import Solve
from ..strategies.solves import Narrowing

# What a solver step costs however few samples take it, as the bytes of activations that cost as
# much. A GPU is idle below a far larger batch than a CPU is.
_STEP_BYTES = {"cpu": 2**16, "gpu": 2**25}
_ACTIVATIONS_IN_A_STATE = 64
# Each phase is compiled apart, and gathers its samples, which costs about a step.
_MOST_PHASES, _GAIN_OF_A_PHASE, _LEAST_GAIN = 4, 1.05, 1.5


def _overhead_samples(solve: Solve, platform: str) -> float:
    """Return the number of samples whose work costs as much as starting a solver step does."""
    record_bytes = max(storage.record_bytes for _, storage in solve.storages)
    sample_bytes = max(record_bytes, _ACTIVATIONS_IN_A_STATE * solve.state_bytes, 1)
    return _STEP_BYTES.get(platform, _STEP_BYTES["gpu"]) / sample_bytes


def has_short_steps(solve: Solve, platform: str) -> bool:
    """Return whether starting a solver step costs more than the work on its samples."""
    return solve.samples < _overhead_samples(solve, platform)


def narrowing_for(solve: Solve, platform: str) -> Narrowing | None:
    if not solve.attempts or solve.time_grids == 1 or solve.stays_whole:
        return None
    overhead = _overhead_samples(solve, platform)
    starts = [(2**halvings, steps) for halvings, steps in enumerate(solve.halving_steps, 1)]

    def phases(later: tuple[tuple[int, int], ...]) -> Narrowing:
        shares, steps = zip((1, 0), *later, (0, solve.attempts or 0), strict=True)
        return tuple((shares[i], steps[i + 1] - steps[i]) for i in range(len(later) + 1))

    def cost(option: Narrowing) -> float:
        work = ((steps + 1) * (math.ceil(solve.samples / n) + overhead) for n, steps in option)
        return sum(work) * _GAIN_OF_A_PHASE ** (len(option) - 1)

    choices = (itertools.combinations(starts, count) for count in range(_MOST_PHASES))
    best = min(map(phases, itertools.chain(*choices)), key=cost)
    return best if _LEAST_GAIN * cost(best) < cost(phases(())) else None
