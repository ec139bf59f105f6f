"""Marks each solve in a jaxpr, and evaluates the jaxpr so that the solves' step counts come out.

Whatever holds a mark is rebuilt with the counts as one more output. A loop gives the largest that
it saw. If only the counts are used, the compiler drops the rest, such as the backward pass.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive
from jax.interpreters import ad, mlir
from jax.ref import AbstractRef
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from .jaxprs import CALLS, as_written, equations, equations_under, register_batching, unclosed
from .scans import count_operands

# `Counts` has a row for each solve in the order of the program, with zeros for one that did not
# run: the most attempted steps, the most accepted steps, and the code of a failure. `step_counts`
# adds the attempts after which a half, a quarter and so on of the samples are left.
Counts = Int[Array, "solves counts"]
_HALVINGS = 8
Results = tuple[Sequence[Any], Counts]

# A mark's operands are those three counts, a number that depends on all the solve's times, and then
# its results. It returns the results unchanged, which keeps it alive as long as they are. Its
# parameter `solve` is told of each derivative and each `vmap` that passes over it.
MARK = Primitive("mark_solve")
MARK.multiple_results = True
_TIMES, _RESULTS = 3, 4


def _results(*operands: Any, solve: Any) -> list[Any]:
    return list(operands[_RESULTS:])


def _differentiate(primals: list, tangents: list, *, solve: Any) -> tuple[list, list]:
    solve = solve.differentiated(in_times=not isinstance(tangents[_TIMES], ad.Zero))
    return MARK.bind(*primals, solve=solve), list(tangents[_RESULTS:])


def _map(operands: list, axes: list, *, solve: Any) -> tuple[list, list]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    solve = solve.mapped(size, has_own_times=axes[_TIMES] is not None)
    return MARK.bind(*operands, solve=solve), list(axes[_RESULTS:])


MARK.def_impl(_results)
MARK.def_abstract_eval(_results)
ad.primitive_jvps[MARK] = _differentiate
register_batching(MARK, _map)
mlir.register_lowering(MARK, mlir.lower_fun(_results, multiple_results=True))


def step_counts(closed: Any, args: Sequence[Any]) -> Counts:
    """Return all the counts of a closed jaxpr's solves, and leave its `Ref`s as they are."""

    def copied(x: Any) -> Any:
        return jax.new_ref(x[...]) if isinstance(jax.typeof(x), AbstractRef) else x

    consts, args = (list(map(copied, xs)) for xs in (closed.consts, args))
    return _Evaluator(has_only_counts=True).run(unclosed(closed), args, consts)[1]


def with_step_counts(closed: Any, args: Sequence[Any]) -> Results:
    """Return a closed jaxpr's outputs, and the first three counts of each of its solves."""
    return _Evaluator(has_only_counts=False).run(closed, args)


@dataclasses.dataclass(frozen=True)
class _Evaluator:
    """Evaluates a jaxpr, and collects the counts of the solves that are marked in it.

    Each rule takes an equation, its operands and the number of marks under it. It returns the
    equation's outputs and those marks' counts.
    """

    # If the outputs are wanted too, nothing is rebuilt that would then be compiled differently.
    has_only_counts: bool

    def run(self, closed: Any, args: Sequence[Any], consts: Sequence[Any] | None = None) -> Results:
        jaxpr: Jaxpr = unclosed(closed)
        consts = getattr(closed, "consts", ()) if consts is None else consts
        values = dict(zip(jaxpr.constvars, consts or (), strict=True))
        values |= zip(jaxpr.invars, args, strict=True)

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        counts = [self._zeros(0)]
        for equation in jaxpr.eqns:
            count = sum(each.primitive is MARK for each in equations_under(equation))
            rule = _RULES.get(equation.primitive.name) if count else None
            # A plan names the user's line behind each array.
            with as_written(equation):
                outputs, found = (rule or _Evaluator._opaque)(
                    self, equation, read(equation.invars), count
                )
            values |= zip(equation.outvars, outputs, strict=True)
            counts += [found] if count else []
        return read(jaxpr.outvars), jnp.concatenate(counts)

    def _zeros(self, count: int) -> Counts:
        return jnp.zeros((count, _TIMES + _HALVINGS * self.has_only_counts), jnp.int32)

    def _opaque(self, equation: JaxprEqn, args: list[Any], count: int) -> tuple[Sequence[Any], Any]:
        """Evaluate an equation as it is, with zeros for the counts of any solves inside it."""
        primitive = equation.primitive
        outputs = primitive.bind(*args, **primitive.get_bind_params(equation.params))
        counts = self._zeros(count) if count else None
        return outputs if primitive.multiple_results else [outputs], counts

    def _mark(self, equation: JaxprEqn, args: list[Any], count: int) -> Results:
        counts = jnp.stack([jnp.max(x, initial=0).astype(jnp.int32) for x in args[:_TIMES]])
        if self.has_only_counts:
            # The zero stands for an empty batch.
            attempts = jnp.append(jnp.sort(jnp.ravel(args[0]))[::-1], 0).astype(jnp.int32)
            left = [math.ceil((len(attempts) - 1) / 2**n) for n in range(1, _HALVINGS + 1)]
            counts = jnp.concatenate([counts, attempts[jnp.array(left)]])
        return MARK.impl(*args, **equation.params), counts[None]

    def _call(self, equation: JaxprEqn, args: list[Any], count: int) -> Results:
        params = equation.params

        def inner(*args: Any) -> Results:
            return self.run(params.get("call_jaxpr") or params["jaxpr"], args)

        if self.has_only_counts:
            return inner(*args)
        shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
        has_shardings = any(isinstance(x, jax.sharding.Sharding) for x in shardings)
        if has_shardings or params.get("differentiated"):
            # Written out in line, it would lose those, or the barrier of a `jax.checkpoint`.
            return self._opaque(equation, args, count)
        inner.__name__ = str(params.get("name", equation.primitive.name))
        return jax.jit(inner)(*args)

    def _scan(self, equation: JaxprEqn, args: list[Any], count: int) -> Results:
        params = equation.params
        body = equation.params["jaxpr"]
        types = ([v.aval for v in each] for each in (equation.invars, equation.outvars))
        fixed, carried = count_operands(body, *types)

        def step(state: Results, xs: list[Any]) -> tuple[Results, Sequence[Any]]:
            outputs, counts = self.run(body, [*args[:fixed], *state[0], *xs])
            return (outputs[:carried], jnp.maximum(state[1], counts)), outputs[carried:]

        start = args[fixed : fixed + carried], self._zeros(count)
        xs = args[fixed + carried :]
        (carry, counts), ys = jax.lax.scan(
            step, start, xs, params["length"], params["reverse"], params["unroll"]
        )
        return [*carry, *ys], counts

    def _while(self, equation: JaxprEqn, args: list[Any], count: int) -> Results:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        cond = params["cond_jaxpr"]
        # A condition with a batch axis holds samples that end at different times.
        if cond.out_avals[0].shape or any(x.primitive is MARK for x in equations(unclosed(cond))):
            return self._opaque(equation, args, count)

        def step(state: Results) -> Results:
            carry, counts = self.run(params["body_jaxpr"], [*args[first:second], *state[0]])
            return carry, jnp.maximum(state[1], counts)

        def goes_on(state: Results) -> Array:
            return self.run(cond, [*args[:first], *state[0]])[0][0]

        return jax.lax.while_loop(goes_on, step, (args[second:], self._zeros(count)))

    def _cond(self, equation: JaxprEqn, args: list[Any], count: int) -> Results:
        index, *operands = args
        branches = equation.params["branches"]
        if equation.params.get("branches_platforms") and not self.has_only_counts:
            return self._opaque(equation, args, count)
        sizes = [sum(x.primitive is MARK for x in equations(unclosed(b))) for b in branches]

        def take(number: int) -> Results:
            outputs, counts = self.run(branches[number], operands)
            return outputs, jax.lax.dynamic_update_slice_in_dim(
                self._zeros(count), counts, sum(sizes[:number]), 0
            )

        return jax.lax.switch(index, [lambda n=n: take(n) for n in range(len(branches))])

    def _shard_map(self, equation: JaxprEqn, args: list[Any], count: int) -> Results:
        params = equation.params
        axes = params["newly_manual_axes"]

        def on_device(*args: Any) -> Results:
            outputs, counts = self.run(params["jaxpr"], args)
            return tuple(outputs), jax.lax.pmax(counts, tuple(axes))

        return jax.shard_map(
            on_device,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=(tuple(params["out_specs"]), PartitionSpec()),
            axis_names=axes,
            check_vma=False,
        )(*args)


_RULES = dict.fromkeys(CALLS, _Evaluator._call) | {
    MARK.name: _Evaluator._mark,
    "scan": _Evaluator._scan,
    "while": _Evaluator._while,
    "cond": _Evaluator._cond,
    "shard_map": _Evaluator._shard_map,
}
