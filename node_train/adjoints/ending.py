"""Hands the results of one of our own loops back to `diffeqsolve`."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from . import _private
from .problem import sub_saveats


def end_state(call: dict[str, Any], values: tuple, counts: tuple) -> Any:
    """Lay the results out as diffrax's own loop would.

    `values` are the last state and a buffer for each set of save times. `counts` are the last
    time, the result, the attempted and accepted steps, and how full each buffer is.
    """
    (y, buffers), (t, result, attempts, accepted, cursors) = values, counts
    t, t0, t1 = jax.lax.stop_gradient(t), call["t0"], call["t1"]
    interpolated = iter(zip(buffers, cursors, strict=True))

    def single(sub: diffrax.SubSaveAt, t: Array, y: PyTree) -> tuple[Array, PyTree]:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], (t, sub.fn(t, y, call["args"])))

    def saves(sub: diffrax.SubSaveAt) -> tuple[Array, PyTree]:
        parts = [single(sub, t0, call["init_state"].y)] if sub.t0 else []
        if sub.ts is not None:
            buffer, cursor = next(interpolated)
            unreached = jnp.inf * _private.direction(call["terms"])
            parts.append((jnp.where(jnp.arange(len(sub.ts)) < cursor, sub.ts, unreached), buffer))
        if sub.t1:
            parts.append(single(sub, t, y))
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)

    cut_short = (t < t1) & (result == diffrax.RESULTS.successful)
    attempts, accepted = jnp.where(t0 == t1, 0, attempts), jnp.where(t0 == t1, 0, accepted)
    return _private.end_state(
        call["init_state"],
        [saves(sub) for sub in sub_saveats(call["saveat"])],
        y=y,
        tprev=t,
        result=diffrax.RESULTS.where(cut_short, diffrax.RESULTS.max_steps_reached, result),
        num_steps=attempts,
        num_accepted_steps=accepted,
        num_rejected_steps=attempts - accepted,
    )
