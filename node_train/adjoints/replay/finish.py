"""Turns the end of replay's loop into the state that `diffeqsolve` expects back."""

from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Int, PyTree

from ...backend import diffrax_internals
from ..call import Call
from ..ending import end_state, times_reached
from ..interpolation import Step
from ..trees import select
from .backward import Results
from .forward import Position
from .problem import SolveTimes
from .scheme import Scheme


class Counts(NamedTuple):
    """The results of a solve that have no derivative."""

    result: diffrax.RESULTS
    attempts: Int[Array, "*grids"]
    accepted: Int[Array, "*grids"]
    cursors: list[Int[Array, "*grids"]]
    event_mask: list[Bool[Array, "*grids"]] | None
    batch_steps: Int[Array, "*grids"]

    @classmethod
    def of(cls, end: Position) -> "Counts":
        status = end.status
        cursors = [each.cursor for each in end.saved]
        mask = status.check and status.check.mask
        batch_steps = jnp.broadcast_to(end.batch_steps, status.attempts.shape)
        return cls(status.result, status.attempts, status.accepted, cursors, mask, batch_steps)


@jax.custom_jvp
def _constant_unless(times: PyTree, solve_times: SolveTimes) -> PyTree:
    """Return `times`, with symbolic zeros as tangents unless `solve_times` is differentiated.

    Otherwise a later solve that starts from one of them would differentiate its times for nothing.
    """
    return times


def _constant_unless_jvp(primals: tuple, tangents: tuple) -> tuple:
    if all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents[1])):
        zero = lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval())  # noqa: E731
        return primals[0], jax.tree.map(zero, primals[0])
    return primals[0], tangents[0]


_constant_unless.defjvp(_constant_unless_jvp, symbolic_zeros=True)


def finish(
    adjoint: diffrax.AbstractAdjoint,
    call: Call,
    scheme: Scheme | None,
    solve_times: SolveTimes,
    results: Results,
    counts: Counts,
) -> Any:
    """Return the final loop state from which `diffeqsolve` makes its solution."""
    t, times = _constant_unless((results.t, results.times), solve_times)
    results = results._replace(t=t, times=times)
    if call.event is None and not call.saves_steps:
        return end_state(call, (results.y, results.values), (t, *counts[:4]))

    def loop(cond: Any, body: Any, first: Any, **_: Any) -> Any:
        return _last_loop_state(call, scheme, first, results, counts)

    # diffrax finds the event's root and saves the last row, as if its own loop had ended here.
    # That traces its step, which the common case above can do without.
    return diffrax_internals.diffrax_loop(adjoint, loop, **call.keywords())[0]


def _last_loop_state(
    call: Call, scheme: Scheme | None, first: Any, results: Results, counts: Counts
) -> Any:
    """Return the state in which diffrax's loop over the steps would have ended."""
    saved = zip(results.times, results.values, counts.cursors, strict=True)

    def rows(sub: diffrax.SubSaveAt) -> tuple[Array, PyTree, Array] | None:
        if not sub.steps and sub.ts is None:
            return None
        times, values, count = next(saved)
        if sub.ts is not None:
            return times_reached(call, sub.ts, count), values, count
        # A stride longer than the solve leaves no row.
        room = (call.max_steps or 0) // sub.steps
        times, values = jax.tree.map(lambda x: x[:room], (times, values))
        return times_reached(call, times, count), values, count

    state = diffrax_internals.with_fields(
        diffrax_internals.with_rows(first, [rows(sub) for sub in call.subs]),
        y=results.y,
        tprev=results.t,
        result=counts.result,
        num_steps=counts.attempts,
        num_accepted_steps=counts.accepted,
        num_rejected_steps=counts.attempts - counts.accepted,
    )
    if counts.event_mask is not None:
        mask = jax.tree.structure(call.first_event_check[1]).unflatten(counts.event_mask)
        state = diffrax_internals.with_fields(state, event_mask=mask)
    if call.saveat.dense:
        state = diffrax_internals.with_dense_steps(state, *next(saved))
    if scheme and (last_step := next(saved, None)):
        times, (y0, slopes), has_moved = last_step
        t0, t1, y0 = select(has_moved > 0, (*times, y0), (call.t0, call.t0, call.y0))
        known = scheme.dense_info(Step(t0, t1, y0, slopes), 0) | {"y1": results.y}
        state = diffrax_internals.with_last_step(state, t0, t1, known)
    return state
