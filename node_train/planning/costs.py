"""Estimates how long a strategy's gradient takes, so that hopeless ones are never compiled."""

import dataclasses
import mmap
import time
from collections.abc import Sequence

import numpy as np

from ..strategies import AbstractStrategy, Solve

# Transposing the field costs about two evaluations of it.
_TRANSPOSE_EVALUATIONS = 2
_PROBE_BYTES = 2**20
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
        solve = max(solves, key=lambda solve: solve.steps(rejected_too=True))
        attempts, accepted = solve.steps(rejected_too=True), solve.steps(rejected_too=False)
        each, _ = solve.storage(strategy.name).evaluations or (0, 0)
        evaluations = strategy.field_evaluations(solve, attempts, accepted)
        if not (each and evaluations):
            return None
        forward_solves = evaluations / (each * attempts) + _TRANSPOSE_EVALUATIONS
        # Room that is kept for longer solves is never written to.
        used_share = min(1, attempts / max(strategy.stored_steps(solves), 1))
        written_bytes = used_share * strategy.store_bytes(solves)
        return forward_solves * self.forward_s + written_bytes * self.byte_s
