"""Differentiates the steps' times with respect to t0, t1 and the first step's end.

A controller derives each step's times from those of the attempt before it, rejected or not. The
backward pass never sees rejected attempts, so these few derivatives are carried forward instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..trees import Time, strict_product
from .problem import SolveTimes

# A derivative, or a cotangent, for each of the time grid's numbers that is differentiated.
Rate = Float[Array, "*grids directions"]


class Pace(NamedTuple):
    """What decides the next step's times. As *rates*, its floats have an axis of directions."""

    t: Any
    next_t: Any
    t1: Any
    controller_state: PyTree[Array]


def _directions(solve_times: SolveTimes, varies: SolveTimes) -> tuple[Pace, Pace]:
    """Return the first pace, and each leaf's index among the directions, or -1 if it has none."""
    flags, structure = jax.tree.flatten(Pace(True, True, True, varies.controller_state))
    numbers = [sum(flags[:i]) if flag else -1 for i, flag in enumerate(flags)]
    pace = Pace(solve_times.t0, solve_times.first_end, solve_times.t1, solve_times.controller_state)
    return pace, structure.unflatten(numbers)


def first_rates(solve_times: SolveTimes, varies: Any) -> Pace:
    """Return the derivatives of the first pace, which are a unit vector for each direction."""
    pace, numbers = _directions(solve_times, varies)
    count = max(jax.tree.leaves(numbers)) + 1

    def seed(x: Array, number: int) -> Array | None:
        if not eqx.is_inexact_array(x):
            return None
        return jnp.broadcast_to(jax.nn.one_hot(number, count, dtype=x.dtype), (*x.shape, count))

    return jax.tree.map(seed, pace, numbers)


def next_rates(advance: Callable[[Pace], Pace], pace: Pace, rates: Pace) -> Pace:
    """Push `rates` forward through `advance` at `pace`, with one JVP for each direction."""
    floats, rest = eqx.partition(pace, eqx.is_inexact_array)

    def moved(floats: Pace) -> Pace:
        return eqx.filter(advance(eqx.combine(floats, rest)), eqx.is_inexact_array)

    return jax.vmap(lambda way: jax.jvp(moved, (floats,), (way,))[1], -1, -1)(rates)


def pull_time(rate: Rate, t_bar: Time) -> Rate:
    """Return the cotangent of each direction, from a time's `rate` and its cotangent."""
    return strict_product(rate, t_bar[..., None])


def solve_times_bar(
    solve_times: SolveTimes, varies: SolveTimes, bar: Rate | None, save_time_bars: list
) -> SolveTimes:
    """Return the cotangent of `solve_times`, from those of the directions and the save times."""

    def own(x: Array, number: int) -> Array | None:
        return None if bar is None or number < 0 else bar[..., number].astype(x.dtype)

    bars = jax.tree.map(own, *_directions(solve_times, varies))
    return SolveTimes(bars.t, bars.t1, bars.next_t, bars.controller_state, save_time_bars)
