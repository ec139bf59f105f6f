"""`nt.plan`."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import PyTree

from ..strategies.choice import Asked, Choice
from .allocator import Allocator
from .budget import Budget, BudgetError
from .planner import Planner
from .pool import oversized
from .program import Executable, Program
from .result import Plan
from .step import Step


def plan(
    step: Callable[..., Any],
    *args: PyTree,
    budget: Budget = "auto",
    strategy: Asked = "auto",
    checkpoints: int | None = None,
    steps: int | None = None,
    donate: Sequence[int] = (),
    target: str | None = None,
    progress: bool = True,
) -> Plan:
    """Compile `step(*args, adjoint=...)` with the fastest adjoint that fits in `budget`.

    Args:
        step: A plain function that passes `adjoint` on to `diffeqsolve` or `nt.solve`.
        args: Typical arguments. The step is run on them, to count solver steps and to time it.
        budget: Bytes, a size such as "8GiB", a share of free memory such as "50%", or "auto".
        strategy: "auto", the name of one strategy, an adjoint to use as it is, or your own
            `nt.strategies.AbstractStrategy`.
        checkpoints: Use the checkpoint strategy with exactly this count.
        steps: How often the step will be called, so that tuning stops when it cannot pay.
        donate: Positions of the arguments that `Plan.step` may overwrite.
        target: A GPU to compile for in place of this machine's device: an estimate, not runnable.
        progress: Whether to report on standard error.

    Raises:
        BudgetError: If nothing fits.
    """
    try:
        inspect.signature(step).bind(*args, adjoint=None)
    except TypeError as error:
        raise TypeError(f"nt.plan calls step(*args, adjoint=...), which fails: {error}.") from None
    choice = Choice.of(strategy, checkpoints)
    program = Program(step, args, donate=donate, target=target)
    found = Planner(program, choice, budget, progress).plan(steps)

    if not target and (warning := oversized(program.device, found.budget_bytes)):
        warnings.warn(warning, stacklevel=2)

    def replan(args: tuple) -> Executable:
        other = Program(step, args, donate=donate, target=target)
        try:
            planner = Planner(other, choice.narrowed(found._recipe), found.budget_bytes, progress)
            return planner.plan(steps)._executable
        except BudgetError:
            # Another strategy may have a lower floor.
            return Planner(other, choice, found.budget_bytes, progress).plan(1)._executable

    allocator = Allocator(program.platform, found.budget_bytes, program.local_device_count)
    return dataclasses.replace(found, step=Step(found._executable, allocator, replan))
