"""For each strategy: what an adjoint stores, what it recomputes, and the best one for some room.

These are estimates that steer the search. What fits is always decided by the compiler.
"""

import math
from collections.abc import Sequence
from typing import Any

import diffrax

from ..adjoints import CheckpointAdjoint, ReplayAdjoint, ReversibleAdjoint
from ..adjoints.schedule import online_recomputed_steps, revolve_advances
from .probe import Solve

Adjoint = diffrax.AbstractAdjoint

# Strategies with a size to choose, and those that are taken as they are.
SIZED = ("checkpoint", "stages", "activations")
UNSIZED = {
    "diffrax": diffrax.RecursiveCheckpointAdjoint,
    "continuous": diffrax.BacksolveAdjoint,
    "reversible": ReversibleAdjoint,
}
# Behind a window that holds the whole solve, for the day that the solve outgrows it.
_SPARE_CHECKPOINTS = 2
# A store this small costs no time, so it may as well have room for solves to grow in training.
_FREE_BYTES = 2**19


def name(adjoint: Adjoint) -> str:
    if isinstance(adjoint, ReplayAdjoint):
        return adjoint.keep
    named = {kind: label for label, kind in UNSIZED.items()} | {CheckpointAdjoint: "checkpoint"}
    return named.get(type(adjoint), type(adjoint).__name__)


def to_json(adjoint: Adjoint) -> dict[str, Any]:
    sizes = {key: value for key, value in vars(adjoint).items() if type(value) is int}
    return {"strategy": name(adjoint), **sizes}


def from_json(stored: dict[str, Any]) -> Adjoint:
    sizes = dict(stored)
    strategy = sizes.pop("strategy")
    if strategy in ("stages", "activations"):
        return ReplayAdjoint(strategy, **sizes)
    return (UNSIZED | {"checkpoint": CheckpointAdjoint})[strategy](**sizes)


def smallest(strategy: str) -> Adjoint:
    return CheckpointAdjoint(1) if strategy == "checkpoint" else ReplayAdjoint(strategy, 1, 1, 1)  # pyright: ignore[reportArgumentType]


def _count(adjoint: diffrax.RecursiveCheckpointAdjoint, solve: Solve) -> int:
    bound = solve.max_steps or math.inf
    default = math.floor(math.sqrt(2 * (solve.max_steps or 1) + 0.25) - 0.5)
    return int(min(adjoint.checkpoints or default, bound))


def stored_steps(adjoint: Adjoint, solves: Sequence[Solve]) -> int:
    """For how many solver steps something is stored."""
    if isinstance(adjoint, ReplayAdjoint):
        return adjoint.window + adjoint.checkpoints
    if isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint):
        return max(_count(adjoint, solve) for solve in solves)
    return 0


def store_bytes(adjoint: Adjoint, solves: Sequence[Solve]) -> int:
    def of(solve: Solve) -> int:
        if isinstance(adjoint, ReplayAdjoint):
            window = min(adjoint.window, solve.max_steps or adjoint.window)
            stack = 0 if window == solve.max_steps else adjoint.checkpoints
            return window * solve.record_bytes[adjoint.keep] + stack * solve.state_bytes
        if isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint):
            count = _count(adjoint, solve)
            # Short of a checkpoint for every possible step, Equinox sorts the store into a copy.
            return count * solve.checkpoint_bytes * (1 if count == solve.max_steps else 2)
        return 0

    return sum(solve.samples * of(solve) for solve in solves)


def recomputed_steps(adjoint: Adjoint, steps: int, solve: Solve) -> int | None:
    """Solver steps taken again in the backward pass of a solve of `steps`, to reach a state."""
    if isinstance(adjoint, ReplayAdjoint):
        blocks = math.ceil(steps / adjoint.window)
        repeats = revolve_advances(blocks, adjoint.checkpoints) - (blocks - 1)
        if (max(0, steps - adjoint.expected_steps) / adjoint.window) ** 2 > 2 * blocks:
            # The backward pass gives up the forward pass's checkpoints, and places its own.
            repeats = revolve_advances(blocks - 1, adjoint.checkpoints)
        return max(0, steps - adjoint.window) + repeats * adjoint.window
    if isinstance(adjoint, diffrax.RecursiveCheckpointAdjoint):
        return online_recomputed_steps(steps, _count(adjoint, solve))
    return None


def solver_steps(adjoint: Adjoint, solves: Sequence[Solve]) -> int:
    """The most steps that `adjoint` has to reverse in one solve."""
    rejected_too = not isinstance(adjoint, ReplayAdjoint)
    return max(solve.steps(rejected_too=rejected_too) for solve in solves)


def recomputation(adjoint: Adjoint, solves: Sequence[Solve]) -> float | None:
    """Recomputed steps for each solver step, in the longest solve."""
    steps = solver_steps(adjoint, solves)
    longest = max(solves, key=lambda solve: solve.steps(rejected_too=True))
    again = recomputed_steps(adjoint, steps, longest)
    return None if again is None else again / steps


def field_evaluations(adjoint: Adjoint, solve: Solve, attempts: int, accepted: int) -> int | None:
    """Calls of the field in one gradient, forward pass included. A batched call counts once."""
    replayed = isinstance(adjoint, ReplayAdjoint)
    steps = accepted if replayed and solve.samples == 1 else attempts
    again = recomputed_steps(adjoint, max(steps, 1), solve)
    if solve.evaluations is None or again is None:
        return None
    each, first = solve.evaluations
    forward = each * attempts + first
    if isinstance(adjoint, ReplayAdjoint):
        restarts = math.ceil(max(steps - adjoint.window, 0) / adjoint.window)
        restarts += adjoint.window < (solve.max_steps or 0)
        transposed = each * steps if adjoint.keep == "stages" else 0
        return forward + each * again + transposed + first * (restarts + 1)
    # diffrax takes each step again to linearise it, and each stage once more to transpose it.
    return forward + each * again + (forward if each == 1 else 2 * forward)


def best_within(strategy: str, room_bytes: float, solves: Sequence[Solve]) -> Adjoint:
    """The adjoint that recomputes least with `room_bytes` to store things in."""
    if strategy == "checkpoint":
        return _best_count(room_bytes, solves)
    steps = max(solve.steps_with_headroom(rejected_too=False) for solve in solves)
    slot_bytes = sum(solve.samples * solve.state_bytes for solve in solves)
    record_bytes = sum(solve.samples * solve.record_bytes[strategy] for solve in solves)

    if all(solve.max_steps for solve in solves):
        bound = max(solve.max_steps or 0 for solve in solves)
        free_steps = _FREE_BYTES // max(record_bytes, 1)
        if all(solve.adaptive for solve in solves):
            steps = max(steps, min(8 * steps, free_steps, bound))
        # A window for every possible step needs no code to recompute, and compiles far sooner.
        if bound <= max(1.1 * steps, free_steps):
            steps = bound

    def with_window(window: int) -> Adjoint:
        wanted = max(_SPARE_CHECKPOINTS, math.ceil(steps / window) - 1)
        fitting = int((room_bytes - window * record_bytes) // slot_bytes)
        return _replay(strategy, window, max(1, min(wanted, fitting)), solves)

    widest = int(min(steps, (room_bytes - slot_bytes) // max(record_bytes, 1)))
    # All widths near 1, where each matters, and a geometric selection above.
    windows = {widest, *(round(widest ** (i / 40)) for i in range(40))} if widest > 1 else {1}
    options = [with_window(window) for window in sorted(windows, reverse=True)]
    return min(options, key=lambda adjoint: recomputation(adjoint, solves) or 0)


def lean(solves: Sequence[Solve]) -> Adjoint:
    """Stage records in the least memory in which no step is recomputed twice."""
    steps = max(solve.steps_with_headroom(rejected_too=False) for solve in solves)
    ratio = max(solve.record_bytes["stages"] / solve.state_bytes for solve in solves)
    window = math.ceil(math.sqrt(steps / ratio))
    return _replay("stages", window, math.ceil(steps / window), solves)


def _replay(keep: Any, window: int, checkpoints: int, solves: Sequence[Solve]) -> Adjoint:
    steps = max(solve.steps(rejected_too=False) for solve in solves)
    return ReplayAdjoint(keep, window, checkpoints, max(steps, (checkpoints + 1) * window))


def _best_count(room_bytes: float, solves: Sequence[Solve]) -> Adjoint:
    wanted = max(solve.steps_with_headroom(rejected_too=True) for solve in solves)
    bound = max(solve.max_steps or math.inf for solve in solves)
    # A checkpoint for every possible step is no larger than half as many, and is faster.
    counts = [int(bound)] if bound <= 2 * wanted else []
    for count in (*counts, *range(wanted, 1, -1)):
        if store_bytes(CheckpointAdjoint(count), solves) <= room_bytes:
            return CheckpointAdjoint(count)
    return CheckpointAdjoint(1)
