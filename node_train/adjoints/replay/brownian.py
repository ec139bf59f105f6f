"""Halves the cost of Brownian trees, which diffrax descends for both ends of every step.

A step starts where the last one ended, so it can inherit the tree's *level*: its value there.
"""

import operator

import diffrax
import jax
from jaxtyping import Array, PyTree

from ...backend import diffrax_internals


def levels(terms: PyTree, t: Array) -> PyTree:
    """Return each term's Brownian tree's value at `t`, or None for a term that has no tree."""
    if type(terms) is diffrax.MultiTerm:
        return tuple(levels(part, t) for part in terms.terms)
    control = getattr(diffrax_internals.unwrapped(terms), "control", None)
    if type(control) is not diffrax.VirtualBrownianTree:
        return None
    return control.evaluate(t * diffrax_internals.direction(terms).astype(t.dtype))


def increment(terms: PyTree, t0: Array, t1: Array, start: PyTree, end: PyTree) -> PyTree:
    """Return `terms.contr(t0, t1)`, given the levels at those times."""
    if type(terms) is diffrax.MultiTerm:
        parts = zip(terms.terms, start, end, strict=True)
        return tuple(increment(part, t0, t1, *both) for part, *both in parts)
    return terms.contr(t0, t1) if end is None else jax.tree.map(operator.sub, end, start)
