"""Recognises the roots that an implicit solver finds, so that a gradient can keep them."""

import dataclasses
from typing import Any, final

import diffrax
import jax
import optimistix
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import jaxprs_in_params
from jaxtyping import PyTree

from .jaxprs import has_any

_ROOT = "root"


def named_root(root: PyTree) -> PyTree:
    """Name the arrays of `root`, so that the policy `is_root` saves them."""
    return jax.tree.map(lambda x: checkpoint_name(x, _ROOT), root)


def is_root(primitive: Any, /, *_: Any, **params: Any) -> bool:
    """Return whether an operation gives a root, as a policy for `jax.checkpoint`.

    Optimistix and `lax.custom_root` iterate inside a function that has a derivative of its own.
    """
    if primitive.name == "custom_jvp_call":
        return any(has_any(inner, "while") for inner in jaxprs_in_params(params))
    return primitive.name == "name" and params["name"] == _ROOT


@final
class _LeanChord(optimistix.AbstractRootFinder):
    """Runs diffrax's chord method with its Jacobian read from the options, not from its state.

    The Jacobian closes over the field's weights. In the state of a loop under `vmap`, each sample
    would have a copy of them, and keeping the root would keep those too.
    """

    finder: diffrax.VeryChord

    rtol = property(lambda self: self.finder.rtol)  # pyright: ignore
    atol = property(lambda self: self.finder.atol)  # pyright: ignore
    norm = property(lambda self: self.finder.norm)  # pyright: ignore

    def init(self, fn: Any, y: Any, args: Any, options: Any, *rest: Any, **keys: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return _without_jacobian(self.finder.init(fn, y, args, options, *rest, **keys), options)

    def step(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
        y, state, aux = self.finder.step(fn, y, args, options, _with_jacobian(state, options), tags)
        return y, _without_jacobian(state, options), aux

    def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
        return self.finder.terminate(fn, y, args, options, _with_jacobian(state, options), tags)

    def postprocess(self, *args: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.finder.postprocess(*args)


def _without_jacobian(state: Any, options: dict[str, Any]) -> Any:
    """Return the chord method's state without its Jacobian, if the options hold that."""
    return dataclasses.replace(state, linear_state=None) if "init_state" in options else state


def _with_jacobian(state: Any, options: dict[str, Any]) -> Any:
    """Return the chord method's state with the Jacobian that `_without_jacobian` took out."""
    return dataclasses.replace(state, linear_state=options.get("init_state", state).linear_state)


def with_lean_roots(solver: Any) -> Any:
    """Return `solver` with `_LeanChord` around each of its `VeryChord` root finders."""

    def is_chord(node: Any) -> bool:
        return type(node) is diffrax.VeryChord

    return jax.tree.map(lambda x: _LeanChord(x) if is_chord(x) else x, solver, is_leaf=is_chord)  # pyright: ignore[reportCallIssue]
