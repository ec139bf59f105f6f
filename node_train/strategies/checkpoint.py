"""Strategies that differentiate diffrax's own loop from checkpoints."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self, final

import diffrax

from ..adjoints.call import Call
from ..adjoints.checkpoint import CheckpointAdjoint, tape_bytes
from ..adjoints.schedule import online_recomputed_steps
from ..adjoints.trees import size_bytes
from .base import AbstractStrategy
from .solves import Solve, Storage

# The bytes of the times and counters in a checkpoint.
_SCALAR_BYTES = 32


def _evaluations(solver: Any) -> tuple[int, int] | None:
    """Return the field's evaluations in each step and before the first, if they are known."""
    # A wrapper passes for an instance of what it wraps, but takes steps of its own.
    if issubclass(type(solver), diffrax.AbstractERK):
        tableau = solver.tableau
        if isinstance(tableau, diffrax.ButcherTableau):
            return tableau.num_stages - int(tableau.fsal), int(tableau.fsal)
    return (1, 0) if type(solver) is diffrax.Euler else None


@dataclasses.dataclass(frozen=True)
class _AbstractCheckpointed(AbstractStrategy):
    """The sizes and costs of Equinox's checkpointed loop, which both strategies here use."""

    # None is diffrax's default, which follows from `max_steps`.
    checkpoints: int | None

    def storage(self, call: Call) -> Storage:
        return Storage(size_bytes(call.checkpointed) + _SCALAR_BYTES, 0, _evaluations(call.solver))

    def _count(self, solve: Solve) -> int:
        """Return the number of checkpoints that `solve` gets."""
        default = math.floor(math.sqrt(2 * (solve.max_steps or 1) + 0.25) - 0.5)
        return int(min(self.checkpoints or default, solve.max_steps or math.inf))

    def stored_steps(self, solves: Sequence[Solve]) -> int:
        return max(map(self._count, solves))

    def store_bytes(self, solves: Sequence[Solve]) -> int:
        def of(solve: Solve) -> int:
            count = self._count(solve)
            # Short of a checkpoint for every possible step, Equinox sorts the store into a copy.
            stores = 1 if count == solve.max_steps else 2
            return stores * count * solve.storage(self.name).record_bytes

        return sum(solve.copies * of(solve) for solve in solves)

    def recomputed_steps(self, steps: int, solve: Solve) -> int:
        return online_recomputed_steps(steps, self._count(solve))

    def field_evaluations(self, solve: Solve, attempts: int, accepted: int) -> int | None:
        if (evaluations := solve.storage(self.name).evaluations) is None:
            return None
        each, first = evaluations
        forward = each * attempts + first
        again = each * self.recomputed_steps(max(attempts, 1), solve)
        # diffrax takes each step again to linearise it, and each stage once more to transpose it.
        return forward + again + (forward if each == 1 else 2 * forward)


@final
@dataclasses.dataclass(frozen=True)
class Checkpoint(_AbstractCheckpointed):
    """Differentiates with `CheckpointAdjoint`, from as many checkpoints as fit and help."""

    name: ClassVar[str] = "checkpoint"
    allows_segments: ClassVar[bool] = True
    checkpoints: int | None = 1

    def adjoint(self) -> CheckpointAdjoint:
        return CheckpointAdjoint(self.checkpoints)

    def storage(self, call: Call) -> Storage:
        return super().storage(call)._replace(tape_bytes=tape_bytes(call))

    def best_within(self, room_bytes: float, solves: Sequence[Solve]) -> Self:
        wanted = max(solve.steps_with_headroom(rejected_too=True) for solve in solves)
        bound = max(solve.max_steps or math.inf for solve in solves)
        # A checkpoint for every possible step is no larger than half as many, and is faster.
        whole = [int(bound)] if bound <= 2 * wanted else []
        sized = (type(self)(count) for count in (*whole, *range(wanted, 1, -1)))
        return next((s for s in sized if s.store_bytes(solves) <= room_bytes), type(self)(1))


@final
@dataclasses.dataclass(frozen=True)
class DiffraxDefault(_AbstractCheckpointed):
    """Differentiates with diffrax's own default adjoint, as a baseline."""

    name: ClassVar[str] = "diffrax"
    allows_compile_options: ClassVar[bool] = False
    allows_parts: ClassVar[bool] = False
    checkpoints: int | None = None

    def adjoint(self) -> diffrax.RecursiveCheckpointAdjoint:
        return diffrax.RecursiveCheckpointAdjoint(self.checkpoints)
