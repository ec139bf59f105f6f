"""What the two Runge-Kutta solvers share: access to the field, and the slope between steps."""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..backend.gpu.products import full_precision_matmuls

Vector = Float[Array, " size"]
State = PyTree[Array]
StepResult = tuple[State, State, dict[str, State], State, diffrax.RESULTS]


def _is_ode(node: Any) -> bool:
    return isinstance(node, diffrax.ODETerm)


def field_of(terms: PyTree) -> Any:
    """The user's vector field, from under the wrapper in which diffrax reverses time."""
    (term,) = filter(_is_ode, jax.tree.leaves(terms, is_leaf=_is_ode))
    return term.vector_field


def with_field(terms: PyTree, field: Callable) -> PyTree:
    """`terms` with another vector field, and the same direction of time."""
    return jax.tree.map(
        lambda node: diffrax.ODETerm(field) if _is_ode(node) else node, terms, is_leaf=_is_ode
    )


def flatten(state: State) -> Vector:
    return ravel_pytree(state)[0]


def stage_time(t0: ArrayLike, t1: ArrayLike, fraction: ArrayLike) -> Array:
    # Rounding must not carry the last stage past a jump at t1.
    t0, t1 = jnp.asarray(t0), jnp.asarray(t1)
    return jnp.where(fraction == 1, t1, t0 + jnp.asarray(fraction, t0.dtype) * (t1 - t0))


class AbstractStiffSolver(diffrax.AbstractAdaptiveSolver):
    """A solver whose state is the slope at the end of the last step.

    That slope comes from the last stage's implicit equation. Evaluating the field afresh would
    multiply the small errors in the solution by the stiffness.
    """

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar[Callable] = diffrax.ThirdOrderHermitePolynomialInterpolation

    def func(self, terms: PyTree, t0: ArrayLike, y0: State, args: Any) -> State:
        slope = terms.vf(t0, y0, args)
        return jax.tree.map(lambda f, y: jnp.asarray(f, y.dtype), slope, y0)

    def init(self, terms: PyTree, t0: ArrayLike, t1: ArrayLike, y0: State, args: Any) -> State:
        for leaf in jax.tree.leaves(y0):
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise TypeError(
                    f"{type(self).__name__} needs a real state, but got {leaf.dtype}. "
                    "Store real and imaginary parts as separate channels."
                )
        # diffrax calls this before the adjoint, which sets the precision of the steps.
        with full_precision_matmuls():
            return self.func(terms, t0, y0, args)

    def _first_slope(
        self, terms: PyTree, t0: ArrayLike, y0: State, args: Any, carried: State, jumped: ArrayLike
    ) -> Vector:
        fresh = jax.lax.cond(jumped, lambda: self.func(terms, t0, y0, args), lambda: carried)
        return flatten(fresh)
