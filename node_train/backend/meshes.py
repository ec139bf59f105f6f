"""Hides meshes from diffrax, which cannot be traced with types that carry a sharding."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.core

# Modules and not names, so that a name which JAX moves fails only the steps that need it.
from jax._src import config, core, mesh, sharding_impls
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import PyTree


def without_mesh(tree: PyTree) -> PyTree:
    """Return the same arrays with types that name no mesh. Their sharding does not change.

    What is traced from a type that names a mesh cannot be run inside `shard_map` later.
    """
    return jax.tree.map(_forget_mesh.bind, tree)


_forget_mesh = Primitive("without_mesh")
_forget_mesh.def_impl(lambda x: x)
_forget_mesh.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape, x.dtype, x.weak_type))
ad.deflinear2(_forget_mesh, lambda bar, _: [bar])
batching.defvectorized(_forget_mesh)
mlir.register_lowering(_forget_mesh, lambda _, x: [x])


def has_explicit_axes(arrays: Sequence[Any]) -> bool:
    """Return whether the current mesh, or that of any of `arrays`, has explicit axes.

    A mesh from `jax.make_mesh` has them by default.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    return any(each.explicit_axes for each in (jax.sharding.get_abstract_mesh(), *meshes))


@contextlib.contextmanager
def outside_mesh() -> Iterator[None]:
    """Unset the current mesh. With `without_mesh`, this leaves sharding to JAX's partitioner."""
    with _without_device_mesh(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def is_sharding_error(error: Exception) -> bool:
    """Return whether explicit mesh axes could be the cause of this error in tracing."""
    return isinstance(error, TypeError | ValueError | core.ShardingTypeError)


class CheckedVarianceError(ValueError):
    """A solve was traced inside a `shard_map` that has `check_vma=True`."""

    pass


def around_solve() -> contextlib.AbstractContextManager:
    """Return the context in which to trace a solve, which may be inside `shard_map`.

    There JAX fails at diffrax's constant folding while a device mesh is set, so it is unset.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return contextlib.nullcontext()
    if config._check_vma.value:
        raise CheckedVarianceError(
            "Pass check_vma=False to jax.shard_map: diffrax's loops mix values that vary between "
            "devices with values that do not, which that check refuses. Then take the gradient "
            "around the shard_map, as one inside it would be of a single device's share."
        )
    return _without_device_mesh()


def _without_device_mesh() -> contextlib.AbstractContextManager:
    """Return a context with no device mesh, as `jax.set_mesh(None)` is refused in a trace."""
    return sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh)
