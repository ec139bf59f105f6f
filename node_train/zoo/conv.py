"""Fields and potentials on signals (channels, length) and images (channels, height, width)."""

from collections.abc import Sequence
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
class TimedConv(eqx.Module):
    """A convolution of width 3 whose channels are scaled and shifted in proportion to time."""

    conv: eqx.nn.Conv
    gain: Float[Array, "..."]
    shift: Float[Array, "..."]

    def __init__(self, dims: int, channels: int, out_channels: int, *, key: PRNGKeyArray) -> None:
        conv_key, time_key = jr.split(key)
        self.conv = eqx.nn.Conv(dims, channels, out_channels, 3, padding=1, key=conv_key)
        self.gain, self.shift = 0.1 * jr.normal(time_key, (2, out_channels, *[1] * dims))

    def __call__(self, t: ArrayLike, y: Float[Array, "..."]) -> Float[Array, "..."]:
        space = ("height", "width") if self.conv.num_spatial_dims == 2 else ("length",)
        require_shape(y, (self.conv.in_channels, *space))
        weight = self.conv.weight.astype(y.dtype)
        mixed = jax.lax.conv(y[None], weight, (1,) * len(space), "SAME")[0]
        return (mixed + jnp.asarray(self.conv.bias)) * (1 + t * self.gain) + t * self.shift


@final
class ConvField(eqx.Module):
    layers: tuple[TimedConv, ...]
    condition: Condition | None = None
    # Lets the first layer tell the places apart.
    place_bias: Float[Array, "..."] | None = None

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "..."]:
        hidden = conditioned(self.layers[0](t, y), self.condition, args)
        if self.place_bias is not None:
            require_shape(y, (len(y), *self.place_bias.shape[1:]))
            hidden += self.place_bias
        for layer in self.layers[1:]:
            hidden = layer(t, jax.nn.silu(hidden))
        return hidden


@final
class LocalPotential(AbstractPotential):
    """A sum of energies, each of which sees only the neighbourhood of one place."""

    features: ConvField
    readout: Float[Array, " width"]
    # Of a quadratic term for each channel, which alone can scale a state of any size.
    stiffness: Float[Array, " channels"]

    def value(self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None) -> Float[Array, ""]:
        hidden, space = jax.nn.silu(self.features(t, y, args)), tuple(range(1, y.ndim))
        # Squares, so that the field grows with the state as that of a plain network does.
        return self.readout @ jnp.sum(hidden**2, space) + self.stiffness @ jnp.sum(y**2, space) / 2


@final
class ConvPotential(AbstractPotential):
    conv: TimedConv
    residuals: tuple[eqx.nn.Linear, ...]
    readout: eqx.nn.Linear
    condition: Condition | None = None

    def value(self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None) -> Float[Array, ""]:
        features = self.conv(t, y)
        places = features[0].size
        pooled = jax.nn.logsumexp(features.reshape(len(features), places), axis=1) - jnp.log(places)
        pooled = conditioned(pooled, self.condition, args)
        for layer in self.residuals:
            pooled = pooled + jnp.tanh(layer(pooled))
        # Pooling shares the gradient out over all places, which would starve a large image.
        return places * self.readout(pooled)[0]


def require_dims(dims: int) -> None:
    if dims not in (1, 2):
        raise ValueError(f"dims must be 1 (signals) or 2 (images), not {dims}.")


def _stack(
    sizes: list[int],
    dims: int,
    space: Sequence[int] | None,
    classes: int,
    conditions: int,
    key: PRNGKeyArray,
) -> ConvField:
    keys = jr.split(key, len(sizes) - 1)
    return ConvField(
        tuple(TimedConv(dims, *sizes[i : i + 2], key=k) for i, k in enumerate(keys)),
        condition_for(sizes[1], classes, conditions, key),
        jnp.zeros((sizes[1], *space)) if space else None,
    )


def conv_field(
    channels: int,
    *,
    key: PRNGKeyArray,
    width: int = 16,
    depth: int = 1,
    dims: int = 2,
    space: Sequence[int] | None = None,
    classes: int = 0,
    conditions: int = 0,
) -> ConvField:
    """Build a field on images or signals from a stack of time-conditioned convolutions.

    Args:
        channels: The number of channels of the state.
        key: The random key for the initial weights.
        width: The number of channels in each hidden layer.
        depth: The number of hidden layers.
        dims: 2 for images of shape `(channels, height, width)`, or 1 for signals of shape
            `(channels, length)`.
        space: The size of the images or signals, such as `(height, width)`. With it, the network
            learns a bias for each position, and takes only states of that size.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    require_dims(dims)
    require_layers(width, depth)
    return _stack([channels, *[width] * depth, channels], dims, space, classes, conditions, key)


def conv_potential(
    channels: int,
    *,
    key: PRNGKeyArray,
    width: int = 16,
    depth: int = 2,
    dims: int = 2,
    pooled: bool = True,
    space: Sequence[int] | None = None,
    classes: int = 0,
    conditions: int = 0,
) -> ConvPotential | LocalPotential:
    """Build the field dy/dt = +grad V(t, y) on images or signals, for a convolutional potential V.

    The result is an `AbstractPotential`.

    Args:
        channels: The number of channels of the state.
        key: The random key for the initial weights.
        width: The number of channels in each hidden layer.
        depth: The number of residual layers, or with `pooled=False` of convolutions.
        dims: 2 for images of shape `(channels, height, width)`, or 1 for signals of shape
            `(channels, length)`.
        pooled: If true, V is one time-conditioned convolution, log-sum-exp pooling and residual
            layers. If false, V is a sum of local terms, one for each position, which can model fine
            detail.
        space: The size of the images or signals, such as `(height, width)`. With it, the network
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
        features = _stack([channels, *[width] * depth], dims, space, classes, conditions, conv_key)
        readout = jr.normal(readout_key, (width,)) / width**0.5
        return LocalPotential(features, readout, jnp.zeros(channels))
    if space:
        raise ValueError("space= goes with pooled=False, as pooling cannot tell places apart.")
    return ConvPotential(
        TimedConv(dims, channels, width, key=conv_key),
        tuple(eqx.nn.Linear(width, width, key=k) for k in keys),
        eqx.nn.Linear(width, 1, use_bias=False, key=readout_key),
        condition_for(width, classes, conditions, key),
    )
