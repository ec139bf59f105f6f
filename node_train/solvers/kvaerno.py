"""Kvaerno's third-order method with matrix-free stages."""

from functools import partial
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PyTree

from ..backend.gpu.products import full_precision_matmuls
from ..backend.roots import named_root
from .krylov import NewtonGMRES
from .stages import AbstractStiffSolver, State, StepResult, Vector, field_of, flatten, stage_time

_TABLEAU: Any = diffrax.Kvaerno3.tableau
_GAMMA = float(_TABLEAU.a_diagonal[-1])
_STAGES = len(_TABLEAU.b_sol)


def _padded(rows: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.stack([np.pad(row, (0, _STAGES - len(row))) for row in rows])


def _combine(weights: ArrayLike, slopes: Array) -> Vector:
    # Not a matrix product, which a GPU would round to TF32.
    return jnp.sum(jnp.asarray(weights, slopes.dtype)[:, None] * slopes, axis=0)


def _frozen(tree: PyTree) -> PyTree:
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest)


@final
class KrylovKvaerno(AbstractStiffSolver, diffrax.AbstractImplicitSolver):
    """`diffrax.Kvaerno3` in memory linear in the state, for any stiff field.

    Stages and their derivatives are solved by Newton-GMRES. A stage that does not converge
    rejects the step. A derivative that does not converge is NaN.

    If the field has a method `resolvent(h, y)`, linear in `y` and close to `(I - h J)^-1 y` for
    its Jacobian `J`, it is used as the preconditioner.

    Args:
        rtol: Relative tolerance of the stages. By default, that of the step size controller.
        atol: Absolute tolerance of the stages. Give both tolerances or neither.
        restart: Krylov vectors per GMRES cycle. By default 20, or 3 with a preconditioner.
        max_restarts: Cycles after which a forward linear solve rejects the step.
        max_backward_restarts: Cycles after which a derivative's linear solve gives NaN.
    """

    root_finder: NewtonGMRES  # pyright: ignore[reportIncompatibleVariableOverride]
    root_find_max_steps: int  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        restart: int | None = None,
        max_restarts: int = 10,
        max_backward_restarts: int = 500,
    ) -> None:
        limits: dict[str, Any] = {
            "restart": restart,
            "max_restarts": max_restarts,
            "max_backward_restarts": max_backward_restarts,
        }
        for name, value in limits.items():
            if not (isinstance(value, int) and value >= 1) and (name, value) != ("restart", None):
                raise ValueError(f"{name} must be a positive integer, but got {value!r}.")
        if rtol is None and atol is None:
            finder: Any = diffrax.with_stepsize_controller_tols(NewtonGMRES)(**limits)  # pyright: ignore[reportArgumentType]
        elif rtol is None or atol is None or min(rtol, atol) < 0:
            raise ValueError(
                f"Got rtol={rtol} and atol={atol}. Give both, not negative, or leave both out "
                "to use the step size controller's."
            )
        else:
            finder = NewtonGMRES(rtol, atol, optx.rms_norm, **limits)
        self.root_finder = finder  # pyright: ignore[reportIncompatibleVariableOverride]
        self.root_find_max_steps = 10  # pyright: ignore[reportIncompatibleVariableOverride]

    def order(self, terms: PyTree) -> int:
        return 3

    # TF32's rounding is above the tolerance of the Newton iteration, whatever the adjoint.
    @full_precision_matmuls()
    def step(
        self,
        terms: PyTree,
        t0: ArrayLike,
        t1: ArrayLike,
        y0: State,
        args: Any,
        solver_state: State,
        made_jump: ArrayLike,
    ) -> StepResult:
        y, unflatten = ravel_pytree(y0)
        h = jnp.asarray(terms.contr(t0, t1), y.dtype)

        def residual(
            terms: PyTree, args: Any, t: Array, h: Array, base: Vector, k: Vector
        ) -> Vector:
            return k - flatten(self.func(terms, t, unflatten(base + h * _GAMMA * k), args))

        def precondition(v: Vector) -> Vector:
            field, step = _frozen((field_of(terms), h))
            return flatten(field.resolvent(step * _GAMMA, unflatten(v))).astype(y.dtype)

        inverse = precondition if hasattr(field_of(terms), "resolvent") else None

        def stage(carry: tuple[Array, Array], row: tuple) -> tuple[tuple[Array, Array], None]:
            slopes, ok = carry
            index, fraction, weights, predictor = row
            t = stage_time(t0, t1, fraction)
            base = y + h * _combine(weights, slopes)
            k, converged = self.root_finder.find_root(
                partial(residual, *_frozen((terms, args, t, h, base))),
                _frozen(_combine(predictor, slopes)),
                inverse,
                _frozen(y),
                _frozen(h),
                jnp.where(ok, self.root_find_max_steps, 0),
            )
            k, converged = named_root((k, converged))
            # Rejected steps are differentiated too, with zero cotangents. Moving a failed stage
            # back to y0 keeps that from being zero times infinity.
            base, k = jnp.where(converged, base, y), jnp.where(converged, _frozen(k), 0)
            k = self.root_finder.attach_derivative(
                partial(residual, terms, args, t, h, base), k, inverse
            )
            return (slopes.at[index].set(k), converged), None

        first = self._first_slope(terms, t0, y0, args, solver_state, made_jump)
        slopes = jnp.zeros((_STAGES, y.size), y.dtype).at[0].set(first)
        rows = (
            np.arange(1, _STAGES),
            # A copy: JAX remembers a NumPy array's precision even after x64 is switched.
            _TABLEAU.c.copy(),
            _padded(_TABLEAU.a_lower),
            _padded(_TABLEAU.a_predictor),
        )
        (slopes, ok), _ = jax.lax.scan(stage, (slopes, jnp.array(True)), rows)

        y1 = unflatten(y + h * _combine(_TABLEAU.b_sol, slopes))
        error = jnp.where(ok, h * _combine(_TABLEAU.b_error, slopes), jnp.inf)
        dense = {"y0": y0, "y1": y1, "k0": unflatten(h * first), "k1": unflatten(h * slopes[-1])}
        # diffrax reports this only if the controller keeps the step, as a fixed step size does.
        diverged: Any = diffrax.RESULTS.nonlinear_divergence
        result = diffrax.RESULTS.where(ok, diffrax.RESULTS.successful, diverged)
        return y1, unflatten(error), dense, unflatten(slopes[-1]), result
