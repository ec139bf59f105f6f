"""Notices when solves have grown so much that a new plan would be faster."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..strategies import Solve
from .result import Plan

_GROWTH = 2.0
_MORE_RECOMPUTATION = 0.25
# Reading the counts of every call would slow a step of a millisecond by several percent.
_PAUSE_S = 5e-3


def has_grown(planned_steps: int, steps: int) -> bool:
    return steps > _GROWTH * planned_steps > 0


def recomputes_more(plan: Plan, recomputation: float | None) -> bool:
    return (recomputation or 0) > (plan.recomputation or 0) + _MORE_RECOMPUTATION


class GrowthWatch:
    """Reads the step counts that calls return, and never waits for the device."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._solves = plan, list(plan.solves)
        self._steps = [solve.steps(rejected_too=True) for solve in plan.solves]
        self._pending: Any = None
        self._due_s = 0.0

    def expect(self, counts: jax.Array | None) -> None:
        # If the host runs ahead, the latest counts are never ready, so the earliest are kept.
        if self._pending is None and time.perf_counter() >= self._due_s:
            self._pending = counts

    def longer_solves(self) -> Sequence[Solve] | None:
        """Return the solves with their new counts, if a finished call has outgrown the plan."""
        if (pending := self._pending) is None or not pending.is_ready():
            return None
        self._pending, rows = None, np.asarray(pending).tolist()
        self._due_s = time.perf_counter() + _PAUSE_S
        if not any(has_grown(steps, row[0]) for steps, row in zip(self._steps, rows, strict=True)):
            return None
        self._solves = [
            dataclasses.replace(solve, attempts=row[0], accepted=row[1])
            if row[0] > steps
            else solve
            for solve, steps, row in zip(self._solves, self._steps, rows, strict=True)
        ]
        self._steps = [solve.steps(rejected_too=True) for solve in self._solves]
        recomputation = self._plan.candidate.recomputation(self._solves)
        return self._solves if recomputes_more(self._plan, recomputation) else None
