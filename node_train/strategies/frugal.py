"""Ways to shrink one solver step's working memory, for when no checkpoint count fits."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self, final

import diffrax

from ..adjoints import SegmentedAdjoint
from .base import AbstractStrategy
from .solves import Solve

# XLA's usual schedulers start each segment's recomputation early, which undoes the saving.
_MEMORY_FIRST: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    "gpu": {"xla_gpu_enable_latency_hiding_scheduler": False},
}
# Each field of `Frugal` that switches something on, and what a plan says of it.
MEASURES = {
    "segmented": "the field is recomputed in segments",
    "memory_first": "the compiler orders operations to save memory",
}


@final
@dataclasses.dataclass(frozen=True)
class Frugal(AbstractStrategy):
    """`inner`, with the same gradient in less memory and more time."""

    inner: AbstractStrategy
    segmented: bool = False
    memory_first: bool = False

    @classmethod
    def options(cls, inner: AbstractStrategy) -> list["Frugal"]:
        """From the quickest to the smallest."""
        return [cls(inner, memory_first=True), cls(inner, segmented=True, memory_first=True)]

    @classmethod
    def as_stored(cls, inner: AbstractStrategy, stored: Mapping[str, Any]) -> AbstractStrategy:
        """`inner` at the size and with the measures, if any, that `to_json` wrote."""
        sized = inner.from_json({k: v for k, v in stored.items() if k not in MEASURES})
        measures = {key: True for key in MEASURES if stored.get(key)}
        return cls(sized, **measures) if measures else sized

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.inner.name

    @property
    def measures(self) -> list[str]:
        return [key for key in MEASURES if getattr(self, key)]

    def __str__(self) -> str:
        return ", ".join([str(self.inner), *self.measures]).replace("_", " ")

    def adjoint(self) -> diffrax.AbstractAdjoint:
        adjoint = self.inner.adjoint()
        return SegmentedAdjoint(adjoint) if self.segmented else adjoint

    def compiler_options(self, platform: str) -> dict[str, Any]:
        return dict(_MEMORY_FIRST.get(platform, {})) if self.memory_first else {}

    def best_within(self, room_bytes: float, solves: Sequence[Solve]) -> Self:
        return dataclasses.replace(self, inner=self.inner.best_within(room_bytes, solves))

    def store_bytes(self, solves: Sequence[Solve]) -> int:
        return self.inner.store_bytes(solves)

    def stored_steps(self, solves: Sequence[Solve]) -> int:
        return self.inner.stored_steps(solves)

    def recomputation(self, solves: Sequence[Solve]) -> float | None:
        return self.inner.recomputation(solves)

    def field_evaluations(self, solve: Solve, attempts: int, accepted: int) -> int | None:
        # Segments evaluate part of the field once more, which is no whole number of calls.
        return None if self.segmented else self.inner.field_evaluations(solve, attempts, accepted)

    def to_json(self) -> dict[str, Any]:
        return self.inner.to_json() | dict.fromkeys(self.measures, True)
