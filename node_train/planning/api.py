"""`nt.plan`, which compiles a step for a budget and returns the plan without running it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import PyTree

from ..strategies.allowed import AllowedStrategies, StrategyArgument
from .budget import Budget
from .planned_function import PlannedFunction, Settings
from .result import Plan
from .step_call import with_call


def plan(
    step: Callable[..., Any],
    *args: PyTree,
    budget: Budget = "auto",
    strategy: StrategyArgument = "auto",
    checkpoints: int | None = None,
    steps: int | None = None,
    donate: Sequence[int] = (),
    target: str | None = None,
    progress: bool = True,
) -> Plan:
    """Compile `step(*args)` with the fastest adjoint that fits in `budget`.

    Args:
        step: A function that calls `diffrax.diffeqsolve` or `jax.lax.scan`. The planned adjoint
            goes to each solve that has diffrax's default, and to a parameter `adjoint` that has no
            value or is None. Scans are recomputed as far as the budget needs.
        args: Typical arguments. The step is run on them, to count solver steps and to time it,
            but none of its side effects happens.
        budget: The memory that a call may take on each device: bytes, a size such as "8GiB", a
            share of free memory such as "50%", or "auto" for 90% of what is free.
        strategy: How gradients are computed: "auto" for the fastest way that fits, the name of one
            strategy, an adjoint to use as it is, or your own `nt.strategies.AbstractStrategy`.
        checkpoints: A count of checkpoints to use as it is, with the checkpoint strategy.
        steps: How often the step will be called, so that tuning stops when it cannot pay.
        donate: The positions of the arguments that `Plan.step` may overwrite.
        target: A GPU to compile for in place of this machine's device, such as "h100". The plan
            is then an estimate, and cannot be run.
        progress: Whether to report on planning, on standard error.

    Returns:
        The plan. Call its `step`, or print it to see where the memory goes.

    Raises:
        BudgetError: If nothing fits.
    """
    _require_callable_with(step, args)
    allowed = AllowedStrategies.of(strategy, checkpoints)
    function = PlannedFunction(step, Settings(allowed, budget, steps, donate, progress, target))
    return function.published(with_call(function.plan_for, args, {}, runs=False))


def _require_callable_with(step: Callable, args: tuple) -> None:
    signature = inspect.signature(step)
    try:
        unbound = signature.parameters.keys() - signature.bind_partial(*args).arguments.keys()
        signature.bind(*args, **dict.fromkeys(unbound & {"adjoint"}))
    except TypeError as error:
        raise TypeError(f"nt.plan calls step(*args), which fails: {error}.") from None
