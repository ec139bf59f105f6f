"""Keeps a GPU from rounding the operands of float32 matrix products to TF32."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def full_precision_matmuls() -> Iterator[None]:
    """Trace matrix products with all of float32, unless the user has chosen a precision."""
    chosen = jax.config.jax_default_matmul_precision  # pyright: ignore[reportAttributeAccessIssue]
    with jax.default_matmul_precision(chosen or "highest"):
        yield
