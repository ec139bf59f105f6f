"""Hands the results of a loop that replaces diffrax's back to `diffeqsolve`."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..backend import diffrax_internals
from .call import Call
from .trees import put

# The times and the values of some saved outputs.
Rows = tuple[Array, PyTree]


def _row(sub: diffrax.SubSaveAt, t: Array, y: PyTree, args: PyTree) -> Rows:
    return jax.tree.map(jnp.asarray, (t, sub.fn(t, y, args)))


def _at_save_times(
    call: Call, sub: Any, buffer: PyTree, reached: Int[Array, ""]
) -> tuple[Rows, Int[Array, ""]]:
    """Return the outputs at `sub.ts`, and how many of them the solve reached."""
    t0 = call.t0
    is_empty = call.t0 == call.t1

    def initial_state_throughout() -> PyTree:
        value = _row(sub, t0, call.y0, call.args)[1]
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), value, buffer)

    # Not `where`, which would differentiate `sub.fn` at a state that was not asked for.
    values = jax.lax.cond(is_empty, initial_state_throughout, lambda: buffer)
    reached = jnp.where(is_empty, len(sub.ts), reached)
    return (times_reached(call, jnp.where(is_empty, t0, sub.ts), reached), values), reached


def _unreached_time(call: Call) -> Array:
    """Return the infinite time that diffrax gives to an output which the solve did not reach."""
    return jnp.inf * call.direction.astype(call.t0.dtype)


def times_reached(call: Call, ts: Array, count: Int[Array, ""]) -> Array:
    """Return `ts`, with all but the first `count` marked as not reached."""
    return jnp.where(jnp.arange(len(ts), dtype=count.dtype) < count, ts, _unreached_time(call))


def _joined(*parts: Rows) -> Rows:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)


def end_state(call: Call, values: tuple, counts: tuple) -> Any:
    """Lay the results out as diffrax's own loop would.

    `values` are the last state and a buffer for each set of save times. `counts` are the last
    time, the result, the attempted and accepted steps, and how full each buffer is.
    """
    y, buffers = values
    t, result, attempts, accepted, cursors = counts
    t0, t1 = call.t0, call.t1
    interpolated = iter(zip(buffers, cursors, strict=True))

    def one_row(sub: diffrax.SubSaveAt, t: Array, y: PyTree) -> Rows:
        return jax.tree.map(lambda x: x[None], _row(sub, t, y, call.args))

    def saves(sub: diffrax.SubSaveAt) -> Rows:
        parts = [one_row(sub, t0, call.y0)] if sub.t0 else []
        if sub.ts is not None:
            rows, reached = _at_save_times(call, sub, *next(interpolated))
            if sub.t1:
                # The last state follows the last output reached, even if the solve failed early.
                last = _row(sub, t, y, call.args)
                blank = jax.tree.map(lambda x: jnp.full_like(x, jnp.inf)[None], last[1])
                rows = put(_joined(rows, (_unreached_time(call)[None], blank)), reached, last)
            parts.append(rows)
        elif sub.t1:
            parts.append(one_row(sub, t, y))
        return _joined(*parts)

    cut_short = (t < t1) & (result == diffrax.RESULTS.successful)
    attempts, accepted = jnp.where(t0 == t1, 0, attempts), jnp.where(t0 == t1, 0, accepted)
    return diffrax_internals.end_state(
        call.init_state,
        [saves(sub) for sub in call.subs],
        y=y,
        tprev=t,
        result=diffrax.RESULTS.where(cut_short, diffrax.RESULTS.max_steps_reached, result),
        num_steps=attempts,
        num_accepted_steps=accepted,
        num_rejected_steps=attempts - accepted,
    )
