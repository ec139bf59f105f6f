"""Estimates and measures the time of candidates. A hopeless estimate saves a compilation."""

import dataclasses
import math
import mmap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import psutil

from ..backend.cpu.memory import USUAL_KEPT_BYTES
from ..strategies import AbstractStrategy, Solve
from ..strategies.candidate import Candidate

# Transposing the field costs about two evaluations of it.
_TRANSPOSE_EVALUATIONS = 2
_PROBE_BYTES = 2**20
# Writing to memory that malloc has kept, and reading it back, costs about this share as much.
_KEPT_SHARE = 0.15
_LEAST_FIELD_SHARE = 0.25
# Stands in for a step whose forward solve was not timed, and makes its memory count for nothing.
_UNTIMED_S = 1e6
_TIMING_NOISE = 1.06
# One call each tells apart two long calls that differ by this factor.
_CLEAR_LEAD = 1.5
_TIMING_S = 0.3
_MOST_CALLS = 30
# The share of the cores that other work may take before timings are in doubt.
_BUSY_SHARE = 0.25


def fresh_byte_s() -> float:
    """Measure the seconds per byte of writing to memory that was only just allocated."""

    def once() -> float:
        started = time.perf_counter()
        with mmap.mmap(-1, _PROBE_BYTES, access=mmap.ACCESS_COPY) as block:
            np.frombuffer(block, np.uint8).fill(1)
        return (time.perf_counter() - started) / _PROBE_BYTES

    return min(once() for _ in range(5))


@dataclasses.dataclass(frozen=True)
class Costs:
    forward_s: float = _UNTIMED_S
    # For each byte that is stored. A GPU's pool hands out its memory for nothing.
    byte_s: float = 0.0

    def gradient_s(self, strategy: AbstractStrategy, solves: Sequence[Solve]) -> float | None:
        """Estimate a gradient's seconds, or return None if the strategy cannot count its work."""
        forward_solves = _forward_solves(strategy, solves)
        return forward_solves and forward_solves * self.forward_s + self._store_s(strategy, solves)

    def given(self, strategy: AbstractStrategy, solves: Sequence[Solve], seconds: float) -> "Costs":
        """Return these costs, corrected by the time that one strategy's gradient really took."""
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
    """Return the vector field's work in one gradient, in units of the forward solve."""
    solve = _longest(solves)
    attempts, accepted = solve.steps(rejected_too=True), solve.steps(rejected_too=False)
    each, _ = solve.storage(strategy.name).evaluations or (0, 0)
    evaluations = strategy.field_evaluations(solve, attempts, accepted)
    if not (each and evaluations):
        return None
    return evaluations / (each * attempts) + _TRANSPOSE_EVALUATIONS


def _others_cpu_s() -> float:
    times = psutil.cpu_times()
    return sum(times) - times.idle - getattr(times, "iowait", 0) - time.process_time()


class MachineLoad:
    """Watches how much CPU time other processes take, from when it is made."""

    def __init__(self) -> None:
        self._wall_s, self._others_s = time.perf_counter(), _others_cpu_s()

    def is_high(self) -> bool:
        core_s = (time.perf_counter() - self._wall_s) * (psutil.cpu_count() or 1)
        return _others_cpu_s() - self._others_s > _BUSY_SHARE * core_s


def seconds(function: Callable, *args: Any) -> float:
    started = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - started


def fastest(times: Mapping[Candidate, float]) -> Candidate | None:
    """Return the fastest candidate. Within the noise of timing, the earlier one wins."""
    good_enough_s = _TIMING_NOISE * min(times.values(), default=0)
    return next((candidate for candidate, s in times.items() if s <= good_enough_s), None)


def time_candidate(
    candidate: Candidate,
    times: Mapping[Candidate, float],
    least_s: Callable[[Candidate, int], float],
    *,
    needs_warm_up: bool,
) -> dict[Candidate, float]:
    """Return `times` with the seconds of `candidate` added.

    `least_s(candidate, calls)` gives the quickest of so many calls.

    On a GPU a first call records CUDA graphs, and each new executable evicts those of the others.
    """

    def warm(candidate: Candidate, calls: int) -> float:
        if needs_warm_up:
            least_s(candidate, 1)
        return least_s(candidate, calls)

    own_s = warm(candidate, 1)
    calls = min(_MOST_CALLS, math.ceil(_TIMING_S / own_s))
    own_s = least_s(candidate, calls) if calls > 1 else own_s
    leader = fastest(times)
    if not leader or not 1 / _CLEAR_LEAD < own_s / times[leader] < _CLEAR_LEAD:
        return {**times, candidate: own_s}
    # The leader was timed a compilation ago, and the machine's pace may have changed since.
    leader_s = min(times[leader], warm(leader, calls))
    return {**times, leader: leader_s, candidate: min(own_s, least_s(candidate, calls))}
