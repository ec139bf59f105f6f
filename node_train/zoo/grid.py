"""Reaction-diffusion on a periodic grid: a known stiff term plus a learned one."""

import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .mlp import Mlp

_Grid = Float[Array, "height width channels"]


@final
class ReactionDiffusion(eqx.Module):
    # Maps one cell's channels to their rates.
    reaction: Callable
    channels: int = eqx.field(static=True)
    diffusion: float = eqx.field(static=True)

    def __call__(self, t: ArrayLike, y: Float[Array, "*shape"], args: Any = None) -> _Grid:
        reaction = self.nonstiff(t, y, args)
        neighbours = sum(jnp.roll(y, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return self.diffusion * (neighbours - 4 * y) + reaction

    def nonstiff(self, t: ArrayLike, y: Float[Array, "*shape"], args: Any = None) -> _Grid:
        """Return the reaction term alone."""
        self._check_shape(y.shape)
        given = () if args is None else (args,)
        cells = jax.vmap(lambda cell: self.reaction(cell, *given))
        return cells(y.reshape(-1, y.shape[-1])).reshape(y.shape)

    def resolvent(self, h: ArrayLike, y: _Grid) -> _Grid:
        """Solve `z - h * diffusion * laplacian(z) = y`, which is diagonal in Fourier space."""
        height, width, _ = y.shape
        rows = 4 * np.sin(np.pi * np.fft.fftfreq(height)) ** 2
        columns = 4 * np.sin(np.pi * np.fft.rfftfreq(width)) ** 2
        decay = jnp.asarray(rows, y.dtype)[:, None] + jnp.asarray(columns, y.dtype)[None, :]
        gain = 1 / (1 + jnp.asarray(h, y.dtype) * self.diffusion * decay)
        spectrum = jnp.fft.rfft2(y, axes=(0, 1)) * gain[..., None]
        return jnp.fft.irfft2(spectrum, s=(height, width), axes=(0, 1))

    def sparsity(
        self, shape: tuple[int, ...]
    ) -> tuple[Int[np.ndarray, " entries"], Int[np.ndarray, " entries"]]:
        """Return the rows and columns of the Jacobian's nonzeros, for a state in C order."""
        self._check_shape(shape)
        size = math.prod(shape)
        index = np.arange(size).reshape(shape)
        reads = [np.roll(index, shift, axis) for shift in (1, -1) for axis in (0, 1)]
        reads += [np.roll(index, shift, 2) for shift in range(shape[2])]
        # On a grid narrower than three cells, neighbours coincide.
        return np.divmod(np.unique(index[None] * size + np.stack(reads)), size)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        channels = self.channels
        if len(shape) != 3 or shape[2] != channels:
            raise ValueError(
                f"reaction_diffusion({channels}) needs a state of shape (height, width, "
                f"{channels}), but got {shape}. Put channels last, and use jax.vmap for a batch."
            )


def reaction_diffusion(
    channels: int,
    *,
    key: PRNGKeyArray,
    diffusion: float | int = 20.0,
    width: int = 8,
    classes: int = 0,
    conditions: int = 0,
) -> ReactionDiffusion:
    """Build a field on a periodic grid that is known diffusion plus a learned reaction.

    The state has shape `(height, width, channels)`, on a grid of any size with unit spacing. The
    reaction is a tanh MLP of one cell's channels. The field has the methods that `SplitKenCarp`,
    `KrylovKvaerno` and `sparse_divergence` look for.

    Args:
        channels: The number of channels of the state.
        key: The random key for the initial weights.
        diffusion: The factor of the 5-point Laplacian. It is not trained.
        width: The number of units in the reaction's one hidden layer.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    if channels < 1 or width < 1:
        raise ValueError(f"channels and width must be at least 1, but got {channels} and {width}.")
    if not 0 <= diffusion < math.inf:
        raise ValueError(f"diffusion must be finite and not negative, but got {diffusion}.")
    reaction = Mlp(channels, channels, width, 1, key=key, classes=classes, conditions=conditions)
    return ReactionDiffusion(reaction, channels, float(diffusion))
