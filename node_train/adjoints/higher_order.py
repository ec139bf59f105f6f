"""Adjoints for derivatives of a solve other than one gradient."""

import functools
from typing import Any, final

import diffrax
import jax

from ..backend import diffrax_internals
from .batch import Vmaps
from .call import Call, UnsupportedError
from .derivatives import with_any_derivative
from .listed_times import with_sound_time_derivatives
from .precision import full_precision
from .sample import Arrays, Function, whole, wrap_loop


@final
class ForwardMode(diffrax.ForwardMode):
    """Extends diffrax's `ForwardMode` to wrapped solvers, and to the other adjoints' precision."""

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = with_sound_time_derivatives(Call(**keywords))
        solver = diffrax_internals.with_scan_kind(call.solver, "lax")
        with full_precision(solver, call.is_adaptive):
            loop = diffrax_internals.plain_loop
            return diffrax_internals.diffrax_loop(self, loop, loop, **call.keywords(solver=solver))


def _on_batch(function: Function, vmaps: Vmaps, arrays: Arrays) -> Arrays:
    if jax.make_jaxpr(run := functools.partial(whole, function, vmaps))(arrays).effects:
        raise UnsupportedError("second derivatives of a solve that has effects")
    return with_any_derivative(run, arrays)


@final
class HigherOrderAdjoint(diffrax.AbstractAdjoint):
    """Lets JAX differentiate a solve in either mode and to any order, from its gradient alone.

    Each derivative solves again, and keeps nothing afterwards. Its time follows the steps taken.

    Attributes:
        adjoint: A `ReplayAdjoint`, which takes each gradient.
    """

    adjoint: diffrax.AbstractAdjoint

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return wrap_loop(self.adjoint, Call(**keywords), _on_batch)
