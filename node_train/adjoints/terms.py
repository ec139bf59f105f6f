"""Reaches the vector fields inside diffrax's terms."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
from jaxtyping import PyTree


def with_fields_wrapped(terms: PyTree, wrap: Callable[[Callable], Callable]) -> PyTree:
    """Return `terms`, with `wrap(field)` as the field of each `ODETerm` and `ControlTerm`."""

    def has_field(node: Any) -> bool:
        return type(node) in (diffrax.ODETerm, diffrax.ControlTerm)

    def wrapped(node: Any) -> Any:
        if not has_field(node):
            return node
        return eqx.tree_at(lambda term: term.vector_field, node, replace_fn=wrap)

    return jax.tree.map(wrapped, terms, is_leaf=has_field)
