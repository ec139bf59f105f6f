"""Puts an adjoint in the place of diffrax's default, while one thread traces one function.

`diffeqsolve` is jitted, and so is much code around it. The choice therefore lives in a context that
is part of the key of JAX's caches, or every trace would get the first one's adjoint.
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
    """Inside it, as in the field or in an adjoint that wraps the default, diffrax is as usual."""

    adjoint: diffrax.AbstractAdjoint

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        with _context(None), meshes.around_solve():
            return self.adjoint.loop(**keywords)


@dataclasses.dataclass(frozen=True, eq=False)
class _Key:
    """Not every adjoint can be hashed."""

    adjoint: _Outermost


def planned_adjoint() -> diffrax.AbstractAdjoint | None:
    """That of the step which is being traced, if there is one."""
    return _context.value and _context.value.adjoint


@functools.wraps(_stock_loop)
def _loop(self: Any, **keywords: Any) -> Any:
    # `jit` rebuilds the adjoint, so the default cannot be told from one that equals it.
    is_default = type(self) is diffrax.RecursiveCheckpointAdjoint and self.checkpoints is None
    planned = planned_adjoint() if is_default else None
    return _stock_loop(self, **keywords) if planned is None else planned.loop(**keywords)


def _check_closure(closure: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Inside `shard_map`, Equinox's loops take a type that names the mesh for another one."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return eqx.filter((args, kwargs), eqx.is_array)
    return _stock_check(closure, args, kwargs)


def with_adjoint(
    function: Callable, adjoint: diffrax.AbstractAdjoint, *, through_kwargs: bool = True
) -> Callable:
    """`function`, whose solves default to `adjoint`. It also gets that as a keyword, if it can."""
    signature = inspect.signature(function)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    is_named = "adjoint" in signature.parameters
    may_take = is_named or (through_kwargs and inspect.Parameter.VAR_KEYWORD in kinds)

    def call(*args: Any, **kwargs: Any) -> Any:
        diffrax.RecursiveCheckpointAdjoint.loop = _loop  # pyright: ignore[reportAttributeAccessIssue]
        equinox._ad._check_closure_convert_input = _check_closure  # pyright: ignore[reportAttributeAccessIssue]
        with _context(key := _Key(_Outermost(adjoint))):
            if may_take and "adjoint" not in signature.bind_partial(*args, **kwargs).arguments:
                try:
                    return function(*args, **kwargs, adjoint=key.adjoint)
                except TypeError as error:
                    # A wrapper may pass its keywords on to a function that takes no adjoint.
                    if is_named or "keyword argument 'adjoint'" not in str(error):
                        raise
            return function(*args, **kwargs)

    return call
