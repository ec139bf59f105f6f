"""A Fourier neural operator (Li et al. 2021) as a field on a grid of any resolution."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..checks import require_count
from .conditions import Condition, condition_for, conditioned
from .layers import Periodic, activation_of, convolved, periodic_axes, require_dims
from .shapes import require_layers

# A closed axis is padded by this share of its length, so that its two ends do not meet.
_PADDING_SHARE = 0.25


@final
class SpectralConv(eqx.Module):
    """Mixes the channels with a matrix for each low wavenumber, and drops the other wavenumbers."""

    # Real and imaginary parts. The last axis has the wavenumbers from 0 upwards. The others go on
    # with the negative ones, as an FFT does.
    weight: Float[Array, "2 out channels *modes"]

    def __call__(self, x: Float[Array, "channels *space"]) -> Float[Array, "out *space"]:
        axes, modes = tuple(range(1, x.ndim)), self.weight.shape[-1]
        # A coarse grid has fewer, and its highest has no sign.
        counts = [min(modes, (side + 1) // 2) for side in x.shape[1:]]
        wavenumbers = [np.r_[:count, 1 - count : 0] for count in counts[:-1]]
        kept = (..., *np.ix_(*wavenumbers, np.arange(counts[-1])))
        spectrum = jnp.fft.rfftn(x, axes=axes)
        weight = jax.lax.complex(*self.weight[kept]).astype(spectrum.dtype)
        mixed = jnp.einsum("oc...,c...->o...", weight, spectrum[kept])
        return jnp.fft.irfftn(jnp.zeros_like(spectrum).at[kept].set(mixed), x.shape[1:], axes)


@final
class FourierField(eqx.Module):
    lift: eqx.nn.Conv
    blocks: tuple[tuple[SpectralConv, eqx.nn.Conv], ...]
    readout: eqx.nn.Conv
    condition: Condition | None
    activation: Callable = eqx.field(static=True)
    periodic: tuple[int, ...] = eqx.field(static=True)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        hidden = conditioned(convolved(self.lift, y), self.condition, args)
        padding = [
            (0, 0 if axis in (0, *self.periodic) else int(_PADDING_SHARE * side))
            for axis, side in enumerate(y.shape)
        ]
        hidden = jnp.pad(hidden, padding)
        for spectral, pointwise in self.blocks:
            hidden = self.activation(spectral(hidden) + convolved(pointwise, hidden))
        return convolved(self.readout, hidden[:, *map(slice, y.shape[1:])])


def fourier_field(
    channels: int,
    *,
    key: PRNGKeyArray,
    width: int = 16,
    depth: int = 4,
    modes: int = 12,
    dims: int = 2,
    activation: Callable | str = "gelu",
    periodic: Periodic = True,
    classes: int = 0,
    conditions: int = 0,
) -> FourierField:
    """Build a field on a grid from a Fourier neural operator.

    Every place sees the whole grid, and the same weights serve any resolution of one domain. It
    does not read the time.

    Args:
        channels: The number of channels of the state.
        key: The random key for the initial weights.
        width: The number of channels in each hidden layer.
        depth: The number of Fourier layers.
        modes: The number of wavenumbers from zero that are mixed along each axis.
        dims: The axes of the grid, from 1 to 3. A state has the shape `(channels, *space)`.
        activation: A function, or the name of one in `jax.nn`, such as "gelu".
        periodic: Whether the grid wraps round, or a list that says so for each axis. Elsewhere it
            is padded with zeros.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    require_dims(dims)
    require_layers(width, depth)
    require_count("modes", modes)
    keys = iter(jr.split(key, 2 * depth + 2))

    def pointwise(before: int, after: int) -> eqx.nn.Conv:
        return eqx.nn.Conv(dims, before, after, 1, key=next(keys))

    def spectral() -> SpectralConv:
        shape = (2, width, width, *[2 * modes - 1] * (dims - 1), modes)
        return SpectralConv(jr.normal(next(keys), shape) / width)

    return FourierField(
        lift=pointwise(channels, width),
        blocks=tuple((spectral(), pointwise(width, width)) for _ in range(depth)),
        readout=pointwise(width, channels),
        condition=condition_for(width, classes, conditions, key),
        activation=activation_of(activation),
        periodic=periodic_axes(periodic, dims),
    )
