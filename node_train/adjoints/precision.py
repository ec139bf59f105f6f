"""Keeps TF32 out of adaptive and implicit solves unless it is asked for.

Its rounding looks like solver error to a step size controller, which then takes many more steps.
It is also above the tolerance of a Newton iteration, which then never converges.
"""

import contextlib

import diffrax

from ..backend.gpu.products import full_precision_matmuls


def full_precision(
    solver: diffrax.AbstractSolver, is_adaptive: bool
) -> contextlib.AbstractContextManager:
    """Return a context in which matrix products use all of float32, if the solve needs that."""
    is_sensitive = is_adaptive or isinstance(solver, diffrax.AbstractImplicitSolver)
    return full_precision_matmuls() if is_sensitive else contextlib.nullcontext()
