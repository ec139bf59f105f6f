"""Says which loops may be compiled as one CPU kernel, to spare each operation's dispatch."""

from collections.abc import Mapping
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from ..jaxprs import CALLS, equations

# Beyond this many elements, an operation's own time hides its dispatch.
_MOST_ELEMENTS = 2048
# XLA takes far longer than in proportion to compile a kernel with more products than this.
_MOST_PRODUCTS = 96
_LOOPS = ("while", "scan")
# These primitives pass arrays of any size on without computing them.
_PASSING = """
    while scan cond dynamic_update_slice empty empty2 stop_gradient mark_solve
    nonbatchable nondifferentiable_backward
"""
# What XLA's emitter for whole loops is known to take. It has no scatter, sort, FFT or custom call.
_COMPUTING = """
    abs add add_any and argmax argmin atan atan2 bitcast_convert_type broadcast_in_dim ceil clamp
    concatenate convert_element_type copy cos cosh div dot_general dynamic_slice eq erf erf_inv erfc
    exp exp2 expm1 floor gather ge gt integer_pow iota is_finite le le_to log log1p logistic lt
    lt_to max min mul ne neg nextafter not one_minus_square or pad pow reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt select_if_vmap
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt
    square squeeze stack sub tan tanh transpose unstack unvmap_all unvmap_any unvmap_max xor
    random_bits random_fold_in random_seed random_split random_unwrap random_wrap threefry2x32
"""
_PASSING_NAMES, _COMPUTING_NAMES = {*CALLS, *_PASSING.split()}, set(_COMPUTING.split())


def _is_small_and_plain(equation: JaxprEqn) -> bool:
    """Return whether a kernel can hold this operation, and it is small enough to gain."""
    name = equation.primitive.name
    made = [v.aval for v in equation.outvars]
    if equation.effects or name not in _PASSING_NAMES | _COMPUTING_NAMES:
        return False
    if name == "dot_general":
        made += [v.aval for v in equation.invars]
    return name in _PASSING_NAMES or all(getattr(x, "size", 0) <= _MOST_ELEMENTS for x in made)


def _inside(loop_params: Mapping[str, Any]) -> list[JaxprEqn]:
    return [equation for inner in jaxprs_in_params(loop_params) for equation in equations(inner)]


def suits(loop_params: Mapping[str, Any]) -> bool:
    """Return whether the loop with these params should be compiled as one kernel."""
    inside = _inside(loop_params)
    products = sum(equation.primitive.name == "dot_general" for equation in inside)
    return products <= _MOST_PRODUCTS and all(map(_is_small_and_plain, inside))


def _suited_operations(jaxpr: Jaxpr) -> int:
    """Count the operations inside loops that suit one kernel."""

    def under(equation: JaxprEqn) -> int:
        if equation.primitive.name in _LOOPS and suits(equation.params):
            return len(_inside(equation.params))
        return sum(map(_suited_operations, jaxprs_in_params(equation.params)))

    return sum(map(under, jaxpr.eqns))


def _looped_operations(jaxpr: Jaxpr) -> int:
    """Count the operations inside any loop."""

    def under(equation: JaxprEqn) -> int:
        if equation.primitive.name in _LOOPS:
            return len(_inside(equation.params))
        return sum(map(_looped_operations, jaxprs_in_params(equation.params)))

    return sum(map(under, jaxpr.eqns))


def would_matter(jaxpr: Jaxpr) -> bool:
    """Return whether the loops that suit one kernel hold over a third of the looped operations.

    Less than that may be only the bookkeeping that every solve has.
    """
    return 3 * _suited_operations(jaxpr) > _looped_operations(jaxpr)
