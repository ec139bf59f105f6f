"""Shares each sample's state between devices, on JAX's own partitioner."""

import dataclasses
from typing import Any, final

import diffrax
import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from ..adjoints import _private
from ..adjoints.call import Call


@dataclasses.dataclass(frozen=True)
class Partition:
    mesh: Mesh
    # Counted from the end, so that it is the same axis of a state, a batch and a trajectory.
    axis: int

    def cuts(self, shape: tuple[int, ...]) -> bool:
        return len(shape) >= -self.axis and shape[self.axis] % self.mesh.size == 0

    def sharding(self, shape: tuple[int, ...], leading: int = 0) -> NamedSharding:
        """An array without that axis, after its `leading` ones, is whole on every device."""
        names: list[Any] = [None] * len(shape)
        if self.cuts(shape[leading:]):
            names[self.axis] = self.mesh.axis_names[0]
        return NamedSharding(self.mesh, PartitionSpec(*names))


@final
class PartitionedAdjoint(diffrax.AbstractAdjoint):
    """Pins down how the initial state is shared. The partitioner carries that through the solve."""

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

        state = _private.with_fields(call.init_state, y=jax.tree.map(pinned, call.y0))
        return self.adjoint.loop(**call.keywords(init_state=state))
