"""The questions that planning and training ask of a strategy."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

import diffrax

from ..adjoints.call import Call
from .solves import Solve, Storage


class Search(Protocol):
    """The planner, as a strategy sees it when proposing candidates."""

    @property
    def on_cpu(self) -> bool: ...

    @property
    def solves(self) -> Sequence[Solve]: ...

    def room_bytes(self) -> int:
        """About how much is free for storing things in."""
        ...

    def estimated_s(self, strategy: "AbstractStrategy") -> float | None:
        """Good for comparing one strategy with another, and for nothing else."""
        ...

    def may_win(self, strategy: "AbstractStrategy") -> bool:
        """Whether it could be faster than those that have been timed."""
        ...

    def largest_fitting(self, strategy: "AbstractStrategy") -> "AbstractStrategy | None":
        """The best size of `strategy` that the compiler confirms to fit."""
        ...


@dataclasses.dataclass(frozen=True, eq=False)
class AbstractStrategy(abc.ABC):
    """A strategy at one size. Subclasses are frozen dataclasses whose fields are JSON values.

    Only `name` and `adjoint` are required. Sizes and costs are estimates that steer the search:
    what fits is always decided by the compiler.
    """

    name: ClassVar[str]
    # Whether it is the likeliest winner on a GPU, and so is tried first there.
    leads_on_gpu: ClassVar[bool] = False
    reverses_rejected_steps: ClassVar[bool] = True
    # Whether the planner may recompute inside the field when no size of it fits.
    allows_segments: ClassVar[bool] = False
    # Whether the planner may run its solves on parts of their batches.
    allows_parts: ClassVar[bool] = True
    # Whether it may be compiled otherwise than by `jax.jit`. A baseline has to stay as it is.
    allows_compile_options: ClassVar[bool] = True

    @abc.abstractmethod
    def adjoint(self) -> diffrax.AbstractAdjoint: ...

    def compiler_options(self, platform: str) -> dict[str, Any]:
        """For XLA, when it compiles the step that uses this adjoint."""
        return {}

    def storage(self, call: Call) -> Storage:
        """Size up a solve as it is traced, or raise `UnsupportedError`."""
        return Storage()

    def best_within(self, room_bytes: float, solves: Sequence[Solve]) -> Self:
        """The fastest size whose `store_bytes` is at most `room_bytes`, or else the smallest."""
        return self

    def candidates(self, search: Search) -> Iterator["AbstractStrategy | None"]:
        """The sizes worth timing, likeliest winner first."""
        if search.may_win(self.best_within(search.room_bytes(), search.solves)):
            yield search.largest_fitting(self)

    def store_bytes(self, solves: Sequence[Solve]) -> int:
        return 0

    def stored_steps(self, solves: Sequence[Solve]) -> int:
        """For how many solver steps something is stored."""
        return 0

    def recomputed_steps(self, steps: int, solve: Solve) -> int | None:
        """Solver steps taken again in the backward pass of a solve of `steps`, if known."""
        return None

    def field_evaluations(self, solve: Solve, attempts: int, accepted: int) -> int | None:
        """Calls of the field in one gradient, forward pass included. A batched call counts once.

        In a batch, `accepted` are the steps that some sample accepted.
        """
        return None

    def tape_bytes(self, solves: Sequence[Solve]) -> int:
        taped = (solve for solve in solves if solve.is_differentiated)
        return sum(s.time_grids * s.repeats * s.storage(self.name).tape_bytes for s in taped)

    def recomputation(self, solves: Sequence[Solve]) -> float | None:
        """Recomputed steps for each solver step, in the longest solve."""
        steps = max(solve.steps(rejected_too=self.reverses_rejected_steps) for solve in solves)
        longest = max(solves, key=lambda solve: solve.steps(rejected_too=True))
        again = self.recomputed_steps(steps, longest)
        return None if again is None else again / steps

    def to_json(self) -> dict[str, Any]:
        sizes = {key: value for key, value in vars(self).items() if value is not None}
        return {"strategy": self.name, **sizes}

    def from_json(self, stored: Mapping[str, Any]) -> Self:
        """This strategy at the size that `to_json` wrote."""
        sizes = {key: value for key, value in stored.items() if key != "strategy"}
        return dataclasses.replace(self, **sizes)

    def __str__(self) -> str:
        sizes = [f"{key} {value}" for key, value in self.to_json().items() if key != "strategy"]
        return f"{self.name} ({', '.join(sizes)})" if sizes else self.name
