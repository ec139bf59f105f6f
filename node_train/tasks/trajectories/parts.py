"""Splits runs into parts for training, validation and the test, and cuts windows out of those."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ...data.grids import GridFile, Runs

# Fewer runs are split by time.
_LEAST_RUNS_TO_SPLIT = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """The frames from `start` to before `stop`, of some of a file's runs."""

    source: Runs
    runs: Int[np.ndarray, " runs"]
    start: int
    stop: int
    # Whether it is a stretch of a record, whose first frame is no more a start than any other.
    is_stretch: bool = False

    @classmethod
    def whole(cls, source: Runs) -> "Part":
        return cls(source, np.arange(source.count), 0, source.length)

    @property
    def length(self) -> int:
        return self.stop - self.start

    def starts(self, horizon: int) -> Int[np.ndarray, "windows 2"]:
        """Return the run and the first frame of every window of `horizon` more frames."""
        frames = np.arange(self.start, self.stop - horizon)
        return np.stack(np.meshgrid(self.runs, frames, indexing="ij"), -1).reshape(-1, 2)

    def blocks(self) -> Iterator[Float[np.ndarray, "times channels *space"]]:
        """Yield all its frames in blocks, of which each repeats the last frame before it."""
        for run in self.runs:
            for bounds in self.source.blocks(self.start, self.stop):
                yield self.source.frames(run, *bounds)


def three_parts(file: GridFile, validation: Any, test: Any) -> tuple[Part, Part | None, Part]:
    """Return the parts for training, validation and the test. The file's own go before a share."""
    rest, by_time = Part.whole(file.runs), file.runs.count < _LEAST_RUNS_TO_SPLIT
    total, checked = rest.length if by_time else len(rest.runs), None
    if file.test:
        held_out = Part.whole(file.test)
    else:
        rest, held_out = _split_off(rest, _count("task.test", test, total), by_time)
    if file.validation:
        checked = Part.whole(file.validation)
    elif validation:
        rest, checked = _split_off(rest, _count("task.validation", validation, total), by_time)
    return rest, checked, held_out


def _count(key: str, size: Any, total: int) -> int:
    if type(size) is int and size >= 1:
        return size
    if not (type(size) is float and 0 < size < 1):
        raise ValueError(f"{key} is a share below 1, or a number of runs or frames, not {size!r}.")
    return max(round(size * total), 1)


def _split_off(part: Part, count: int, by_time: bool) -> tuple[Part, Part]:
    """Return the part without its last `count` frames or without `count` runs, and then those."""
    least, total, unit = (2, part.length, "frames") if by_time else (1, len(part.runs), "runs")
    count = max(count, least)
    if total - count < least:
        raise ValueError(
            f"{part.source.name}: {count} of {total} {unit} cannot be held out. Give more data, or "
            "lower task.test or task.validation."
        )
    if by_time:
        cut = part.stop - count
        later = dataclasses.replace(part, start=cut, is_stretch=True)
        return dataclasses.replace(part, stop=cut), later
    # A file is often sorted by a parameter. The same runs go whatever the seed of training.
    order = np.random.default_rng(0).permutation(part.runs)
    rest, held = np.sort(order[count:]), np.sort(order[:count])
    return dataclasses.replace(part, runs=rest), dataclasses.replace(part, runs=held)
