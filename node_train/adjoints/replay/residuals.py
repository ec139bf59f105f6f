"""Splits a vector-Jacobian product into the residuals to store and the pullback that uses them."""

from collections.abc import Callable

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Var
from jaxtyping import Array, PyTree

from ...backend.jaxprs import unclosed


class Activations:
    """Records the residuals of a function that depend on its input, and rebuilds its pullback.

    `linearise(point)` returns a value and a pullback, as `jax.vjp` does.
    """

    def __init__(self, linearise: Callable, example: PyTree) -> None:
        # One trace serves every use. Another might find other residuals, as JAX merges equal ones.
        self._closed, shapes = jax.make_jaxpr(linearise, return_shape=True)(example)
        self._structure = jax.tree.structure(shapes)
        self._example = example
        # Residuals that do not depend on the point, such as weights, are not worth a copy a stage.
        jaxpr = unclosed(self._closed)
        residuals = jax.tree.leaves(shapes[1])
        varying = set(jaxpr.invars[len(jaxpr.invars) - len(jax.tree.leaves(example)) :])
        for equation in jaxpr.eqns:
            if any(isinstance(v, Var) and v in varying for v in equation.invars):
                varying.update(equation.outvars)
        outputs = jaxpr.outvars[len(jaxpr.outvars) - len(residuals) :]
        # The shapes of the residuals that are stored, and None for the others.
        self.like = [
            x if isinstance(v, Var) and v in varying else None
            for x, v in zip(residuals, outputs, strict=True)
        ]

    def _linearise(self, point: PyTree) -> tuple[PyTree, Callable]:
        results = jax.core.eval_jaxpr(
            self._closed.jaxpr, self._closed.consts, *jax.tree.leaves(point)
        )
        return self._structure.unflatten(map(jnp.asarray, results))

    def record(self, point: PyTree) -> tuple[PyTree, list[Array | None]]:
        """Return the function's value at `point`, and the residuals to store."""
        value, pull = self._linearise(point)
        leaves = zip(jax.tree.leaves(pull), self.like, strict=True)
        return value, [None if like is None else leaf for leaf, like in leaves]

    def pullback(self, activations: list[Array | None]) -> Callable:
        """Return the pullback at the point at which `record` gave `activations`."""
        # Only this linearisation's constant residuals are used; the compiler drops the rest.
        leaves, structure = jax.tree.flatten(self._linearise(self._example)[1])
        merged = [x if kept is None else kept for x, kept in zip(leaves, activations, strict=True)]
        return structure.unflatten(merged)
