"""Splits a vector-Jacobian product into the activations to store and the means to use them."""

from collections.abc import Callable

import jax
from jax.extend.core import Var
from jaxtyping import Array, PyTree


class Activations:
    """`fn(params, t, y)`, differentiated in `params` and `y` from stored activations."""

    def __init__(self, fn: Callable, params: PyTree, t: Array, y: PyTree) -> None:
        self._linearise = lambda t, y: jax.vjp(lambda params, y: fn(params, t, y), params, y)
        self._example = (t, y)
        # Residuals that depend on neither t nor y, such as weights, are not worth a copy a stage.
        jaxpr = jax.make_jaxpr(lambda t, y: jax.tree.leaves(self._linearise(t, y)[1]))(t, y).jaxpr
        varying = set(jaxpr.invars[len(jaxpr.invars) - len(jax.tree.leaves((t, y))) :])
        for equation in jaxpr.eqns:
            if any(isinstance(v, Var) and v in varying for v in equation.invars):
                varying.update(equation.outvars)
        self._stored = [isinstance(v, Var) and v in varying for v in jaxpr.outvars]

    def record(self, t: Array, y: PyTree) -> tuple[PyTree, list[Array | None]]:
        value, pull = self._linearise(t, y)
        leaves = zip(jax.tree.leaves(pull), self._stored, strict=True)
        return value, [leaf if stored else None for leaf, stored in leaves]

    def pull(self, activations: list[Array | None], cotangent: PyTree) -> tuple[PyTree, PyTree]:
        # Only this linearisation's constant residuals are used; the compiler drops the rest.
        leaves, structure = jax.tree.flatten(self._linearise(*self._example)[1])
        merged = [x if kept is None else kept for x, kept in zip(leaves, activations, strict=True)]
        return structure.unflatten(merged)(cotangent)
