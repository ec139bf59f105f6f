"""Every use of diffrax's and Equinox's private API, so that an upgrade has one file to check."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import diffrax
import equinox as eqx
import equinox._errors
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from diffrax._heuristics import is_unsafe_sde as is_unsafe_sde
from diffrax._term import WrapTerm as WrapTerm
from jaxtyping import Array, Bool, Float, PyTree

# Reductions that also reduce over `vmap`, which keeps a batch's loops in lockstep.
any_in_batch: Callable[[Any], Bool[Array, ""]] = eqxi.unvmap_any
max_in_batch: Callable[[Any], Array] = eqxi.unvmap_max


def select_under_vmap(where: Bool[Array, ""], x: Array, y: Array) -> Array:
    """Return `x`, or `select(where, x, y)` if a `vmap` maps `where`."""
    return eqxi.select_if_vmap_p.bind(where, x, y)


def checkpointed_loop(cond: Callable, body: Callable, init: PyTree, **options: Any) -> PyTree:
    """Run Equinox's checkpointed loop, whose backward pass sees the final `buffers`."""
    return eqxi.while_loop(cond, body, init, kind="checkpointed", **options)


def plain_loop(cond: Callable, body: Callable, init: PyTree, **options: Any) -> PyTree:
    """Run Equinox's loop that stores nothing, and has only a forward mode."""
    return eqxi.while_loop(cond, body, init, kind="lax", **options)


def diffrax_loop(
    adjoint: diffrax.AbstractAdjoint,
    outer_loop: Callable,
    inner_loop: Callable = checkpointed_loop,
    **problem: Any,
) -> Any:
    """Run diffrax's own solve, with `outer_loop` over the steps and `inner_loop` over outputs."""
    for unused in ("throw", "passed_solver_state", "passed_controller_state"):
        del problem[unused]
    return adjoint._loop(inner_while_loop=inner_loop, outer_while_loop=outer_loop, **problem)


def with_scan_kind(solver: Any, kind: str) -> Any:
    """Return `solver` with that kind of loop over stages, unless it has chosen one.

    "bounded" supports every mode of differentiation, and "lax" forward mode. This reaches a solver
    inside a wrapper too.
    """

    def has_stages(node: Any) -> bool:
        # A wrapper passes for an instance of what it wraps.
        return issubclass(type(node), diffrax.AbstractRungeKutta | diffrax.AbstractSRK)

    def with_kind(node: Any) -> Any:
        if not has_stages(node) or node.scan_kind is not None:
            return node
        return eqx.tree_at(lambda s: s.scan_kind, node, kind, is_leaf=lambda x: x is None)

    return jax.tree.map(with_kind, solver, is_leaf=has_stages)


def unwrapped(term: diffrax.AbstractTerm) -> diffrax.AbstractTerm:
    """Return the user's term from the wrapper with which `diffeqsolve` makes time run forward."""
    return getattr(term, "term", term)


def term_types(terms: PyTree) -> set[type]:
    """Return the classes of the user's terms, given those that `diffeqsolve` hands an adjoint."""
    if type(terms) is diffrax.MultiTerm:
        return set().union(*map(term_types, terms.terms))
    return {type(unwrapped(terms))}


def direction(terms: PyTree) -> Array:
    """Return 1 if the user's solve runs forward in time, and -1 if it runs backward."""
    first = jax.tree.leaves(terms, is_leaf=lambda x: isinstance(x, diffrax.AbstractTerm))[0]
    return direction(first.terms) if isinstance(first, diffrax.MultiTerm) else first.direction


def snap_threshold(t1: Float[Array, "*clock"]) -> Float[Array, "*clock"]:
    """Return the time after which diffrax moves the end of a step to `t1`."""
    # It is only compared with, and `prevbefore` has no second derivative.
    return jax.lax.fori_loop(0, 100, lambda _, t: eqxi.prevbefore(t), jax.lax.stop_gradient(t1))


def just_before(ts: Array) -> Array:
    """Return the floats just below `ts`, at which diffrax ends a step before a jump."""
    return eqxi.prevbefore(ts)


def saves_state(sub: diffrax.SubSaveAt) -> bool:
    """Return whether `sub` saves the state itself, and not a function of it."""
    return sub.fn is diffrax.SubSaveAt(t1=True).fn


def _is_save_state(node: Any) -> bool:
    return hasattr(node, "saveat_ts_index")


def with_rows(state: Any, rows: list[tuple[Array, PyTree, Array] | None]) -> Any:
    """Return diffrax's first loop state with outputs written into its buffers.

    `rows` has `(ts, ys, count)` for each `SubSaveAt`, or None to leave that one as it is.
    """

    def filled(blank: Any, ts: Array, ys: PyTree, count: Array) -> Any:
        def write(store: Array, x: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(store, x, blank.save_index, 0)

        ts, ys = jax.tree.map(write, (blank.ts, blank.ys), (ts, ys))
        index = blank.save_index + count.astype(jnp.result_type(blank.save_index))
        return type(blank)(saveat_ts_index=blank.saveat_ts_index, ts=ts, ys=ys, save_index=index)

    blanks, structure = jax.tree.flatten(state.save_state, is_leaf=_is_save_state)
    saves = [filled(blank, *new) if new else blank for blank, new in zip(blanks, rows, strict=True)]
    return with_fields(state, save_state=structure.unflatten(saves))


def end_state(init_state: Any, saves: list[tuple[Array, PyTree]], **fields: Any) -> Any:
    """Return the state that `diffeqsolve` expects back, given `(ts, ys)` for each `SubSaveAt`."""
    state_type = type(init_state)
    blanks, structure = jax.tree.flatten(init_state.save_state, is_leaf=_is_save_state)
    filled = [
        type(blank)(saveat_ts_index=0, ts=ts, ys=ys, save_index=jnp.size(ts))
        for blank, (ts, ys) in zip(blanks, saves, strict=True)
    ]
    return state_type(**vars(init_state) | fields | {"save_state": structure.unflatten(filled)})


def with_fields(state: Any, **fields: Any) -> Any:
    """Return a copy of diffrax's loop state with some fields replaced."""
    return type(state)(**vars(state) | fields)


def with_dense_steps(state: Any, ends: Array, infos: dict[str, PyTree], count: Array) -> Any:
    """Return the first loop state with `count` steps saved for `SaveAt(dense=True)`."""
    ends = jnp.where(jnp.arange(len(ends), dtype=count.dtype) < count, ends, jnp.inf)
    return with_fields(
        state,
        dense_ts=jnp.concatenate([state.dense_ts[:1], ends]),
        dense_infos={name: infos[name] for name in state.dense_infos},
        dense_save_index=count,
    )


def with_last_step(state: Any, t0: Array, t1: Array, known: dict[str, PyTree]) -> Any:
    """Return the loop state with the step in which an event's root is to be found.

    `known` holds at least the `dense_info` from which the solver interpolates that step.
    """
    dense_info = {name: known[name] for name in state.event_dense_info}
    return with_fields(state, event_tprev=t0, event_tnext=t1, event_dense_info=dense_info)


def results(state: Any) -> PyTree:
    """Return the parts of diffrax's final loop state that a loss can depend on."""
    return state.save_state, state.dense_infos, state.solver_state


def with_results(state: Any, new: PyTree) -> Any:
    """Return the loop state with `new` in the place of what `results` returns."""
    names = ("save_state", "dense_infos", "solver_state")
    return type(state)(**vars(state) | dict(zip(names, new, strict=True)))


def reported(state: Any, saveat: diffrax.SaveAt) -> dict[str, Any]:
    """Return the fields of the final loop state from which `diffeqsolve` makes its solution."""
    names = "num_steps num_accepted_steps num_rejected_steps result event_mask save_state dense_ts"
    names += " dense_infos dense_save_index progress_meter_state"
    asked = [
        name for name in ("solver_state", "controller_state", "made_jump") if vars(saveat)[name]
    ]
    return {name: getattr(state, name) for name in (*names.split(), *asked)}


def carried_values(state: Any) -> PyTree:
    """Return the parts of the loop state that hold the state or values computed from it."""
    saved = [each.ys for each in jax.tree.leaves(state.save_state, is_leaf=_is_save_state)]
    return state.y, saved, state.dense_infos, state.solver_state, state.event_dense_info


def step_counts(state: Any) -> tuple[Array, Array, Array]:
    """Return attempted steps, accepted steps, and zero or the code of a failure, from a solve."""
    failure = jnp.where(diffrax.is_okay(state.result), 0, state.result._value)
    return state.num_steps, state.num_accepted_steps, failure


def raised_message(failure: int) -> str | None:
    """Return what a solve with `throw=True` raises for the code of its failure, if it raises."""
    is_raised = failure and equinox._errors.EQX_ON_ERROR == "raise"  # pyright: ignore
    return diffrax.RESULTS._index_to_message[failure] if is_raised else None  # pyright: ignore


@contextlib.contextmanager
def without_run_time_errors() -> Iterator[None]:
    """Turn off Equinox's run-time checks, such as `error_if`, inside the block.

    The public switch is an environment variable that is read on import, which is too early.
    """
    errors: Any = equinox._errors
    before, errors.EQX_ON_ERROR = errors.EQX_ON_ERROR, "off"
    # The setting is no part of the key under which JAX keeps a trace.
    forget_traces = jax.clear_caches if before != "off" else lambda: None
    forget_traces()
    try:
        yield
    finally:
        errors.EQX_ON_ERROR = before
        forget_traces()
