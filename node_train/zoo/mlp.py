"""Fields and potentials on vectors, made of multilayer perceptrons."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .potential import AbstractPotential
from .shapes import require_layers, require_shape


@final
class Mlp(eqx.Module):
    """A perceptron with `depth` hidden layers and a smooth activation."""

    layers: tuple[eqx.nn.Linear, ...]
    activation: Callable = eqx.field(static=True)

    def __init__(
        self,
        in_size: int,
        out_size: int,
        width: int,
        depth: int,
        *,
        key: PRNGKeyArray,
        activation: Callable = jnp.tanh,
    ) -> None:
        require_layers(width, depth)
        sizes = [in_size, *[width] * depth, out_size]
        self.layers = tuple(
            eqx.nn.Linear(sizes[i], sizes[i + 1], key=layer_key)
            for i, layer_key in enumerate(jr.split(key, depth + 1))
        )
        self.activation = activation

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)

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
        return self.net(self.net_input(t, y))

    def net_input(self, t: ArrayLike, y: Float[Array, "*state"]) -> Float[Array, " inputs"]:
        return _with_time(t, y, self.net, self.timed)


@final
class MlpPotential(AbstractPotential):
    net: Mlp
    timed: bool = eqx.field(static=True)

    def value(self, t: ArrayLike, y: Float[Array, "*state"]) -> Float[Array, ""]:
        return self.net(_with_time(t, y, self.net, self.timed))[0]


def mlp_field(
    size: int, *, key: PRNGKeyArray, width: int = 64, depth: int = 2, timed: bool = True
) -> MlpField:
    """dy/dt = MLP(y, t). With `timed=False` it does not depend on time."""
    return MlpField(Mlp(size + timed, size, width, depth, key=key), timed)


def mlp_potential(
    size: int, *, key: PRNGKeyArray, width: int = 64, depth: int = 2, timed: bool = True
) -> MlpPotential:
    """dy/dt is the gradient in y of the scalar MLP(y, t)."""
    return MlpPotential(Mlp(size + timed, 1, width, depth, key=key, activation=jax.nn.silu), timed)
