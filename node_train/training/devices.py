"""Where a run's arrays live: on one device, or on a mesh that may span hosts."""

from collections.abc import Callable

import diffrax
import jax
import jax.core
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from ..planning.program import default_device
from .partition import Partition, PartitionedAdjoint

AXIS = "samples"
# Inputs are laid out as (updates in this call, samples, ...).
_BY_SAMPLE = PartitionSpec(None, AXIS)


class Devices:
    """They share out the batch or, given `state_axis`, that axis of every sample's state.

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
        self._mesh = Mesh(available[: self.count], (AXIS,)) if self.count > 1 else None
        if state_axis is not None and self.hosts > 1:
            raise ValueError("state_axis works on one host. Leave hosts or state_axis unset.")
        self.partition = Partition(self._mesh, state_axis) if self._mesh and state_axis else None
        # Into how many shares a batch's samples are cut, in all and on this host.
        self.shares = 1 if self.partition else self.count
        self.local_shares = 1 if self.partition else len(self.local)
        # A card, as against a CPU, whose memory is the host's.
        self.has_own_memory = self.first.platform != "cpu"

    def _put(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        if self._mesh is None:
            return jax.device_put(tree, self.first)
        sharding = NamedSharding(self._mesh, spec)
        if self.hosts == 1:
            return jax.device_put(tree, sharding)
        return jax.make_array_from_process_local_data(sharding, tree)

    def replicate(self, tree: PyTree) -> PyTree:
        return self._put(tree, PartitionSpec())

    def share_out(self, tree: PyTree[np.ndarray]) -> PyTree:
        """Spread this host's samples over its devices."""
        return self._partitioned(tree, leading=2) if self.partition else self._put(tree, _BY_SAMPLE)

    def _partitioned(self, tree: PyTree[np.ndarray], leading: int) -> PyTree:
        partition = self.partition
        assert partition is not None
        return jax.device_put(
            tree, jax.tree.map(lambda x: partition.sharding(x.shape, leading), tree)
        )

    def for_scoring(self, state: PyTree, samples: PyTree[np.ndarray]) -> tuple[PyTree, PyTree]:
        """Scoring takes one device, unless a sample is too large for that."""
        if self.partition:
            return self.replicate(state), self._partitioned(samples, leading=1)
        return jax.device_put(self.local_copy(state), self.first), samples

    def adjoint(self, adjoint: diffrax.AbstractAdjoint) -> diffrax.AbstractAdjoint:
        return PartitionedAdjoint(adjoint, self.partition) if self.partition else adjoint

    def local_copy(self, tree: PyTree) -> PyTree:
        """This host's view of replicated arrays, on its first device."""
        return jax.tree.map(
            lambda x: x if isinstance(x, np.ndarray) else x.addressable_data(0), tree
        )

    def each(self, fn: Callable, state: PyTree, inputs: PyTree) -> PyTree:
        """`fn(state, inputs)` on every device's samples. The state and the results are replicated.

        With `shard_map` each device runs its own adaptive loop. Sharded automatically, the devices
        would synchronise at every solver step.
        """
        if self._mesh is None:
            return fn(state, inputs)
        if self.partition:
            whole = NamedSharding(self._mesh, PartitionSpec())
            return jax.lax.with_sharding_constraint(fn(state, inputs), whole)

        def like(x: jax.Array, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(x).weak_type)

        by_sample = NamedSharding(self._mesh, _BY_SAMPLE)
        shares = (
            jax.tree.map(lambda x: like(x, x.shape), state),
            jax.tree.map(lambda x: like(x, by_sample.shard_shape(x.shape)), inputs),
        )
        # Traced outside `shard_map`, in which Equinox's checkpointed loop cannot be differentiated.
        trace = jax.make_jaxpr(fn, axis_env=[(AXIS, self.count)], return_shape=True)
        traced, results = trace(*shares)

        def on_device(*args: PyTree) -> PyTree:
            arrays = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(args))
            return jax.tree.structure(results).unflatten(arrays)

        specs = {"in_specs": (PartitionSpec(), _BY_SAMPLE), "out_specs": PartitionSpec()}
        return jax.shard_map(on_device, mesh=self._mesh, check_vma=False, **specs)(state, inputs)

    def any_host(self, flag: bool) -> bool:
        return (
            bool(multihost_utils.process_allgather(np.array(flag)).any())
            if self.hosts > 1
            else flag
        )

    def reduce(self, collective: Callable, tree: PyTree) -> PyTree:
        """Inside `each`, combine over devices with `jax.lax.pmean` or the like."""
        return tree if self.shares == 1 else collective(tree, AXIS)
