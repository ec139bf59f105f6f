"""A readable error for a state of the wrong shape."""

from jaxtyping import Array


def require_shape(y: Array, shape: tuple[int | str, ...]) -> None:
    """Named axes in `shape` may have any size."""
    if y.ndim != len(shape) or any(
        isinstance(want, int) and want != got for want, got in zip(shape, y.shape, strict=True)
    ):
        raise ValueError(
            f"This model takes one state of shape ({', '.join(map(str, shape))}), but got "
            f"{y.shape}. Check its size; for a batch, use nt.solve(..., batched=True) or vmap."
        )
