"""Presents arrays on disk as runs of frames, whatever the order of their axes."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .clock import Clock

# So many numbers are read at a time in a pass over a file.
_BLOCK_SIZE = 2**22
# NetCDF leaves about 1e37 where nothing was written.
_LARGEST_VALUE = 1e30
# These stand for a missing value by custom, often with no attribute that says so.
_MARKERS = (-999, -9999, -32767, -32768)


class Variable(NamedTuple):
    """An array in a file, which `read(index)` reads a part of."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[tuple], np.ndarray]
    # A letter for each axis: n for runs, t for times, c for channels, x, y and z for the axes of
    # the grid in their order, and 1 for an axis of length one.
    axes: str

    def length(self, letter: str) -> int:
        return self.shape[self.axes.index(letter)] if letter in self.axes else 1

    @property
    def space(self) -> tuple[int, ...]:
        return tuple(self.length(letter) for letter in "xyz" if letter in self.axes)

    def frames(self, run: int, start: int, stop: int) -> Float[np.ndarray, "times channels *space"]:
        chosen = {"n": run, "t": slice(start, stop), "1": 0}
        values = self.read(tuple(chosen.get(letter, slice(None)) for letter in self.axes))
        left = [letter for letter in self.axes if letter not in "n1"]
        values = values.transpose([left.index(letter) for letter in "tcxyz" if letter in left])
        return np.array(values if "c" in left else values[:, None], np.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """Runs of equally many frames, whose channels are those of the `variables` in turn."""

    path: str
    variables: tuple[Variable, ...]
    clock: Clock

    @property
    def name(self) -> str:
        return f"{self.path}, array {', '.join(repr(each.name) for each in self.variables)}"

    @property
    def count(self) -> int:
        return self.variables[0].length("n")

    @property
    def length(self) -> int:
        return self.variables[0].length("t")

    @property
    def space(self) -> tuple[int, ...]:
        return self.variables[0].space

    @property
    def channels(self) -> tuple[str, ...]:
        """A name for each channel."""
        return tuple(
            each.name if each.length("c") == 1 else f"{each.name}[{number}]"
            for each in self.variables
            for number in range(each.length("c"))
        )

    def frames(self, run: int, start: int, stop: int) -> Float[np.ndarray, "times channels *space"]:
        return np.concatenate([each.frames(run, start, stop) for each in self.variables], 1)

    @property
    def frame_size(self) -> int:
        """How many numbers one frame holds."""
        return len(self.channels) * math.prod(self.space)

    def blocks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the bounds of stretches that are small enough to read, and share their ends."""
        size = max(_BLOCK_SIZE // self.frame_size, 1)
        for first in range(start, max(stop - 1, start + 1), size):
            yield first, min(first + size + 1, stop)

    def require_complete(self) -> None:
        """Read the whole of every array, and raise `ValueError` at the first missing value."""
        for each in self.variables:
            for run in range(self.count):
                for start, stop in self.blocks(0, self.length):
                    values = each.frames(run, start, stop)
                    if (is_missing := _is_missing(values)).any():
                        place = np.unravel_index(is_missing.argmax(), values.shape)
                        raise ValueError(
                            f"{self.path}, array {each.name!r}: a value is missing. Run {run} has "
                            f"{values[place]:g} in frame {start + place[0]}, at channel and place "
                            f"{list(map(int, place[1:]))}. Fill the gaps, as with xarray's "
                            "interpolate_na or fillna, or cut them out of the file."
                        )


def _is_missing(values: np.ndarray) -> np.ndarray:
    sizes, is_marker = np.abs(values), np.isin(values, _MARKERS)
    # A real value can be such a number too, but is then not far beyond all the others.
    is_apart = is_marker.any() and sizes[is_marker].min() > 2 * sizes[~is_marker].max(initial=0)
    return ~(sizes < _LARGEST_VALUE) | (is_marker & is_apart)
