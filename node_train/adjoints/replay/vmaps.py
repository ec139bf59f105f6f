"""Lets a function see the `vmap`s around it and handle the whole batch itself.

`vmap` of a custom gradient computes each sample's parameter gradient and sums them at the end:
an outer product per sample where one matrix product would do. Knowing the batch avoids that.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree


@dataclasses.dataclass(frozen=True)
class Vmaps:
    """The enclosing `vmap`s, outermost first."""

    shape: tuple[int, ...]
    # For each `vmap`, a tree like the inputs that says which of them it maps.
    mapped: tuple[PyTree[bool], ...]

    def maps(self, where: Callable) -> bool:
        return any(jax.tree.leaves([where(level) for level in self.mapped]))

    def lift(self, fn: Callable, where: Callable, *axes: int | None) -> Callable:
        """Vmaps `fn(arrays, *rest)`: `arrays` is the input list at `where`; `axes` map the rest."""
        for size, level in reversed(list(zip(self.shape, self.mapped, strict=True))):
            in_axes = ([0 if mapped else None for mapped in where(level)], *axes)
            fn = jax.vmap(fn, in_axes=in_axes, axis_size=size)
        return fn

    def fill(self, inputs: PyTree, where: Callable) -> PyTree:
        """The inputs at `where`, given every batch axis."""

        def fill_one(x: Array, *mapped: bool) -> Array:
            x = jnp.expand_dims(x, [axis for axis, has in enumerate(mapped) if not has])
            return jnp.broadcast_to(x, self.shape + x.shape[len(mapped) :])

        return jax.tree.map(fill_one, where(inputs), *map(where, self.mapped))

    def collect(self, inputs: PyTree, where: Callable, bars: PyTree) -> PyTree:
        """The transpose of `fill`: an input that the batch shares gets every sample's cotangent."""

        def collect_one(_: Array, bar: Array | None, *mapped: bool) -> Array | None:
            shared = tuple(axis for axis, has in enumerate(mapped) if not has)
            return None if bar is None else bar.sum(shared)

        return jax.tree.map(collect_one, where(inputs), bars, *map(where, self.mapped))


def call_with_batch(fn: Callable[[Vmaps, Any], PyTree], inputs: PyTree, like: PyTree) -> PyTree:
    """Call `fn(vmaps, inputs)`, which returns arrays as in `like` with the batch axes in front."""
    leaves, structure = jax.tree.flatten(inputs)
    out_leaves, out_structure = jax.tree.flatten(like)

    def flat_fn(leaves: Sequence[Array], levels: tuple) -> list[Array]:
        vmaps = Vmaps(
            shape=tuple(size for size, _ in levels),
            mapped=tuple(structure.unflatten(mapped) for _, mapped in levels),
        )
        return jax.tree.leaves(fn(vmaps, structure.unflatten(leaves)))

    outs = tuple((x.shape, x.dtype) for x in out_leaves)
    return out_structure.unflatten(_call.bind(*leaves, fn=flat_fn, outs=outs, levels=()))


def _run(*leaves: Array, fn: Callable, outs: tuple, levels: tuple) -> list[Array]:
    return fn(leaves, levels)


def _shapes(*_: Any, fn: Callable, outs: tuple, levels: tuple) -> list[Any]:
    batch_shape = tuple(size for size, _ in levels)
    return [jax.core.ShapedArray(batch_shape + shape, dtype) for shape, dtype in outs]


def _add_level(leaves: list, axes: list, *, levels: tuple, **params: Any) -> tuple[list, list]:
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    mapped = tuple(axis is not None for axis in axes)
    size = len(leaves[mapped.index(True)])
    out = _call.bind(*leaves, levels=((size, mapped), *levels), **params)
    return out, [0] * len(out)


def _differentiate(primals: list, tangents: list, **params: Any) -> tuple[list, list]:
    # Only inputs that really vary are differentiated, so that `fn` can tell which they are.
    varying = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def run(changed: dict[int, Array]) -> list[Array]:
        return _run(*(changed[i] if i in varying else x for i, x in enumerate(primals)), **params)

    out, out_tangents = jax.jvp(run, ({i: primals[i] for i in varying},), (varying,))
    return out, [
        ad.Zero(jax.typeof(t)) if t.dtype == jax.dtypes.float0 else t for t in out_tangents
    ]


_call = Primitive("call_with_batch")
_call.multiple_results = True
_call.def_impl(_run)
_call.def_abstract_eval(_shapes)
batching.primitive_batchers[_call] = _add_level
ad.primitive_jvps[_call] = _differentiate
mlir.register_lowering(_call, mlir.lower_fun(_run, multiple_results=True))
