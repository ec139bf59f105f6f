"""`nt.plan`: choose the fastest adjoint that fits, and compile the step with it."""

import dataclasses
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import diffrax
from jaxtyping import PyTree
from tqdm import tqdm

from ..adjoints import CheckpointAdjoint, ReplayAdjoint
from ..adjoints.problem import UnsupportedError
from . import cache, strategies
from .budget import Budget, format_bytes, format_seconds
from .probe import Notes, Solve, Spy
from .program import Executable, Program, fingerprint
from .result import Plan, describe, itemise, refusal
from .search import largest_fitting
from .strategies import Adjoint

_MAX_COMPILATIONS = 6
_LONG_RUN_STEPS = 100
_TIMING_NOISE = 1.1
# The share of a run's time that trying one more candidate might plausibly save.
_HOPED_GAIN = 0.2
# A store this large is mapped afresh at every call on CPU, which can cost more than recomputing.
_LARGE_STORE_BYTES = 32 * 2**20


def plan(
    step: Callable[..., Any],
    *args: PyTree,
    budget: Budget = "auto",
    strategy: str | diffrax.AbstractAdjoint = "auto",
    checkpoints: int | None = None,
    steps: int | None = None,
    donate: Sequence[int] = (),
    target: str | None = None,
    progress: bool = True,
) -> Plan:
    """Compile `step(*args, adjoint=...)` with the fastest adjoint that fits in `budget`.

    Args:
        step: A plain function that passes `adjoint` on to `diffeqsolve` or `nt.solve`.
        args: Typical arguments. The step is run on them, to count solver steps and to time it.
        budget: Bytes, a size such as "8GiB", a share of free memory such as "50%", or "auto".
        strategy: "auto", the name of one strategy, or an adjoint to use as it is.
        checkpoints: Use the checkpoint strategy with exactly this count.
        steps: How often the step will be called, so that tuning stops when it cannot pay.
        donate: Positions of the arguments that `Plan.step` may overwrite.
        target: A GPU to compile for in place of this machine's device: an estimate, not runnable.
        progress: Whether to report on standard error.

    Raises:
        BudgetError: If nothing fits. Nothing has been run.
    """
    try:
        inspect.signature(step).bind(*args, adjoint=None)
    except TypeError as error:
        raise TypeError(f"nt.plan calls step(*args, adjoint=...), which fails: {error}.") from None
    program = Program(step, args, donate=donate, target=target)
    return Planner(program, budget, progress).plan(pinned(strategy, checkpoints), steps)


def pinned(strategy: str | Adjoint, checkpoints: int | None) -> str | Adjoint:
    """An adjoint if the user's choice leaves nothing to size, and otherwise the strategy's name."""
    if checkpoints is not None:
        if type(checkpoints) is not int or checkpoints < 1:
            raise ValueError(f"checkpoints must be a whole number from 1, not {checkpoints!r}.")
        if strategy not in ("auto", "checkpoint"):
            raise ValueError(f'checkpoints= goes with strategy="checkpoint", not {strategy!r}.')
        return CheckpointAdjoint(checkpoints)
    if isinstance(strategy, Adjoint) or strategy in ("auto", *strategies.SIZED):
        return strategy
    if strategy in strategies.UNSIZED:
        return strategies.UNSIZED[strategy]()
    names = ", ".join(["auto", *strategies.SIZED, *strategies.UNSIZED])
    raise ValueError(f"Unknown strategy {strategy!r}. Choose from {names}.")


class Planner:
    def __init__(self, program: Program, budget: Budget, progress: bool) -> None:
        self.program, self._progress = program, progress
        self.budget_bytes = program.budget_bytes(budget)
        self._free_bytes = program.free_bytes()
        self._limit = min(self.budget_bytes, self._free_bytes)
        # By repr, as not every adjoint can be hashed.
        self._compiled: dict[str, Executable] = {}
        self._notes: list[str] = []
        # Room that is all but certain to be free for checkpoints, before anything is compiled.
        self._ample_room = 0

    def plan(self, strategy: str | Adjoint, steps: int | None) -> Plan:
        floor, probe, seen = self._trace(strategy)
        key = [fingerprint(probe[0].jaxpr), self.program.device_name, f"{self._limit:.1e}"]
        remembers = strategy == "auto" and self.program.runnable and not self.program.shares_plan
        known = cache.recall(key) if remembers else None
        self._ample_room = self._limit - 2 * self.program.rough_bytes(probe)
        if known is None or not self._fits(known):
            known = None
            # Compiling the smallest adjoint only proves that something fits.
            if self._ample_room < 0 or isinstance(strategy, Adjoint):
                floor = self._smallest_fitting(floor, strategy, seen.traced)
        solves = self._count_steps(probe, seen)
        if (steps or 0) >= _LONG_RUN_STEPS:
            solves = [dataclasses.replace(solve, will_grow=True) for solve in solves]

        if isinstance(strategy, Adjoint):
            adjoint = strategy
        elif strategy != "auto":
            adjoint = self._size(strategy, floor, solves) or self._smallest_fitting(
                floor, strategy, solves
            )
        else:
            # The winner is remembered for a range of step counts and of run lengths.
            longest = max(solve.steps(rejected_too=True) for solve in solves)
            exact = [*key, round(math.log(longest, 1.2)), steps and round(math.log10(steps))]
            adjoint = cache.recall(exact) if known else None
            if adjoint is not None and self._fits(adjoint):
                self._notes.append("This choice is remembered from an earlier run.")
            else:
                adjoint = self._fastest(floor, solves, steps)
            if remembers:
                cache.remember(key, adjoint)
                cache.remember(exact, adjoint)
        return self._finish(adjoint, solves)

    def _say(self, message: str) -> None:
        if self._progress:
            tqdm.write(f"plan: {message}", file=sys.stderr)

    def _trace(self, strategy: str | Adjoint) -> tuple[Adjoint, tuple, Notes]:
        """The smallest adjoint, and the step traced with a spy in its place."""
        if isinstance(strategy, Adjoint):
            floor = strategy
        else:
            floor = strategies.smallest("stages" if strategy == "auto" else strategy)
        seen = Notes()
        try:
            probe = self.program.on_this_machine().trace(
                adjoint=Spy(floor, seen), effects_only=True
            )
        except Exception as error:
            if strategy != "auto":
                raise
            # A fault in the user's own step is raised again by the general strategy.
            feature = error.feature if isinstance(error, UnsupportedError) else "this step"
            self._notes.append(f"Only the checkpoint strategy can handle {feature}.")
        else:
            if not seen.traced:
                raise ValueError(
                    "The step never used its `adjoint`. Pass it on: diffeqsolve(..., "
                    "adjoint=adjoint) or nt.solve(..., adjoint=adjoint)."
                )
            return floor, probe, seen
        return self._trace("checkpoint")

    def _executable(self, adjoint: Adjoint) -> Executable:
        if repr(adjoint) not in self._compiled:
            self._say(f"compiling {describe(adjoint)}")
            executable = self.program.compile(self.program.trace(adjoint=adjoint))
            self._compiled[repr(adjoint)] = executable
            verdict = "fits" if executable.needed_bytes <= self._limit else "does not fit"
            self._say(f"  {format_bytes(executable.predicted_bytes)}: {verdict}")
        return self._compiled[repr(adjoint)]

    def _fits(self, adjoint: Adjoint) -> bool:
        return self._executable(adjoint).needed_bytes <= self._limit

    def _smallest_fitting(
        self, floor: Adjoint, strategy: str | Adjoint, solves: Sequence[Solve]
    ) -> Adjoint:
        options = [floor, CheckpointAdjoint(1)] if strategy == "auto" else [floor]
        for adjoint in options:
            if self._fits(adjoint):
                return adjoint
        least = min(map(self._executable, options), key=lambda e: e.needed_bytes)
        raise refusal(least, self.budget_bytes, self._free_bytes, solves)

    def _count_steps(self, probe: tuple, seen: Notes) -> list[Solve]:
        local = self.program.on_this_machine()
        if local.runnable:
            self._say("counting solver steps")
            executable = local.compile(probe)
            if executable.needed_bytes <= (
                local.free_bytes() if self.program.card else self._limit
            ):
                local.run_for_effects(executable)

        def agreed(count: int | None) -> int | None:
            return int(self.program.agreed_max(count or 0)) or None

        return [
            dataclasses.replace(s, attempts=agreed(s.attempts), accepted=agreed(s.accepted))
            for s in seen.solves()
        ]

    def _size(self, strategy: str, floor: Adjoint, solves: Sequence[Solve]) -> Adjoint | None:
        whole = strategies.best_within(strategy, 2**62, solves)
        if strategies.store_bytes(whole, solves) < self._ample_room and self._fits(whole):
            return whole
        return largest_fitting(
            within=lambda room: strategies.best_within(strategy, room, solves),
            estimate=lambda adjoint: strategies.store_bytes(adjoint, solves),
            measure=lambda adjoint: self._executable(adjoint).needed_bytes,
            start=(strategies.store_bytes(floor, solves), self._executable(floor).needed_bytes),
            limit=self._limit,
        )

    def _candidates(self, floor: Adjoint, solves: Sequence[Solve]) -> Iterator[Adjoint | None]:
        """Likeliest winner first. Each is compiled only when it is asked for."""
        if not isinstance(floor, ReplayAdjoint):
            yield self._size("checkpoint", floor, solves) or floor
            return
        room = self._ample_room
        if room < 0 or repr(floor) in self._compiled:
            room = self._limit - self._executable(floor).needed_bytes
        on_cpu = self.program.platform == "cpu"

        def whole(strategy: str) -> tuple[Adjoint, int]:
            adjoint = strategies.best_within(strategy, 2**62, solves)
            return adjoint, strategies.store_bytes(adjoint, solves)

        lean, (activations, activation_bytes) = strategies.lean(solves), whole("activations")
        if not on_cpu and activation_bytes < room:
            yield activations
        large = min(whole("stages")[1], room) > _LARGE_STORE_BYTES
        if on_cpu and large and strategies.store_bytes(lean, solves) < room / 2:
            yield lean
        yield self._size("stages", floor, solves) or floor
        if on_cpu and activation_bytes < room:
            yield activations
        yield self._size("checkpoint", floor, solves)

    def _fastest(self, floor: Adjoint, solves: Sequence[Solve], steps: int | None) -> Adjoint:
        times: dict[Adjoint, float] = {}
        for adjoint in self._candidates(floor, solves):
            if adjoint is None or not self._fits(adjoint):
                continue
            executable = self._executable(adjoint)
            # Timing a step that overwrites its arguments takes a copy of them.
            timeable = executable.needed_bytes + self.program.donated_bytes <= self._limit
            if not (self.program.runnable and timeable and isinstance(floor, ReplayAdjoint)):
                if not times:
                    return adjoint
                continue
            times[adjoint] = self.program.agreed_max(self._time(executable))
            self._say(f"  {describe(adjoint)} takes {format_seconds(times[adjoint])}")
            cost_s = self.program.agreed_max(self.program.compile_s / self.program.compilations)
            best_s = min(times.values())
            if self.program.compilations >= _MAX_COMPILATIONS or (
                steps is not None and _HOPED_GAIN * steps * best_s < cost_s + 4 * best_s
            ):
                break
        if not times:
            return self._smallest_fitting(floor, "auto", solves)
        tried = "; ".join(
            f"{describe(adjoint)} {format_seconds(s)}" for adjoint, s in times.items()
        )
        self._notes.append(f"Timed: {tried}.")
        # Within the noise of timing, the earlier candidate wins.
        return next(
            adjoint for adjoint, s in times.items() if s <= _TIMING_NOISE * min(times.values())
        )

    def _time(self, executable: Executable) -> float:
        started = time.perf_counter()
        self.program.run(executable)
        once_s = self.program.agreed_max(time.perf_counter() - started)
        repeats = min(30, math.ceil(0.5 / once_s) + (once_s < 2))
        return min(self.program.run(executable) for _ in range(repeats))

    def _finish(self, adjoint: Adjoint, solves: Sequence[Solve]) -> Plan:
        executable, program = self._executable(adjoint), self.program
        if self._free_bytes < self.budget_bytes:
            self._notes.append(
                f"Only {format_bytes(self._free_bytes)} is free, so it keeps to that."
            )
        if program.card:
            self._notes.append(
                "This is a compile-time estimate, made without the card. It leaves out cuDNN and "
                "cuBLAS workspaces, so the real need is probably higher."
            )
        return Plan(
            step=executable,
            adjoint=adjoint,
            budget_bytes=self.budget_bytes,
            predicted_bytes=executable.predicted_bytes,
            margin_bytes=executable.needed_bytes - executable.predicted_bytes,
            parts=itemise(executable, strategies.store_bytes(adjoint, solves)),
            device=program.device_name,
            compilations=program.compilations,
            compile_s=program.compile_s,
            notes=tuple(self._notes),
            _solves=tuple(solves),
            _estimated=program.card is not None,
        )
