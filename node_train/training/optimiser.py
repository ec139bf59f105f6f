"""Inspects optax optimisers, and builds one whose learning rate is not compiled in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from ..runs.structure import tensor_name

# Enough for a warm-up or an accumulation of gradients to start moving.
_TRIAL_UPDATES = 64


class Rate(NamedTuple):
    """Holds the learning rate in an optimiser's state. It is a setting, and so in no snapshot."""

    base: Float[Array, ""]
    # That of the last update.
    learning_rate: Float[Array, ""]


def with_rate_in_state(
    build: Callable[[Any], optax.GradientTransformation],
    rate: float,
    effective: Callable[[Array, tuple], Array],
) -> optax.GradientTransformationExtraArgs:
    """Return the optimiser `build(rate)`, such that every rate compiles to the same update.

    `effective(rate, state)` is the rate of the next update, after any schedule.
    """

    def init(params: PyTree) -> tuple:
        return *build(rate).init(params), Rate(jnp.array(rate, float), jnp.array(rate, float))  # pyright: ignore[reportGeneralTypeIssues]

    def update(updates: PyTree, state: Any, params: PyTree = None, **extras: Any) -> tuple:
        inner, base = state[:-1], state[-1].base
        chain = optax.with_extra_args_support(build(base))
        changes, after = chain.update(updates, inner, params, **extras)
        return changes, (*after, Rate(base, effective(base, inner)))  # pyright: ignore[reportGeneralTypeIssues]

    return optax.GradientTransformationExtraArgs(init, update)


def is_rate(node: Any) -> bool:
    return isinstance(node, Rate)


def learning_rate(state: PyTree) -> Float[Array, ""]:
    """Return the learning rate in an optimiser's state, or NaN if it holds none."""
    leaves = jax.tree.leaves_with_path(state)
    named = (x for path, x in leaves if tensor_name(path[-1:]) == "learning_rate")
    return next((x for x in named if jnp.ndim(x) == 0), jnp.array(jnp.nan))


def conjugates_gradients(optimizer: optax.GradientTransformationExtraArgs, params: PyTree) -> bool:
    """Return whether `optimizer` turns JAX's gradient into the direction of ascent by itself.

    JAX gives the conjugate of that direction. optax expects the direction, but users who know
    this put a conjugation in front. To tell, it is given a gradient of -i, and watched.
    """
    if not any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
        return False
    start = optax.tree.zeros_like(params)
    target = jax.tree.map(lambda x: x + 1j if jnp.iscomplexobj(x) else x, start)

    def value_fn(params: PyTree) -> Array:
        return 0.5 * optax.tree.norm(optax.tree.sub(params, target), squared=True)

    def update(_: int, carry: tuple) -> tuple:
        state, rise = carry
        ascent = optax.tree.sub(start, target)
        extras = {"value": value_fn(start), "grad": ascent, "value_fn": value_fn}
        changes, after = optimizer.update(ascent, state, start, **extras)
        first_rise = sum(jnp.imag(x).sum().astype(float) for x in jax.tree.leaves(changes))
        return optax.tree.cast_like(after, state), jnp.where(rise == 0, first_rise, rise)

    first = (optimizer.init(start), jnp.zeros(()))
    return bool(jax.lax.fori_loop(0, _TRIAL_UPDATES, update, first)[1] < 0)
