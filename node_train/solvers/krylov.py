"""Linear and nonlinear solves that use only Jacobian-vector products."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, Bool

from ..backend.gpu.products import full_precision_matmuls
from .stages import Vector

Map = Callable[[Vector], Vector]
Flag = Bool[Array, ""]

# Newton stops at this share of the error that the step size controller allows.
_NEWTON_TOLERANCE = 0.03
# Newton's next iteration corrects what its linear solve leaves, so that solve can be loose.
_FORCING = 0.03


@final
class NewtonGMRES(eqx.Module):
    """Inexact Newton iteration. diffrax fills in the first three fields from the controller."""

    rtol: float
    atol: float
    norm: Callable
    restart: int | None
    max_restarts: int
    max_backward_restarts: int

    def find_root(
        self,
        residual: Map,
        guess: Vector,
        precondition: Map | None,
        y: Vector,
        h: Array,
        steps: ArrayLike,
    ) -> tuple[Vector, Flag]:
        """A slope at which `residual` vanishes, as accurately as a step `h` from `y` needs."""
        rtol = jnp.maximum(self.rtol, 100 * jnp.finfo(y.dtype).eps)
        scale = jnp.maximum(self.atol + rtol * jnp.abs(y), jnp.finfo(y.dtype).tiny ** 0.25)
        scale = scale.astype(y.dtype)
        # In units of the tolerance, small components count for as much as large ones.
        scaled = precondition and (lambda v: precondition(v * scale) / scale)

        def size(v: Vector) -> Array:
            return jnp.abs(h) * jnp.sqrt(jnp.mean(v**2))

        def iterate(carry: tuple) -> tuple:
            k, previous, _, _, count = carry
            value, jvp = jax.linearize(residual, k)
            value = value / scale
            settled = size(value) < _NEWTON_TOLERANCE
            update, solved = self._linear_solve(
                lambda v: jvp(v * scale) / scale,
                jnp.where(settled, 0, value),
                scaled,
                _FORCING,
                self.max_restarts,
            )
            # Stiffness magnifies rounding in the residual, so a small update also counts. At a
            # contraction rate below 1/2, the error that remains is below 2 * rate * update.
            moved = size(update)
            remaining = moved * jnp.where(count == 0, 1, jnp.minimum(1, 2 * moved / previous))
            converged = solved & (remaining < _NEWTON_TOLERANCE)
            hopeless = ~solved | ~(moved < 2 * previous)
            return k - update * scale, moved, converged, hopeless, count + 1

        start = (guess, jnp.array(jnp.inf, y.dtype), jnp.array(False), jnp.array(False), 0)
        root, _, converged, _, _ = jax.lax.while_loop(
            lambda carry: ~carry[2] & ~carry[3] & jnp.less(carry[4], steps), iterate, start
        )
        return root, converged

    def attach_derivative(self, residual: Map, root: Vector, precondition: Map | None) -> Vector:
        """`root`, with its derivative by the implicit function theorem, or NaN if that fails."""
        tolerance = jnp.clip(0.1 * self.rtol, jnp.finfo(root.dtype).eps, 1e-4)
        tolerance = jax.lax.stop_gradient(tolerance)

        def solve(matvec: Map, vector: Vector, inverse: Map | None) -> Vector:
            x, solved = self._linear_solve(
                matvec, vector, inverse, tolerance, self.max_backward_restarts
            )
            return jnp.where(solved, x, jnp.nan)

        def solve_transposed(vecmat: Map, vector: Vector) -> Vector:
            if precondition is None:
                return solve(vecmat, vector, None)
            transposed = jax.linear_transpose(precondition, vector)
            return solve(vecmat, vector, lambda v: transposed(v)[0])

        def tangent_solve(jvp: Map, vector: Vector) -> Vector:
            return jax.lax.custom_linear_solve(
                jvp, vector, lambda matvec, v: solve(matvec, v, precondition), solve_transposed
            )

        return jax.lax.custom_root(residual, root, lambda _, found: found, tangent_solve)

    # A derivative's solve is traced when it is differentiated, after the step has returned.
    @full_precision_matmuls()
    def _linear_solve(
        self, matvec: Map, vector: Vector, inverse: Map | None, tolerance: ArrayLike, restarts: int
    ) -> tuple[Vector, Flag]:
        """Restarted GMRES, to a residual of `tolerance` relative to `vector`.

        lineax runs each cycle. Its own stopping rule is elementwise and needs a second cycle to
        confirm the first, so the restarts are done here.
        """
        restart = self.restart or (20 if inverse is None else 3)
        # lineax spends its first step on the initial residual, so two steps are one cycle.
        cycle = lx.GMRES(rtol=0, atol=0, max_steps=2, restart=restart)
        # On the right, a poor preconditioner costs time but cannot hide a residual.
        right = inverse or (lambda v: v)
        operator = lx.FunctionLinearOperator(
            lambda v: matvec(right(v)), jax.ShapeDtypeStruct(vector.shape, vector.dtype)
        )
        # Cotangents can be so small that their squares underflow.
        magnitude = jnp.max(jnp.abs(vector))
        vector = vector / jnp.where(magnitude == 0, 1, magnitude)
        target = tolerance * jnp.linalg.norm(vector)

        def iterate(carry: tuple) -> tuple:
            x, left, length, count = carry
            # lineax takes a right-hand side shorter than machine epsilon for zero.
            direction, _, _ = cycle.compute(operator, left / length, {})
            update = length * right(direction)
            # Updated, not recomputed from x: that would stall at epsilon times the stiffness.
            left = left - matvec(update)
            return x + update, left, jnp.linalg.norm(left), count + 1

        start = (jnp.zeros_like(vector), vector, jnp.linalg.norm(vector))
        if inverse is not None:
            start = _refine(matvec, inverse, start, target)
        x, _, length, _ = jax.lax.while_loop(
            lambda carry: (carry[2] > target) & (carry[3] < restarts), iterate, (*start, 0)
        )
        return x * magnitude, length <= target


def _refine(matvec: Map, inverse: Map, start: tuple, target: Array) -> tuple:
    """Apply the preconditioner alone while that pays: a good one leaves nothing for GMRES."""

    def iterate(carry: tuple) -> tuple:
        x, left, length, _ = carry
        update = inverse(left)
        new_left = left - matvec(update)
        new_length = jnp.linalg.norm(new_left)
        better = new_length < length
        return (
            jnp.where(better, x + update, x),
            jnp.where(better, new_left, left),
            jnp.where(better, new_length, length),
            new_length < length / 4,
        )

    return jax.lax.while_loop(
        lambda carry: (carry[2] > target) & carry[3], iterate, (*start, jnp.array(True))
    )[:3]
