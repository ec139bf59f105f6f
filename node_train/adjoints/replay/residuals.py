"""Splits a vector-Jacobian product into the values to store and the pullback that uses them.

JAX's own residuals repeat one another: a `tanh` leaves both its result and one minus that. So the
fewest bytes are stored from which all residuals follow by elementwise operations. They are a
minimum cut of the forward computation, as in the partitioner of PyTorch's compiler.
"""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Bool, PyTree

from ...backend.jaxprs import equations_under
from ..listing import Listing, Operation, evaluate
from ..trees import size_bytes, widened

# These give finite numbers for finite operands.
_BOUNDED = """
    abs and broadcast_in_dim clamp concatenate copy cos eq erf ge gt is_finite le logistic lt max
    min ne neg not or pad reshape rev select_n sign sin slice split squeeze stack
    stop_gradient tanh transpose unstack
"""
_UNBOUNDED = """
    add add_any convert_element_type custom_jvp_call div exp expm1 integer_pow jit log log1p mul
    one_minus_square rsqrt sqrt square sub
"""
_BOUNDED_NAMES = frozenset(_BOUNDED.split())
_CHEAP_NAMES = frozenset(_BOUNDED.split() + _UNBOUNDED.split())
# SciPy counts a flow in 32 bits, so all sizes are scaled to about this sum.
_TOTAL_CAPACITY, _UNLIMITED = 2**24, 2**30


def _is_cheap(equation: JaxprEqn) -> bool:
    return all(each.primitive.name in _CHEAP_NAMES for each in equations_under(equation))


def _least_to_store(listing: Listing, wanted: list[int], varying: set[int]) -> list[int]:
    """Return the values of fewest bytes from which cheap operations give the `wanted` ones.

    Among equal choices it takes the latest values, which leave the least to recompute.
    """
    # Each value that could be stored, with the values from which it could be recomputed instead.
    origins: dict[int, list[int]] = {n: [] for n in wanted}
    for equation, inputs, outputs in reversed(listing.operations):
        if (made := origins.keys() & outputs) and _is_cheap(equation):
            read = [n for n in inputs if n in varying]
            origins |= {n: [] for n in read if n not in origins} | dict.fromkeys(made, read)
    sizes = {n: size_bytes(listing.types[n]) for n in origins}
    unit = max(sum(sizes.values()) / _TOTAL_CAPACITY, 1)

    # A value is an edge from its entry to the next node, and cutting that edge stores it.
    source, sink = 0, 1
    entry = {n: 2 + 2 * place for place, n in enumerate(origins)}
    edges = {(entry[n] + 1, sink): _UNLIMITED for n in wanted}
    for n, read in origins.items():
        edges[entry[n], entry[n] + 1] = 1 + math.ceil(sizes[n] / unit)
        edges |= {
            (start, entry[n]): _UNLIMITED for start in [entry[x] + 1 for x in read] or [source]
        }
    ends = np.array(list(edges), np.int32).reshape(-1, 2).T
    capacity = scipy.sparse.csr_array(
        (np.array(list(edges.values()), np.int32), tuple(ends)), shape=(2 + 2 * len(entry),) * 2
    )
    spare = capacity - scipy.sparse.csgraph.maximum_flow(capacity, source, sink).flow
    reaching = scipy.sparse.csgraph.breadth_first_order((spare > 0).T, sink, True, False)
    after_cut = set(reaching.tolist())
    return sorted(n for n, at in entry.items() if at + 1 in after_cut and at not in after_cut)


class Activations:
    """Records what a function's pullback needs of one evaluation, and rebuilds that pullback.

    `linearise(point)` returns a value and a pullback, as `jax.vjp` does.
    """

    def __init__(self, linearise: Callable, example: PyTree) -> None:
        # One trace serves every use. Another might find other residuals, as JAX merges equal ones.
        closed, (value, pull) = jax.make_jaxpr(linearise, return_shape=True)(example)
        self._listing = listing = Listing(closed, jax.tree.leaves(example))
        self._value_structure, self._pull_structure = map(jax.tree.structure, (value, pull))
        count = self._value_structure.num_leaves
        self._value, self._residuals = listing.results[:count], listing.results[count:]
        # Residuals that do not depend on the point, such as weights, are not worth a copy a stage.
        self._varying = listing.depending_on(listing.arguments)
        wanted = [n for n in self._residuals if n in self._varying]
        self._stored = _least_to_store(listing, wanted, self._varying)
        # The shapes of what `record` stores.
        self.like = jax.eval_shape(self.record, example)[1]

    def record(self, point: PyTree) -> tuple[PyTree, list[Array]]:
        """Return the function's value at `point`, and the arrays to store."""
        listing, count = self._listing, len(self._value)
        known = listing.given | dict(zip(listing.arguments, jax.tree.leaves(point), strict=True))
        found = evaluate(listing.operations, known, self._value + self._stored)
        arrays = list(map(jnp.asarray, found))
        return self._value_structure.unflatten(arrays[:count]), arrays[count:]

    def _compute(self, stored: list[Array], wanted: list[int]) -> list[Array]:
        known = dict(zip(self._stored, stored, strict=True))
        return list(map(jnp.asarray, self._listing.compute(known, wanted)))

    def pullback(self, stored: list[Array]) -> Callable:
        """Return the pullback at the point at which `record` gave `stored`."""
        return self._pull_structure.unflatten(self._compute(stored, self._residuals))

    def has_nonfinite(self, records: list[Array]) -> Bool[Array, ""]:
        """Return whether a residual may not be finite, given records that are stacked."""

        def may_overflow(operation: Operation) -> bool:
            name, changing = operation.equation.primitive.name, self._varying & {*operation.inputs}
            is_shift = name in ("add", "sub") and len(changing) < len({*operation.inputs})
            return bool(changing) and not (is_shift or name in _BOUNDED_NAMES)

        listing = self._listing
        recomputed = listing.needed_for(self._residuals, self._stored)
        risky = [n for each in filter(may_overflow, recomputed) for n in each.outputs]
        unsure = {n for each in recomputed for n in each.outputs} & listing.depending_on(risky)
        # The other residuals are finite if the stored values from which they follow are.
        sure = [n for n in self._residuals if n not in unsure]
        read = {n for each in listing.needed_for(sure, self._stored) for n in each.inputs}
        wanted = unsure.intersection(self._residuals) | read.union(sure).intersection(self._stored)
        if not wanted:
            return jnp.array(False)
        found = jax.vmap(lambda stored: self._compute(stored, sorted(wanted)))(records)
        # A product is far faster than a reduction of flags. It also notices values that are so
        # large that their squares overflow.
        squares = [jnp.vdot(x, x).real for x in widened(found) if eqx.is_inexact_array(x)]
        return ~jnp.isfinite(sum(squares))
