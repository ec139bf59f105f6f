"""Chooses the fastest strategy that fits, and compiles a program with it."""

import dataclasses
import math
import sys
import time
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from ..strategies import AbstractStrategy, Solve
from ..strategies.choice import Choice
from ..strategies.frugal import Frugal
from . import cache, pool
from .budget import Budget, format_bytes, format_seconds
from .exhaustion import may_run_out, smaller_budget
from .program import WORKING, Executable, Program
from .refusal import ran_out_while_planning, refusal
from .result import Plan, itemise
from .search import largest_fitting
from .survey import Survey

_MAX_COMPILATIONS = 6
_LONG_RUN_STEPS = 100
_TIMING_NOISE = 1.1
# The share of a run's time that trying one more candidate might plausibly save.
_HOPED_GAIN = 0.2
# Where working memory is less than this share of the need, shrinking it is not worth a compilation.
_FRUGAL_SHARE = 0.25
# Stands in for the size of a program that the device had no room to compile or run.
_RAN_OUT_FACTOR = 1.5


class Planner:
    """One search. It is also the `Search` that strategies propose their candidates to."""

    def __init__(
        self,
        program: Program,
        choice: Choice,
        budget: Budget,
        progress: bool,
        *,
        may_be_frugal: bool = True,
    ) -> None:
        self._may_be_frugal = may_be_frugal and choice.is_resized
        self._program, self._choice, self._progress = program, choice, progress
        self._budget_bytes = program.budget_bytes(budget)
        self._free_bytes = program.free_bytes()
        self._limit = min(self._budget_bytes, self._free_bytes)
        self._survey = Survey.of(program.on_this_machine(), choice)
        self._tier, self._notes = list(self._survey.tier), list(self._survey.notes)
        # By repr, as not every adjoint can be hashed. None where the device ran out of memory.
        self._compiled: dict[str, Executable | None] = {}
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
            self._tier = self._tier[self._tier.index(floor) :] if floor in self._tier else [floor]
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
        # What fitted on a crowded card says little about the next run.
        if remembers and not isinstance(strategy, Frugal) and all(self._compiled.values()):
            cache.remember(key, strategy.to_json())
            cache.remember(exact, strategy.to_json())
        return self._finish(strategy)

    def room_bytes(self) -> int:
        if self._ample_room >= 0 and repr(self._tier[0]) not in self._compiled:
            return self._ample_room
        return self._limit - self._needed_bytes(self._tier[0])

    def largest_fitting(self, strategy: AbstractStrategy) -> AbstractStrategy | None:
        solves, floor = self.solves, self._tier[0]
        whole = strategy.best_within(2**62, solves)
        if whole.store_bytes(solves) < self._ample_room and self._fits(whole):
            return whole
        return largest_fitting(
            within=lambda room: strategy.best_within(room, solves),
            estimate=lambda option: option.store_bytes(solves),
            measure=self._needed_bytes,
            start=(floor.store_bytes(solves), self._needed_bytes(floor)),
            limit=self._limit,
        )

    def _say(self, message: str) -> None:
        if self._progress:
            tqdm.write(f"plan: {message}", file=sys.stderr)

    def _recall(self, key: list) -> AbstractStrategy | None:
        strategy = cache.recall(key, self._choice.restore)
        return strategy if strategy and self._fits(strategy) else None

    def _give_up(self, strategy: AbstractStrategy, doing: str) -> None:
        self._compiled[repr(strategy)] = None
        self._notes.append(f"The device ran out of memory in {doing} {strategy}.")
        self._say("  out of memory: does not fit")

    def _compile(self, strategy: AbstractStrategy) -> Executable | None:
        program, key = self._program, repr(strategy)
        if key not in self._compiled:
            self._say(f"compiling {strategy}")
            traced = program.trace(adjoint=strategy.adjoint())
            with may_run_out() as compiling:
                executable = program.compile(traced, strategy.compiler_options(program.platform))
                self._compiled[key] = executable
                verdict = "fits" if executable.needed_bytes <= self._limit else "does not fit"
                self._say(f"  {format_bytes(executable.predicted_bytes)}: {verdict}")
            if compiling.ran_out:
                self._give_up(strategy, "compiling")
        return self._compiled[key]

    def _executable(self, strategy: AbstractStrategy) -> Executable:
        """Of a strategy that is known to compile."""
        executable = self._compile(strategy)
        assert executable is not None
        return executable

    def _needed_bytes(self, strategy: AbstractStrategy) -> int:
        executable = self._compile(strategy)
        return executable.needed_bytes if executable else math.ceil(_RAN_OUT_FACTOR * self._limit)

    def _fits(self, strategy: AbstractStrategy) -> bool:
        return self._needed_bytes(strategy) <= self._limit

    def _floors(self) -> Iterator[AbstractStrategy]:
        """The smallest strategies, from the quickest on."""
        # Those between a tier's first and last are never the smallest.
        plain = [self._tier[0], self._tier[-1]]
        yield from plain
        least = min(plain, key=self._needed_bytes)
        executable = self._compile(least)
        share = executable.parts[WORKING] / executable.needed_bytes if executable else 1
        if self._may_be_frugal and least.may_be_frugal and share > _FRUGAL_SHARE:
            yield from Frugal.options(least)

    def _smallest_fitting(self) -> AbstractStrategy:
        if fitting := next(filter(self._fits, self._floors()), None):
            return fitting
        if not (compiled := [strategy for strategy in self._floors() if self._compile(strategy)]):
            raise ran_out_while_planning(self._needed_bytes(self._tier[0]))
        least = min(compiled, key=self._needed_bytes)
        executable = self._executable(least)
        parts = itemise(executable, least, self.solves)
        raise refusal(executable, self._budget_bytes, self._free_bytes, self.solves, parts)

    def _count_steps(self, steps: int | None) -> None:
        local = self._survey.program
        if local.runnable:
            self._say("counting solver steps")
            with may_run_out():
                limit = local.free_bytes() if self._program.card else self._limit
                self.solves = self._survey.counted(limit)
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
            # Timing a step that overwrites its arguments takes a copy of them.
            timeable = self._needed_bytes(strategy) + program.donated_bytes <= self._limit
            if not (program.runnable and timeable):
                if not times:
                    return strategy
                continue
            executable = self._executable(strategy)
            with may_run_out() as timing:
                times[strategy] = program.agreed_max(self._time(executable))
            if timing.ran_out:
                self._give_up(strategy, "timing")
                lower = smaller_budget(executable)
                if not times and self._needed_bytes(self._tier[0]) <= lower:
                    self._limit, self._ample_room = lower, -1
                    return self._fastest(steps)
                continue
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
            advice = "" if self.on_cpu or program.card else pool.limit_advice()
            self._notes.append(f"Only {free} is free, so it keeps to that.{advice}")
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
