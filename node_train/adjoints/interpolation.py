"""Interpolates a value within one solver step, and transposes that."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, final

import jax
from jaxtyping import Array, PyTree

from .trees import Time, add, combine, dot, scale


class Step(NamedTuple):
    """A solver step, or its cotangent, whose times are None unless they are differentiated."""

    t0: Any
    t1: Any
    y0: PyTree[Array]
    # The slopes of a Runge-Kutta step. For another solver: its end, and what it interpolates from.
    slopes: list[PyTree[Array]]


class Reader(Protocol):
    """Computes a value from a step and a time, with `read(step, t)`, and transposes that."""

    @property
    def read(self) -> Callable[[Step, Time], PyTree]: ...

    def pull(self, step: Step, t: Time, bar: PyTree, is_timed: bool) -> tuple[Step, Time | None]:
        """Return the cotangents of `step` and `t`, given the value's cotangent `bar`.

        The cotangents of times are None unless `is_timed`.
        """
        ...


@final
@dataclasses.dataclass(frozen=True, eq=False)
class WeightedSlopes:
    """Interpolates by adding a weighted sum of the slopes to the step's first state.

    Its transpose needs nothing of the step but its times, unless those are differentiated.
    """

    # `weights(t0, t1, t)` gives the `w` with y(t) = y(t0) + sum(w * slopes).
    weights: Callable[[Time, Time, Time], list[Time]]

    def read(self, step: Step, t: Time) -> PyTree:
        return add(step.y0, combine(self.weights(step.t0, step.t1, t), step.slopes))

    def pull(self, step: Step, t: Time, bar: PyTree, is_timed: bool) -> tuple[Step, Time | None]:
        weights, pull = jax.vjp(self.weights, step.t0, step.t1, t)
        t0_bar = t1_bar = t_bar = None
        if is_timed:
            t0_bar, t1_bar, t_bar = pull([dot(bar, slope, t) for slope in step.slopes])
        return Step(t0_bar, t1_bar, bar, [scale(w, bar) for w in weights]), t_bar


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Differentiated:
    """Computes any function of the step, and transposes it with `jax.vjp`."""

    read: Callable[[Step, Time], PyTree]

    def pull(self, step: Step, t: Time, bar: PyTree, is_timed: bool) -> tuple[Step, Time | None]:
        if is_timed:
            return jax.vjp(self.read, step, t)[1](bar)
        _, pull = jax.vjp(lambda *values: self.read(Step(*step[:2], *values), t), *step[2:])
        return Step(None, None, *pull(bar)), None
