"""A time-conditioned U-Net, as the field of a flow on a grid."""

import functools
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .conditions import Condition, condition_for, conditioned
from .conv import TimedConv
from .layers import Periodic, activation_of, require_dims
from .shapes import require_layers

# The width doubles with each, and a side must be a multiple of 2 to this power.
_MOST_HALVINGS = 16


def _halved(h: Array) -> Array:
    """The mean of each pair of neighbours, along every axis but the channels'."""
    paired = [n for side in h.shape[1:] for n in (side // 2, 2)]
    return h.reshape(len(h), *paired).mean(axis=tuple(range(2, 2 * h.ndim, 2)))


def _doubled(h: Array) -> Array:
    for axis in range(1, h.ndim):
        h = jnp.repeat(h, 2, axis)
    return h


@final
class Block(eqx.Module):
    """A convolution that sets the number of channels, and a residual one."""

    entry: TimedConv
    residual: TimedConv
    activation: Callable = eqx.field(static=True, default=jax.nn.silu)

    def __call__(self, t: ArrayLike, h: Float[Array, "..."]) -> Float[Array, "..."]:
        h = self.entry(t, h)
        return self.activation(h + self.residual(t, self.activation(h)))


@final
class UNetField(eqx.Module):
    down: tuple[Block, ...]
    bottom: Block
    up: tuple[Block, ...]
    readout: TimedConv
    condition: Condition | None = None

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        multiple = 2 ** len(self.down)
        if y.ndim == 1 + self.readout.conv.num_spatial_dims and any(
            side % multiple for side in y.shape[1:]
        ):
            raise ValueError(
                f"This U-Net halves its input {len(self.down)} times, so each side must be a "
                f"multiple of {multiple}, but the state has shape {y.shape}. Pad it, or lower "
                "depth."
            )
        h, skipped = y, []
        for block in self.down:
            skipped.append(block(t, h))
            h = _halved(skipped[-1])
        h = conditioned(self.bottom(t, h), self.condition, args)
        for block in self.up:
            h = block(t, jnp.concatenate([_doubled(h), skipped.pop()]))
        return self.readout(t, h)


def unet_field(
    channels: int,
    *,
    key: PRNGKeyArray,
    width: int = 16,
    depth: int = 2,
    dims: int = 2,
    activation: Callable | str = "silu",
    periodic: Periodic = False,
    classes: int = 0,
    conditions: int = 0,
) -> UNetField:
    """Build a field on a grid from a time-conditioned U-Net.

    Args:
        channels: The number of channels of the state.
        key: The random key for the initial weights.
        width: The number of channels at full resolution. It doubles with each halving.
        depth: How often the resolution is halved. Each side of the state must be a multiple of
            `2**depth`.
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
    if depth > _MOST_HALVINGS:
        raise ValueError(f"depth={depth} is over the limit of {_MOST_HALVINGS}. Lower model.depth.")
    keys = iter(jr.split(key, 2 * depth + 2))
    widths = [width * 2**level for level in range(depth + 1)]
    conv = functools.partial(TimedConv, dims, periodic=periodic)

    def block(before: int, after: int) -> Block:
        entry_key, residual_key = jr.split(next(keys))
        convs = conv(before, after, key=entry_key), conv(after, after, key=residual_key)
        return Block(*convs, activation_of(activation))

    *down, bottom = map(block, [channels, *widths[:-1]], widths)
    up = [block(widths[n + 1] + widths[n], widths[n]) for n in reversed(range(depth))]
    readout = conv(width, channels, key=next(keys))
    condition = condition_for(widths[-1], classes, conditions, key)
    return UNetField(tuple(down), bottom, tuple(up), readout, condition)
