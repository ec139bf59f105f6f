"""Signals, images or series from an NPZ file, with their labels. They keep the file's dtype."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from .npz import read_arrays

# n: samples, c: channels, l: length, h and w: height and width.
IMAGES, SERIES = ("nhw", "nchw", "nhwc"), ("nl", "nlc", "ncl")
_LAYOUTS = ("nl", "ncl", "nlc", *IMAGES)


class Labelled(NamedTuple):
    x: Shaped[Any, "samples channels *space"]
    # None where labels are not wanted.
    y: Int[Any, " samples"] | None


class Samples(NamedTuple):
    train: Labelled
    test: Labelled | None
    # That of each class number.
    labels: tuple[int, ...]
    # Of x in the file.
    axes: str


def _axes(path: Any, shape: tuple[int, ...], axes: str | None, layouts: Sequence[str]) -> str:
    possible = likely = [layout for layout in layouts if len(layout) == len(shape)]
    for channels in (range(1, 5), (1, 3)):
        if len(likely) > 1:
            likely = [
                layout
                for layout in likely
                if ("c" not in layout or shape[layout.index("c")] in channels)
                and (layout != "nhw" or shape[1] == shape[2])
            ]
    if axes is None and len(likely) == 1:
        axes = likely[0]
    if axes is None or axes not in possible:
        raise ValueError(
            f"{path}: cannot tell what the axes of x, of shape {shape}, are. Set data.axes to "
            f"one of {', '.join(possible or layouts)} (n samples, c channels, l length, h height, "
            "w width), and save x in that shape."
        )
    return axes


def channels_first(x: Any, axes: str) -> Any:
    """`axes` name the last axes of `x`."""
    places = len(axes.strip("nc").replace("c", ""))
    if "c" not in axes:
        return x.reshape(*x.shape[:-places], 1, *x.shape[-places:])
    order = list(range(x.ndim))
    order.insert(x.ndim - places - 1, order.pop(axes.index("c") - len(axes)))
    return x.transpose(order)


def read_labelled(
    path: str | Path | None,
    axes: str | None = None,
    *,
    layouts: Sequence[str] = _LAYOUTS,
    has_labels: bool = True,
    has_gaps: bool = False,
) -> Samples:
    """x and y, and x_test and y_test if they are there. With `has_gaps`, x may hold NaN."""
    names = ("x", "y")[: 1 + has_labels]
    if path is None:
        raise ValueError(f"Name the file: data.path=FILE.npz, with arrays {' and '.join(names)}.")
    with_gaps = ("x", "x_test") if has_gaps else ()
    arrays = read_arrays(path, names, [f"{name}_test" for name in names], with_gaps)
    if has_labels and ("x_test" in arrays) != ("y_test" in arrays):
        raise ValueError(f"{path} has only one of x_test and y_test. Save both or neither.")
    if layouts == SERIES and axes is None and arrays["x"].ndim == 3:
        axes = "nlc"
    axes, labels = _axes(path, arrays["x"].shape, axes, layouts), np.unique(arrays.get("y", []))

    def part(suffix: str) -> Labelled:
        x, y = arrays[f"x{suffix}"], arrays.get(f"y{suffix}")
        # Series end where their values do, so their arrays may differ in length.
        alike = [i for i, axis in enumerate(axes) if axis != "n" and not (has_gaps and axis == "l")]
        if x.ndim != len(axes) or any(x.shape[i] != arrays["x"].shape[i] for i in alike):
            raise ValueError(
                f"{path}: samples in x and x_test differ in shape, as the arrays are "
                f"{arrays['x'].shape} and {x.shape}. Make them alike."
            )
        if y is None:
            return Labelled(channels_first(x, axes), None)
        if y.shape not in ((len(x),), (len(x), 1)) or (y != y.astype(int)).any():
            raise ValueError(
                f"{path}: y{suffix} must hold one whole number for each of the {len(x)} samples, "
                f"but is {y.dtype} of shape {y.shape}. For one-hot rows, save y.argmax(1)."
            )
        if unseen := np.setdiff1d(y, labels).tolist():
            raise ValueError(f"{path}: y{suffix} has the labels {unseen}, which y lacks.")
        return Labelled(channels_first(x, axes), np.searchsorted(labels, y.ravel()))

    train, test = part(""), part("_test") if "x_test" in arrays else None
    return Samples(train, test, tuple(labels.astype(int).tolist()), axes)
