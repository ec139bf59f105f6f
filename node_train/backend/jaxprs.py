"""Reads jaxprs."""

import contextlib
import functools
import hashlib
import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
from jax.extend import source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.interpreters import batching, partial_eval

# The primitives that only call the jaxpr which they hold.
CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")


def unclosed(jaxpr: Any) -> Jaxpr:
    """Return the `Jaxpr` in a `ClosedJaxpr`, or a `Jaxpr` itself. Since jax 0.12 they are one."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def plain_jaxpr(traced: Any) -> ClosedJaxpr:
    """Return the lowered jaxpr of what `jit(...).trace` gives.

    Under `jax_remat3`, `traced.jaxpr` hides what is checkpointed.
    """
    return traced.lojax.jaxpr


class LazyJaxpr:
    """A primitive's parameter that holds a function, which is traced only when it is needed."""

    def __init__(self, function: Callable, inputs: Sequence[jax.ShapeDtypeStruct]) -> None:
        self._function, self._inputs = function, inputs

    @functools.cached_property
    def closed(self) -> ClosedJaxpr:
        return jax.make_jaxpr(self._function)(*self._inputs)

    def evaluate(self, *inputs: Any) -> list[Any]:
        return jaxpr_as_fun(self.closed)(*inputs)

    def __repr__(self) -> str:
        # Programs are told apart by their text, which has to be the same in every process.
        return f"lazy({self.closed})"


def inner_jaxprs(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """Yield the jaxprs in the parameters of `equation`, and trace those that are lazy."""
    yield from jaxprs_in_params(equation.params)
    yield from (unclosed(x.closed) for x in equation.params.values() if isinstance(x, LazyJaxpr))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr` and of every jaxpr that is nested in it."""
    for equation in jaxpr.eqns:
        yield from equations_under(equation)


def equations_under(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield `equation`, and then every equation that is nested in it."""
    yield equation
    for inner in inner_jaxprs(equation):
        yield from equations(inner)


def has_any(jaxpr: Jaxpr, *primitives: str) -> bool:
    return any(equation.primitive.name in primitives for equation in equations(jaxpr))


def fingerprint(jaxpr: Any) -> str:
    """Return a hash that is equal for equal programs, in any process."""
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(jaxpr)).encode()).hexdigest()


def largest_array_bytes(jaxpr: Jaxpr) -> int:
    made = (v.aval for equation in equations(jaxpr) for v in equation.outvars)
    sizes = (x.size * x.dtype.itemsize for x in made if isinstance(x, jax.core.ShapedArray))
    return max(sizes, default=0)


def constants(node: Any) -> Iterator[Any]:
    """Yield every array that a jaxpr, or one nested in it, closes over."""
    if isinstance(node, tuple | list):
        for item in node:
            yield from constants(item)
    elif isinstance(node, ClosedJaxpr | Jaxpr):
        yield from getattr(node, "consts", ())
        for equation in node.eqns:
            yield from (v.val for v in equation.invars if isinstance(v, Literal) and v.aval.shape)  # pyright: ignore
            yield from constants(list(equation.params.values()))


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` without the equations that have no effect and feed no output."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def rewritten(fn: Callable, rules: Mapping[Primitive, Callable]) -> Callable:
    """Wrap `fn` so that `rules[primitive](*operands, **params)` computes each such operation.

    Jitted functions are entered. Loops, branches and functions with derivatives of their own are
    not.
    """

    def run(closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = unclosed(closed)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True)
        )

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            primitive, params, operands = equation.primitive, equation.params, read(equation.invars)
            with as_written(equation):
                if primitive in rules:
                    found = rules[primitive](*operands, **params)
                elif primitive.name == "jit" and has_any(
                    unclosed(params["jaxpr"]), *(each.name for each in rules)
                ):
                    found = run(params["jaxpr"], operands)
                else:
                    found = primitive.bind(*operands, **primitive.get_bind_params(params))
            results = found if primitive.multiple_results else [found]
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def wrapped(*args: Any) -> Any:
        closed, like, static = eqx.filter_make_jaxpr(lambda: fn(*args))()
        return eqx.combine(jax.tree.structure(like).unflatten(run(closed, [])), static)

    return wrapped


@contextlib.contextmanager
def as_written(equation: JaxprEqn) -> Iterator[None]:
    """Give what is traced in this block the settings and the source line of `equation`."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


def register_batching(primitive: Primitive, rule: Callable) -> None:
    """Register `rule(operands, axes, **params)` for `vmap` of a primitive of several results.

    The rule is called only if some operand is mapped.
    """

    def batch(_: Any, operands: list, axes: list, **params: Any) -> tuple[list, list]:
        if any(axis is not None for axis in axes):
            return rule(operands, axes, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


def import_asdex() -> Any:
    """Import and return asdex. This is deferred because it brings in numba, which is slow."""
    # asdex 0.5 takes this name from a private module of JAX's, which lost it in jax 0.12.
    vars(importlib.import_module("jax._src.core")).setdefault("ClosedJaxpr", ClosedJaxpr)
    return importlib.import_module("asdex")
