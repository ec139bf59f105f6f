"""Settles which axis of an array holds its runs, its times, its channels and its grid."""

import re
from collections.abc import Collection, Sequence
from typing import Any

_LEGEND = "n for runs, t for times, c for channels, and x, y and z for the grid"
_NAMES = {
    "n": "batch case ensemble member number realization run sample sim simulation traj trajectory",
    "t": "frame snapshot step t time time_step timestep valid_time",
    "c": "c channel component feature field species var variable",
    "x": (
        "col column depth height i j k lat latitude lev level lon longitude nx ny nz plev point "
        "pressure_level rlat rlon row south_north space west_east width x xc y yc z"
    ),
}
# More would be an axis of the grid.
_MOST_LIKELY_CHANNELS = 16


def given_axes(axes: Any, shape: Sequence[int], where: str) -> str:
    """Return `data.axes` as `Variable.axes`, whose grid keeps the file's order."""
    is_sound = isinstance(axes, str) and re.fullmatch("[ntcxyz]+", axes) and "t" in axes
    if not (is_sound and len(set(axes)) == len(axes) == len(shape) and set(axes) & set("xyz")):
        raise ValueError(
            f"{where}: data.axes={axes} does not suit the shape {tuple(shape)}. Give one letter "
            f"to each axis: {_LEGEND}. Only n and c may be left out."
        )
    return _in_order(axes)


def _in_order(axes: str) -> str:
    letters = iter("xyz")
    return re.sub("[xyz]", lambda _: next(letters), axes)


def usual_axes(shape: Sequence[int], where: str) -> str:
    """Return the axes of [runs, times, channels, *space], unless the shape suggests others."""
    if 4 <= len(shape) <= 6:
        channels, *space = shape[2:]
        if channels == 1 or (channels < min(space) and channels <= _MOST_LIKELY_CHANNELS):
            return "ntcxyz"[: len(shape)]
    raise ambiguous(
        where, f"its shape {tuple(shape)} does not look like [runs, times, channels, *space]"
    )


def named_axes(sizes: dict[str, int], dated: Collection[str], where: str) -> str:
    """Return the axes that the names of the dimensions suggest. `dated` ones hold dates."""

    def letter(name: str) -> str:
        plain = re.sub("(?<=[a-z])s$", "", name.lower()).replace("trajectorie", "trajectory")
        known = [key for key, names in _NAMES.items() if {name.lower(), plain} & {*names.split()}]
        return "1" if sizes[name] == 1 else "t" if name in dated else [*known, "?"][0]

    axes = "".join(map(letter, sizes))
    is_clear = axes.count("t") == 1 and axes.count("n") <= 1 >= axes.count("c")
    if "?" in axes or not (is_clear and 1 <= axes.count("x") <= 3):
        raise ambiguous(where, f"its dimensions {sizes} are not plainly one of time and a grid")
    return _in_order(axes)


def ambiguous(where: str, reason: str) -> ValueError:
    return ValueError(
        f"{where}: the axes are ambiguous, as {reason}. Set data.axes to a letter for each axis, "
        f"such as ntcx or txy: {_LEGEND}."
    )
