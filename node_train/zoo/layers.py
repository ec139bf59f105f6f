"""The settings that the networks on grids share: dimensions, boundaries and activations."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..checks import require_count
from .shapes import require_shape

Periodic = bool | Sequence[bool]
SPACE_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_ACTIVATIONS = "celu elu gelu leaky_relu mish relu selu sigmoid silu softplus swish tanh"


def require_dims(dims: int) -> None:
    if dims not in SPACE_NAMES:
        raise ValueError(f"dims must be 1 (signals), 2 (images) or 3 (volumes), not {dims}.")


def require_kernel(kernel: int) -> None:
    require_count("kernel", kernel)
    if kernel % 2 == 0:
        raise ValueError(f"kernel must be odd, so that it has a centre, not {kernel}.")


def activation_of(activation: Callable | str) -> Callable:
    """Return the function itself, or the one of that name in `jax.nn`."""
    if callable(activation):
        return activation
    if activation not in _ACTIVATIONS.split():
        raise ValueError(
            f"activation must be a function or one of {_ACTIVATIONS.replace(' ', ', ')}, not "
            f"{activation!r}."
        )
    return getattr(jax.nn, activation)


def periodic_axes(periodic: Periodic, dims: int) -> tuple[int, ...]:
    """Return the periodic axes of a state whose axis 0 holds its channels."""
    flags = list(periodic) if isinstance(periodic, list | tuple) else [periodic] * dims
    if len(flags) != dims or not all(isinstance(flag, bool) for flag in flags):
        raise ValueError(
            f"periodic must be true, false or a list of {dims} of those, not {periodic!r}."
        )
    return tuple(axis for axis, flag in enumerate(flags, 1) if flag)


def convolved(
    conv: eqx.nn.Conv, y: Float[Array, "..."], periodic: tuple[int, ...] = ()
) -> Float[Array, "..."]:
    """Apply a convolution so that it keeps the size, and wraps round the `periodic` axes of `y`."""
    require_shape(y, (conv.in_channels, *SPACE_NAMES[conv.num_spatial_dims]))
    reach = conv.weight.shape[-1] // 2
    if periodic and reach:
        y = jnp.pad(y, [(reach * (axis in periodic),) * 2 for axis in range(y.ndim)], "wrap")
    zeros = [(0, 0) if axis in periodic else (reach, reach) for axis in range(1, y.ndim)]
    weight = conv.weight.astype(y.dtype)
    mixed = jax.lax.conv_general_dilated(y[None], weight, (1,) * len(zeros), zeros)[0]
    return mixed + jnp.asarray(conv.bias)
