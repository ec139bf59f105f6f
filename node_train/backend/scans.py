"""Hands the user's calls of `jax.lax.scan` to a function of ours, while one thread traces a step.

A library may have imported `scan` by name, so it is the primitive's `bind` that is replaced. As
in `default_adjoint`, the choice lives in a context that is part of the key of JAX's caches.
"""

import dataclasses
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import diffrax
import equinox
import jax
import jax.core
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.extend.core.primitives import scan_p

from . import effects, sources
from .jaxprs import unclosed

Arrays = Sequence[Any]

_context = jax.make_user_context(None)
_stock_bind = scan_p.bind
_SCAN_CODE = inspect.unwrap(jax.lax.scan).__code__
_JAX = f"{Path(jax.__file__).parent}{os.sep}"
# These arrange their own recomputation.
_LEFT_ALONE = (
    f"{Path(diffrax.__file__).parent}{os.sep}",
    str(Path(equinox.__file__).parent / "internal/_loop/bounded.py"),
)


def count_operands(body: Any, operands: Arrays, stacked_outputs: Arrays) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carried.

    They are told apart by their types, as the parameters that say so differ between versions.
    """

    def unstacked(outer: Arrays, inner: Arrays) -> int:
        return sum(_rank(x) == _rank(y) for x, y in zip(outer, inner, strict=True))

    carried = unstacked(stacked_outputs, body.out_avals)
    return unstacked(operands, body.in_avals) - carried, carried


def _rank(aval: Any) -> int | None:
    return getattr(aval, "ndim", None)


def split_outputs(equation: JaxprEqn) -> tuple[list[Any], list[Any]]:
    """Return the types of the carried outputs of a scan, and those of its stacked outputs."""
    inputs, outputs = ([v.aval for v in each] for each in (equation.invars, equation.outvars))
    _, carried = count_operands(equation.params["jaxpr"], inputs, outputs)
    return outputs[:carried], outputs[carried:]


@dataclasses.dataclass(frozen=True, eq=False)
class Scan:
    """One call of `jax.lax.scan`, on flat lists of arrays."""

    operands: Arrays
    params: dict[str, Any]

    @property
    def can_be_repeated(self) -> bool:
        """Whether running its body again gives the same values, and cannot be seen."""
        # A `Ref` may have been written to by then.
        has_arrays = all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in self.operands)
        return has_arrays and not effects.has_effects(unclosed(self.params["jaxpr"]))

    def as_written(self) -> Arrays:
        """Return the carried and then the stacked outputs, from JAX's own scan."""
        return _stock_bind(*self.operands, **self.params)

    def arguments(self) -> tuple[Callable, list[Any], list[Any]]:
        """Return the `f`, `init` and `xs` with which `jax.lax.scan` would compute the same."""
        body, inputs = self.params["jaxpr"], list(map(jax.typeof, self.operands))
        outputs, _ = scan_p.abstract_eval(*inputs, **self.params)
        fixed, carried = count_operands(body, inputs, outputs)
        operands = list(self.operands)

        def step(carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            results = jaxpr_as_fun(body)(*operands[:fixed], *carry, *x)
            return results[:carried], results[carried:]

        return step, operands[fixed : fixed + carried], operands[fixed + carried :]


def _is_users(frame: FrameType | None) -> bool:
    """Return whether `frame` is a call of `jax.lax.scan` from outside the solvers and adjoints."""
    # JAX's transformations bind the primitive too, for scans that have been seen already.
    if frame is None or frame.f_code is not _SCAN_CODE:
        return False
    while frame.f_back and frame.f_code.co_filename.startswith(_JAX):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return not (file.startswith(_LEFT_ALONE) or sources.is_own_machinery(file))


def _bind(*operands: Any, **params: Any) -> Any:
    frame = inspect.currentframe()
    if (run := _context.value) is None or not _is_users(frame and frame.f_back):
        return _stock_bind(*operands, **params)
    return run(Scan(operands, params))


def with_scans(function: Callable, run: Callable[[Scan], Arrays]) -> Callable:
    """Return `function`, with each of the user's scans computed by `run`, which is hashable."""

    def call(*args: Any, **kwargs: Any) -> Any:
        scan_p.bind = _bind
        with _context(run):
            return function(*args, **kwargs)

    return call
