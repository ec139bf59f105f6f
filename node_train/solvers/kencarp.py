"""An implicit-explicit method for fields that can invert their own stiff term."""

from typing import Any, final

import diffrax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import ArrayLike, PyTree

from .stages import (
    AbstractStiffSolver,
    State,
    StepResult,
    Vector,
    field_of,
    flatten,
    stage_time,
    with_field,
)

_EXPLICIT, _IMPLICIT = diffrax.KenCarp4.tableau.tableaus
_GAMMA = float(np.asarray(_IMPLICIT.a_diagonal)[-1])


def _combine(weights: np.ndarray, increments: list[Vector]) -> Vector:
    terms = [float(weight) * k for weight, k in zip(weights, increments, strict=True)]
    return sum(terms[1:], terms[0])


@final
class SplitKenCarp(AbstractStiffSolver):
    """Kennedy and Carpenter's fourth-order method for `field(t, y, args) = L y + g(t, y, args)`.

    `L` is a stiff linear map and `g` is not stiff. The field provides two methods:

    - `nonstiff(t, y, args)` returns `g`.
    - `resolvent(h, y)` returns the exact solution `z` of `z - h L z = y`.

    Nothing is iterated, so a stage costs one call of each, and gradients are plain autodiff.
    """

    def order(self, terms: PyTree) -> int:
        return 4

    def init(self, terms: PyTree, t0: ArrayLike, t1: ArrayLike, y0: State, args: Any) -> State:
        field = field_of(terms)
        if not (hasattr(field, "nonstiff") and hasattr(field, "resolvent")):
            raise TypeError(
                "SplitKenCarp needs a field with the methods nonstiff(t, y, args) and "
                f"resolvent(h, y), but got a {type(field).__name__} without them. Add them, or "
                "use KrylovKvaerno, which takes any field."
            )
        return super().init(terms, t0, t1, y0, args)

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
        field = field_of(terms)
        nonstiff = with_field(terms, field.nonstiff)
        y, unflatten = ravel_pytree(y0)
        h = jnp.asarray(terms.contr(t0, t1), y.dtype)

        explicit = [h * flatten(self.func(nonstiff, t0, y0, args))]
        implicit = [h * flatten(self.func(terms, t0, y0, args)) - explicit[0]]
        for fraction, a_explicit, a_implicit in zip(
            _EXPLICIT.c, _EXPLICIT.a_lower, _IMPLICIT.a_lower, strict=True
        ):
            base = y + _combine(a_explicit, explicit) + _combine(a_implicit, implicit)
            z = flatten(field.resolvent(h * _GAMMA, unflatten(base))).astype(y.dtype)
            t = stage_time(t0, t1, fraction)
            implicit.append((z - base) / _GAMMA)
            explicit.append(h * flatten(self.func(nonstiff, t, unflatten(z), args)))

        increments = [a + b for a, b in zip(explicit, implicit, strict=True)]
        y1 = unflatten(y + _combine(_IMPLICIT.b_sol, increments))
        error = unflatten(_combine(_IMPLICIT.b_error, increments))
        first = self._first_slope(terms, t0, y0, args, solver_state, made_jump)
        dense = {"y0": y0, "y1": y1, "k0": unflatten(h * first), "k1": unflatten(increments[-1])}
        # Under vmap, members that have finished take steps of length zero.
        last = increments[-1] / jnp.where(h == 0, 1, h)
        return y1, error, dense, unflatten(last), diffrax.RESULTS.successful
