"""Gives each large matrix in a field a transposed copy, which is made once before the loop.

A CPU multiplies a few rows by a matrix much faster if it sums over the matrix's first axis. The
field and its pullback sum over different axes, so one of them would transpose it at every stage.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from ..listing import Listing, Operation
from ..trees import add

# A smaller matrix is transposed in no time.
_LEAST_ELEMENTS = 2**13


def _matrix_side(operation: Operation, varying: set[int]) -> int | None:
    """Return which operand is a large constant matrix, if this multiplies several rows by one."""
    equation, is_varying = operation.equation, [n in varying for n in operation.inputs]
    if equation.primitive.name != "dot_general" or sum(is_varying) != 1:
        return None
    if equation.params.get("out_sharding") is not None:
        return None
    side = is_varying.index(False)
    summed, batch = equation.params["dimension_numbers"]
    types: list[Any] = [variable.aval for variable in equation.invars]
    matrix, rows = types[side], types[1 - side]
    if matrix.ndim != 2 or len(summed[side]) != 1 or batch[side] or matrix.size < _LEAST_ELEMENTS:
        return None
    return side if rows.size > matrix.shape[summed[side][0]] else None


def _product(operation: Operation, side: int) -> Callable[[Array, Array, Array], Array]:
    """Return the operation as a function of its rows, its matrix and that matrix's transpose."""
    summed, batch = operation.equation.params["dimension_numbers"]
    (own_axis,) = summed[side]

    def over(axis: int, rows: Array, matrix: Array) -> Array:
        numbers = (summed[1 - side], (axis,)), batch
        (result,) = operation([rows, matrix], dimension_numbers=numbers)
        return result if side else jnp.moveaxis(result, -1, 0)

    @jax.custom_jvp
    def product(rows: Array, matrix: Array, transposed: Array) -> Array:
        return over(0, rows, transposed if own_axis else matrix)

    @functools.partial(product.defjvp, symbolic_zeros=True)
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Any]:
        (rows, matrix, transposed), (rows_dot, matrix_dot, _) = primals, tangents
        result, parts = product(*primals), []
        if not isinstance(rows_dot, SymbolicZero):
            # The transpose of this sums over the first axis. It has to follow `matrix` in a second
            # derivative too.
            other = matrix if own_axis else _transpose(matrix, transposed)
            parts.append(over(1, rows_dot, other))
        if not isinstance(matrix_dot, SymbolicZero):
            parts.append(over(own_axis, rows, matrix_dot))
        return result, add(*parts) if parts else jnp.zeros_like(result)

    return product


@jax.custom_jvp
def _transpose(matrix: Array, transposed: Array) -> Array:
    """Return `transposed`, which is `matrix.T`, with the derivative of that."""
    return transposed


_transpose.defjvp(lambda primals, tangents: (_transpose(*primals), tangents[0].T))


def with_transposed_weights(field: Callable, params: PyTree, *example: PyTree) -> Callable:
    """Return `field(params, *point)`, for use with these very values of `params`."""
    closed, like = jax.make_jaxpr(field, return_shape=True)(params, *example)
    listing = Listing(closed, jax.tree.leaves((params, example)))
    varying = listing.depending_on(listing.arguments[len(jax.tree.leaves(params)) :])
    sides = {id(each): _matrix_side(each, varying) for each in listing.operations}
    matrices = sorted({x.inputs[n] for x in listing.operations if (n := sides[id(x)]) is not None})
    copies = [jax.lax.stop_gradient(x).T for x in listing.compute({}, matrices)]
    transposed = dict(zip(matrices, copies, strict=True))

    def run(*args: PyTree) -> PyTree:
        values = listing.given | dict(zip(listing.arguments, jax.tree.leaves(args), strict=True))
        for operation in listing.operations:
            operands = [values[n] for n in operation.inputs]
            if (side := sides[id(operation)]) is None:
                results = operation(operands)
            else:
                rows, matrix, copy = (
                    operands[1 - side],
                    operands[side],
                    transposed[operation.inputs[side]],
                )
                results = [_product(operation, side)(rows, matrix, copy)]
            values |= zip(operation.outputs, results, strict=True)
        return jax.tree.structure(like).unflatten(jnp.asarray(values[n]) for n in listing.results)

    return run if matrices else field
