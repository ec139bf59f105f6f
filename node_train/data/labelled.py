"""Labelled signals or images from an NPZ file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .npz import read_arrays

# n: samples, c: channels, l: length, h and w: height and width.
_LAYOUTS = ("nl", "ncl", "nlc", "nhw", "nchw", "nhwc")


class Labelled(NamedTuple):
    x: Float[Any, "samples channels *space"]
    y: Int[Any, " samples"]


def _channels_first(path: Any, x: np.ndarray, axes: str | None) -> np.ndarray:
    possible = [layout for layout in _LAYOUTS if len(layout) == x.ndim]
    likely = [
        layout
        for layout in possible
        if ("c" not in layout or x.shape[layout.index("c")] <= 4)
        and (layout != "nhw" or x.shape[1] == x.shape[2])
    ]
    if axes is None and len(likely) == 1:
        axes = likely[0]
    if axes is None or axes not in possible:
        raise ValueError(
            f"{path}: cannot tell what the axes of x, of shape {x.shape}, are. Set data.axes to "
            f"one of {', '.join(possible or _LAYOUTS)} (n samples, c channels, l length, h height, "
            "w width)."
        )
    return (np.moveaxis(x, axes.index("c"), 1) if "c" in axes else x[:, None]).astype(float)


def read_labelled(
    path: str | Path | None, axes: str | None = None
) -> tuple[Labelled, Labelled | None, tuple[int, ...]]:
    """x and y, x_test and y_test if they are there, and the label of each class number."""
    if path is None:
        raise ValueError("Name the file to classify: data.path=FILE.npz, with arrays x and y.")
    arrays = read_arrays(path, ("x", "y"), optional=("x_test", "y_test"))
    if ("x_test" in arrays) != ("y_test" in arrays):
        raise ValueError(f"{path} has only one of x_test and y_test. Save both or neither.")
    labels = np.unique(arrays["y"])

    def part(suffix: str) -> Labelled:
        x, y = _channels_first(path, arrays[f"x{suffix}"], axes), arrays[f"y{suffix}"]
        if y.shape not in ((len(x),), (len(x), 1)) or (y != y.astype(int)).any():
            raise ValueError(
                f"{path}: y{suffix} must hold one whole number for each of the {len(x)} samples, "
                f"but is {y.dtype} of shape {y.shape}. For one-hot rows, save y.argmax(1)."
            )
        if unseen := np.setdiff1d(y, labels).tolist():
            raise ValueError(f"{path}: y{suffix} has the labels {unseen}, which y lacks.")
        return Labelled(x, np.searchsorted(labels, y.ravel()))

    train, test = part(""), part("_test") if "x_test" in arrays else None
    if test and test.x.shape[1:] != train.x.shape[1:]:
        raise ValueError(f"{path}: samples in x and x_test differ in shape. Make them alike.")
    return train, test, tuple(labels.astype(int).tolist())
