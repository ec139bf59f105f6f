"""Fields and potentials on vectors, made of multilayer perceptrons."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .conditions import Condition, condition_for, conditioned
from .potential import AbstractPotential
from .shapes import require_layers, require_shape


@final
class Mlp(eqx.Module):
    """A perceptron with `depth` hidden layers and a smooth activation."""

    layers: tuple[eqx.nn.Linear, ...]
    activation: Callable = eqx.field(static=True)
    condition: Condition | None = None

    def __init__(
        self,
        in_size: int,
        out_size: int,
        width: int,
        depth: int,
        *,
        key: PRNGKeyArray,
        activation: Callable = jnp.tanh,
        classes: int = 0,
        conditions: int = 0,
    ) -> None:
        require_layers(width, depth)
        sizes = [in_size, *[width] * depth, out_size]
        self.layers = tuple(
            eqx.nn.Linear(sizes[i], sizes[i + 1], key=layer_key)
            for i, layer_key in enumerate(jr.split(key, depth + 1))
        )
        self.activation = activation
        self.condition = condition_for(sizes[1], classes, conditions, key)

    def __call__(self, x: Float[Array, " inputs"], args: Any = None) -> Float[Array, " outputs"]:
        x = conditioned(self.layers[0](x), self.condition, args)
        for layer in self.layers[1:]:
            x = layer(self.activation(x))
        return x

    @property
    def in_size(self) -> int:
        return self.layers[0].weight.shape[1]


def _with_time(t: ArrayLike, y: Array, net: Mlp, timed: bool) -> Float[Array, " inputs"]:
    require_shape(y, (net.in_size - timed,))
    return jnp.append(y, jnp.asarray(t, y.dtype)) if timed else y


@final
class MlpField(eqx.Module):
    net: Mlp
    timed: bool = eqx.field(static=True)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        return self.net(self.net_input(t, y), args)

    def net_input(self, t: ArrayLike, y: Float[Array, "*state"]) -> Float[Array, " inputs"]:
        return _with_time(t, y, self.net, self.timed)


@final
class MlpPotential(AbstractPotential):
    net: Mlp
    timed: bool = eqx.field(static=True)

    def value(self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None) -> Float[Array, ""]:
        return self.net(_with_time(t, y, self.net, self.timed), args)[0]


def mlp_field(
    size: int,
    *,
    key: PRNGKeyArray,
    width: int = 64,
    depth: int = 2,
    timed: bool = True,
    classes: int = 0,
    conditions: int = 0,
) -> MlpField:
    """Build the field dy/dt = MLP(y, t), with tanh activations, on a state of shape `(size,)`.

    Args:
        size: The length of the state vector.
        key: The random key for the initial weights.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        timed: Whether the network also reads the time.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    return MlpField(
        Mlp(size + timed, size, width, depth, key=key, classes=classes, conditions=conditions),
        timed,
    )


def mlp_potential(
    size: int,
    *,
    key: PRNGKeyArray,
    width: int = 64,
    depth: int = 2,
    timed: bool = True,
    classes: int = 0,
    conditions: int = 0,
) -> MlpPotential:
    """Build the field dy/dt = +grad V(t, y), where the potential V is a scalar MLP.

    The state has shape `(size,)`. The result is an `AbstractPotential`.

    Args:
        size: The length of the state vector.
        key: The random key for the initial weights.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        timed: Whether the network also reads the time.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    return MlpPotential(
        Mlp(
            size + timed,
            1,
            width,
            depth,
            key=key,
            activation=jax.nn.silu,
            classes=classes,
            conditions=conditions,
        ),
        timed,
    )
