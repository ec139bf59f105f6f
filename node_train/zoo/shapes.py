"""Readable errors for a state of the wrong shape, and for layers of no size."""

from jaxtyping import Array

# Each layer is traced and compiled on its own.
_MOST_LAYERS = 1000


def require_shape(y: Array, shape: tuple[int | str, ...]) -> None:
    """Named axes in `shape` may have any size."""
    if y.ndim != len(shape) or any(
        isinstance(want, int) and want != got for want, got in zip(shape, y.shape, strict=True)
    ):
        raise ValueError(
            f"This model takes one state of shape ({', '.join(map(str, shape))}), but got "
            f"{y.shape}. Check its size; for a batch, use nt.solve(..., batched=True) or vmap."
        )


def require_layers(width: int, depth: int) -> None:
    if not (isinstance(width, int) and isinstance(depth, int) and width >= 1 and depth >= 0):
        raise ValueError(
            f"width must be a whole number from 1 and depth from 0, not {width!r} and {depth!r}."
        )
    if depth > _MOST_LAYERS:
        raise ValueError(f"depth={depth} is over the limit of {_MOST_LAYERS}. Lower model.depth.")
