"""Keeps TF32 out of adaptive solves unless it is asked for.

Its rounding looks like solver error to a step size controller, which then takes many more steps.
"""

import contextlib

import jax


def full_precision(is_adaptive: bool) -> contextlib.AbstractContextManager:
    """Matrix products that are traced inside this use all of float32."""
    is_chosen = jax.config.jax_default_matmul_precision is not None  # pyright: ignore[reportAttributeAccessIssue]
    if is_chosen or not is_adaptive:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")
