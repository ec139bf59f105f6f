"""Carries dequantised pixel values onto the real line, where their histogram is smooth.

A level that many pixels share, such as a black background, is a block of density with sharp edges.
An ODE is slow to learn those. Here it becomes a bell of its own, and so does each run of other
levels. The map is one for all pixels, and rises strictly, so densities stay exact.
"""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import logit, ndtr

# Keeps the logit of the darkest and the brightest value finite (Papamakarios et al. 2017).
_MARGIN = 1e-6
# A level is common above this share of the pixels, and this multiple of an even share.
_COMMON_SHARE, _COMMON_FACTOR = 0.25, 4
# In standard deviations of a bell: from one to the next, how far knots reach, and between knots.
_SPACING, _REACH, _KNOT_STEP = 5.0, 3.5, 0.1
# Closer knots than this, in logits, could not be told apart in float32.
_LEAST_STEP = 1e-4


@final
class PixelMap(eqx.Module):
    """A logit, and then straight lines through knots, which are tuples so that none is trained."""

    levels: int
    logits: tuple[float, ...] = eqx.field(static=True)
    values: tuple[float, ...] = eqx.field(static=True)

    @classmethod
    def fitted(cls, pixels: np.ndarray, levels: int) -> "PixelMap":
        counts = np.bincount(pixels.ravel().astype(int), minlength=levels)
        # A level that is not seen here may still be in the test data.
        shares = 0.99 * counts / counts.sum() + 0.01 / levels
        is_common = shares > max(_COMMON_SHARE, _COMMON_FACTOR / levels)
        bells = np.concatenate([[0], np.cumsum(is_common[1:] | is_common[:-1])])
        weights = np.bincount(bells, shares)
        centres = _SPACING * np.arange(len(weights))
        values = np.arange(-_REACH, centres[-1] + _REACH, _KNOT_STEP)
        below = ndtr(values[:, None] - centres) @ weights
        positions = np.interp(below, np.append(0, shares.cumsum()), np.linspace(0, 1, levels + 1))
        logits = logit(_MARGIN + (1 - 2 * _MARGIN) * positions)
        kept = [0]
        for i in range(len(logits)):
            if logits[i] - logits[kept[-1]] > _LEAST_STEP:
                kept.append(i)
        return cls(levels, *(tuple(np.round(x[kept], 6).tolist()) for x in (logits, values)))

    def __call__(self, x: Float[Array, "*pixels"]) -> tuple[Array, Array]:
        """The values, and the logarithm of the map's slope at each."""
        parts = (x, self.levels - x)
        low, high = (_MARGIN + (1 - 2 * _MARGIN) * part / self.levels for part in parts)
        values, slopes = _along(jnp.log(low / high), self.logits, self.values)
        return values, jnp.log(slopes / (low * high)) + math.log((1 - 2 * _MARGIN) / self.levels)

    def inverse(self, values: Float[Array, "*pixels"]) -> Float[Array, "*pixels"]:
        logits, _ = _along(values, self.values, self.logits)
        x = self.levels * (jax.nn.sigmoid(logits) - _MARGIN) / (1 - 2 * _MARGIN)
        return jnp.clip(x, 0, jnp.nextafter(jnp.asarray(self.levels, x.dtype), 0))


def _along(x: Array, knots: tuple[float, ...], heights: tuple[float, ...]) -> tuple[Array, Array]:
    """The line's height and slope. Beyond its ends the slope is 1."""
    starts, bases = (jnp.array([ends[0], *ends], x.dtype) for ends in (knots, heights))
    slopes = jnp.array([1, *(np.diff(heights) / np.diff(knots)), 1], x.dtype)
    piece = jnp.searchsorted(starts[1:], x, side="right", method="scan_unrolled")
    return bases[piece] + slopes[piece] * (x - starts[piece]), slopes[piece]
