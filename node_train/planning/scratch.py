"""Finds the operations that may take scratch space on a CPU, which the compiler does not count.

A run of the whole step shows that space only for the operations that the example reaches. The
others are run alone, on made-up arrays.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from ..adjoints.batch import deferred_jaxpr
from ..backend.jaxprs import inner_jaxprs

# XLA hands these to a library. `backend/cpu/library_scratch.py` estimates products and sums.
_IN_LIBRARIES = """
    approx_top_k cholesky conv_general_dilated eig eigh fft geqp3 geqrf hessenberg
    householder_product lu ormqr qr schur sort svd top_k triangular_solve tridiagonal
"""
_NAMES = frozenset(_IN_LIBRARIES.split())
# Of its largest operand: a generous guess at what any but a convolution takes.
_MOST_COPIES = 32
# The fixed part of the margin covers this much.
_COVERED_BYTES = 2**20
_RUN_OF_EACH_KIND = 2


class Operation(NamedTuple):
    """Holds an equation of a step's jaxpr that a library may carry out, and where it stands."""

    equation: JaxprEqn
    # XLA compiles a convolution in a loop differently.
    is_in_loop: bool
    is_in_branch: bool

    @property
    def most_bytes(self) -> int:
        """Return a generous upper bound on the operation's scratch space."""
        operands: list[Any] = [v.aval for v in self.equation.invars]
        results: list[Any] = [v.aval for v in self.equation.outvars]
        largest = max(x.size * x.dtype.itemsize for x in (*operands, *results))
        if self.equation.primitive.name != "conv_general_dilated":
            return _MOST_COPIES * largest
        # A copy of the input's patch for every place of the output.
        (_, kernel), (out,), params = operands, results, self.equation.params
        channels = max(kernel.shape[params["dimension_numbers"].rhs_spec[0]], 1)
        patches = out.size * kernel.size * params["feature_group_count"] // channels**2
        dilated = math.prod(params["lhs_dilation"]) * largest
        return 2 * (patches * out.dtype.itemsize + dilated)

    @property
    def key(self) -> str:
        """A string that is equal for operations that take the same scratch space."""
        equation, types = self.equation, [v.aval for v in self.equation.invars]
        return repr((equation.primitive.name, types, equation.params, self.is_in_loop))

    def alone(self) -> tuple[Callable, tuple]:
        """Return a function that runs this operation by itself, and random arguments for it."""
        equation, random = self.equation, np.random.default_rng(0)
        bind = functools.partial(equation.primitive.bind, **equation.params)

        def in_loop(count: jax.Array, *operands: jax.Array) -> Any:
            def again(_: Any, carry: tuple) -> tuple:
                operands = jax.lax.optimization_barrier(carry[0])
                return operands, bind(*operands)

            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(bind, *operands))
            return jax.lax.fori_loop(0, count, again, (operands, blank))[1]

        types: list[Any] = [v.aval for v in equation.invars]
        operands = [random.random(x.shape, np.float32).astype(x.dtype) for x in types]
        with jax.ensure_compile_time_eval():
            args = jax.device_put((np.int32(1), *operands))
        return (in_loop, args) if self.is_in_loop else (bind, args[1:])


def operations(jaxpr: Jaxpr, in_loop: bool = False, in_branch: bool = False) -> Iterator[Operation]:
    """Yield each operation whose scratch space could pass the margin."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _NAMES:
            operation = Operation(equation, in_loop, in_branch)
            yield from [operation] * (operation.most_bytes > _COVERED_BYTES)
        for inner in filter(None, [*inner_jaxprs(equation), deferred_jaxpr(equation)]):
            is_loop = name in ("while", "scan")
            yield from operations(inner, in_loop or is_loop, in_branch or name == "cond")


def worth_running_alone(found: list[Operation], *, was_run: bool) -> list[Operation]:
    """Return the largest of each kind, among those that a run of the step may not have reached."""

    def kind(operation: Operation) -> tuple:
        return operation.equation.primitive.name, operation.is_in_loop, operation.is_in_branch

    unsure = {x.key: x for x in found if x.is_in_loop or x.is_in_branch or not was_run}
    ordered = sorted(unsure.values(), key=lambda x: (kind(x), -x.most_bytes))
    kinds = itertools.groupby(ordered, kind)
    return [x for _, alike in kinds for x in itertools.islice(alike, _RUN_OF_EACH_KIND)]
