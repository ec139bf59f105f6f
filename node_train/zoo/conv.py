"""Convolutional fields and potentials, on states of shape (channels, *space)."""

from collections.abc import Callable, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .conditions import Condition, condition_for, conditioned
from .layers import Periodic, activation_of, convolved, periodic_axes, require_dims
from .potential import AbstractPotential
from .shapes import require_layers, require_shape


@final
class TimedConv(eqx.Module):
    """A convolution of width 3 whose channels are scaled and shifted in proportion to time."""

    conv: eqx.nn.Conv
    gain: Float[Array, "..."]
    shift: Float[Array, "..."]
    # The axes of the state that wrap round.
    periodic: tuple[int, ...] = eqx.field(static=True, default=())

    def __init__(
        self,
        dims: int,
        channels: int,
        out_channels: int,
        *,
        key: PRNGKeyArray,
        periodic: Periodic = False,
    ) -> None:
        self.periodic = periodic_axes(periodic, dims)
        conv_key, time_key = jr.split(key)
        self.conv = eqx.nn.Conv(dims, channels, out_channels, 3, padding=1, key=conv_key)
        self.gain, self.shift = 0.1 * jr.normal(time_key, (2, out_channels, *[1] * dims))

    def __call__(self, t: ArrayLike, y: Float[Array, "..."]) -> Float[Array, "..."]:
        return convolved(self.conv, y, self.periodic) * (1 + t * self.gain) + t * self.shift


@final
class ConvField(eqx.Module):
    layers: tuple[TimedConv, ...]
    condition: Condition | None = None
    # Lets the first layer tell the places apart.
    place_bias: Float[Array, "..."] | None = None
    activation: Callable = eqx.field(static=True, default=jax.nn.silu)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "..."]:
        hidden = conditioned(self.layers[0](t, y), self.condition, args)
        if self.place_bias is not None:
            require_shape(y, (len(y), *self.place_bias.shape[1:]))
            hidden += self.place_bias
        for layer in self.layers[1:]:
            hidden = layer(t, self.activation(hidden))
        return hidden


@final
class LocalPotential(AbstractPotential):
    """A sum of energies, each of which sees only the neighbourhood of one place."""

    features: ConvField
    readout: Float[Array, " width"]
    # Of a quadratic term for each channel, which alone can scale a state of any size.
    stiffness: Float[Array, " channels"]

    def value(self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None) -> Float[Array, ""]:
        hidden = self.features.activation(self.features(t, y, args))
        space = tuple(range(1, y.ndim))
        # Squares, so that the field grows with the state as that of a plain network does.
        return self.readout @ jnp.sum(hidden**2, space) + self.stiffness @ jnp.sum(y**2, space) / 2


@final
class ConvPotential(AbstractPotential):
    conv: TimedConv
    residuals: tuple[eqx.nn.Linear, ...]
    readout: eqx.nn.Linear
    condition: Condition | None = None
    activation: Callable = eqx.field(static=True, default=jnp.tanh)

    def value(self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None) -> Float[Array, ""]:
        features = self.conv(t, y)
        places = features[0].size
        pooled = jax.nn.logsumexp(features.reshape(len(features), places), axis=1) - jnp.log(places)
        pooled = conditioned(pooled, self.condition, args)
        for layer in self.residuals:
            pooled = pooled + self.activation(layer(pooled))
        # Pooling shares the gradient out over all places, which would starve a large image.
        return places * self.readout(pooled)[0]


def _stack(
    sizes: list[int],
    dims: int,
    space: Sequence[int] | None,
    condition: Condition | None,
    activation: Callable | str,
    periodic: Periodic,
    key: PRNGKeyArray,
) -> ConvField:
    keys = enumerate(jr.split(key, len(sizes) - 1))
    return ConvField(
        tuple(TimedConv(dims, *sizes[i : i + 2], key=k, periodic=periodic) for i, k in keys),
        condition,
        jnp.zeros((sizes[1], *space)) if space else None,
        activation_of(activation),
    )


def conv_field(
    channels: int,
    *,
    key: PRNGKeyArray,
    width: int = 16,
    depth: int = 1,
    dims: int = 2,
    activation: Callable | str = "silu",
    periodic: Periodic = False,
    space: Sequence[int] | None = None,
    classes: int = 0,
    conditions: int = 0,
) -> ConvField:
    """Build a field on a grid from a stack of time-conditioned convolutions.

    Args:
        channels: The number of channels of the state.
        key: The random key for the initial weights.
        width: The number of channels in each hidden layer.
        depth: The number of hidden layers.
        dims: The axes of the grid, from 1 to 3. A state has the shape `(channels, *space)`.
        activation: A function, or the name of one in `jax.nn`, such as "gelu".
        periodic: Whether the grid wraps round, or a list that says so for each axis. Elsewhere it
            is padded with zeros.
        space: The size of the grid, such as `(height, width)`. With it, the network
            learns a bias for each position, and takes only states of that size.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    require_dims(dims)
    require_layers(width, depth)
    sizes = [channels, *[width] * depth, channels]
    condition = condition_for(sizes[1], classes, conditions, key)
    return _stack(sizes, dims, space, condition, activation, periodic, key)


def conv_potential(
    channels: int,
    *,
    key: PRNGKeyArray,
    width: int = 16,
    depth: int = 2,
    dims: int = 2,
    activation: Callable | str | None = None,
    periodic: Periodic = False,
    pooled: bool = True,
    space: Sequence[int] | None = None,
    classes: int = 0,
    conditions: int = 0,
) -> ConvPotential | LocalPotential:
    """Build the field dy/dt = +grad V(t, y) on a grid, for a convolutional potential V.

    The result is an `AbstractPotential`.

    Args:
        channels: The number of channels of the state.
        key: The random key for the initial weights.
        width: The number of channels in each hidden layer.
        depth: The number of residual layers, or with `pooled=False` of convolutions.
        dims: The axes of the grid, from 1 to 3. A state has the shape `(channels, *space)`.
        activation: A smooth function, or the name of one in `jax.nn`. The default is tanh, or with
            `pooled=False` silu.
        periodic: Whether the grid wraps round, or a list that says so for each axis. Elsewhere it
            is padded with zeros.
        pooled: If true, V is one time-conditioned convolution, log-sum-exp pooling and residual
            layers. If false, V is a sum of local terms, one for each position, which can model fine
            detail.
        space: The size of the grid, such as `(height, width)`. With it, the network
            learns a bias for each position, and takes only states of that size. It needs
            `pooled=False`.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    require_dims(dims)
    require_layers(width, depth)
    conv_key, readout_key, *keys = jr.split(key, depth + 2)
    if not depth and (classes or conditions or not pooled):
        raise ValueError("A potential with a condition or with pooled=False needs a depth from 1.")
    if not pooled:
        sizes = [channels, *[width] * depth]
        condition = condition_for(width, classes, conditions, conv_key)
        features = _stack(sizes, dims, space, condition, activation or "silu", periodic, conv_key)
        readout = jr.normal(readout_key, (width,)) / width**0.5
        return LocalPotential(features, readout, jnp.zeros(channels))
    if space:
        raise ValueError("space= goes with pooled=False, as pooling cannot tell places apart.")
    return ConvPotential(
        TimedConv(dims, channels, width, key=conv_key, periodic=periodic),
        tuple(eqx.nn.Linear(width, width, key=k) for k in keys),
        eqx.nn.Linear(width, 1, use_bias=False, key=readout_key),
        condition_for(width, classes, conditions, key),
        activation_of(activation or jnp.tanh),
    )
