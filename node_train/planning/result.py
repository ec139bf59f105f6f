"""The outcome of planning, and how it and a refusal are put into words."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import diffrax

from ..adjoints import ReplayAdjoint
from . import strategies
from .budget import BudgetError, format_bytes
from .probe import Solve
from .program import WORKING, Executable

FORMAT_VERSION = 1
# Recomputed steps for each solver step, above which a gradient takes about twice as long.
RUINOUS = 4.0


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A compiled step that fits its budget. Print it to see where the bytes go."""

    step: Callable[..., Any]
    adjoint: diffrax.AbstractAdjoint
    budget_bytes: int
    predicted_bytes: int
    margin_bytes: int
    parts: dict[str, int]
    device: str
    compilations: int
    compile_s: float
    notes: tuple[str, ...]
    _solves: tuple[Solve, ...]
    _estimated: bool

    @property
    def strategy(self) -> str:
        return strategies.name(self.adjoint)

    @property
    def checkpoints(self) -> int:
        """For how many solver steps something is stored."""
        return strategies.stored_steps(self.adjoint, self._solves)

    @property
    def max_steps(self) -> int | None:
        return max(solve.max_steps or 0 for solve in self._solves) or None

    @property
    def solver_steps(self) -> int | None:
        """The most steps that a solve attempted on the example arguments, if they could be run."""
        return max(solve.attempts or 0 for solve in self._solves) or None

    @property
    def recomputation(self) -> float | None:
        """Steps taken again for each solver step, derived from the schedule."""
        return strategies.recomputation(self.adjoint, self._solves)

    def to_json(self) -> dict[str, Any]:
        names = (
            "strategy checkpoints predicted_bytes margin_bytes budget_bytes device parts "
            "max_steps solver_steps recomputation compilations compile_s notes"
        )
        return {
            "version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in names.split()},
            "adjoint": strategies.to_json(self.adjoint),
            "adaptive": any(solve.adaptive for solve in self._solves),
            "tolerance": max(solve.tolerance or 0 for solve in self._solves) or None,
            "estimated_without_device": self._estimated,
        }

    def __repr__(self) -> str:
        rows = [*_largest_first(self.parts), ("predicted peak", self.predicted_bytes)]
        rows += [("margin", self.margin_bytes), ("budget", self.budget_bytes)]
        lines = [f"Plan for {self.device}: {describe(self.adjoint)}"]
        lines += [f"  {label:<32}{format_bytes(size):>11}" for label, size in rows]
        taken = self.solver_steps or "not measured"
        lines.append(f"Solver steps: {taken} (max_steps={self.max_steps}).")
        if (again := self.recomputation) is not None:
            lines.append(f"Each is recomputed {again:.2g} times on average (derived).")
            if again > RUINOUS:
                lines.append(
                    "Warning: with so few checkpoints, recomputation takes most of the time. "
                    "Raise the budget, or use a smaller batch."
                )
        return "\n".join([*lines, *self.notes])


def _largest_first(parts: dict[str, int]) -> list[tuple[str, int]]:
    return sorted(((k, v) for k, v in parts.items() if v), key=lambda part: -part[1])


def describe(adjoint: diffrax.AbstractAdjoint) -> str:
    name, count = strategies.name(adjoint), getattr(adjoint, "checkpoints", None)
    if isinstance(adjoint, ReplayAdjoint):
        return f"{name} (window {adjoint.window}, checkpoints {count})"
    return f"{name} (checkpoints {count})" if count else name


def itemise(executable: Executable, stored_bytes: int) -> dict[str, int]:
    """The compiler's temporaries, split by our estimate of the checkpoints' share."""
    stored = min(stored_bytes, executable.parts[WORKING])
    return executable.parts | {WORKING: executable.parts[WORKING] - stored, "checkpoints": stored}


def refusal(
    executable: Executable, budget_bytes: int, free_bytes: int, solves: Sequence[Solve]
) -> BudgetError:
    need, parts = executable.needed_bytes, _largest_first(executable.parts)[:3]
    have = f"the budget is {format_bytes(budget_bytes)}"
    if free_bytes < budget_bytes:
        have = f"only {format_bytes(free_bytes)} of the budget is free on the device"
    largest = ", ".join(f"{label} {format_bytes(size)}" for label, size in parts)
    jacobian = max((solve.dense_jacobian_bytes for solve in solves), default=0)
    if jacobian > 0.02 * executable.predicted_bytes:
        remedy = (
            f"The implicit solver builds dense Jacobians of {format_bytes(jacobian)} for each "
            "sample. Use nt.solvers.KrylovKvaerno, whose memory is linear in the state."
        )
    elif parts and parts[0][0] not in (WORKING, "outputs"):
        remedy = f"Raise the budget, or shrink the largest part: {parts[0][0]}."
    elif any(solve.sized_by_max_steps for solve in solves):
        remedy = "Raise the budget, or lower max_steps, which sizes saved steps and dense output."
    else:
        remedy = "Raise the budget, or use a smaller batch, fewer save times or a narrower field."
    return BudgetError(
        f"This needs at least {format_bytes(need)} ({need} bytes, margin included), but {have}. "
        f"Largest parts: {largest}. {remedy}",
        minimum_bytes=need,
    )
