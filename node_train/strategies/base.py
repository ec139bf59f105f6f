"""The interface between a strategy and the planner."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

import diffrax

from ..adjoints.call import Call
from .solves import Solve, Storage


class Search(Protocol):
    """The part of the planner that a strategy may consult when it proposes candidates."""

    @property
    def on_cpu(self) -> bool: ...

    @property
    def solves(self) -> Sequence[Solve]: ...

    def room_bytes(self) -> int:
        """Return about how many bytes are free for checkpoints and records of steps."""
        ...

    def estimated_s(self, strategy: "AbstractStrategy") -> float | None:
        """Return an estimate of the step's seconds, good only for comparing strategies."""
        ...

    def may_win(self, strategy: "AbstractStrategy") -> bool:
        """Return whether `strategy` could be faster than those that have been timed."""
        ...

    def largest_fitting(self, strategy: "AbstractStrategy") -> "AbstractStrategy | None":
        """Return the best size of `strategy` that the compiler confirms to fit, if any."""
        ...


@dataclasses.dataclass(frozen=True, eq=False)
class AbstractStrategy(abc.ABC):
    """A way to differentiate solves, at one size, such as a number of checkpoints.

    Subclasses are frozen dataclasses whose fields are their sizes, as JSON values. Only `name` and
    `adjoint` are required. Sizes and costs are estimates that steer the planner's search: what fits
    is always decided by the compiler.

    Attributes:
        name: What plans and logs call the strategy.
        leads_on_gpu: Whether it is the likeliest winner on a GPU, and so is tried first there.
        reverses_rejected_steps: Whether its backward pass also goes over the steps that the step
            size controller rejected.
        allows_segments: Whether the planner may rematerialise inside the vector field when no size
            of the strategy fits.
        allows_parts: Whether the planner may run its solves in microbatches.
        allows_higher_derivatives: Whether its gradient has a forward mode, from which the planner
            can make every other derivative.
        allows_compile_options: Whether the step may be compiled otherwise than `jax.jit` would
            compile it. A baseline has to stay as it is.
    """

    name: ClassVar[str]
    leads_on_gpu: ClassVar[bool] = False
    reverses_rejected_steps: ClassVar[bool] = True
    allows_segments: ClassVar[bool] = False
    allows_parts: ClassVar[bool] = True
    allows_higher_derivatives: ClassVar[bool] = False
    allows_compile_options: ClassVar[bool] = True

    @abc.abstractmethod
    def adjoint(self) -> diffrax.AbstractAdjoint:
        """Return the diffrax adjoint that carries out this strategy at this size."""
        ...

    def compiler_options(self, platform: str) -> dict[str, Any]:
        """Return the XLA options with which to compile a step that uses this strategy.

        Args:
            platform: JAX's name for the kind of device, such as "cpu" or "gpu".
        """
        return {}

    def storage(self, call: Call) -> Storage:
        """Return what this strategy stores for one sample of a solve that is being traced.

        Args:
            call: The arguments that `diffeqsolve` passes to an adjoint's `loop`, as attributes.

        Raises:
            UnsupportedError: If the strategy cannot differentiate this solve.
        """
        return Storage()

    def best_within(self, room_bytes: float, solves: Sequence[Solve]) -> Self:
        """Return this strategy at the fastest size that fits, or else at its smallest.

        Args:
            room_bytes: The most that `store_bytes` may be.
            solves: The solves in the step.
        """
        return self

    def leads(self, search: Search) -> bool:
        """Return whether it is the likeliest winner for this step, and so is tried first.

        Args:
            search: The planner, which knows the device and the step's solves.
        """
        return self.leads_on_gpu and not search.on_cpu

    def candidates(self, search: Search) -> Iterator["AbstractStrategy | None"]:
        """Yield the sizes that are worth timing, the likeliest winner first.

        None stands for a size that was sought and does not fit.

        Args:
            search: The planner, which estimates times and asks the compiler what fits.
        """
        if search.may_win(self.best_within(search.room_bytes(), search.solves)):
            yield search.largest_fitting(self)

    def store_bytes(self, solves: Sequence[Solve]) -> int:
        """Return the bytes of the checkpoints and records that are kept for the backward pass.

        Args:
            solves: The solves in the step.
        """
        return 0

    def stored_steps(self, solves: Sequence[Solve]) -> int:
        """Return the number of solver steps for which a checkpoint or a record is kept.

        Args:
            solves: The solves in the step.
        """
        return 0

    def recomputed_steps(self, steps: int, solve: Solve) -> int | None:
        """Return how many solver steps the backward pass takes again, or None if unknown.

        Args:
            steps: The number of steps to differentiate.
            solve: The solve that takes them.
        """
        return None

    def field_evaluations(self, solve: Solve, attempts: int, accepted: int) -> int | None:
        """Return the calls of the vector field in one gradient, or None if unknown.

        The forward pass is included, and a batched call counts once.

        Args:
            solve: The solve that is differentiated.
            attempts: Its steps, accepted or rejected.
            accepted: Its accepted steps. In a batch, those that some sample accepted.
        """
        return None

    def tape_bytes(self, solves: Sequence[Solve]) -> int:
        """Return the bytes of the tapes, on which the forward pass writes its steps' times.

        Args:
            solves: The solves in the step.
        """
        taped = (solve for solve in solves if solve.is_differentiated)
        return sum(s.time_grids * s.repeats * s.storage(self.name).tape_bytes for s in taped)

    def recomputation(self, solves: Sequence[Solve]) -> float | None:
        """Return the recomputed steps per step of the longest solve, or None if unknown.

        Args:
            solves: The solves in the step.
        """
        steps = max(solve.steps(rejected_too=self.reverses_rejected_steps) for solve in solves)
        longest = max(solves, key=lambda solve: solve.steps(rejected_too=True))
        again = self.recomputed_steps(steps, longest)
        return None if again is None else again / steps

    def to_json(self) -> dict[str, Any]:
        """Return the name, under the key "strategy", and each field that is not None."""
        sizes = {key: value for key, value in vars(self).items() if value is not None}
        return {"strategy": self.name, **sizes}

    def from_json(self, stored: Mapping[str, Any]) -> Self:
        """Return this strategy at a stored size.

        Args:
            stored: What `to_json` returned.
        """
        sizes = {key: value for key, value in stored.items() if key != "strategy"}
        return dataclasses.replace(self, **sizes)

    def __str__(self) -> str:
        sizes = [f"{key} {value}" for key, value in self.to_json().items() if key != "strategy"]
        return f"{self.name} ({', '.join(sizes)})" if sizes else self.name
