"""Keeps TF32 out of adaptive and implicit solves unless it is asked for.

Its rounding looks like solver error to a step size controller, which then takes many more steps.
It is also above the tolerance of a Newton iteration, which then never converges.
"""

import contextlib

import diffrax
import jax


def full_precision(
    solver: diffrax.AbstractSolver, is_adaptive: bool
) -> contextlib.AbstractContextManager:
    """Matrix products that are traced inside this use all of float32, if the solve needs that."""
    is_chosen = jax.config.jax_default_matmul_precision is not None  # pyright: ignore[reportAttributeAccessIssue]
    if is_chosen or not (is_adaptive or isinstance(solver, diffrax.AbstractImplicitSolver)):
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")
