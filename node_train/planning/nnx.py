"""Carries what a step changes in Flax NNX objects back to the caller's, as `nnx.jit` does.

Flax is never imported here: arguments can hold its objects only if the user has imported it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jaxtyping import PyTree

_TAG = "node_train"


def _is_object(node: Any) -> bool:
    nnx = sys.modules["flax.nnx"]
    return isinstance(node, nnx.Object | nnx.Variable)


def has_objects(args: tuple) -> bool:
    return "flax.nnx" in sys.modules and any(map(_is_object, jax.tree.leaves(args, _is_object)))


@contextlib.contextmanager
def as_pytrees(args: tuple) -> Iterator[tuple]:
    """Yield the arguments with each object as plain data. The rest of this module acts inside."""
    nnx = sys.modules["flax.nnx"]
    with nnx.update_context(_TAG):
        yield nnx.to_tree(args, ctxtag=_TAG)


def call_on_pytrees(step: Callable, args: tuple) -> PyTree:
    """Call `step` on the objects that `args` stand for, and return them beside its result."""
    nnx = sys.modules["flax.nnx"]
    args = nnx.from_tree(args, ctxtag=_TAG, is_inner=True)
    result = step(*args)
    objects = list(filter(_is_object, jax.tree.leaves(args, _is_object)))
    return nnx.to_tree((objects, result), ctxtag=_TAG)


def update_objects(returned: PyTree) -> PyTree:
    """Update the caller's objects from what `call_on_pytrees` gave, and return the result."""
    return sys.modules["flax.nnx"].from_tree(returned, ctxtag=_TAG, is_inner=False)[1]
