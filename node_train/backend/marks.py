"""Marks each solve in a jaxpr, and evaluates the jaxpr so that the solves' step counts come out.

Whatever holds a mark is rebuilt with the counts as one more output. A loop gives the largest that
it saw. The compiler then drops all that the counts do not need, such as the backward pass.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from .jaxprs import CALLS, equations_under

# In the order of the program, with zeros for a solve that did not run: the most attempted and
# accepted steps, and the attempts after which a half, a quarter and so on of its samples are left.
Counts = Int[Array, "solves counts"]
_HALVINGS = 8
Results = tuple[Sequence[Any], Counts]

# A mark's operands are the attempted and accepted steps, a number that depends on all the solve's
# times, and then its results. It returns those unchanged, which keeps it alive as long as they are.
# Its parameter `solve` is told of each derivative in times and each `vmap` that passes over it.
MARK = Primitive("mark_solve")
MARK.multiple_results = True
_TIMES, _RESULTS = 2, 3


def _results(*operands: Any, solve: Any) -> list[Any]:
    return list(operands[_RESULTS:])


def _differentiate(primals: list, tangents: list, *, solve: Any) -> tuple[list, list]:
    if not isinstance(tangents[_TIMES], ad.Zero):
        solve = solve.timed()
    return MARK.bind(*primals, solve=solve), list(tangents[_RESULTS:])


def _map(operands: list, axes: list, *, solve: Any) -> tuple[list, list]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    solve = solve.mapped(size, has_own_times=axes[_TIMES] is not None)
    return MARK.bind(*operands, solve=solve), list(axes[_RESULTS:])


MARK.def_impl(_results)
MARK.def_abstract_eval(_results)
ad.primitive_jvps[MARK] = _differentiate
batching.primitive_batchers[MARK] = _map
mlir.register_lowering(MARK, mlir.lower_fun(_results, multiple_results=True))


def _zeros(count: int) -> Counts:
    return jnp.zeros((count, 2 + _HALVINGS), jnp.int32)


def step_counts(jaxpr: Any, args: Sequence[Any]) -> Counts:
    return _evaluate(jaxpr, args)[1]


def _evaluate(closed: Any, args: Sequence[Any]) -> Results:
    jaxpr: Jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values |= zip(jaxpr.invars, args, strict=True)

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    counts = [_zeros(0)]
    for equation in jaxpr.eqns:
        count = sum(each.primitive is MARK for each in equations_under(equation))
        rule = _RULES.get(equation.primitive.name, _opaque) if count else _opaque
        with equation.ctx.manager:
            outputs, found = rule(equation, read(equation.invars), count)
        values |= zip(equation.outvars, outputs, strict=True)
        counts += [found] if count else []
    return read(jaxpr.outvars), jnp.concatenate(counts)


def _opaque(equation: JaxprEqn, args: list[Any], count: int) -> tuple[Sequence[Any], Any]:
    primitive = equation.primitive
    outputs = primitive.bind(*args, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs], _zeros(count) if count else None


def _mark(equation: JaxprEqn, args: list[Any], count: int) -> Results:
    longest = jnp.stack([jnp.max(steps, initial=0).astype(jnp.int32) for steps in args[:2]])
    # The zero stands for an empty batch.
    attempts = jnp.append(jnp.sort(jnp.ravel(args[0]))[::-1], 0).astype(jnp.int32)
    left = [math.ceil((len(attempts) - 1) / 2**n) for n in range(1, _HALVINGS + 1)]
    counts = jnp.concatenate([longest, attempts[jnp.array(left)]])
    return MARK.impl(*args, **equation.params), counts[None]


def _call(equation: JaxprEqn, args: list[Any], count: int) -> Results:
    return _evaluate(equation.params.get("call_jaxpr") or equation.params["jaxpr"], args)


def _scan(equation: JaxprEqn, args: list[Any], count: int) -> Results:
    params, body = equation.params, equation.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(v.aval.ndim == aval.ndim for v, aval in zip(outer, inner, strict=True))

    # Told apart by their shapes, because the parameters that say so differ between JAX versions.
    carried = unstacked(equation.outvars, body.out_avals)
    fixed = unstacked(equation.invars, body.in_avals) - carried

    def step(state: Results, xs: list[Any]) -> tuple[Results, Sequence[Any]]:
        outputs, counts = _evaluate(body, [*args[:fixed], *state[0], *xs])
        return (outputs[:carried], jnp.maximum(state[1], counts)), outputs[carried:]

    start, xs = (args[fixed : fixed + carried], _zeros(count)), args[fixed + carried :]
    (carry, counts), ys = jax.lax.scan(step, start, xs, params["length"], params["reverse"])
    return [*carry, *ys], counts


def _while(equation: JaxprEqn, args: list[Any], count: int) -> Results:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(carry: Sequence[Any]) -> Results:
        return _evaluate(params["cond_jaxpr"], [*args[:first], *carry])

    def step(state: Results) -> Results:
        carry, counts = _evaluate(params["body_jaxpr"], [*args[first:second], *state[0]])
        found = {"cond_jaxpr": test(state[0])[1], "body_jaxpr": counts}
        in_order = jnp.concatenate([found[key] for key in params if key in found])
        return carry, jnp.maximum(state[1], in_order)

    # A condition with a batch axis holds samples that end at different times.
    if params["cond_jaxpr"].out_avals[0].shape:
        return _opaque(equation, args, count)
    start = (args[second:], _zeros(count))
    return jax.lax.while_loop(lambda state: test(state[0])[0][0], step, start)


def _cond(equation: JaxprEqn, args: list[Any], count: int) -> Results:
    index, *operands = args
    branches = equation.params["branches"]
    sizes = [jax.eval_shape(lambda b=b: _evaluate(b, operands)[1]).shape[0] for b in branches]

    def take(number: int) -> Results:
        outputs, counts = _evaluate(branches[number], operands)
        return outputs, jax.lax.dynamic_update_slice_in_dim(
            _zeros(count), counts, sum(sizes[:number]), 0
        )

    return jax.lax.switch(index, [lambda n=n: take(n) for n in range(len(branches))])


def _shard_map(equation: JaxprEqn, args: list[Any], count: int) -> Results:
    params = equation.params
    axes = params["newly_manual_axes"]

    def on_device(*args: Any) -> Results:
        outputs, counts = _evaluate(params["jaxpr"], args)
        return tuple(outputs), jax.lax.pmax(counts, tuple(axes))

    return jax.shard_map(
        on_device,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), PartitionSpec()),
        axis_names=axes,
        check_vma=False,
    )(*args)


_RULES = dict.fromkeys(CALLS, _call) | {
    MARK.name: _mark,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
