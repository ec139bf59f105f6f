"""`nt.jit`, the decorator that compiles a step to fit a memory budget."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import diffrax
import jax

from ..backend import lowering
from ..backend.default_adjoint import planned_adjoint, with_adjoint, with_adjoint_argument
from ..strategies.allowed import AllowedStrategies, StrategyArgument
from .budget import Budget, parse_budget
from .executable import Executable
from .planned_function import Entry, PlannedFunction, Settings
from .result import Plan
from .step_call import StepCall, with_call


def jit(
    step: Callable[..., Any] | None = None,
    /,
    *,
    budget: Budget = "auto",
    strategy: StrategyArgument = "auto",
    checkpoints: int | None = None,
    steps: int | None = None,
    donate: Sequence[int] = (),
    progress: bool = True,
) -> Any:
    """Compile `step` to fit `budget`, in place of `jax.jit`, `eqx.filter_jit` or `nnx.jit`.

    Arrays are traced and other arguments are static, except that a Python number is traced once it
    changes, if the step allows that. The step is planned again wherever `jit` would compile it
    again, and when its solves have grown.

    Args:
        step: A function that calls `diffrax.diffeqsolve` or `jax.lax.scan`, usually under
            `jax.grad`. Each solve that has diffrax's default adjoint gets the planned one, and
            scans are recomputed as far as the budget needs. Without it, a decorator is returned.
        budget: The memory that a call may take on each device: bytes, a size such as "8GiB", a
            share of free memory such as "50%", or "auto" for 90% of what is free.
        strategy: How gradients are computed: "auto" for the fastest way that fits, the name of one
            strategy, an adjoint to use as it is, or your own `nt.strategies.AbstractStrategy`.
        checkpoints: A count of checkpoints to use as it is, with the checkpoint strategy.
        steps: How often the step will be called, so that tuning stops when it cannot pay.
        donate: The positions of the arguments that a call may overwrite.
        progress: Whether to report on planning, on standard error.

    Returns:
        A function with the attribute `plan`, which is the `Plan` of its latest call or None before
        the first, and the method `lower`.

    Raises:
        BudgetError: From the first call with new shapes, if nothing fits.
    """
    parse_budget(budget, lambda: 2**40)
    allowed = AllowedStrategies.of(strategy, checkpoints)
    settings = Settings(allowed, budget, steps, tuple(donate), progress, follows_growth=True)

    def decorate(step: Callable[..., Any]) -> _Jitted:
        if not callable(step):
            raise TypeError(f'nt.jit takes a function, not {step!r}. Write nt.jit(budget="8GiB").')
        return _Jitted(step, settings)

    return decorate if step is None else decorate(step)


def undecorated(step: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function under `nt.jit`, or `step` itself if it has no such decorator."""
    return step.__wrapped__ if isinstance(step, _Jitted) else step


class _Jitted:
    __wrapped__: Callable[..., Any]

    def __init__(self, step: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, step, updated=())
        self._function = PlannedFunction(step, settings)
        self._published: weakref.WeakKeyDictionary[Entry, Plan] = weakref.WeakKeyDictionary()

    @property
    def plan(self) -> Plan | None:
        if (entry := self._function.latest) is None:
            return None
        return self._published.setdefault(entry, self._function.published(entry))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if outer := planned_adjoint():
            # It is a part of a step that is being planned, under that step's budget.
            return with_adjoint(self.__wrapped__, outer)(*args, **kwargs)
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            default = diffrax.RecursiveCheckpointAdjoint()
            return with_adjoint_argument(self.__wrapped__, default)(*args, **kwargs)
        return with_call(self._function.run, args, kwargs, runs=True)

    def lower(self, /, *args: Any, **kwargs: Any) -> "Lowered":
        """Plan the step for these arguments, which may be `ShapeDtypeStruct`s, and lower it."""
        return Lowered(with_call(self._function.plan_apart, args, kwargs, runs=False))


@dataclasses.dataclass(frozen=True, eq=False)
class Lowered:
    """The lowered program of a plan. Other attributes are those of JAX's own, `lowered`."""

    plan: Plan

    @functools.cached_property
    def lowered(self) -> jax.stages.Lowered:
        executable = self.plan.executable
        return lowering.lower(executable.traced.lowerable, executable.options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lowered, name)

    def compile(self, /, compiler_options: dict[str, Any] | None = None) -> "Compiled":
        executable = self.plan.executable
        if compiler_options:
            compiled = self.lowered.compile(executable.flags | compiler_options)
            executable = dataclasses.replace(executable, compiled=compiled)
        return Compiled(executable)


@dataclasses.dataclass(frozen=True, eq=False)
class Compiled:
    """A plan's program for one kind of argument. Other attributes are those of `compiled`."""

    _executable: Executable

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self._executable.compiled

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiled, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def run(call: StepCall) -> Any:
            self._executable.require_layout(call.layout)
            return self._executable.on_arrays(call.arrays)

        return with_call(run, args, kwargs, runs=True)
