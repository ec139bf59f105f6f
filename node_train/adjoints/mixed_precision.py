"""Computes a field's matrix products and convolutions in bfloat16, and the rest as written."""

import functools
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..backend.jaxprs import rewritten


def _in_bfloat16(primitive: Any, left: Array, right: Array, **params: Any) -> Array:
    like = jax.eval_shape(functools.partial(primitive.bind, **params), left, right)
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return primitive.bind(left, right, **params)
    # The result is rounded too, since that is what the backward pass stores.
    params |= {"precision": None, "preferred_element_type": jnp.dtype(jnp.bfloat16)}
    operands = (jnp.asarray(x, jnp.bfloat16) for x in (left, right))
    return primitive.bind(*operands, **params).astype(like.dtype)


_RULES = {
    primitive: functools.partial(_in_bfloat16, primitive)
    for primitive in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)
}


@final
class MixedPrecisionField(eqx.Module):
    """Calls a field with its products in bfloat16."""

    field: Callable

    def __call__(self, *args: PyTree) -> PyTree:
        return rewritten(self.field, _RULES)(*args)

    def __getattr__(self, name: str) -> Any:
        # Solvers ask a field for such things as its sparsity.
        return getattr(object.__getattribute__(self, "field"), name)


def mixed_precision(field: Callable) -> MixedPrecisionField:
    """Return `field` with its matrix products and convolutions computed in bfloat16.

    The state, the weights and their gradients keep their dtypes, and so do all other operations.
    On a GPU that takes less memory for activations. A product is then good to about three digits,
    so use fixed steps. Products inside the field's own loops, branches, checkpoints and functions
    with custom derivatives are left as they are.

    Args:
        field: Any vector field `(t, y, args)`.
    """
    return MixedPrecisionField(field)
