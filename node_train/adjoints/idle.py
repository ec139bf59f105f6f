"""Keeps a sample out of the gradient of a step, or of an output, in which it has no part.

A batch moves in lockstep, so a sample that has finished, or whose step was rejected, is still
differentiated. Its cotangent is zero, but zero times a NaN derivative is NaN, and no point is safe
for every function. So whatever comes back for such an idle sample is replaced by zero. The gradient
of a weight is summed over the batch and cannot be masked afterwards, so the idle sample is also
moved to a point at which that gradient is taken anyway: the start of its own solve for the field,
and another sample's inputs for an output.
"""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ..backend import diffrax_internals
from .trees import select, zeros_like

Moves = Bool[Array, "*batch"]


def unless_idle(moves: Moves, new: PyTree, old: PyTree = None) -> PyTree:
    """Return `new` for the samples that move, and `old` or else zeros for the others.

    Without batch axes a sample can be idle only under a `vmap` that is applied later, around the
    gradient. Nothing is selected unless there is one.
    """
    old = zeros_like(new) if old is None else old
    if moves.ndim:
        return select(moves, new, old)
    return jax.tree.map(functools.partial(diffrax_internals.select_under_vmap, moves), new, old)


def with_stand_ins(moves: Moves, tree: PyTree) -> PyTree:
    """Return `tree`, with the first sample that moves in the place of each that is idle."""
    first = jnp.unravel_index(moves.argmax(), moves.shape)
    return select(moves, tree, jax.tree.map(lambda x: jnp.broadcast_to(x[first], x.shape), tree))


def vmap_with_stand_ins(fn: Callable, mapped: tuple[list[bool], ...]) -> Callable:
    """Vmap `fn(arrays, *rest)` so that an idle sample computes just what one that moves does.

    `mapped` says for each `vmap`, outermost first, which of `arrays` it maps; all of `rest` is
    mapped. The result is called as `(moves, arrays, *rest)`.
    """
    if not mapped:
        return lambda _, *args: fn(*args)
    inner = vmap_with_stand_ins(fn, mapped[1:])

    def outer(moves: Moves, arrays: list[Array], *rest: PyTree) -> PyTree:
        own, shared = eqx.partition(arrays, mapped[0])
        any_moves = moves.any(tuple(range(1, moves.ndim)))
        lent = with_stand_ins(any_moves, (moves, own, *rest)) if len(moves) else (moves, own, *rest)
        return jax.vmap(lambda moves, own, *rest: inner(moves, eqx.combine(own, shared), *rest))(
            *lent
        )

    return outer


def _detached(moves: Bool[Array, ""], tree: PyTree) -> PyTree:
    """Return `tree`, with its gradient stopped unless `moves`."""

    def one(x: Any) -> Any:
        return jnp.where(moves, x, jax.lax.stop_gradient(x)) if eqx.is_inexact_array(x) else x

    return jax.tree.map(one, tree)


class _DetachedTerm(diffrax_internals.WrapTerm):
    """Masks the field's input for reverse mode, and its output for a Jacobian in forward mode."""

    moves: Bool[Array, ""]

    def vf(self, t: Any, y: PyTree, args: PyTree) -> PyTree:
        return _detached(self.moves, super().vf(t, _detached(self.moves, y), args))

    def vf_prod(self, t: Any, y: PyTree, args: PyTree, control: PyTree) -> PyTree:
        return _detached(self.moves, super().vf_prod(t, _detached(self.moves, y), args, control))


def detached_terms(moves: Bool[Array, ""], terms: PyTree) -> PyTree:
    """Return the terms of a solve, with a derivative of zero in the state unless `moves`.

    A solver's step calls the field several times, and would otherwise pass one stage's NaN on to
    the weights through the stage before it.
    """

    def is_term(node: Any) -> bool:
        return isinstance(node, diffrax_internals.WrapTerm)

    def detached(node: Any) -> Any:
        return _DetachedTerm(node.term, node.direction, moves) if is_term(node) else node

    return jax.tree.map(detached, terms, is_leaf=is_term)


@eqx.filter_custom_vjp
def _call_unless_unread(arrays: list[Array], function: Callable) -> list[Array]:
    """Return `function(arrays)`, whose gradient is finite if all its cotangents are zero."""
    return function(arrays)


@_call_unless_unread.def_fwd
def _(perturbed: list[bool], arrays: list[Array], function: Callable) -> tuple:
    return function(arrays), None


@_call_unless_unread.def_bwd
def _(_: None, bars: list, perturbed: list[bool], arrays: list[Array], function: Callable) -> list:
    moving, fixed = eqx.partition(arrays, perturbed)
    is_read = [bar is not None and eqx.is_inexact_array(bar) for bar in bars]
    bars = eqx.filter(bars, is_read)
    _, pull = jax.vjp(lambda x: eqx.filter(function(eqx.combine(x, fixed)), is_read), moving)
    is_idle = jnp.array([(bar == 0).all() for bar in jax.tree.leaves(bars)], bool).all()
    # A finite zero stays, since a second derivative may have to pass through it.
    return jax.tree.map(lambda x: jnp.where(is_idle & ~jnp.isfinite(x), 0, x), pull(bars)[0])


def without_unread_outputs(saveat: diffrax.SaveAt) -> diffrax.SaveAt:
    """Return `saveat`, whose functions give no gradient where nothing reads their result.

    This is for diffrax's own loop, which takes each sample's gradient apart from the others'.
    """

    def masked(fn: Callable, t: Any, y: PyTree, args: PyTree) -> PyTree:
        closed, like, static = eqx.filter_make_jaxpr(lambda: fn(t, y, args))()
        if closed.effects:
            return fn(t, y, args)  # The backward pass would repeat them.
        function = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        arrays = _call_unless_unread(list(closed.consts), function)
        return eqx.combine(jax.tree.structure(like).unflatten(arrays), static)

    def sub(node: diffrax.SubSaveAt) -> diffrax.SubSaveAt:
        if diffrax_internals.saves_state(node):
            return node
        return eqx.tree_at(lambda s: s.fn, node, functools.partial(masked, node.fn))

    def is_sub(node: Any) -> bool:
        return isinstance(node, diffrax.SubSaveAt)

    return jax.tree.map(lambda x: sub(x) if is_sub(x) else x, saveat, is_leaf=is_sub)
