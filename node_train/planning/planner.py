"""Chooses the fastest strategy that fits, and compiles a program with it."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from ..strategies import AbstractStrategy, Solve
from ..strategies.choice import Choice
from ..strategies.form import Form
from ..strategies.frugal import Frugal
from . import cache, pool
from .budget import Budget, format_bytes, format_seconds
from .costs import Costs, fresh_byte_s
from .exhaustion import may_run_out, smaller_budget
from .forms import Forms
from .program import WORKING, Executable, Program
from .race import Candidate, Race
from .refusal import ran_out_while_planning, refusal
from .result import Plan, itemise
from .search import largest_fitting
from .shelf import Shelf
from .survey import Survey

_MAX_COMPILATIONS = 6
_LONG_RUN_STEPS = 100
# A strategy is compiled if its estimated time is below this share of the leader's. The estimates
# leave out what a card's memory traffic costs, so there the next slower one is timed too.
_WORTH_TIMING_ON_CPU, _WORTH_TIMING_ON_CARD = 0.9, 1.4
# The share of a run's time that trying one more candidate might plausibly save.
_HOPED_GAIN = 0.2
# Where working memory is less than this share of the need, shrinking it is not worth a compilation.
_FRUGAL_SHARE = 0.25
# Stands in for the size of a program that the device had no room to compile or run.
_RAN_OUT_FACTOR = 1.5
# Most steps need no more than this share of the generous guess that is made before compiling.
_LIKELY_SHARE = 0.25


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
        self._shelf = Shelf(program, self._say)
        # Room that is very likely to be free for checkpoints, before anything is compiled.
        self._rough_bytes = program.rough_bytes(self._survey.traced)
        self._ample_room = self._limit - self._rough_bytes
        self.solves: Sequence[Solve] = self._survey.solves
        self.on_cpu = program.platform == "cpu"
        self._costs, self._race = Costs(), Race(program)
        self._forms = Forms.of(self._survey.traced.jaxpr, program.platform, self._survey.is_shared)
        if not self._tier[0].may_be_reformed:
            self._forms = Forms()
        # The form in which strategies are being sized.
        self._form = self._forms.likeliest
        if choice.form is not None:
            self._form = choice.form & self._forms.possible

    def plan(self, steps: int | None) -> Plan:
        """`steps` is how often the program will be called, if that is known."""
        if not self._choice.is_resized:
            self._smallest_fitting()
            self._count_steps(steps)
            return self._finish(Candidate(self._tier[0], self._form))
        program = self._program
        key = [self._survey.fingerprint(), program.device_name, f"{self._limit:.1e}"]
        remembers = self._choice.is_timed and program.runnable and not program.shares_plan
        known = self._recall(key) if remembers else None
        # Compiling the smallest strategy only proves that something fits.
        if known is None and self._ample_room < 0:
            self._start_from(self._smallest_fitting())
        self._count_steps(steps)

        # The winner is remembered for a range of step counts and of run lengths.
        longest = max(solve.steps(rejected_too=True) for solve in self.solves)
        exact = [*key, round(math.log(longest, 1.2)), steps and round(math.log10(steps))]
        if known and (found := self._recall(exact)):
            self._notes.append("This choice is remembered from an earlier run.")
            return self._finish(found)
        if known and self._ample_room < 0:
            self._start_from(self._smallest_fitting())
        found = self._fastest(steps) if self._choice.is_timed else self._sized()
        # What fitted on a crowded card says little about the next run.
        if remembers and not isinstance(found.strategy, Frugal) and not self._shelf.failures:
            for each in (key, exact):
                cache.remember(each, found.to_json(), was_busy=self._race.load.is_high())
        return self._finish(found)

    def _start_from(self, floor: AbstractStrategy) -> None:
        self._tier = self._tier[self._tier.index(floor) :] if floor in self._tier else [floor]

    def _sized(self) -> Candidate:
        """The first strategy that fits at all, at its best size."""
        if not (sized := self.largest_fitting(self._tier[0])):
            self._start_from(self._smallest_fitting())
            sized = self.largest_fitting(self._tier[0]) or self._tier[0]
        return Candidate(sized, self._form)

    def estimated_s(self, strategy: AbstractStrategy) -> float | None:
        return self._costs.gradient_s(strategy, self.solves)

    def may_win(self, strategy: AbstractStrategy) -> bool:
        if not self._race.times:
            return True
        leader = self._race.winner()
        costs = self._costs.given(leader.strategy, self.solves, self._race.times[leader])
        own_s, leader_s = (costs.gradient_s(s, self.solves) for s in (strategy, leader.strategy))
        share = _WORTH_TIMING_ON_CPU if self.on_cpu else _WORTH_TIMING_ON_CARD
        return own_s is None or leader_s is None or own_s < share * leader_s

    def room_bytes(self) -> int:
        if self._ample_room >= 0 and not self._has_compiled_floor():
            return self._ample_room
        return self._limit - self._needed_bytes(self._tier[0])

    def largest_fitting(self, strategy: AbstractStrategy) -> AbstractStrategy | None:
        solves, floor = self.solves, self._tier[0]
        whole = strategy.best_within(2**62, solves)
        hoped_room = self._limit - _LIKELY_SHARE * self._rough_bytes
        if self._ample_room >= 0 and whole.store_bytes(solves) < hoped_room and self._fits(whole):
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

    def _recall(self, key: list) -> Candidate | None:
        if (stored := cache.recall(key)) is None:
            return None
        try:
            strategy = self._choice.restore(stored)
            form = Form.from_json(stored) & self._forms.possible
        except (KeyError, TypeError):
            return None  # Written by another version.
        executable = self._compile(strategy, form) if strategy else None
        fits = executable and executable.needed_bytes <= self._limit
        return Candidate(strategy, form) if strategy and fits else None

    def _compile(self, strategy: AbstractStrategy, form: Form | None = None) -> Executable | None:
        candidate = Candidate(strategy, self._form if form is None else form)
        return self._shelf.get(candidate, self._limit)

    def _has_compiled_floor(self) -> bool:
        return Candidate(self._tier[0], self._form) in self._shelf

    def _executable(self, strategy: AbstractStrategy, form: Form | None = None) -> Executable:
        """Of a candidate that is known to compile."""
        executable = self._compile(strategy, form)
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

    def _drops_products(self) -> bool:
        """They hold a copy of the input for each tap, for which there may be no room."""
        if is_too_large := Form.PRODUCTS in self._form and not self._fits(self._tier[0]):
            self._form ^= Form.PRODUCTS
        return is_too_large

    def _smallest_fitting(self) -> AbstractStrategy:
        self._drops_products()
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
                self.solves, forward_s = self._survey.counted(limit)
                if self.on_cpu:
                    self._costs = Costs(byte_s=self._program.agreed_max(fresh_byte_s()))
                # Fixed steps are counted without a call of the field, so their time says nothing.
                if forward_s and self.on_cpu and all(solve.steps_vary for solve in self.solves):
                    forward_s = self._program.agreed_max(forward_s)
                    self._costs = dataclasses.replace(self._costs, forward_s=forward_s)
        if (steps or 0) >= _LONG_RUN_STEPS:
            self.solves = [dataclasses.replace(solve, will_grow=True) for solve in self.solves]

    def _strategies(self) -> Iterator[Candidate]:
        """Those that fit, likeliest winner first. Each is compiled only when it is asked for."""
        for strategy in sorted(self._tier, key=lambda s: self.on_cpu or not s.leads_on_gpu):
            sizes = (size for size in strategy.candidates(self) if size and self._fits(size))
            yield from (Candidate(size, self._form) for size in sizes)

    def _candidates(self, steps: int | None) -> Iterator[Candidate]:
        strategies = self._strategies()
        first = next(strategies, None)
        if self._has_compiled_floor() and self._drops_products():
            strategies = self._strategies()
            first = next(strategies, None)
        if first is None:
            return
        yield first
        # Forms come first, since they differ by more than strategies do.
        for flag in self._forms.rivals(first.form, thorough=steps is not None):
            if self._race.times:
                strategy, form = self._race.winner()
                yield from self._in_form(strategy, form ^ flag)
                self._form = self._race.winner().form
        yield from strategies

    def _in_form(self, strategy: AbstractStrategy, form: Form) -> Iterator[Candidate]:
        """`strategy`, at another size if the form leaves it less room, or more that it can use."""
        has_more_room = Form.PRODUCTS in self._form & ~form
        is_cramped = (strategy.recomputation(self.solves) or 0) > 1
        self._form = form
        if (has_more_room and is_cramped) or not self._fits(strategy):
            strategy = self.largest_fitting(strategy) or strategy
        if self._fits(strategy):
            yield Candidate(strategy, form)

    def _fastest(self, steps: int | None) -> Candidate:
        program, race = self._program, self._race
        for candidate in self._candidates(steps):
            executable = self._executable(*candidate)
            # Timing a step that overwrites its arguments takes a copy of them.
            timeable = executable.needed_bytes + program.donated_bytes <= self._limit
            if not (program.runnable and timeable):
                if not race.times:
                    return candidate
                continue
            with may_run_out() as timing:
                race.enter(candidate, executable)
            if timing.ran_out:
                self._shelf.give_up(candidate, "timing")
                lower = smaller_budget(executable)
                if not race.times and self._needed_bytes(self._tier[0]) <= lower:
                    self._limit, self._ample_room = lower, -1
                    return self._fastest(steps)
                continue
            self._say(f"  it takes {format_seconds(race.times[candidate])}")
            cost_s = program.agreed_max(program.compile_s / program.compilations)
            best_s = min(race.times.values())
            cannot_pay = steps is not None and _HOPED_GAIN * steps * best_s < cost_s + 4 * best_s
            if cannot_pay or program.compilations >= _MAX_COMPILATIONS:
                break
        if not race.times:
            return self._sized()
        self._notes.append(str(race))
        return race.winner()

    def _finish(self, found: Candidate) -> Plan:
        executable, program, strategy = self._executable(*found), self._program, found.strategy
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
            notes=(*self._shelf.failures, *self._notes),
            _executable=executable,
            _strategy=strategy,
            _form=found.form,
            _solves=tuple(self.solves),
            _estimated=program.card is not None,
        )
