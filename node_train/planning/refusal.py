"""Puts into words why a step does not fit, and what would help most."""

from collections.abc import Sequence

from ..strategies import Solve
from .budget import BudgetError, format_bytes
from .program import WORKING, Executable
from .wording import STORED, TAPE, largest_first


def _remedy(parts: dict[str, int], excess_bytes: int, solves: Sequence[Solve]) -> str:
    total, largest = sum(parts.values()), max(parts, key=parts.__getitem__)
    jacobian = max((solve.dense_jacobian_bytes for solve in solves), default=0)
    if jacobian > 0.02 * total:
        return (
            f"The implicit solver builds dense Jacobians of {format_bytes(jacobian)} for each "
            "sample. Use nt.solvers.KrylovKvaerno, whose memory is linear in the state."
        )
    if largest == TAPE or parts.get(TAPE, 0) > max(excess_bytes, 0.1 * total):
        max_steps = max(solve.max_steps or 0 for solve in solves)
        return (
            f"The tape of step times takes {format_bytes(parts[TAPE])}, because it has room for "
            f"max_steps={max_steps} however few steps are taken. Lower max_steps."
        )
    if largest not in (WORKING, STORED, "outputs"):
        return f"Raise the budget, or shrink the largest part: {largest}."
    if any(solve.sized_by_max_steps for solve in solves):
        return "Raise the budget, or lower max_steps, which sizes saved steps and dense output."
    return "Raise the budget, or use a smaller batch, fewer save times or a narrower field."


def refusal(
    executable: Executable,
    budget_bytes: int,
    free_bytes: int,
    solves: Sequence[Solve] = (),
    parts: dict[str, int] | None = None,
) -> BudgetError:
    need, parts = executable.needed_bytes, parts or executable.parts
    have = f"the budget is {format_bytes(budget_bytes)}"
    if free_bytes < budget_bytes:
        have = f"only {format_bytes(free_bytes)} of the budget is free on the device"
    largest = ", ".join(f"{name} {format_bytes(size)}" for name, size in largest_first(parts)[:3])
    remedy = _remedy(parts, need - min(budget_bytes, free_bytes), solves)
    return BudgetError(
        f"This needs at least {format_bytes(need)} ({need} bytes, margin included), but {have}. "
        f"Largest parts: {largest}. {remedy}",
        minimum_bytes=need,
    )
