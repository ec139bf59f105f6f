"""Tells which side effects a traced program has, so that planning never repeats them."""

from typing import Any

from jax.extend.core import Jaxpr

from .jaxprs import equations, equations_under

# JAX keeps these classes private, so they are known by name. tests/test_jit_calls.py uses them.
_UNSEEN = {"ReadEffect", "InternalMutableArrayEffect", "NamedAxisEffect"}
_PRINTING = {"DebugEffect", "OrderedDebugEffect"}
# `lowering` can leave out the callbacks, and `marks` can write to copies of the `Ref`s.
_SUPPRESSIBLE = {*_PRINTING, "IOEffect", "OrderedIOEffect", "WriteEffect", "AccumEffect"}
CALLBACKS = ("io_callback", "debug_callback", "debug_print")


def _kinds(jaxpr: Jaxpr) -> set[str]:
    """Return the class names of the effects of `jaxpr` that can be seen from outside."""
    return {type(effect).__name__ for effect in jaxpr.effects} - _UNSEEN


def has_effects(jaxpr: Jaxpr) -> bool:
    """Return whether a run would print, call the host or write to a `Ref` from outside."""
    return bool(_kinds(jaxpr))


def only_prints(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` has no effect apart from debug prints and debug callbacks."""
    return _kinds(jaxpr) <= _PRINTING


def reads_from_host(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` has an `io_callback` that returns values."""
    return any(map(_gives_results, equations(jaxpr)))


def can_run_without_effects(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` can run without its effects, with zeros for callbacks' results."""
    loops = (equation for equation in equations(jaxpr) if equation.primitive.name == "while")
    # A loop that waits for the host's answer might never end.
    may_hang = any(_gives_results(each) for loop in loops for each in equations_under(loop))
    return _kinds(jaxpr) <= _SUPPRESSIBLE and not may_hang


def _gives_results(equation: Any) -> bool:
    return equation.primitive.name == "io_callback" and bool(equation.outvars)
