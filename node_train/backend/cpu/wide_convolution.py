"""Computes a convolution with its channels last, which is fast on a CPU if they are many.

XLA puts channels last by itself only outside loops. Inside a solver's loop, a convolution in any
other layout is computed one element at a time, ten times as slowly or more.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..jaxprs import rewritten
from .convolution import fewer_channels

# With so few channels on one side, as in an image, it does not pay to put channels last.
FEW_CHANNELS = 4
# Nor does it up to so many, if the convolution cannot then be a product.
SOME_CHANNELS = 16
# Each shift is a copy to hold.
_MOST_SHIFTS = 7

Padding = Sequence[tuple[int, int]]
Image = Float[Array, "sample height width channel"]
Kernel = Float[Array, "rows columns channel out"]


def channels_last(dims: int) -> jax.lax.ConvDimensionNumbers:
    state = (0, dims + 1, *range(1, dims + 1))
    return jax.lax.ConvDimensionNumbers(state, (dims + 1, dims, *range(dims)), state)


def suits_product(lhs: Any, rhs: Any, out: Any, **params: Any) -> bool:
    """Return whether `convolve` can use a product, given that `convolution.can_rewrite` holds."""
    numbers = params["dimension_numbers"]
    spacings = [params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
    is_plain = params["feature_group_count"] == params["batch_group_count"] == np.max(spacings) == 1
    taps = [rhs.shape[axis] for axis in numbers.rhs_spec[2:]]
    places = [out.shape[axis] for axis in numbers.out_spec[2:]]
    return is_plain and len(taps) == 2 and max(min(taps, places, key=math.prod)) <= _MOST_SHIFTS


def prefers_channels_first(lhs: Any, rhs: Any, out: Any, **params: Any) -> bool:
    """Return whether `convolution.convolve` is faster than `convolve`, given that it applies."""
    most = FEW_CHANNELS if suits_product(lhs, rhs, out, **params) else SOME_CHANNELS
    return fewer_channels(lhs, rhs, out, **params) <= most


def convolve(lhs: Array, rhs: Array, *, as_product: bool, **params: Any) -> Array:
    """Return `conv_general_dilated_p.bind(lhs, rhs, **params)`, computed with channels last.

    With `as_product` it is a matrix product, which holds shifted copies of the input.
    """
    given = params["dimension_numbers"]
    numbers = channels_last(lhs.ndim - 2)
    lhs = jnp.moveaxis(lhs, given.lhs_spec, numbers.lhs_spec)
    rhs = jnp.moveaxis(rhs, given.rhs_spec, numbers.rhs_spec)
    if as_product:
        by_taps = math.prod(rhs.shape[:2]) <= math.prod(_places(lhs, rhs, params["padding"]))
        method = _over_taps if by_taps else _over_places
        out = method(lhs, rhs, params["padding"], params["precision"])
    else:
        out = _without_negative_padding(lhs, rhs, params | {"dimension_numbers": numbers})
    return jnp.moveaxis(out, numbers.out_spec, given.out_spec)


def _without_negative_padding(lhs: Array, rhs: Array, params: dict[str, Any]) -> Array:
    """Convolve with channels last, and cut the result where negative padding would cut the input.

    In this layout XLA gives wrong numbers for some negative paddings, which transposes have too.
    """
    bind = jax.lax.conv_general_dilated_p.bind
    places = jax.eval_shape(functools.partial(bind, **params), lhs, rhs).shape[1:-1]
    padding, kept = [], []
    for (low, high), stride, count in zip(
        params["padding"], params["window_strides"], places, strict=True
    ):
        dropped = max(-(low // stride), 0)
        padding.append((low + dropped * stride, max(high, 0)))
        kept.append(slice(dropped, dropped + count))
    return bind(lhs, rhs, **params | {"padding": tuple(padding)})[:, *kept]


def with_channels_last(fn: Callable) -> Callable:
    """Wrap `fn` so that its convolutions have channels last, for code that no plan compiles."""
    rule = functools.partial(convolve, as_product=False)
    return rewritten(fn, {jax.lax.conv_general_dilated_p: rule})


def _places(image: Image, kernel: Kernel, padding: Padding) -> list[int]:
    """Return the height and width of the output."""
    return (np.sum(padding, 1) + image.shape[1:-1] - kernel.shape[:-2] + 1).tolist()


def _window(x: Image, axis: int, start: int, length: int) -> Image:
    """Return a slice of `x` along `axis`, with zeros where it reaches beyond `x`."""
    edges = [(0, 0, 0)] * x.ndim
    start = min(max(start, -length), x.shape[axis])
    edges[axis] = (-start, start + length - x.shape[axis], 0)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), edges)


def _side_by_side(x: Image, axis: int, starts: range, length: int) -> Image:
    """Concatenate shifted slices of `x` along the channel axis."""
    return jnp.concatenate([_window(x, axis, start, length) for start in starts], -1)


def _over_taps(image: Image, kernel: Kernel, padding: Padding, precision: Any) -> Image:
    """Convolve by shifting columns before the product and rows after it.

    A 3 x 3 kernel then takes 3 + 3 copies, and not 9.
    """
    (top, _), (left, _) = padding
    height, width = _places(image, kernel, padding)
    rows, columns, _, outs = kernel.shape
    copies = _side_by_side(image, 2, range(-left, columns - left), width)
    weights = jnp.moveaxis(kernel, 0, 2).reshape(-1, rows * outs)
    mixed = jnp.matmul(copies.reshape(-1, len(weights)), weights, precision=precision)
    parts = jnp.split(mixed.reshape(*copies.shape[:3], -1), rows, -1)
    return functools.reduce(jnp.add, (_window(x, 1, i - top, height) for i, x in enumerate(parts)))


def _over_places(image: Image, kernel: Kernel, padding: Padding, precision: Any) -> Image:
    """Convolve where the kernel is large and the output small, as in a kernel's gradient."""
    (top, _), (left, _) = padding
    height, width = _places(image, kernel, padding)
    # What is summed over comes first: the true samples, which stand where channels usually do.
    image, kernel = image.swapaxes(0, 3), jnp.moveaxis(kernel, 2, 0)
    across = _side_by_side(image, 2, range(-left, width - left), kernel.shape[2])
    down = _side_by_side(kernel, 1, range(top, top - height, -1), image.shape[1])
    across, down = (x.reshape(-1, x.shape[-1]) for x in (across, down))
    out = jnp.matmul(across.T, down, precision=precision)
    return out.reshape(width, image.shape[-1], height, -1).transpose(1, 2, 0, 3)
