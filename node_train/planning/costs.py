"""Estimates how long a strategy's gradient takes, so that hopeless ones are never compiled."""

import dataclasses
import mmap
import time
from collections.abc import Sequence

import numpy as np

from ..strategies import AbstractStrategy, Solve
from .allocator import USUAL_KEPT_BYTES

# Transposing the field costs about two evaluations of it.
_TRANSPOSE_EVALUATIONS = 2
_PROBE_BYTES = 2**20
# Writing to memory that malloc has kept, and reading it back, costs about this share as much.
_KEPT_SHARE = 0.15
_LEAST_FIELD_SHARE = 0.25
# Stands in for a step whose forward solve was not timed, and makes its memory count for nothing.
_UNTIMED_S = 1e6


def fresh_byte_s() -> float:
    """What it costs here to write to memory that the system has only just handed out."""

    def once() -> float:
        started = time.perf_counter()
        with mmap.mmap(-1, _PROBE_BYTES, access=mmap.ACCESS_COPY) as block:
            np.frombuffer(block, np.uint8).fill(1)
        return (time.perf_counter() - started) / _PROBE_BYTES

    return min(once() for _ in range(5))


@dataclasses.dataclass(frozen=True)
class Costs:
    forward_s: float = _UNTIMED_S
    # For each byte that is stored. A card's pool hands out its memory for nothing.
    byte_s: float = 0.0

    def gradient_s(self, strategy: AbstractStrategy, solves: Sequence[Solve]) -> float | None:
        """None if the strategy cannot count its evaluations of the field."""
        forward_solves = _forward_solves(strategy, solves)
        return forward_solves and forward_solves * self.forward_s + self._store_s(strategy, solves)

    def given(self, strategy: AbstractStrategy, solves: Sequence[Solve], seconds: float) -> "Costs":
        """These costs, corrected by the time that one strategy's gradient really took."""
        if not (forward_solves := _forward_solves(strategy, solves)):
            return self
        field_s = max(seconds - self._store_s(strategy, solves), _LEAST_FIELD_SHARE * seconds)
        return dataclasses.replace(self, forward_s=field_s / forward_solves)

    def _store_s(self, strategy: AbstractStrategy, solves: Sequence[Solve]) -> float:
        solve, store_bytes = _longest(solves), strategy.store_bytes(solves)
        # Room that is kept for longer solves is never written to.
        used_share = min(1, solve.steps(rejected_too=True) / max(strategy.stored_steps(solves), 1))
        share = 1.0
        if store_bytes < USUAL_KEPT_BYTES:
            # An adaptive batch also searches its records for what a rejected step has spoilt.
            share = _KEPT_SHARE * (2 if solve.adaptive and solve.samples > 1 else 1)
        return used_share * store_bytes * share * self.byte_s


def _longest(solves: Sequence[Solve]) -> Solve:
    return max(solves, key=lambda solve: solve.steps(rejected_too=True))


def _forward_solves(strategy: AbstractStrategy, solves: Sequence[Solve]) -> float | None:
    """The field's work in one gradient, in units of the forward solve."""
    solve = _longest(solves)
    attempts, accepted = solve.steps(rejected_too=True), solve.steps(rejected_too=False)
    each, _ = solve.storage(strategy.name).evaluations or (0, 0)
    evaluations = strategy.field_evaluations(solve, attempts, accepted)
    if not (each and evaluations):
        return None
    return evaluations / (each * attempts) + _TRANSPOSE_EVALUATIONS
