"""Shards the samples of a solve between devices, so that each device runs its own loop.

JAX's partitioner does the rest of the step. Left to it, the devices would meet at each solver step.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.core
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, PyTree

from ..backend.meshes import without_mesh
from .batch import Vmaps, record_nonzero_tangents
from .call import Call
from .higher_order import HigherOrderAdjoint
from .sample import Arrays, Function, mapped_axes, padded, whole, wrap_loop


def _pretraced(fn: Callable, *like: PyTree) -> tuple[Callable, PyTree]:
    """Trace `fn`, and return a function that evaluates its jaxpr, and its result's shapes.

    This is done beforehand because Equinox's loops cannot be traced inside `shard_map`.
    """
    closed, result = jax.make_jaxpr(fn, return_shape=True)(*like)

    def evaluate(*args: PyTree) -> PyTree:
        arrays = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(args))
        return jax.tree.structure(result).unflatten(arrays)

    return evaluate, result


def on_devices(mesh: Mesh, function: Function, vmaps: Vmaps, arrays: Arrays) -> Arrays:
    """Run `function` on the batch, sharded along the `vmap` axis that needs the least padding."""
    if vmaps.samples <= 1:
        return whole(function, vmaps, arrays)
    lengths = [math.ceil(size / mesh.size) for size in vmaps.shape]
    level = min(range(len(lengths)), key=lambda level: lengths[level] / vmaps.shape[level])
    axes = mapped_axes(vmaps, level)
    length = lengths[level]
    arrays = [
        padded(x, axes[i], mesh.size * length) if i in axes else x for i, x in enumerate(arrays)
    ]
    share = functools.partial(whole, function, vmaps.resized(level, length))
    results = _sharded_call(mesh, share, arrays, axes, level, vmaps.varies)
    return [jax.lax.slice_in_dim(x, 0, vmaps.shape[level], axis=level) for x in results]


def _sharded_call(
    mesh: Mesh,
    function: Function,
    arrays: Arrays,
    axes: dict[int, int],
    out_axis: int,
    varies: list[bool],
) -> Arrays:
    """Run `function` on each device's shard, under a `custom_vjp` that is sharded alike.

    `axes` has the sharded axis of some arrays, by their index, and the others are replicated.
    `varies` flags the arrays that are differentiated.
    """

    def on_each(fn: Callable, **specs: Any) -> Callable:
        return lambda *args: without_mesh(
            jax.shard_map(fn, mesh=mesh, check_vma=False, **specs)(*args)
        )

    def spec(axis: int | None) -> PartitionSpec:
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *mesh.axis_names)

    def share(x: Array, axis: int | None) -> jax.ShapeDtypeStruct:
        shape = [size // mesh.size if n == axis else size for n, size in enumerate(x.shape)]
        return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(x).weak_type)

    specs = [spec(axes.get(i)) for i in range(len(arrays))]
    shares = [share(x, axes.get(i)) for i, x in enumerate(arrays)]

    def solve(arrays: Arrays) -> Arrays:
        local = _pretraced(function, shares)[0]
        return on_each(local, in_specs=(specs,), out_specs=spec(out_axis))(arrays)

    if not any(varies):
        return solve(arrays)
    nonzero: set[int] = set()

    def linearise(arrays: Arrays) -> tuple[Arrays, Any]:
        def run(changed: dict[int, Array]) -> tuple[dict[int, Array], Arrays]:
            given = [changed.get(i, x) for i, x in enumerate(arrays)]
            results = record_nonzero_tangents(function(given), nonzero)
            return {i: results[i] for i in nonzero}, results

        _, pull, results = jax.vjp(
            run, {i: x for i, x in enumerate(arrays) if varies[i]}, has_aux=True
        )
        # Each device's residuals get a leading axis, along which they are sharded.
        return results, jax.tree.map(lambda x: jax.lax.expand_dims(x, [0]), pull)

    def transpose(kept: Any, bars: dict[int, Array]) -> dict[int, Array]:
        return jax.tree.map(lambda x: x[0], kept)(bars)[0]

    local_forward, (like, kept_like) = _pretraced(linearise, shares)
    local_backward, found = _pretraced(transpose, kept_like, {i: like[i] for i in nonzero})

    def summed_backward(kept: Any, bars: dict[int, Array]) -> dict[int, Array]:
        found = local_backward(kept, bars)
        return found | jax.lax.psum(
            {i: x for i, x in found.items() if i not in axes}, mesh.axis_names
        )

    def backward(kept: Any, bars: Arrays) -> tuple[list]:
        in_specs = spec(0), spec(out_axis)
        out_specs = {i: specs[i] for i in found}
        pull = on_each(summed_backward, in_specs=in_specs, out_specs=out_specs)
        pulled = pull(kept, {i: bars[i] for i in nonzero})
        return ([pulled.get(i) for i in range(len(specs))],)

    call = jax.custom_vjp(solve)
    forward = on_each(local_forward, in_specs=(specs,), out_specs=(spec(out_axis), spec(0)))
    call.defvjp(forward, backward)
    return [x if i in nonzero else jax.lax.stop_gradient(x) for i, x in enumerate(call(arrays))]


def _has_forward_mode(node: Any) -> bool:
    return isinstance(node, diffrax.DirectAdjoint | diffrax.ForwardMode | HigherOrderAdjoint)


@final
class SharedAdjoint(diffrax.AbstractAdjoint):
    """Solves with `adjoint`, with the samples sharded over a mesh that has one axis."""

    adjoint: diffrax.AbstractAdjoint
    mesh: Mesh = eqx.field(static=True)

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if any(map(_has_forward_mode, jax.tree.leaves(self.adjoint, is_leaf=_has_forward_mode))):
            # A sharded call has only a reverse mode, so these adjoints are left to the partitioner.
            return self.adjoint.loop(**keywords)
        return wrap_loop(self.adjoint, Call(**keywords), functools.partial(on_devices, self.mesh))
