"""`nt.jit`."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..backend.default_adjoint import planned_adjoint, with_adjoint
from ..strategies.allowed import AllowedStrategies, StrategyArgument
from .api import MANY_SHAPES, plan_step
from .arguments import Layout, changed_layout, names_of, split
from .budget import Budget, parse_budget
from .program import Program
from .result import Plan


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
    """In place of `jax.jit` or `eqx.filter_jit`: compiles `step` to fit `budget` at its first call.

    Arrays are traced and all other arguments are static. New shapes or static values are planned in
    the same budget. The result's `plan` is the `Plan` of the latest static values, or None before
    the first call. The settings are those of `nt.plan`.
    """
    parse_budget(budget, lambda: 2**40)
    allowed = AllowedStrategies.of(strategy, checkpoints)

    def decorate(step: Callable[..., Any]) -> _Jitted:
        if not callable(step):
            raise TypeError(f'nt.jit takes a function, not {step!r}. Write nt.jit(budget="8GiB").')
        return _Jitted(step, allowed, budget, steps, tuple(donate), progress)

    return decorate if step is None else decorate(step)


def undecorated(step: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function under `nt.jit`, or `step` itself if it has no such decorator."""
    return step.__wrapped__ if isinstance(step, _Jitted) else step  # pyright: ignore


class _Known(NamedTuple):
    keywords: list[str]
    layout: Layout
    # Those of the static values, since 1, 1.0 and True are equal.
    types: list[type]
    plan: Any


class _Jitted:
    def __init__(
        self,
        step: Callable[..., Any],
        allowed: AllowedStrategies,
        budget: Budget,
        steps: int | None,
        donate: tuple[int, ...],
        progress: bool,
    ) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._allowed, self._budget = step, allowed, budget
        self._steps, self._donate, self._progress = steps, donate, progress
        # The latest first.
        self._known: list[_Known] = []

    @property
    def plan(self) -> Plan | None:
        return self._known[0].plan if self._known else None

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if outer := planned_adjoint():
            # It is a part of a step that is being planned, under that step's budget.
            return with_adjoint(self._step, outer)(*args, **kwargs)
        keywords = sorted(kwargs)
        args = (*args, *map(kwargs.get, keywords))
        arrays, layout = split(args)
        key = (keywords, layout, list(map(type, layout[1])))
        if not self._known or self._known[0][:3] != key:
            known = next((x for x in self._known if x[:3] == key), None)
            known = known or _Known(*key, self._plan(args, keywords, layout))
            self._known = [known, *(x for x in self._known if x is not known)]
        return self._known[0].plan.step.on_arrays(arrays, args)

    def _plan(self, args: tuple, keywords: list[str], layout: Layout) -> Plan:
        count = len(args) - len(keywords)
        names = [*names_of(self._step, count), *keywords]

        def positional(*args: Any, adjoint: Any) -> Any:
            kwargs = dict(zip(keywords, args[count:], strict=True))
            step = with_adjoint(self._step, adjoint)
            return step(*args[:count], **kwargs)

        if len(self._known) == MANY_SHAPES - 1 and self._known[0].layout != layout:
            change = changed_layout(names, layout, self._known[0].layout).partition(". ")[0]
            warnings.warn(
                f"{change}. That makes {MANY_SHAPES} plans, because what is not an array is "
                "compiled in. Pass changing numbers as arrays.",
                stacklevel=3,
            )
        program_of = functools.partial(
            Program, positional, donate=self._donate, names=names, defined_by=self._step
        )
        budget = self.plan.budget_bytes if self.plan else self._budget
        return plan_step(program_of, args, self._allowed, budget, self._steps, None, self._progress)
