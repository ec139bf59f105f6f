"""Which gradient an optimiser wants for complex weights."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

# Enough for a warm-up or an accumulation of gradients to start moving.
_TRIAL_UPDATES = 64


def conjugates_gradients(optimizer: optax.GradientTransformationExtraArgs, params: PyTree) -> bool:
    """Whether `optimizer` turns JAX's gradient into the direction of ascent by itself.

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
