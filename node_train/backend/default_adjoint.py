"""Puts an adjoint in the place of diffrax's default, while one thread traces one function.

`diffeqsolve` is jitted, and so is much code around it. The choice therefore lives in a context that
is part of the key of JAX's caches, or every trace would get the first one's adjoint. Outside that
context, the two functions that are replaced here do exactly what the originals do.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, final

import diffrax
import equinox as eqx
import equinox._ad
import jax

from . import meshes

_context = jax.make_user_context(None)
_stock_loop = diffrax.RecursiveCheckpointAdjoint.loop
_stock_check = equinox._ad._check_closure_convert_input


@final
class _Outermost(diffrax.AbstractAdjoint):
    """Solves with `adjoint`, and leaves diffrax's default alone for solves nested inside.

    Such a solve may be in the vector field, or in an adjoint that wraps the default.
    """

    adjoint: diffrax.AbstractAdjoint

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        with _context(_INSIDE_SOLVE), meshes.around_solve():
            return self.adjoint.loop(**keywords)


@dataclasses.dataclass(frozen=True, eq=False)
class _Key:
    """Holds an adjoint by identity, since not every adjoint can be hashed."""

    adjoint: _Outermost | None


_INSIDE_SOLVE = _Key(None)


def planned_adjoint() -> diffrax.AbstractAdjoint | None:
    """Return the adjoint of the planned step that is being traced, if there is one."""
    return _context.value and _context.value.adjoint


@functools.wraps(_stock_loop)
def _loop(self: Any, **keywords: Any) -> Any:
    # `jit` rebuilds the adjoint, so the default cannot be told from one that equals it.
    is_default = type(self) is diffrax.RecursiveCheckpointAdjoint and self.checkpoints is None
    planned = planned_adjoint() if is_default else None
    return _stock_loop(self, **keywords) if planned is None else planned.loop(**keywords)


def _check_closure(closure: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run Equinox's check of a closure's inputs, except in a planned step's `shard_map`.

    There the check would reject a type only because it names the mesh.
    """
    if _context.value and jax.sharding.get_abstract_mesh().manual_axes:
        return eqx.filter((args, kwargs), eqx.is_array)
    return _stock_check(closure, args, kwargs)


def with_adjoint(function: Callable, adjoint: diffrax.AbstractAdjoint) -> Callable:
    """Return `function` with `adjoint` as the default of its solves and its `adjoint` parameter."""

    def call(*args: Any, **kwargs: Any) -> Any:
        diffrax.RecursiveCheckpointAdjoint.loop = _loop  # pyright: ignore[reportAttributeAccessIssue]
        equinox._ad._check_closure_convert_input = _check_closure  # pyright: ignore[reportAttributeAccessIssue]
        outermost = _Outermost(adjoint)
        with _context(_Key(outermost)):
            return with_adjoint_argument(function, outermost)(*args, **kwargs)

    return call


def with_adjoint_argument(function: Callable, adjoint: diffrax.AbstractAdjoint) -> Callable:
    """Return `function`, given `adjoint` if its parameter of that name has no value or is None."""
    signature = inspect.signature(function)
    if (parameter := signature.parameters.get("adjoint")) is None:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind_partial(*args, **kwargs)
        value = bound.arguments.get("adjoint", parameter.default)
        if value is None or value is parameter.empty:
            bound.arguments["adjoint"] = adjoint
        return function(*bound.args, **bound.kwargs)

    return call
