"""Signals, images or series from an NPZ file, with their labels. They keep the file's dtype."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from .likeness import may_have_time_last, other_scale
from .npz import read_arrays, stored_names

# n: samples, c: channels, l: length, h and w: height and width.
IMAGES, SERIES = ("nhw", "nchw", "nhwc"), ("nl", "nlc", "ncl")
_LAYOUTS = ("nl", "ncl", "nlc", *IMAGES)
# What may follow x or y in the name of a part's array, in either case.
_SUFFIXES = {
    "train": ("", "_train"),
    "validation": ("_val", "_valid", "_validation"),
    "test": ("_test",),
}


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
    validation: Labelled | None = None
    # Each of the file's parts, by the name of its x there.
    by_name: Mapping[str, Labelled] = MappingProxyType({})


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


def _array_names(path: str | Path, letters: str, is_strict: bool) -> dict[str, dict[str, str]]:
    """Return, for each part that the file has, the name of its array for each of x and y."""
    stored, parts = stored_names(path), {}
    for part, suffixes in _SUFFIXES.items():
        names = {}
        for letter in letters:
            found = [name for name in stored if name.lower() in [letter + x for x in suffixes]]
            if not is_strict:
                found = [name for name in found if name in ("x", "y", "x_test", "y_test")]
            if len(found) > 1:
                raise ValueError(f"{path} has both {found[0]} and {found[1]}. Keep one of them.")
            if found:
                names[letter] = found[0]
        if part == "train":
            # The reader reports an array that is missing.
            parts[part] = {letter: letter for letter in letters} | names
        elif len(names) == len(letters):
            parts[part] = names
        elif names:
            suffix = next(iter(names.values()))[1:]
            raise ValueError(
                f"{path} has only one of x{suffix} and y{suffix}. Save both or neither."
            )
    return parts


def read_labelled(
    path: str | Path | None,
    axes: str | None = None,
    any_scale: bool | None = None,
    *,
    layouts: Sequence[str] = _LAYOUTS,
    has_labels: bool = True,
    has_gaps: bool = False,
    is_strict: bool = True,
) -> Samples:
    """Read x and y, and the parts for validation and the test if the file has them.

    With `has_gaps`, x may hold NaN. Without `is_strict`, only the names x, y, x_test and y_test
    count, and the axes and scales are taken on trust.
    """
    letters = "xy" if has_labels else "x"
    if path is None:
        raise ValueError(f"Name the file: data.path=FILE.npz, with arrays {' and '.join(letters)}.")
    names = _array_names(path, letters, is_strict)
    wanted = [name for part in names.values() for name in part.values()]
    with_gaps = [part["x"] for part in names.values() if has_gaps]
    arrays, first = read_arrays(path, wanted, with_gaps=with_gaps), names["train"]
    shape = arrays[first["x"]].shape
    if layouts == SERIES and axes is None and len(shape) == 3:
        if is_strict and may_have_time_last(arrays[first["x"]]):
            raise ValueError(
                f"{path}: {first['x']}, of shape {shape}, looks like [samples, channels, length]. "
                f"If it is, set data.axes=ncl. If each series does have {shape[1]} rows of "
                f"{shape[2]} channels, set data.axes=nlc."
            )
        axes = "nlc"
    axes = _axes(path, shape, axes, layouts)
    labels = np.unique(arrays[first["y"]] if has_labels else [])

    def part(own: dict[str, str]) -> Labelled:
        x = arrays[own["x"]]
        # Series end where their values do, so their arrays may differ in length.
        alike = [i for i, axis in enumerate(axes) if axis != "n" and not (has_gaps and axis == "l")]
        if x.ndim != len(axes) or any(x.shape[i] != shape[i] for i in alike):
            raise ValueError(
                f"{path}: samples in {first['x']} and {own['x']} differ in shape, as the arrays "
                f"are {shape} and {x.shape}. Make them alike."
            )
        if not has_labels:
            return Labelled(channels_first(x, axes), None)
        y = arrays[own["y"]]
        if y.shape not in ((len(x),), (len(x), 1)) or (y != y.astype(int)).any():
            raise ValueError(
                f"{path}: {own['y']} must hold one whole number for each of the {len(x)} samples, "
                f"but is {y.dtype} of shape {y.shape}. For one-hot rows, save y.argmax(1)."
            )
        if unseen := np.setdiff1d(y, labels).tolist():
            raise ValueError(
                f"{path}: {own['y']} has the labels {unseen}, which {first['y']} lacks."
            )
        return Labelled(channels_first(x, axes), np.searchsorted(labels, y.ravel()))

    parts = {name: part(own) for name, own in names.items()}
    named = {names[name]["x"]: x for name, x in parts.items()}
    classes = tuple(labels.astype(int).tolist())
    found = Samples(
        parts["train"], parts.get("test"), classes, axes, parts.get("validation"), named
    )
    if is_strict and not any_scale:
        require_one_scale(path, found)
    return found


def require_one_scale(path: str | Path | None, samples: Samples) -> None:
    """Refuse a file whose held-out parts seem to be in other units than its training part."""
    first, *others = samples.by_name
    for name in others:
        if difference := other_scale(samples.train.x, samples.by_name[name].x):
            raise ValueError(
                f"{path}: {name} is on another scale than {first}: {difference}. Save both in the "
                "same units. If they are, set data.any_scale=true."
            )
