"""Fields and potentials on signals (channels, length) and images (channels, height, width)."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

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

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        for layer in self.layers[:-1]:
            y = jax.nn.silu(layer(t, y))
        return self.layers[-1](t, y)


@final
class ConvPotential(AbstractPotential):
    conv: TimedConv
    residuals: tuple[eqx.nn.Linear, ...]
    readout: eqx.nn.Linear

    def value(self, t: ArrayLike, y: Float[Array, "*state"]) -> Float[Array, ""]:
        features = self.conv(t, y)
        places = features[0].size
        pooled = jax.nn.logsumexp(features.reshape(len(features), places), axis=1) - jnp.log(places)
        for layer in self.residuals:
            pooled = pooled + jnp.tanh(layer(pooled))
        # Pooling shares the gradient out over all places, which would starve a large image.
        return places * self.readout(pooled)[0]


def require_dims(dims: int) -> None:
    if dims not in (1, 2):
        raise ValueError(f"dims must be 1 (signals) or 2 (images), not {dims}.")


def conv_field(
    channels: int, *, key: PRNGKeyArray, width: int = 16, depth: int = 1, dims: int = 2
) -> ConvField:
    """dy/dt is a stack of time-conditioned convolutions with `depth` hidden layers."""
    require_dims(dims)
    require_layers(width, depth)
    sizes = [channels, *[width] * depth, channels]
    keys = jr.split(key, depth + 1)
    return ConvField(tuple(TimedConv(dims, *sizes[i : i + 2], key=k) for i, k in enumerate(keys)))


def conv_potential(
    channels: int, *, key: PRNGKeyArray, width: int = 16, depth: int = 2, dims: int = 2
) -> ConvPotential:
    """The gradient of: a timed convolution, log-sum-exp pooling and `depth` residual layers."""
    require_dims(dims)
    require_layers(width, depth)
    conv_key, readout_key, *keys = jr.split(key, depth + 2)
    return ConvPotential(
        TimedConv(dims, channels, width, key=conv_key),
        tuple(eqx.nn.Linear(width, width, key=k) for k in keys),
        eqx.nn.Linear(width, 1, use_bias=False, key=readout_key),
    )
