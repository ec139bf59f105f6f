"""Learns what solves a step contains, by leaving a mark in its jaxpr at each of them."""

import dataclasses
from typing import Any

import diffrax
import equinox as eqx
import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from ..adjoints import _private
from ..adjoints.call import Call
from ..adjoints.closure import equations
from ..strategies import AbstractStrategy, Solve

# A mark's operands are the attempted and accepted steps, a number that depends on all the solve's
# times, and then its results. It returns those unchanged, which keeps it alive as long as they are.
_TIMES, _FACTS = 2, 3
MARK = Primitive("mark_solve")
MARK.multiple_results = True


def _results(*operands: Any, solve: Solve) -> list[Any]:
    return list(operands[_FACTS:])


def _differentiate(primals: list, tangents: list, *, solve: Solve) -> tuple[list, list]:
    if not isinstance(tangents[_TIMES], ad.Zero):
        solve = solve.timed()
    return MARK.bind(*primals, solve=solve), list(tangents[_FACTS:])


def _add_level(operands: list, axes: list, *, solve: Solve) -> tuple[list, list]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    own_time = solve.steps_vary or axes[_TIMES] is not None
    clocks = solve.clocks * (size if own_time else 1)
    solve = dataclasses.replace(solve, samples=solve.samples * size, clocks=clocks)
    return MARK.bind(*operands, solve=solve), list(axes[_FACTS:])


MARK.def_impl(_results)
MARK.def_abstract_eval(_results)
ad.primitive_jvps[MARK] = _differentiate
batching.primitive_batchers[MARK] = _add_level
mlir.register_lowering(MARK, mlir.lower_fun(_results, multiple_results=True))


class Marking(diffrax.AbstractAdjoint):
    """Solves with `adjoint`, and marks the solve with what each of `strategies` would store."""

    adjoint: diffrax.AbstractAdjoint
    strategies: tuple[AbstractStrategy, ...] = eqx.field(static=True)

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        solve = Solve.of(call, {s.name: s.storage(call) for s in self.strategies})
        state, stats = self.adjoint.loop(**keywords)
        arrays, rest = eqx.partition(_private.results(state), eqx.is_inexact_array)
        leaves, structure = jax.tree.flatten(arrays)
        times = sum((sub.ts[0] for sub in call.timed_subs), call.t0 + call.first_end + call.t1)
        facts: tuple[Array, ...] = (*_private.step_counts(state), times)
        marked = structure.unflatten(MARK.bind(*facts, *leaves, solve=solve))
        return _private.with_results(state, eqx.combine(marked, rest)), stats


def solves_in(jaxpr: Jaxpr) -> list[Solve]:
    """Every marked solve, in the order of the program."""
    return [solve for equation in jaxpr.eqns for solve in solves_under(equation, jaxpr)]


def solves_under(equation: JaxprEqn, outer: Jaxpr) -> list[Solve]:
    if equation.primitive is MARK:
        return [equation.params["solve"]]
    found = [solve for inner in jaxprs_in_params(equation.params) for solve in solves_in(inner)]
    if found and _is_transposed_later(equation, outer):
        length = equation.params["length"]
        return [dataclasses.replace(solve, repeats=solve.repeats * length) for solve in found]
    return found


def _is_transposed_later(loop: JaxprEqn, outer: Jaxpr) -> bool:
    """A scan over blocks keeps every pass's records. One over whole gradients keeps none."""
    scans = [equation.params for equation in equations(outer) if equation.primitive.name == "scan"]
    return loop.primitive.name == "scan" and any(
        other["length"] == loop.params["length"] and other["reverse"] != loop.params["reverse"]
        for other in scans
    )
