"""A field's value together with the trace of its Jacobian, which a flow integrates."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..zoo.mlp import MlpField

Point = Float[Array, " size"]
Traced = tuple[Point, Float[Array, ""]]


def exact(field: Callable, t: Any, y: Point, probe: Any) -> Traced:
    slope, push = jax.linearize(lambda y: field(t, y, None), y)
    return slope, jnp.trace(jax.vmap(push)(jnp.eye(len(y), dtype=y.dtype)))


def hutchinson(field: Callable, t: Any, y: Point, probe: Point) -> Traced:
    slope, pushed = jax.jvp(lambda y: field(t, y, None), (y,), (probe,))
    return slope, probe @ pushed


@final
class TwoLayerTrace(eqx.Module):
    """The exact trace of two hidden tanh layers in one product, where `exact` takes one a state.

    The Jacobian is W3 D2 W2 D1 W1, with the activations' slopes on the diagonals D. As a trace is
    cyclic, it is d2 . (W2 * (W1 W3)^T) d1, and that matrix is the same all through a solve.
    """

    coupling: Float[Array, "width width"]

    def __init__(self, field: MlpField) -> None:
        first, middle, last = (layer.weight for layer in field.net.layers)
        without_time = first[:, : len(last)]
        self.coupling = middle * jnp.matmul(without_time, last, precision="highest").T

    def __call__(self, field: MlpField, t: Any, y: Point, probe: Any) -> Traced:
        first, middle, last = field.net.layers
        inner = jnp.tanh(first(field.net_input(t, y)))
        outer = jnp.tanh(middle(inner))
        return last(outer), (1 - outer**2) @ (self.coupling @ (1 - inner**2))


def fastest_exact(field: Callable, batch_size: int) -> Callable[..., Traced]:
    """Call it inside the loss, as the result may hold functions of the field's weights."""
    if not isinstance(field, MlpField) or field.net.activation is not jnp.tanh:
        return exact
    layers = field.net.layers
    if len(layers) != 3:
        return exact
    size, width = layers[-1].weight.shape
    # Otherwise the matrix is larger than the tangents that it replaces.
    return TwoLayerTrace(field) if width <= batch_size * size else exact
