"""Takes the products for the weights' gradient out of the backward loop.

Only the state's cotangent has to go from stage to stage. A weight's cotangent is a sum over the
stages of a product of two *factors*, such as a layer's input and the cotangent of its output. With
a small batch the factors are far smaller than the weight. So those that are cotangents are stored,
the others are read from the stages' records, and one large product sums over many stages at once.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ..listing import Listing, Operation
from ..trees import select, size_bytes, zeros_like

# A sum over the stages can be taken before these, if every operand changes with the stage.
_LINEAR = (
    *("add", "add_any", "broadcast_in_dim", "concatenate", "conj", "convert_element_type", "copy"),
    *("neg", "real", "reduce_sum", "reshape", "rev", "slice", "squeeze", "sub", "transpose"),
)
_LAYOUTS = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
# These are linear in each of their two operands.
_PRODUCTS = ("dot_general", "conv_general_dilated", "mul")
# A weight's factors have to take less than so many times its own bytes at each stage.
_MOST_FACTORS = 2


def _can_contract(operation: Operation) -> bool:
    """Return whether one product of stacked operands can also sum over the stack."""
    name, params = operation.equation.primitive.name, operation.equation.params
    if name == "conv_general_dilated":
        return params["feature_group_count"] == params["batch_group_count"] == 1
    return name == "dot_general"


def _contracted(operation: Operation, left: Array, right: Array) -> Array:
    """Return the sum of a product over the first axis of its stacked operands."""
    numbers = operation.equation.params["dimension_numbers"]
    if operation.equation.primitive.name == "dot_general":
        summed, batch = jax.tree.map(lambda axis: axis + 1, numbers)
        summed = tuple((0, *axes) for axes in summed)
        return operation([left, right], dimension_numbers=(summed, batch))[0]

    def as_channels(x: Array, axis: int) -> Array:
        return jax.lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)

    channels = numbers.lhs_spec[1], numbers.rhs_spec[1]
    return operation(list(map(as_channels, (left, right), channels)))[0]


class DeferredPullback:
    """Splits a pullback into a part for each stage, and a part for a stack of stages.

    `pull(record, bar)` returns a list of the weights' cotangents, and the other cotangents. The
    split is read from its jaxpr, and a weight for which it would not pay stays in the first part.
    """

    def __init__(self, pull: Callable, record: PyTree, bar: PyTree) -> None:
        closed, like = jax.make_jaxpr(pull, return_shape=True)(record, bar)
        self._listing = listing = Listing(closed, jax.tree.leaves((record, bar)))
        self._weights_structure, self._others_structure = map(jax.tree.structure, like)
        count = self._weights_structure.num_leaves
        self._weights, self._others = listing.results[:count], listing.results[count:]
        self._varying = listing.depending_on(listing.arguments)
        self._in_loop = {n for each in listing.needed_for(self._others) for n in each.outputs}
        self._makers = {n: each for each in listing.operations for n in each.outputs}
        self._types = listing.types

        factors: set[int] = set()
        self._deferred: set[int] = set()
        # The largest weights come first, since a bias can then use a factor that is stored anyway.
        varying = (n for n in self._weights if n in self._varying)
        for weight in sorted(varying, key=lambda n: -size_bytes(self._types[n])):
            new = set(map(self._unarranged, self._factors_of(weight))) - factors
            new_bytes = size_bytes([self._types[n] for n in new])
            own_bytes = size_bytes(self._types[weight])
            # A single factor is no product, but the cotangent itself or its terms.
            has_product = len(self._factors_of(weight)) > 1
            if not new or (has_product and new_bytes < _MOST_FACTORS * own_bytes):
                factors |= new
                self._deferred.add(weight)

        cotangents = listing.depending_on(listing.arguments[len(jax.tree.leaves(record)) :])
        # Those of one dtype share a row, because each write in a loop is a kernel of its own.
        self._rows: dict[Any, list[int]] = {}
        for factor in sorted(factors & cotangents):
            self._rows.setdefault(self._types[factor].dtype, []).append(factor)

    def _summable_maker(self, value: int) -> Operation | None:
        """Return the operation that makes `value`, if it can wait until after the loop."""
        if value in self._in_loop or not (maker := self._makers.get(value)):
            return None
        name, changing = maker.equation.primitive.name, self._changing(maker)
        if name in _PRODUCTS:
            return maker if len(changing) == 1 or _can_contract(maker) else None
        return maker if name in _LINEAR and changing == maker.inputs else None

    def _changing(self, operation: Operation) -> list[int]:
        return [n for n in operation.inputs if n in self._varying]

    def _is_contraction(self, operation: Operation) -> bool:
        is_product = operation.equation.primitive.name in _PRODUCTS
        return is_product and len(self._changing(operation)) == 2

    def _factors_of(self, value: int) -> set[int]:
        """Return the values that have to be stored, to sum `value` over the stages."""
        found, seen, waiting = set(), set(), [value]
        while waiting:
            seen.add(value := waiting.pop())
            if not (maker := self._summable_maker(value)):
                found.add(value)
            elif self._is_contraction(maker):
                found.update(maker.inputs)
            else:
                waiting += [n for n in self._changing(maker) if n not in seen]
        return found

    def _unarranged(self, value: int) -> int:
        """Return the earliest value that has the same elements, so that they are stored once."""
        while (maker := self._makers.get(value)) and maker.equation.primitive.name in _LAYOUTS:
            value = maker.inputs[0]
        return value

    def _sizes(self, values: list[int]) -> list[int]:
        return [self._types[n].size for n in values]

    def blank(self, stages: int) -> list[Array]:
        """Return the rows of so many stages that add nothing to any weight."""
        return [jnp.zeros((stages, sum(self._sizes(row))), x) for x, row in self._rows.items()]

    def _compute(
        self, args: PyTree, stored: dict[int, Array], wanted: list[int]
    ) -> dict[int, Array]:
        known = dict(zip(self._listing.arguments, jax.tree.leaves(args), strict=False)) | stored
        return dict(
            zip(wanted, map(jnp.asarray, self._listing.compute(known, wanted)), strict=True)
        )

    def at_stage(
        self, record: PyTree, bar: PyTree
    ) -> tuple[list[Array | None], PyTree, list[Array]]:
        """Return what `pull` does, with None for each deferred weight, and the rows to store."""
        weights = [n for n in self._weights if n not in self._deferred]
        stored = itertools.chain(*self._rows.values())
        values = self._compute((record, bar), {}, [*weights, *self._others, *stored])
        now = (None if n in self._deferred else values[n] for n in self._weights)
        return (
            self._weights_structure.unflatten(now),
            self._others_structure.unflatten(values[n] for n in self._others),
            [jnp.concatenate([values[n].ravel() for n in row]) for row in self._rows.values()],
        )

    def summed(
        self, records: PyTree, rows: list[Array], counts: Bool[Array, " stages"]
    ) -> list[Array | None]:
        """Return the deferred weights' cotangents over stacked stages, and None for the others.

        A stage for which `counts` is false has a blank row, and its record may hold anything.
        """
        stored = {}
        for row, values in zip(rows, self._rows.values(), strict=True):
            parts = zip(values, jax.lax.split(row, self._sizes(values), axis=1), strict=True)
            stored |= {n: x.reshape(len(x), *self._types[n].shape) for n, x in parts}
        wanted = sorted(set().union(*map(self._factors_of, self._deferred)))
        read = jax.vmap(functools.partial(self._compute, wanted=wanted), axis_size=len(counts))
        stacked = select(counts, found := read(records, stored), zeros_like(found))

        @functools.cache
        def total(value: int) -> Array:
            if value not in self._varying:
                return self._listing.compute({}, [value])[0]
            if not (maker := self._summable_maker(value)):
                # On a CPU a product is several times faster than a sum over the first axis.
                ones = jnp.ones(len(counts), stacked[value].dtype)
                return jnp.tensordot(ones, stacked[value], 1, precision="highest")
            if self._is_contraction(maker):
                return _contracted(maker, *(stacked[n] for n in maker.inputs))
            return maker(list(map(total, maker.inputs)))[0]

        later = (total(n) if n in self._deferred else None for n in self._weights)
        return self._weights_structure.unflatten(later)
