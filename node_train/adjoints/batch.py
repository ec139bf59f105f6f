"""Lets a function see the `vmap`s around it and handle the whole batch itself.

`vmap` of a custom gradient computes each sample's parameter gradient and sums them at the end: an
outer product per sample where one matrix product would do. Knowing the batch avoids that. It also
lets a solve take its samples in microbatches, or shard them between devices.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, mlir
from jaxtyping import Array, PyTree

from ..backend.jaxprs import register_batching, unclosed


@dataclasses.dataclass(frozen=True)
class Vmaps:
    """The `vmap`s that enclose a call, outermost first.

    The methods' `where` picks a part from the inputs, or from any tree like them.
    """

    shape: tuple[int, ...]
    # For each `vmap`, a tree like the inputs that says which of them it maps.
    mapped: tuple[PyTree[bool], ...]
    # A tree like the inputs that says which of them are differentiated.
    varies: PyTree[bool] = None

    @property
    def samples(self) -> int:
        return math.prod(self.shape)

    def resized(self, level: int, size: int) -> "Vmaps":
        """Return a copy in which the `vmap` at `level` has `size` samples."""
        return dataclasses.replace(
            self, shape=(*self.shape[:level], size, *self.shape[level + 1 :])
        )

    def maps(self, where: Callable) -> bool:
        """Return whether any `vmap` maps any of the inputs at `where`."""
        return any(jax.tree.leaves([where(level) for level in self.mapped]))

    def lift(self, fn: Callable, where: Callable, *axes: int | None) -> Callable:
        """Apply all the `vmap`s to `fn(arrays, *rest)`.

        `arrays` is the list of inputs at `where`, and `axes` are the `in_axes` of the rest.
        """
        for size, level in reversed(list(zip(self.shape, self.mapped, strict=True))):
            in_axes = ([0 if mapped else None for mapped in where(level)], *axes)
            fn = jax.vmap(fn, in_axes=in_axes, axis_size=size)
        return fn

    def fill(self, inputs: PyTree, where: Callable) -> PyTree:
        """Return the inputs at `where`, broadcast so that each has every batch axis."""

        def fill_one(x: Array, *mapped: bool) -> Array:
            x = jnp.expand_dims(x, [axis for axis, has in enumerate(mapped) if not has])
            return jnp.broadcast_to(x, self.shape + x.shape[len(mapped) :])

        return jax.tree.map(fill_one, where(inputs), *map(where, self.mapped))

    def collect(self, inputs: PyTree, where: Callable, bars: PyTree) -> PyTree:
        """Transpose `fill`, by summing the cotangents `bars` over the axes that it broadcast."""

        def collect_one(_: Array, bar: Array | None, *mapped: bool) -> Array | None:
            shared = tuple(axis for axis, has in enumerate(mapped) if not has)
            return None if bar is None else bar.sum(shared)

        return jax.tree.map(collect_one, where(inputs), bars, *map(where, self.mapped))


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    """The static parameter of a deferred call, which holds the arguments of `call_with_batch`."""

    run: Callable[[Vmaps, Any], PyTree]
    inputs: Any
    outputs: list[Any]
    jaxpr: Any
    shared: Callable[[int, PyTree[bool]], list[bool]] | None
    transpose: Callable[[Vmaps, Any, list[Any]], PyTree] | None

    def __repr__(self) -> str:
        # Programs are told apart by their text, which has to be the same in every process.
        return f"function({self.jaxpr})"


def call_with_batch(
    fn: Callable[[Vmaps, Any], PyTree],
    inputs: PyTree,
    like: PyTree,
    *,
    jaxpr: Any = None,
    shared: Callable[[int, PyTree[bool]], list[bool]] | None = None,
    transpose: Callable[[Vmaps, Any, list[Any]], PyTree] | None = None,
) -> PyTree:
    """Call `fn(vmaps, inputs)`, which returns arrays as in `like` with the batch axes in front.

    The call waits until it is differentiated, compiled or run. `shared(size, mapped)` says which
    results are the same for all samples of a `vmap` that maps those inputs. If `fn` is linear in
    some inputs, `transpose(vmaps, inputs, cotangents)` is like the inputs, with None for the rest.
    `jaxpr` is what one sample computes, where that is known.
    """
    leaves, structure = jax.tree.flatten(inputs)
    outputs, out_structure = jax.tree.flatten(like)
    function = _Function(fn, structure, outputs, jaxpr, shared, transpose)
    return out_structure.unflatten(_call.bind(*leaves, fn=function, levels=()))


def deferred_jaxpr(equation: JaxprEqn) -> Jaxpr | None:
    """Return the jaxpr that a `call_with_batch` equation will compute, or None for any other."""
    if equation.primitive is not _call:
        return None
    types: list[Any] = [v.aval for v in equation.invars]
    like = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]
    return unclosed(jax.make_jaxpr(functools.partial(_run, **equation.params))(*like))


def _vmaps(fn: _Function, levels: tuple, varying: Sequence[int] = ()) -> Vmaps:
    return Vmaps(
        shape=tuple(size for size, _ in levels),
        mapped=tuple(fn.inputs.unflatten(mapped) for _, mapped in levels),
        varies=fn.inputs.unflatten(i in varying for i in range(fn.inputs.num_leaves)),
    )


def _run(*leaves: Array, fn: _Function, levels: tuple, varying: Sequence[int] = ()) -> list[Array]:
    # Constants come as Python's own numbers.
    inputs = fn.inputs.unflatten(map(jnp.asarray, leaves))
    return jax.tree.leaves(fn.run(_vmaps(fn, levels, varying), inputs))


def _shapes(*_: Any, fn: _Function, levels: tuple) -> tuple[list[Any], Any]:
    batch_shape = tuple(size for size, _ in levels)
    effects = frozenset() if fn.jaxpr is None else fn.jaxpr.effects
    return [jax.core.ShapedArray(batch_shape + x.shape, x.dtype) for x in fn.outputs], effects


def _add_level(leaves: list, axes: list, *, fn: _Function, levels: tuple) -> tuple[list, list]:
    """Apply one more `vmap` to the deferred call, by noting its size and what it maps."""
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    mapped = tuple(axis is not None for axis in axes)
    size = len(leaves[mapped.index(True)])
    out = _call.bind(*leaves, fn=fn, levels=((size, mapped), *levels))
    shared = (
        fn.shared(size, fn.inputs.unflatten(mapped)) if fn.shared and size else [False] * len(out)
    )
    # Only the first sample's copy of a shared result gets its cotangent, so that counts once.
    results = [x[0] if is_shared else x for x, is_shared in zip(out, shared, strict=True)]
    return results, [None if is_shared else 0 for is_shared in shared]


def record_nonzero_tangents(results: list[Array], nonzero: set[int]) -> list[Array]:
    """Return `results`, and under differentiation add to `nonzero` the indices with a tangent.

    The other results must stay known as constants, or a later solve would differentiate its times.
    """
    watch = jax.custom_jvp(lambda results: results)

    def note(primals: tuple, tangents: tuple) -> tuple:
        for place, t in enumerate(tangents[0]):
            if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0:
                nonzero.add(place)
        return primals[0], tangents[0]

    watch.defjvp(note, symbolic_zeros=True)
    return watch(results)


def _differentiate(primals: list, tangents: list, **params: Any) -> tuple[list, list]:
    """Return the outputs and tangents of the deferred call, by differentiating its function."""
    # Only inputs that really vary are differentiated, so that `fn` can tell which they are.
    varying = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    nonzero: set[int] = set()

    def run(changed: dict[int, Array]) -> list[Array]:
        inputs = (dict(enumerate(primals)) | changed).values()
        return record_nonzero_tangents(_run(*inputs, **params, varying=list(varying)), nonzero)

    out, out_tangents = jax.jvp(run, ({i: primals[i] for i in varying},), (varying,))
    return out, [t if i in nonzero else ad.Zero(jax.typeof(t)) for i, t in enumerate(out_tangents)]


def _transpose(bars: list, *leaves: Any, fn: _Function, levels: tuple) -> list[Any]:
    assert fn.transpose is not None
    inputs = fn.inputs.unflatten(leaves)
    bars = list(map(ad.instantiate_zeros, bars))
    found = fn.inputs.flatten_up_to(fn.transpose(_vmaps(fn, levels), inputs, bars))
    return [
        bar if ad.is_undefined_primal(x) else None for x, bar in zip(leaves, found, strict=True)
    ]


_call = Primitive("call_with_batch")
_call.multiple_results = True
_call.def_impl(_run)
_call.def_effectful_abstract_eval(_shapes)
register_batching(_call, _add_level)
ad.primitive_jvps[_call] = _differentiate
ad.primitive_transposes[_call] = _transpose
mlir.register_lowering(_call, mlir.lower_fun(_run, multiple_results=True))
