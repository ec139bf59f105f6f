"""Chooses the fastest strategy that fits, and compiles a program with it."""

import dataclasses
import math
import sys
import time
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from ..strategies import AbstractStrategy, Solve
from ..strategies.choice import Choice
from . import cache
from .budget import Budget, format_bytes, format_seconds
from .program import Executable, Program
from .refusal import refusal
from .result import Plan, itemise
from .search import largest_fitting
from .survey import Survey

_MAX_COMPILATIONS = 6
_LONG_RUN_STEPS = 100
_TIMING_NOISE = 1.1
# The share of a run's time that trying one more candidate might plausibly save.
_HOPED_GAIN = 0.2


class Planner:
    """One search. It is also the `Search` that strategies propose their candidates to."""

    def __init__(self, program: Program, choice: Choice, budget: Budget, progress: bool) -> None:
        self._program, self._choice, self._progress = program, choice, progress
        self._budget_bytes = program.budget_bytes(budget)
        self._free_bytes = program.free_bytes()
        self._limit = min(self._budget_bytes, self._free_bytes)
        self._survey = Survey.of(program.on_this_machine(), choice)
        self._tier, self._notes = list(self._survey.tier), list(self._survey.notes)
        # By repr, as not every adjoint can be hashed.
        self._compiled: dict[str, Executable] = {}
        # Room that is all but certain to be free for checkpoints, before anything is compiled.
        self._ample_room = self._limit - 2 * program.rough_bytes(self._survey.traced)
        self.solves: Sequence[Solve] = self._survey.solves
        self.on_cpu = program.platform == "cpu"

    def plan(self, steps: int | None) -> Plan:
        """`steps` is how often the program will be called, if that is known."""
        if not self._choice.is_resized:
            self._smallest_fitting()
            self._count_steps(steps)
            return self._finish(self._tier[0])
        program = self._program
        key = [self._survey.fingerprint(), program.device_name, f"{self._limit:.1e}"]
        remembers = len(self._tier) > 1 and program.runnable and not program.shares_plan
        known = self._recall(key) if remembers else None
        # Compiling the smallest strategy only proves that something fits.
        if known is None and self._ample_room < 0:
            floor = self._smallest_fitting()
            self._tier = self._tier[self._tier.index(floor) :]
        self._count_steps(steps)

        # The winner is remembered for a range of step counts and of run lengths.
        longest = max(solve.steps(rejected_too=True) for solve in self.solves)
        exact = [*key, round(math.log(longest, 1.2)), steps and round(math.log10(steps))]
        if known and (strategy := self._recall(exact)):
            self._notes.append("This choice is remembered from an earlier run.")
        elif len(self._tier) == 1:
            strategy = self.largest_fitting(self._tier[0]) or self._smallest_fitting()
        else:
            strategy = self._fastest(steps)
        if remembers:
            cache.remember(key, strategy.to_json())
            cache.remember(exact, strategy.to_json())
        return self._finish(strategy)

    def room_bytes(self) -> int:
        if self._ample_room >= 0 and repr(self._tier[0]) not in self._compiled:
            return self._ample_room
        return self._limit - self._executable(self._tier[0]).needed_bytes

    def largest_fitting(self, strategy: AbstractStrategy) -> AbstractStrategy | None:
        solves, floor = self.solves, self._tier[0]
        whole = strategy.best_within(2**62, solves)
        if whole.store_bytes(solves) < self._ample_room and self._fits(whole):
            return whole
        return largest_fitting(
            within=lambda room: strategy.best_within(room, solves),
            estimate=lambda option: option.store_bytes(solves),
            measure=lambda option: self._executable(option).needed_bytes,
            start=(floor.store_bytes(solves), self._executable(floor).needed_bytes),
            limit=self._limit,
        )

    def _say(self, message: str) -> None:
        if self._progress:
            tqdm.write(f"plan: {message}", file=sys.stderr)

    def _recall(self, key: list) -> AbstractStrategy | None:
        strategy = cache.recall(key, self._choice.restore)
        return strategy if strategy and self._fits(strategy) else None

    def _executable(self, strategy: AbstractStrategy) -> Executable:
        if repr(strategy) not in self._compiled:
            self._say(f"compiling {strategy}")
            executable = self._program.compile(self._program.trace(adjoint=strategy.adjoint()))
            self._compiled[repr(strategy)] = executable
            verdict = "fits" if executable.needed_bytes <= self._limit else "does not fit"
            self._say(f"  {format_bytes(executable.predicted_bytes)}: {verdict}")
        return self._compiled[repr(strategy)]

    def _fits(self, strategy: AbstractStrategy) -> bool:
        return self._executable(strategy).needed_bytes <= self._limit

    def _smallest_fitting(self) -> AbstractStrategy:
        # Those between a tier's first and last are never the smallest.
        options = (self._tier[0], self._tier[-1])
        if fitting := next(filter(self._fits, options), None):
            return fitting
        least = min(options, key=lambda option: self._executable(option).needed_bytes)
        executable = self._executable(least)
        parts = itemise(executable, least, self.solves)
        raise refusal(executable, self._budget_bytes, self._free_bytes, self.solves, parts)

    def _count_steps(self, steps: int | None) -> None:
        local = self._survey.program
        if local.runnable:
            self._say("counting solver steps")
            self.solves = self._survey.counted(
                local.free_bytes() if self._program.card else self._limit
            )
        if (steps or 0) >= _LONG_RUN_STEPS:
            self.solves = [dataclasses.replace(solve, will_grow=True) for solve in self.solves]

    def _candidates(self) -> Iterator[AbstractStrategy]:
        """Those that fit, likeliest winner first. Each is compiled only when it is asked for."""
        for strategy in sorted(self._tier, key=lambda s: self.on_cpu or not s.leads_on_gpu):
            yield from (c for c in strategy.candidates(self) if c is not None and self._fits(c))

    def _fastest(self, steps: int | None) -> AbstractStrategy:
        program = self._program
        times: dict[AbstractStrategy, float] = {}
        for strategy in self._candidates():
            executable = self._executable(strategy)
            # Timing a step that overwrites its arguments takes a copy of them.
            timeable = executable.needed_bytes + program.donated_bytes <= self._limit
            if not (program.runnable and timeable):
                if not times:
                    return strategy
                continue
            times[strategy] = program.agreed_max(self._time(executable))
            self._say(f"  {strategy} takes {format_seconds(times[strategy])}")
            cost_s = program.agreed_max(program.compile_s / program.compilations)
            best_s = min(times.values())
            cannot_pay = steps is not None and _HOPED_GAIN * steps * best_s < cost_s + 4 * best_s
            if cannot_pay or program.compilations >= _MAX_COMPILATIONS:
                break
        if not times:
            return self._smallest_fitting()
        tried = "; ".join(f"{strategy} {format_seconds(s)}" for strategy, s in times.items())
        self._notes.append(f"Timed: {tried}.")
        # Within the noise of timing, the earlier candidate wins.
        good_enough_s = _TIMING_NOISE * min(times.values())
        return next(strategy for strategy, s in times.items() if s <= good_enough_s)

    def _time(self, executable: Executable) -> float:
        started = time.perf_counter()
        self._program.run(executable)
        once_s = self._program.agreed_max(time.perf_counter() - started)
        repeats = min(30, math.ceil(0.5 / once_s) + (once_s < 2))
        return min(self._program.run(executable) for _ in range(repeats))

    def _finish(self, strategy: AbstractStrategy) -> Plan:
        executable, program = self._executable(strategy), self._program
        if self._free_bytes < self._budget_bytes:
            free = format_bytes(self._free_bytes)
            self._notes.append(f"Only {free} is free, so it keeps to that.")
        if program.card:
            self._notes.append(
                "This is a compile-time estimate, made without the card. It leaves out cuDNN and "
                "cuBLAS workspaces, so the real need is probably higher."
            )
        return Plan(
            step=executable,
            adjoint=strategy.adjoint(),
            budget_bytes=self._budget_bytes,
            predicted_bytes=executable.predicted_bytes,
            margin_bytes=executable.needed_bytes - executable.predicted_bytes,
            parts=itemise(executable, strategy, self.solves),
            device=program.device_name,
            compilations=program.compilations,
            compile_s=program.compile_s,
            notes=tuple(self._notes),
            _executable=executable,
            _strategy=strategy,
            _solves=tuple(self.solves),
            _estimated=program.card is not None,
        )
