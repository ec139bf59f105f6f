"""Computes a convolution as a matrix product, which on a CPU is often several times faster.

Every convolution pairs the input at `place * stride + tap * dilation` with the kernel at `tap`,
and gives the output at `place`. Usually the taps are few, and each is a shifted copy of the input.
In a kernel's gradient it is the places that are few, and the two swap roles.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# Each shift is an operation to compile, and a copy of the input to hold.
_MOST_SHIFTS = 64
# In narrower types, a sum of products would be rounded more often than the convolution is.
_EXACT_TYPES = (np.float32, np.float64)

Sizes = Sequence[int]
Signal = Float[Array, "group channel sample *space"]
Kernel = Float[Array, "group out channel *taps"]
Output = Float[Array, "group out sample *places"]


def can_rewrite(lhs: Any, rhs: Any, out: Any, **params: Any) -> bool:
    """Return whether `convolve` supports a `conv_general_dilated` of these shapes and params."""
    numbers = params["dimension_numbers"]
    taps = math.prod(rhs.shape[axis] for axis in numbers.rhs_spec[2:])
    places = math.prod(out.shape[axis] for axis in numbers.out_spec[2:])
    is_exact = lhs.dtype == rhs.dtype == out.dtype and out.dtype in _EXACT_TYPES
    is_empty = 0 in (lhs.size, rhs.size, out.size)
    is_plain = params.get("out_sharding") is None and len(numbers.lhs_spec) > 2
    return is_exact and is_plain and not is_empty and min(taps, places) <= _MOST_SHIFTS


def fewer_channels(lhs: Any, rhs: Any, out: Any, **params: Any) -> int:
    """Return the smaller of the input's and the output's numbers of channels."""
    numbers = params["dimension_numbers"]
    out_channels, channels, *taps = (rhs.shape[axis] for axis in numbers.rhs_spec)
    samples, _, *places = (out.shape[axis] for axis in numbers.out_spec)
    # In a kernel's gradient, the input's channels stand where the samples usually do.
    channels = channels if math.prod(taps) <= math.prod(places) else samples
    return min(channels, out_channels)


def convolve(lhs: Array, rhs: Array, **params: Any) -> Array:
    """Return `conv_general_dilated_p.bind(lhs, rhs, **params)`, if `can_rewrite` holds."""
    numbers = params["dimension_numbers"]
    lhs, rhs = lhs.transpose(numbers.lhs_spec), rhs.transpose(numbers.rhs_spec)
    batch_groups, groups = params["batch_group_count"], params["feature_group_count"]
    if batch_groups > 1:
        signal = lhs.reshape(batch_groups, -1, *lhs.shape[1:]).swapaxes(1, 2)
    else:
        signal = jnp.moveaxis(lhs.reshape(len(lhs), groups, -1, *lhs.shape[2:]), 0, 2)
    kernel = rhs.reshape(len(signal), -1, *rhs.shape[1:])

    geometry = _Geometry(signal.shape[3:], kernel.shape[3:], params)
    by_taps = math.prod(geometry.taps) <= math.prod(geometry.places)
    product = functools.partial(jnp.matmul, precision=params["precision"])
    out = (_over_taps if by_taps else _over_places)(signal, kernel, geometry, product)
    out = out.reshape(len(rhs), signal.shape[2], *geometry.places).swapaxes(0, 1)
    return out.transpose(np.argsort(numbers.out_spec))


def channels_first(axes: int) -> jax.lax.ConvDimensionNumbers:
    return jax.lax.ConvDimensionNumbers(*[tuple(range(axes))] * 3)


def with_channels_first(lhs: Array, rhs: Array, **params: Any) -> Array:
    """Return `conv_general_dilated_p.bind(lhs, rhs, **params)`, computed with channels first."""
    numbers = params["dimension_numbers"]
    lhs, rhs = lhs.transpose(numbers.lhs_spec), rhs.transpose(numbers.rhs_spec)
    params |= {"dimension_numbers": channels_first(lhs.ndim)}
    out = jax.lax.conv_general_dilated_p.bind(lhs, rhs, **params)
    return out.transpose(np.argsort(numbers.out_spec))


class _Geometry:
    """The spatial sizes, strides and padding of one convolution."""

    def __init__(self, space: Sizes, taps: Sizes, params: dict[str, Any]) -> None:
        self.strides, self.dilation = params["window_strides"], params["rhs_dilation"]
        self._padding = [
            (low, high, spread - 1)
            for (low, high), spread in zip(params["padding"], params["lhs_dilation"], strict=True)
        ]
        low, high, gaps = np.array(self._padding).T
        self.padded_space = low + high + np.array(space) + (np.array(space) - 1) * gaps
        reach = (np.array(taps) - 1) * self.dilation + 1
        self.taps = taps
        self.places = ((self.padded_space - reach) // self.strides + 1).tolist()

    def pad(self, x: Array) -> Array:
        return _pad(x, self._padding)


def _pad(x: Array, padding: list[tuple[int, int, int]]) -> Array:
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * 3 + padding)


def _matrices(x: Array, row_axes: int) -> Array:
    """Reshape `x` to a matrix for each group, with the next `row_axes` axes as its rows."""
    return x.reshape(len(x), math.prod(x.shape[1 : 1 + row_axes]), -1)


def _offsets(counts: Sizes, steps: Sizes) -> Iterator[np.ndarray]:
    return (np.multiply(index, steps) for index in itertools.product(*map(range, counts)))


def _window(x: Array, start: np.ndarray, counts: Sizes, steps: Sizes) -> Array:
    end = start + (np.array(counts) - 1) * steps + 1
    return jax.lax.slice(x, (0, 0, 0, *start), (*x.shape[:3], *end), (1, 1, 1, *steps))


def _over_taps(signal: Signal, kernel: Kernel, geometry: _Geometry, product: Any) -> Output:
    """Convolve with one shifted copy for each tap of the kernel."""
    kernel = kernel.reshape(*kernel.shape[:3], -1)
    offsets = _offsets(geometry.taps, geometry.dilation)

    def shifted(x: Array, offset: np.ndarray) -> Array:
        return _window(geometry.pad(x), offset, geometry.places, geometry.strides)

    # The copies are made on whichever side has fewer channels.
    if signal.shape[1] <= kernel.shape[1]:
        copies = jnp.stack([shifted(signal, offset) for offset in offsets], 1)
        return product(_matrices(kernel.swapaxes(2, 3), 1), _matrices(copies, 2))
    mixed = product(_matrices(jnp.moveaxis(kernel, 3, 1), 2), _matrices(signal, 1))
    mixed = mixed.reshape(len(signal), -1, kernel.shape[1], *signal.shape[2:])
    return functools.reduce(jnp.add, (shifted(mixed[:, n], at) for n, at in enumerate(offsets)))


def _over_places(signal: Signal, kernel: Kernel, geometry: _Geometry, product: Any) -> Output:
    """Convolve with one shifted copy for each place in the output, as for a kernel's gradient."""
    signal = geometry.pad(signal)
    offsets = _offsets(geometry.places, geometry.strides)
    taps, dilation = geometry.taps, geometry.dilation

    def spread(offset: np.ndarray) -> Array:
        after = geometry.padded_space - offset - (np.array(taps) - 1) * dilation - 1
        return _pad(kernel, list(zip(offset, after, np.subtract(dilation, 1), strict=True)))

    signal = signal.swapaxes(1, 2)
    if signal.shape[1] <= kernel.shape[1]:
        copies = jnp.stack([_window(signal, at, taps, dilation) for at in offsets], 1)
        out = product(_matrices(kernel, 1), _matrices(copies, 2).mT)
        return out.reshape(*kernel.shape[:2], -1, signal.shape[1]).swapaxes(2, 3)
    copies = jnp.stack([spread(offset) for offset in offsets], 1)
    out = product(_matrices(copies, 2), _matrices(signal, 1).mT)
    return jnp.moveaxis(out.reshape(len(signal), -1, kernel.shape[1], signal.shape[1]), 1, 3)
