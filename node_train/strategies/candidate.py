"""All that decides how a step is compiled: a strategy at one size, and ways to shrink it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import diffrax

from ..adjoints import SegmentedAdjoint, SplitAdjoint
from ..adjoints.higher_order import HigherOrderAdjoint
from ..adjoints.nested_scan import Nesting
from ..backend.compile_options import MEMORY_FIRST, PLAIN, CompileOptions
from .base import AbstractStrategy
from .fixed import NO_STRATEGY
from .solves import Solve

# The JSON key of the compile options.
OPTIONS_KEY = "form"
# Each field of a candidate that saves memory, and what a plan says of it.
MEMORY_SAVERS = {
    "samples_at_once": "solves take up to {} samples at a time and run again on the way back",
    "segmented": "the field is recomputed in segments",
    "memory_first": "the compiler orders operations to save memory",
}
# The keys of a candidate's JSON that are no size of its strategy.
OWN_KEYS = (OPTIONS_KEY, *MEMORY_SAVERS, "higher_order", "scans")


def options_in(stored: Mapping[str, Any]) -> CompileOptions:
    """Return the compile options in a candidate's JSON."""
    return CompileOptions.from_json(stored.get(OPTIONS_KEY, ()))


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to compile a step: a sized strategy, compile options and ways to save memory."""

    strategy: AbstractStrategy
    options: CompileOptions = PLAIN
    # The size of a microbatch. None leaves each solve's batch whole, and keeps its records until
    # the backward pass.
    samples_at_once: int | None = None
    segmented: bool = False
    memory_first: bool = False
    # Whether the step takes derivatives of a solve other than one gradient.
    higher_order: bool = False
    # How the user's own scans are recomputed.
    scans: Nesting = ()

    def with_(self, **changes: Any) -> "Candidate":
        return dataclasses.replace(self, **changes)

    def adjoint(self) -> diffrax.AbstractAdjoint:
        """Return the strategy's adjoint, in the wrappers that this candidate asks for."""
        adjoint = self.strategy.adjoint()
        if self.higher_order:
            adjoint = HigherOrderAdjoint(adjoint)
        if self.segmented:
            adjoint = SegmentedAdjoint(adjoint)
        return SplitAdjoint(adjoint, self.samples_at_once) if self.samples_at_once else adjoint

    def compiler_options(self, platform: str) -> dict[str, Any]:
        own = MEMORY_FIRST.get(platform, {}) if self.memory_first else {}
        return self.strategy.compiler_options(platform) | own

    def as_stored(self, solves: Sequence[Solve]) -> list[Solve]:
        """Return the solves as the strategy stores them, which may be a microbatch at a time."""
        solves = [solve.in_blocks(self.scans) for solve in solves]
        if self.higher_order:
            # Each derivative solves again, so no records are kept from one pass to the next.
            solves = [dataclasses.replace(solve, repeats=1) for solve in solves]
        if self.samples_at_once:
            solves = [solve.in_parts(self.samples_at_once) for solve in solves]
        return list(solves)

    def store_bytes(self, solves: Sequence[Solve]) -> int:
        return self.strategy.store_bytes(self.as_stored(solves))

    def tape_bytes(self, solves: Sequence[Solve]) -> int:
        return self.strategy.tape_bytes(self.as_stored(solves))

    def best_within(self, room_bytes: float, solves: Sequence[Solve]) -> "Candidate":
        return self.with_(strategy=self.strategy.best_within(room_bytes, self.as_stored(solves)))

    def recomputation(self, solves: Sequence[Solve]) -> float | None:
        """Return the recomputed steps per solver step. Microbatches add one forward solve."""
        again = self.strategy.recomputation(self.as_stored(solves))
        return None if again is None else again + bool(self.samples_at_once)

    def field_evaluations(self, solve: Solve, attempts: int, accepted: int) -> int | None:
        """Return the calls of the field in one gradient, or None if they cannot be counted.

        They cannot be if segments evaluate only part of the field, if each microbatch takes its own
        steps, or if the solve is repeated for a higher derivative or by a recomputed scan.
        """
        is_repeated = self.higher_order or solve.in_blocks(self.scans) is not solve
        if self.segmented or is_repeated or (self.samples_at_once and solve.time_grids > 1):
            return None
        count = self.strategy.field_evaluations(self.as_stored([solve])[0], attempts, accepted)
        if not (count and self.samples_at_once):
            return count
        each, first = solve.storage(self.strategy.name).evaluations or (0, 0)
        return math.ceil(solve.samples / self.samples_at_once) * (count + each * attempts + first)

    @property
    def memory_savers(self) -> dict[str, Any]:
        """Return those fields of `MEMORY_SAVERS` that are turned on, with their values."""
        return {key: value for key in MEMORY_SAVERS if (value := getattr(self, key))}

    def to_json(self) -> dict[str, Any]:
        others = {
            "higher_order": self.higher_order,
            "scans": [[length, list(blocks)] for length, blocks in self.scans],
            OPTIONS_KEY: self.options.to_json(),
        }
        chosen = {key: value for key, value in others.items() if value}
        return self.strategy.to_json() | self.memory_savers | chosen

    @classmethod
    def from_json(cls, strategy: AbstractStrategy, stored: Mapping[str, Any]) -> "Candidate":
        """Return the candidate that `to_json` wrote, given its strategy at any size."""
        sizes = {key: value for key, value in stored.items() if key not in OWN_KEYS}
        flags = {key: stored[key] for key in (*MEMORY_SAVERS, "higher_order") if key in stored}
        scans = tuple((length, tuple(blocks)) for length, blocks in stored.get("scans", ()))
        return cls(strategy.from_json(sizes), options_in(stored), **flags, scans=scans)

    def __str__(self) -> str:
        words = [
            key if value is True else f"{key} {value}" for key, value in self.memory_savers.items()
        ]
        words += [
            f"scans of {length} in blocks of {' and '.join(map(str, blocks))}"
            for length, blocks in self.scans
        ]
        # A step may have scans and no solve.
        strategy = (
            [] if self.strategy.name == NO_STRATEGY.name and self.scans else [str(self.strategy)]
        )
        text = ", ".join([*strategy, *(word.replace("_", " ") for word in words)])
        return f"{text} with {self.options}" if self.options else text
