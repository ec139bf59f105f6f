"""Lists the arrays that are live at a compiled step's peak, and the lines that made them."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backend import sources
from ..backend.buffers import Array, Lifetimes
from .executable import Executable

_PROFILE_POINTS = 200


class Buffer(NamedTuple):
    """An array that is live at a step's peak."""

    bytes: int
    shape: tuple[int, ...]
    dtype: str
    # As "file:line".
    source: str
    # If it is an argument of the step.
    name: str | None = None


class Peak(NamedTuple):
    # The largest first.
    buffers: list[Buffer]
    # The live bytes from the step's first operation to its last.
    profile: list[int]

    @classmethod
    def of(cls, executable: Executable, solve_lines: Sequence[str], step_line: str) -> "Peak":
        """Read the peak from the program's text. It is empty if XLA has changed that format."""
        text, names = executable.compiled.as_text() or "", executable.array_names
        try:
            return cls._read(Lifetimes(text), names, solve_lines, step_line)
        except (LookupError, ValueError):
            return cls([], [])

    @classmethod
    def _read(
        cls, lifetimes: Lifetimes, names: Sequence[str], solve_lines: Sequence[str], step_line: str
    ) -> "Peak":
        def buffer(array: Array) -> Buffer:
            frames = list(lifetimes.frames(array))
            # JAX may cut a traceback at the nearest `jit`, which diffrax puts around each solve.
            is_of_solve = "diffeqsolve" in array.origin and len(set(solve_lines)) == 1
            lines = sources.users_lines(frames) + (list(solve_lines) if is_of_solve else [])
            source = next(iter(lines + sources.models_lines(frames)), step_line)
            # Newer versions of JAX pass closed-over arrays first.
            place = (
                -1 if array.argument is None else array.argument - lifetimes.arguments + len(names)
            )
            return Buffer(
                array.bytes, array.shape, array.dtype, source, names[place] if place >= 0 else None
            )

        profile, width = lifetimes.profile, -(-len(lifetimes.profile) // _PROFILE_POINTS)
        points = [max(profile[i : i + width]) for i in range(0, len(profile), max(width, 1))]
        return cls(list(map(buffer, lifetimes.at_peak)), points)

    def largest_groups(self, count: int) -> list[dict[str, Any]]:
        """Return the largest arrays as JSON, with like arrays from one line listed once."""
        groups = collections.Counter(self.buffers).items()
        largest = sorted(groups, key=lambda group: -group[0].bytes * group[1])[:count]
        return [buffer._asdict() | {"count": copies} for buffer, copies in largest]
