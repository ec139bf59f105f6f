"""A residual network on a grid, for the right-hand side of a partial differential equation."""

from collections.abc import Callable, Sequence
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .conditions import Condition, condition_for, conditioned
from .layers import Periodic, activation_of, convolved, periodic_axes, require_dims, require_kernel
from .shapes import require_layers, require_shape

# The outputs for each channel that pass through a learned filter.
_FILTERS = 4


@final
class ResidualField(eqx.Module):
    lift: eqx.nn.Conv
    blocks: tuple[tuple[eqx.nn.Conv, eqx.nn.Conv], ...]
    readout: eqx.nn.Conv
    condition: Condition | None
    # It varies along the closed axes, so that the network can tell where their boundaries are.
    place_bias: Float[Array, "..."] | None
    # For each periodic axis, a gain for each filter and wavenumber. Data from a spectral solver
    # have a sharp cut-off, which no short kernel can follow.
    gains: tuple[Float[Array, "filters _"], ...]
    activation: Callable = eqx.field(static=True)
    periodic: tuple[int, ...] = eqx.field(static=True)
    space: tuple[int, ...] | None = eqx.field(static=True)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        if self.space:
            require_shape(y, (self.lift.in_channels, *self.space))
        hidden = conditioned(convolved(self.lift, y, self.periodic), self.condition, args)
        if self.place_bias is not None:
            hidden += self.place_bias
        for wide, pointwise in self.blocks:
            hidden += convolved(pointwise, self.activation(convolved(wide, hidden, self.periodic)))
        outputs = convolved(self.readout, hidden).reshape(-1, *y.shape)
        return outputs[0] + self._filtered(outputs[1:]) if self.gains else outputs[0]

    def _filtered(self, outputs: Float[Array, "filters channels ..."]) -> Float[Array, "..."]:
        """Return the sum of the outputs, each after its own filter along every periodic axis."""
        spectrum = jnp.fft.rfftn(outputs, axes=[1 + axis for axis in self.periodic])
        for axis, gain in zip(self.periodic, self.gains, strict=True):
            modes = np.arange(spectrum.shape[1 + axis])
            wavenumbers = np.minimum(modes, outputs.shape[1 + axis] - modes)
            others = [other for other in range(1, spectrum.ndim) if other != 1 + axis]
            spectrum *= jnp.expand_dims(gain[:, wavenumbers], others)
        sides = [outputs.shape[1 + axis] for axis in self.periodic]
        return jnp.fft.irfftn(spectrum.sum(0), sides, self.periodic)


def residual_field(
    channels: int,
    *,
    key: PRNGKeyArray,
    width: int | None = None,
    depth: int = 4,
    kernel: int | None = None,
    dims: int = 2,
    activation: Callable | str = "silu",
    periodic: Periodic = False,
    space: Sequence[int] | None = None,
    classes: int = 0,
    conditions: int = 0,
) -> ResidualField:
    """Build a field on a grid from residual convolutions, as a surrogate of a simulation.

    It does not read the time, and its output starts at zero.

    Args:
        channels: The number of channels of the state.
        key: The random key for the initial weights.
        width: The number of channels in each hidden layer. The default is 24, or 16 in 3-D.
        depth: The number of residual blocks.
        kernel: The odd length of a kernel. The default is 5 in 1-D, and otherwise 3.
        dims: The axes of the grid, from 1 to 3. A state has the shape `(channels, *space)`.
        activation: A function, or the name of one in `jax.nn`, such as "gelu".
        periodic: Whether the grid wraps round, or a list that says so for each axis. Elsewhere it
            is padded with zeros.
        space: The size of the grid, such as `(height, width)`. With it, the network learns a filter
            in Fourier space along each periodic axis, and a bias for each position along the
            others. It then takes only states of that size.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    require_dims(dims)
    width = (16 if dims == 3 else 24) if width is None else width
    kernel = (5 if dims == 1 else 3) if kernel is None else kernel
    require_layers(width, depth)
    require_kernel(kernel)
    if space is not None and len(space) != dims:
        raise ValueError(f"space must list {dims} sizes, as dims={dims}, but is {space}.")
    wrapped, keys = periodic_axes(periodic, dims), iter(jr.split(key, 2 * depth + 2))

    def conv(before: int, after: int, size: int) -> eqx.nn.Conv:
        return eqx.nn.Conv(dims, before, after, size, key=next(keys))

    gains, place_bias = [], None
    for axis in wrapped if space else ():
        # The filters start unlike one another, or they would never part.
        shares = np.linspace(0, 1, space[axis - 1] // 2 + 1)  # pyright: ignore[reportOptionalSubscript]
        gains.append(jnp.asarray(np.cos(np.pi * np.outer(np.arange(_FILTERS), shares)), float))
    if space and len(wrapped) < dims:
        sides = [1 if axis in wrapped else side for axis, side in enumerate(space, 1)]
        place_bias = jnp.zeros((width, *sides))
    readout = conv(width, channels * (1 + _FILTERS * bool(gains)), 1)
    return ResidualField(
        lift=conv(channels, width, kernel),
        blocks=tuple((conv(width, width, kernel), conv(width, width, 1)) for _ in range(depth)),
        readout=eqx.tree_at(lambda x: (x.weight, x.bias), readout, replace_fn=jnp.zeros_like),
        condition=condition_for(width, classes, conditions, key),
        place_bias=place_bias,
        gains=tuple(gains),
        activation=activation_of(activation),
        periodic=wrapped,
        space=tuple(space) if space else None,
    )
