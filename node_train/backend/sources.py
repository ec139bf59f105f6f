"""Finds the line of the user's code behind an operation."""

import inspect
import itertools
import os
import site
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

from jax.extend.core import JaxprEqn

# The file and line of each frame of a traceback, the innermost first.
Frames = Iterable[tuple[str, int]]

_PACKAGE = Path(__file__).parents[1]
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_NUMERICAL = {"jax", "equinox", "diffrax", "optax", "optimistix", "lineax", "jaxtyping", "beartype"}
_OWN_MODELS = (str(_PACKAGE / "zoo"), str(_PACKAGE / "tasks"))
_TRACER = str(_PACKAGE / "planning" / "program.py")


def users_lines(frames: Frames) -> list[str]:
    """Return "file:line" for each frame that is in no installed package, nor in this one."""
    return _lines(
        frames, lambda file: not file.startswith((*_INSTALLED, str(_PACKAGE), "<string>"))
    )


def models_lines(frames: Frames) -> list[str]:
    """Return "file:line" for each frame in a built-in model or in a third party's package.

    The numerical libraries themselves, such as JAX and diffrax, are left out.
    """

    def is_of_model(file: str) -> bool:
        if file.startswith(str(_PACKAGE)):
            return file.startswith(_OWN_MODELS)
        return "site-packages" in file and _NUMERICAL.isdisjoint(Path(file).parts)

    return _lines(frames, is_of_model)


def is_own_machinery(file: str) -> bool:
    """Return whether `file` is in this package, and not one of its built-in models or tasks."""
    return file.startswith(f"{_PACKAGE}{os.sep}") and not file.startswith(_OWN_MODELS)


def _lines(frames: Frames, is_wanted: Callable[[str], bool]) -> list[str]:
    # Frames outside the tracer only asked for the plan, and are no part of the step.
    inside = itertools.takewhile(lambda frame: frame[0] != _TRACER, frames)
    return [f"{file}:{line}" for file, line in inside if is_wanted(file)]


def frames_of(equation: JaxprEqn) -> Frames:
    traceback = equation.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def definition_line(function: Callable) -> str:
    """Return "file:line" for the definition of a function, a partial or a callable object."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "unknown:0"
