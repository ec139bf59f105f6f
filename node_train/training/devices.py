"""Places a run's arrays on one device, or on a mesh that may span hosts."""

import dataclasses
from collections.abc import Callable
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from ..adjoints.call import Call
from ..adjoints.shared import SharedAdjoint
from ..backend import diffrax_internals
from ..backend.meshes import without_mesh
from ..planning.device import default_device

_AXIS = "samples"
# Inputs are laid out as (updates in this call, samples, ...).
_BY_SAMPLE = PartitionSpec(None, _AXIS)


@dataclasses.dataclass(frozen=True)
class Partition:
    """Shards one axis of each sample's state between devices, with JAX's own partitioner."""

    mesh: Mesh
    # Counted from the end, so that it is the same axis of a state, a batch and a trajectory.
    axis: int

    def cuts(self, shape: tuple[int, ...]) -> bool:
        return len(shape) >= -self.axis and shape[self.axis] % self.mesh.size == 0

    def sharding(self, shape: tuple[int, ...], leading: int = 0) -> NamedSharding:
        """Return the sharding of an array of states, whose first `leading` axes are others.

        An array that lacks the sharded axis is replicated.
        """
        names: list[Any] = [None] * len(shape)
        if self.cuts(shape[leading:]):
            names[self.axis] = self.mesh.axis_names[0]
        return NamedSharding(self.mesh, PartitionSpec(*names))


@final
class PartitionedAdjoint(diffrax.AbstractAdjoint):
    """Constrains the sharding of the initial state, which the partitioner then propagates."""

    adjoint: diffrax.AbstractAdjoint
    partition: Partition = eqx.field(static=True)

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call, partition = Call(**keywords), self.partition
        shapes = [x.shape for x in jax.tree.leaves(call.y0)]
        if not any(map(partition.cuts, shapes)):
            raise ValueError(
                f"state_axis={partition.axis} must name an axis of the state whose length is a "
                f"multiple of devices={partition.mesh.size}, but the state has shape "
                f"{', '.join(map(str, shapes))}."
            )

        def pinned(x: Array) -> Array:
            return jax.lax.with_sharding_constraint(x, partition.sharding(x.shape))

        state = diffrax_internals.with_fields(call.init_state, y=jax.tree.map(pinned, call.y0))
        return self.adjoint.loop(**call.keywords(init_state=state))


class Devices:
    """The devices of a run, which shard the batch or, given `state_axis`, each sample's state.

    With `are_cores`, they are virtual devices that stand for one CPU, and have one budget.
    """

    def __init__(
        self, count: int | None, state_axis: int | None = None, *, are_cores: bool = False
    ) -> None:
        self.hosts, self.is_writer = jax.process_count(), jax.process_index() == 0
        available = jax.devices()
        self.count = count or (len(available) if self.hosts > 1 else 1)
        if self.count > len(available):
            raise ValueError(f"devices={count}, but JAX sees only {len(available)}: {available}.")
        if self.hosts > 1 and self.count != len(available):
            raise ValueError(
                f"Several hosts use all {len(available)} devices; leave devices unset."
            )
        self.cores = self.count if are_cores else 1
        self.local = jax.local_devices()[: self.count]
        if self.count == 1:
            self.local = [default_device()]
        self.first = self.local[0]
        self._mesh = Mesh(available[: self.count], (_AXIS,)) if self.count > 1 else None
        if state_axis is not None and self.hosts > 1:
            raise ValueError("state_axis works on one host. Leave hosts or state_axis unset.")
        self.partition = Partition(self._mesh, state_axis) if self._mesh and state_axis else None
        # Into how many shares a batch's samples are cut.
        self.shares = 1 if self.partition else self.count
        # A GPU, as against a CPU, whose memory is the host's.
        self.is_accelerator = self.first.platform != "cpu"

    def _put(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        if self._mesh is None:
            return jax.device_put(tree, self.first)
        sharding = NamedSharding(self._mesh, spec)
        if self.hosts == 1:
            return jax.device_put(tree, sharding)

        def placed(x: Any) -> Array:
            # JAX refuses an array that lies on several hosts already.
            is_there = isinstance(x, jax.Array) and x.sharding.is_equivalent_to(sharding, x.ndim)
            return x if is_there else jax.make_array_from_process_local_data(sharding, x)

        return jax.tree.map(placed, tree)

    def replicate(self, tree: PyTree) -> PyTree:
        return self._put(tree, PartitionSpec())

    def share_out(self, tree: PyTree[np.ndarray]) -> PyTree:
        """Shard this host's samples over its devices, which changes no value."""
        if self.partition:
            return self._partitioned(tree, leading=2)
        if self._mesh is None or self.hosts > 1:
            return self._put(tree, _BY_SAMPLE)

        def sharding(x: np.ndarray) -> NamedSharding:
            is_even = x.ndim > 1 and x.shape[1] % self.count == 0
            return NamedSharding(self._mesh, _BY_SAMPLE if is_even else PartitionSpec())  # pyright: ignore[reportArgumentType]

        return jax.device_put(tree, jax.tree.map(sharding, tree))

    def _partitioned(self, tree: PyTree[np.ndarray], leading: int) -> PyTree:
        partition = self.partition
        assert partition is not None
        return jax.device_put(
            tree, jax.tree.map(lambda x: partition.sharding(x.shape, leading), tree)
        )

    def for_scoring(self, state: PyTree, samples: PyTree[np.ndarray]) -> tuple[PyTree, PyTree]:
        """Place a state and samples for evaluation: on one device, unless states are sharded."""
        if self.partition:
            return self.replicate(state), self._partitioned(samples, leading=1)
        return jax.device_put(self.local_copy(state), self.first), samples

    def adjoint(self, adjoint: diffrax.AbstractAdjoint, *, scores: bool) -> diffrax.AbstractAdjoint:
        if self.partition:
            return PartitionedAdjoint(adjoint, self.partition)
        return SharedAdjoint(adjoint, self._mesh) if self._mesh and not scores else adjoint

    def local_copy(self, tree: PyTree) -> PyTree:
        """Return the copies of replicated arrays that are on this host's first device."""
        return jax.tree.map(
            lambda x: x if isinstance(x, np.ndarray) else x.addressable_data(0), tree
        )

    def step(self, fn: Callable, *args: PyTree) -> PyTree:
        """Return `fn(*args)` under JAX's partitioner, with every result replicated."""
        if self._mesh is None:
            return fn(*args)
        results = fn(*(args if self.partition else without_mesh(args)))
        return jax.lax.with_sharding_constraint(results, NamedSharding(self._mesh, PartitionSpec()))

    def any_host(self, flag: bool) -> bool:
        return (
            bool(multihost_utils.process_allgather(np.array(flag)).any())
            if self.hosts > 1
            else flag
        )
