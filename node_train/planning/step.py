"""`Plan.step`: calls the compiled step inside its budget, and plans for shapes that are new."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from jaxtyping import PyTree
from tqdm import tqdm

from .allocator import Allocator
from .arguments import Shapes, changed_shapes, shapes_of, split
from .program import Executable

# A short last batch is one more shape, and a growing horizon a few.
MANY_SHAPES = 5
MANY_SHAPES_ADVICE = (
    f"That makes {MANY_SHAPES} shapes, and each is compiled anew. Pad the arrays to one shape, or "
    "to a few."
)


class Step:
    """`replan(args)` gives the executable for arguments of another shape."""

    def __init__(
        self, executable: Executable, allocator: Allocator, replan: Callable[[tuple], Executable]
    ) -> None:
        self._first, self._allocator, self._replan = executable, allocator, replan
        self._executables: dict[Shapes, Executable] = {executable.shapes: executable}
        allocator.expect(executable)

    @property
    def compiled(self) -> Any:
        """JAX's executable for the shapes that were planned first."""
        return self._first.compiled

    def __call__(self, *args: PyTree) -> PyTree:
        arrays, layout = split(args)
        self._first.require_layout(layout)
        shapes = shapes_of(arrays)
        if shapes not in self._executables:
            self._add(args, shapes)
        return self._allocator.run(lambda: self._executables[shapes].on_arrays(arrays))

    def _add(self, args: tuple, shapes: Shapes) -> None:
        change = changed_shapes(self._first.names, args, self._first.shapes)
        tqdm.write(f"plan: {change}, so that is planned in the same budget.", file=sys.stderr)
        self._executables[shapes] = self._replan(args)
        self._allocator.expect(*self._executables.values())
        self._allocator.rebase()
        if len(self._executables) == MANY_SHAPES:
            warnings.warn(f"{change}. {MANY_SHAPES_ADVICE}", stacklevel=3)
