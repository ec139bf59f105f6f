"""A field's value together with the trace of its Jacobian, which a flow integrates."""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..zoo.conditions import conditioned
from ..zoo.mlp import MlpField

State = Float[Array, "*shape"]
# So many directions are pushed through the field at once, which bounds an exact trace's memory.
_DIRECTIONS = 256


class Traced(NamedTuple):
    slope: State
    trace: Float[Array, ""]
    # The sum of the Jacobian's squares, where that comes for nothing.
    squares: Float[Array, ""] | None = None


def exact(field: Callable, t: Any, y: State, args: Any, probes: None) -> Traced:
    slope, push = jax.linearize(lambda y: field(t, y, args), y)

    def column(index: Array) -> tuple[Array, Array]:
        direction = jax.nn.one_hot(index, y.size, dtype=y.dtype).reshape(y.shape)
        return jnp.sum(direction * (pushed := push(direction))), jnp.sum(pushed**2)

    if y.size <= _DIRECTIONS:
        return Traced(slope, *map(jnp.sum, jax.vmap(column)(jnp.arange(y.size))))
    columns = jax.lax.map(jax.checkpoint(column), jnp.arange(y.size), batch_size=_DIRECTIONS)  # pyright: ignore[reportPrivateImportUsage]
    return Traced(slope, *map(jnp.sum, columns))


def hutchinson(field: Callable, t: Any, y: State, args: Any, probes: Array) -> Traced:
    slope, push = jax.linearize(lambda y: field(t, y, args), y)
    pushed = jax.vmap(push)(probes)
    return Traced(slope, jnp.sum(probes * pushed) / len(probes), jnp.sum(pushed**2) / len(probes))


def _own(field: Any, t: Any, y: State, args: Any, probes: None) -> Traced:
    return Traced(*field.with_trace(t, y, args))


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

    def __call__(self, field: MlpField, t: Any, y: State, args: Any, probes: None) -> Traced:
        first, middle, last = field.net.layers
        inner = jnp.tanh(conditioned(first(field.net_input(t, y)), field.net.condition, args))
        outer = jnp.tanh(middle(inner))
        return Traced(last(outer), (1 - outer**2) @ (self.coupling @ (1 - inner**2)))


def fastest_exact(field: Callable, batch_size: int) -> Callable[..., Traced]:
    """Call it inside the loss, as the result may hold functions of the field's weights."""
    if hasattr(field, "with_trace"):
        return _own
    if not isinstance(field, MlpField) or field.net.activation is not jnp.tanh:
        return exact
    layers = field.net.layers
    if len(layers) != 3:
        return exact
    size, width = layers[-1].weight.shape
    # Otherwise the matrix is larger than the tangents that it replaces.
    return TwoLayerTrace(field) if width <= batch_size * size else exact
