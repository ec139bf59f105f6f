"""`Plan`, which holds a compiled step and says where its memory goes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import diffrax

from ..backend.footprint import WORKING, Footprint
from ..strategies import Solve
from ..strategies.candidate import Candidate
from .executable import Executable
from .loops import Loop
from .messages import LISTED_BUFFERS, STORED, TAPE, describe
from .peak import Buffer, Peak


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A compiled step that fits its budget. Print it to see where the bytes go.

    Attributes:
        step: The compiled step, which takes the arguments that were planned with.
        adjoint: The adjoint that its solves get. Used elsewhere, it lacks the compile options.
        budget_bytes: The budget for each device.
        predicted_bytes: The peak that the compiler predicts, with the arguments.
        margin_bytes: Room for what the compiler does not count.
        parts: The bytes of `predicted_bytes` by what holds them, such as the arguments.
        device: The name of the device that it was compiled for.
        compilations: How many programs planning compiled.
        compile_s: The time that tracing and compiling them took.
        notes: What was timed, and the reason for any fallback.
        executable: Internal. The program for the planned shapes alone.
        candidate: Internal. All the choices that it takes to compile the same program again.
        solves: Internal. What is known of each solve in the step.
        loops: Each differentiated `scan` or `fori_loop`, with its `source` line, its `length`, and
            the `blocks` of steps in which the backward pass recomputes it.
        is_estimate: Whether it was compiled for a GPU that is not here.
        peak: Internal. The function behind `largest_buffers`.
        host_bytes: What training keeps in the host's memory, where that is not the device's.
    """

    step: Callable[..., Any]
    adjoint: diffrax.AbstractAdjoint
    budget_bytes: int
    predicted_bytes: int
    margin_bytes: int
    parts: dict[str, int]
    device: str
    compilations: int
    compile_s: float
    notes: tuple[str, ...]
    executable: Executable
    candidate: Candidate
    solves: tuple[Solve, ...]
    loops: tuple[Loop, ...]
    is_estimate: bool
    peak: Callable[[], Peak]
    host_bytes: int = 0

    @property
    def strategy(self) -> str:
        """The name of the strategy by which gradients are computed."""
        return self.candidate.strategy.name

    @property
    def checkpoints(self) -> int:
        """The number of solver steps for which something is stored for the backward pass."""
        stored = self.candidate.as_stored([x for x in self.solves if x.is_differentiated])
        return self.candidate.strategy.stored_steps(stored) if stored else 0

    @property
    def max_steps(self) -> int | None:
        """The largest `max_steps` of any solve in the step."""
        return max(solve.max_steps or 0 for solve in self.solves) or None

    @property
    def solver_steps(self) -> int | None:
        """The most steps that a solve attempted on the example arguments, if they could be run."""
        return max(solve.attempts or 0 for solve in self.solves) or None

    @property
    def recomputation(self) -> float | None:
        """How often the backward pass repeats a solver step on average, by its schedule."""
        solves = [solve for solve in self.solves if solve.is_differentiated]
        return self.candidate.recomputation(solves) if solves else None

    @property
    def largest_buffers(self) -> list[Buffer]:
        """The arrays that are live at the peak, the largest first."""
        return self.peak().buffers

    def to_json(self) -> dict[str, Any]:
        names = (
            "strategy checkpoints predicted_bytes margin_bytes budget_bytes device parts "
            "max_steps solver_steps recomputation compilations compile_s notes host_bytes"
        )
        return {
            **{name: getattr(self, name) for name in names.split()},
            "adjoint": self.candidate.to_json(),
            "loops": [loop._asdict() for loop in self.loops],
            "largest_buffers": self.peak().largest_groups(LISTED_BUFFERS),
            "memory_profile": self.peak().profile,
            "adaptive": any(solve.adaptive for solve in self.solves),
            "tolerance": max(solve.tolerance or 0 for solve in self.solves) or None,
            "estimated_without_device": self.is_estimate,
        }

    def __repr__(self) -> str:
        return describe(self.to_json())


def itemise(footprint: Footprint, candidate: Candidate, solves: Sequence[Solve]) -> dict[str, int]:
    """Return a program's bytes by what holds them.

    The compiler gives one figure for all temporaries, which is divided by our estimate of what the
    strategy stores.
    """
    working = footprint.parts[WORKING]
    stored = min(candidate.store_bytes(solves), working)
    tape = min(candidate.tape_bytes(solves), working - stored)
    return footprint.parts | {WORKING: working - stored - tape, STORED: stored, TAPE: tape}
