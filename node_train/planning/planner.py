"""Chooses the fastest strategy that fits, and compiles a program with it."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from ..strategies import AbstractStrategy, Solve
from ..strategies.candidate import Candidate
from ..strategies.choice import Choice
from ..strategies.form import Form
from . import cache, pool
from .budget import Budget, format_bytes, format_seconds
from .compiled import CompiledCandidates
from .costs import Costs, fresh_byte_s
from .exhaustion import may_run_out, smaller_budget
from .forms import Forms
from .program import WORKING, Executable, Program
from .race import Race
from .real_peak import HARMLESS_BYTES, ROOM_TO_SPARE
from .refusal import largest_outside_solves, ran_out_while_planning, refusal
from .result import Plan, itemise
from .search import largest_fitting
from .splitting import Parts, leanest, least_part, most_samples
from .survey import Survey
from .wording import RUINOUS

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
# Recomputed steps for each solver step, above which solving in parts may be faster.
_WORTH_SPLITTING = 2.0
# A tape is shortened only if it is this large, and then keeps room for this many steps at least.
_LARGE_TAPE_BYTES, _LEAST_STEP_LIMIT = 2**19, 2**14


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
        self._tier, self._notes = self._survey.tier, list(self._survey.notes)
        self._solves: Sequence[Solve] = self._survey.solves
        self._is_counted = False
        self._steps: int | None = None
        self._compiled = CompiledCandidates(program, most_samples(self._solves), self._say)
        # Room that is very likely to be free for checkpoints, before anything is compiled.
        self._rough_bytes = program.rough_bytes(self._survey.traced)
        self._ample_room = self._limit - self._rough_bytes
        self.on_cpu = program.platform == "cpu"
        self._costs, self._race = Costs(), Race(program)
        self._forms = Forms.of(self._survey.traced.jaxpr, program.platform, self._survey.is_shared)
        if not self._tier[0].may_be_reformed:
            self._forms = Forms()
        form = self._forms.likeliest if choice.form is None else choice.form & self._forms.possible
        # The smallest candidate of the kind that is being sized.
        self._floor = (choice.pinned or Candidate(self._tier[0])).with_(form=form)
        self._first_floor = self._floor

    def plan(self, steps: int | None) -> Plan:
        """`steps` is how often the program will be called, if that is known."""
        program, self._steps = self._program, steps
        key = [self._survey.fingerprint(), program.device_name, f"{self._limit:.1e}"]
        remembers = self._choice.is_timed and program.runnable and not program.shares_plan
        if remembers and (known := self._recall(key)):
            self._count_steps(known)
            if (found := self._recall(self._for_these_solves(key))) and self._really_fits(found):
                self._notes.append("This choice is remembered from an earlier run.")
                return self._finish(found)
        while not self._really_fits(found := self._choose()):
            # The needs of all candidates have been corrected, so the search comes out otherwise.
            self._ample_room, self._race = -1, Race(program)
        if self._race.times:
            self._notes.append(str(self._race))
        # What fitted on a crowded card says little about the next run.
        if remembers and not found.memory_first and not self._compiled.failures:
            for each in (key, self._for_these_solves(key)):
                cache.remember(each, found.to_json(), was_busy=self._race.load.is_high())
        return self._finish(found)

    def _for_these_solves(self, key: list) -> list:
        """A winner is remembered for a range of step counts and of run lengths."""
        longest = max(solve.steps(rejected_too=True) for solve in self._solves)
        steps = self._steps
        return [*key, round(math.log(longest, 1.2)), steps and round(math.log10(steps))]

    def _choose(self) -> Candidate:
        # Compiling the smallest candidate only proves that something fits.
        if self._ample_room < 0 or not self._choice.is_resized:
            self._floor = self._smallest_fitting()
        self._count_steps(self._floor)
        if not self._choice.is_resized:
            is_split_here = self._floor.samples_at_once and not self._choice.pinned
            return self._sized() if is_split_here else self._floor
        if self._whole_recomputation() > RUINOUS:
            self._floor = self._split_if_it_recomputes_less() or self._floor
        return self._fastest() if self._choice.is_timed else self._sized()

    def _really_fits(self, candidate: Candidate) -> bool:
        has_room_to_spare = (
            self._ample_room >= 0 and ROOM_TO_SPARE * self._needed_bytes(candidate) < self._limit
        )
        if not has_room_to_spare:
            self._compiled.measure(candidate)
        return self._fits(candidate)

    def _sized(self) -> Candidate:
        """The first strategy that fits at all, at its best size."""
        if not (sized := self._largest(self._floor)):
            self._floor = self._smallest_fitting()
            sized = self._largest(self._floor)
        return sized or self._floor

    @property
    def solves(self) -> Sequence[Solve]:
        return self._floor.as_stored(self._solves)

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
        if self._ample_room >= 0 and self._floor not in self._compiled:
            return self._ample_room
        return self._limit - self._needed_bytes(self._floor)

    def largest_fitting(self, strategy: AbstractStrategy) -> AbstractStrategy | None:
        found = self._largest(self._floor.with_(strategy=strategy))
        return found and found.strategy

    def _largest(self, candidate: Candidate) -> Candidate | None:
        """The best size of this kind of candidate that is confirmed to fit."""
        solves, floor = self._solves, self._floor
        if candidate.samples_at_once:
            parts = self._parts(floor := self._split(candidate) or floor)
            start = (parts.estimate(floor), self._needed_bytes(floor))
            return largest_fitting(
                parts.within, parts.estimate, self._needed_bytes, start, self._limit
            )
        whole = candidate.best_within(2**62, solves)
        hoped_room = self._limit - _LIKELY_SHARE * self._rough_bytes
        if self._ample_room >= 0 and whole.store_bytes(solves) < hoped_room and self._fits(whole):
            return whole
        return largest_fitting(
            within=lambda room: candidate.best_within(room, solves),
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
            found = self._choice.restore(stored)
        except (KeyError, TypeError):
            return None  # Written by another version.
        found = found and found.with_(form=found.form & self._forms.possible)
        return found if found and self._fits(found) else None

    def _compile(self, candidate: Candidate) -> Executable | None:
        return self._compiled.get(candidate, self._limit)

    def _executable(self, candidate: Candidate) -> Executable:
        """Of a candidate that is known to compile."""
        executable = self._compile(candidate)
        assert executable is not None
        return executable

    def _needed_bytes(self, candidate: Candidate) -> int:
        executable = self._compile(candidate)
        return executable.needed_bytes if executable else math.ceil(_RAN_OUT_FACTOR * self._limit)

    def _fits(self, candidate: Candidate) -> bool:
        return self._needed_bytes(candidate) <= self._limit

    def _whole_working_bytes(self) -> int:
        executable = self._compile(self._first_floor)
        return executable.parts[WORKING] if executable else self._needed_bytes(self._first_floor)

    def _split(self, candidate: Candidate) -> Candidate | None:
        """The smallest size of `candidate`'s strategy in the smallest parts, if that can help."""
        if not candidate.strategy.may_be_split:
            return None
        smallest = next(s for s in self._tier if s.name == candidate.strategy.name)
        samples = least_part(self._solves, self._whole_working_bytes())
        return candidate.with_(strategy=smallest, samples_at_once=samples) if samples else None

    def _parts(self, floor: Candidate) -> Parts:
        kept_bytes = self._first_floor.store_bytes(self._solves)
        kept_bytes += self._first_floor.tape_bytes(self._solves)
        working_bytes = self._whole_working_bytes() - kept_bytes
        sample_bytes = max(working_bytes // most_samples(self._solves), 1)
        return Parts(floor, self._solves, sample_bytes, self._choice.is_resized)

    def _whole_recomputation(self) -> float:
        """That of the best size that leaves the batch whole. Zero if it is split in any case."""
        best = self._floor.best_within(self.room_bytes(), self._solves)
        return 0 if best.samples_at_once else best.recomputation(self._solves) or 0

    def _split_if_it_recomputes_less(self) -> Candidate | None:
        if not (floor := self._split(self._floor)):
            return None
        room_bytes = self._limit - self._needed_bytes(self._floor) + self._whole_working_bytes()
        again = self._parts(floor).within(room_bytes).recomputation(self._solves) or 0
        return floor if again < self._whole_recomputation() and self._fits(floor) else None

    def _floors(self) -> Iterator[Candidate]:
        """The smallest candidates, from the quickest on."""
        yield (first := self._first_floor)
        if self._choice.pinned:
            return
        # Products hold a copy of the input for each tap, for which there is no room.
        yield (first := first.with_(form=first.form & ~Form.PRODUCTS))
        yield from filter(None, [self._split(first)])
        # Those between a tier's first and last are never the smallest.
        yield (last := first.with_(strategy=self._tier[-1]))
        least = min(first, last, key=self._needed_bytes)
        yield (split := self._split(least) or least)
        least = min(least, split, key=self._needed_bytes)
        if least.tape_bytes(self._solves) > _LARGE_TAPE_BYTES:
            self._count_steps(least)
            if all(solve.attempts for solve in self._solves):
                longest = max(solve.steps(rejected_too=True) for solve in self._solves)
                yield (least := least.with_(step_limit=max(_LEAST_STEP_LIMIT, 4 * longest)))
        executable = self._compile(least)
        share = executable.parts[WORKING] / executable.needed_bytes if executable else 1
        if self._may_be_frugal and least.strategy.may_be_frugal and share > _FRUGAL_SHARE:
            yield least.with_(memory_first=True)
            yield least.with_(memory_first=True, segmented=True)

    def _smallest_fitting(self) -> Candidate:
        if fitting := next(filter(self._fits, self._floors()), None):
            return fitting
        if not (compiled := [floor for floor in self._floors() if self._compile(floor)]):
            raise ran_out_while_planning(self._needed_bytes(self._first_floor))
        least = min(compiled, key=self._needed_bytes)
        self._measure_refused(least)
        if self._fits(least):
            return least
        if not (executable := self._compile(least)):
            raise ran_out_while_planning(self._needed_bytes(least))
        solves, samples = self._solves, most_samples(self._solves)
        solved_share = min((least.samples_at_once or samples) / samples, 1)
        raise refusal(
            executable,
            self._budget_bytes,
            self._free_bytes,
            least.as_stored(solves) if least.samples_at_once == 1 else solves,
            itemise(executable, least, solves),
            largest_outside_solves(self._survey.traced.jaxpr, solved_share),
        )

    def _measure_refused(self, least: Candidate) -> None:
        """So that the least budget which a refusal names covers the real peak."""
        allowed_bytes = min(max(2 * self._limit, HARMLESS_BYTES), self._free_bytes // 4)
        if not (
            self.on_cpu and self._program.runnable and self._needed_bytes(least) < allowed_bytes
        ):
            return
        self._count_steps(least, allowed_bytes)
        # With one checkpoint a long solve would take hours. More have the same scratch space.
        if self._choice.is_resized and (least.recomputation(self._solves) or 0) > 8 * RUINOUS:
            least = leanest(least, self._solves)
        if self._needed_bytes(least) < allowed_bytes:
            self._compiled.measure(least)

    def _count_steps(self, candidate: Candidate, limit_bytes: int | None = None) -> None:
        """On parts of the batch, if `candidate` needs them."""
        if self._is_counted:
            return
        local, self._is_counted = self._survey.program, True
        if local.runnable:
            self._say("counting solver steps")
            with may_run_out():
                limit = local.free_bytes() if self._program.card else limit_bytes or self._limit
                self._solves, forward_s = self._survey.counted(limit, candidate.samples_at_once)
                if self.on_cpu:
                    self._costs = Costs(byte_s=self._program.agreed_max(fresh_byte_s()))
                # Fixed steps are counted without a call of the field, so their time says nothing.
                if forward_s and self.on_cpu and all(solve.steps_vary for solve in self._solves):
                    forward_s = self._program.agreed_max(forward_s)
                    self._costs = dataclasses.replace(self._costs, forward_s=forward_s)
        if (self._steps or 0) >= _LONG_RUN_STEPS:
            self._solves = [dataclasses.replace(solve, will_grow=True) for solve in self._solves]

    def _strategies(self) -> Iterator[Candidate]:
        """Those that fit, likeliest winner first. Each is compiled only when it is asked for."""
        floor = self._floor
        if floor.measures:
            yield self._largest(floor) or floor
            return
        tier = self._tier[self._tier.index(floor.strategy) :]
        for strategy in sorted(tier, key=lambda s: self.on_cpu or not s.leads_on_gpu):
            sizes = (self._floor.with_(strategy=size) for size in strategy.candidates(self) if size)
            yield from filter(self._fits, sizes)
        if self._whole_recomputation() > _WORTH_SPLITTING and (
            split := self._split_if_it_recomputes_less()
        ):
            yield self._largest(split) or split

    def _candidates(self) -> Iterator[Candidate]:
        strategies = self._strategies()
        first = next(strategies, None)
        if self._floor in self._compiled and not self._fits(self._floor):
            self._floor = self._smallest_fitting()
            strategies = self._strategies()
            first = next(strategies, None)
        if first is None:
            return
        yield first
        # Forms come first, since they differ by more than strategies do.
        for flag in self._forms.rivals(first.form, thorough=self._steps is not None):
            if self._race.times:
                leader = self._race.winner()
                yield from self._in_form(leader, leader.form ^ flag)
                self._floor = self._floor.with_(form=self._race.winner().form)
        yield from strategies

    def _in_form(self, leader: Candidate, form: Form) -> Iterator[Candidate]:
        """`leader`, at another size if the form leaves it less room, or more that it can use."""
        has_more_room = Form.PRODUCTS in leader.form & ~form
        is_cramped = (leader.recomputation(self._solves) or 0) > 1
        self._floor, candidate = self._floor.with_(form=form), leader.with_(form=form)
        if (has_more_room and is_cramped) or not self._fits(candidate):
            candidate = self._largest(candidate) or candidate
        if self._fits(candidate):
            yield candidate

    def _fastest(self) -> Candidate:
        program, race, steps = self._program, self._race, self._steps
        for candidate in self._candidates():
            executable = self._executable(candidate)
            # Timing a step that overwrites its arguments takes a copy of them.
            timeable = executable.needed_bytes + program.donated_bytes <= self._limit
            if not (program.runnable and timeable):
                if not race.times:
                    return candidate
                continue
            with may_run_out() as timing:
                race.enter(candidate, executable)
            if timing.ran_out:
                self._compiled.give_up(candidate, "timing")
                lower = smaller_budget(executable)
                if not race.times and self._needed_bytes(self._floor) <= lower:
                    self._limit, self._ample_room = lower, -1
                    return self._fastest()
                continue
            self._say(f"  it takes {format_seconds(race.times[candidate])}")
            cost_s = program.agreed_max(program.compile_s / program.compilations)
            best_s = min(race.times.values())
            cannot_pay = steps is not None and _HOPED_GAIN * steps * best_s < cost_s + 4 * best_s
            if cannot_pay or program.compilations >= _MAX_COMPILATIONS:
                break
        return race.winner() if race.times else self._sized()

    def _finish(self, found: Candidate) -> Plan:
        executable, program = self._executable(found), self._program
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
            adjoint=found.adjoint(),
            budget_bytes=self._budget_bytes,
            predicted_bytes=executable.predicted_bytes,
            margin_bytes=executable.needed_bytes - executable.predicted_bytes,
            parts=itemise(executable, found, self._solves),
            device=program.device_name,
            compilations=program.compilations,
            compile_s=program.compile_s,
            notes=(*self._compiled.failures, *self._notes),
            _executable=executable,
            _candidate=found,
            _solves=tuple(self._solves),
            _estimated=program.card is not None,
        )
