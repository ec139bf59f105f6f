"""Splits a vector-Jacobian product into the activations to store and the means to use them."""

from collections.abc import Callable

import jax
from jax.extend.core import Var
from jaxtyping import Array, PyTree


class Activations:
    """Differentiates from stored activations. `linearise(point)` gives what `jax.vjp` does."""

    def __init__(self, linearise: Callable, example: PyTree) -> None:
        self._linearise, self._example = linearise, example
        # Residuals that do not depend on the point, such as weights, are not worth a copy a stage.
        jaxpr = jax.make_jaxpr(lambda point: jax.tree.leaves(linearise(point)[1]))(example).jaxpr
        varying = set(jaxpr.invars[len(jaxpr.invars) - len(jax.tree.leaves(example)) :])
        for equation in jaxpr.eqns:
            if any(isinstance(v, Var) and v in varying for v in equation.invars):
                varying.update(equation.outvars)
        self._stored = [isinstance(v, Var) and v in varying for v in jaxpr.outvars]

    def record(self, point: PyTree) -> tuple[PyTree, list[Array | None]]:
        value, pull = self._linearise(point)
        leaves = zip(jax.tree.leaves(pull), self._stored, strict=True)
        return value, [leaf if stored else None for leaf, stored in leaves]

    def pull(self, activations: list[Array | None], cotangent: PyTree) -> tuple[PyTree, PyTree]:
        # Only this linearisation's constant residuals are used; the compiler drops the rest.
        leaves, structure = jax.tree.flatten(self._linearise(self._example)[1])
        merged = [x if kept is None else kept for x, kept in zip(leaves, activations, strict=True)]
        return structure.unflatten(merged)(cotangent)
