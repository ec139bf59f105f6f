"""Plans one program: traces it, counts its solver steps, searches, and remembers the winner."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax

from ..backend import effects
from ..backend.compile_options import CompileOptions, SuitableOptions
from ..backend.footprint import may_run_out
from ..backend.jaxprs import fingerprint
from ..backend.lowering import LoweringError
from ..backend.run_time_errors import failed_check
from ..strategies import Solve
from ..strategies.allowed import AllowedStrategies
from ..strategies.candidate import Candidate
from ..strategies.fixed import NO_STRATEGY
from ..units import format_bytes, format_seconds
from ..waiting import say
from . import cache, messages
from .budget import Budget, BudgetError, limit_advice
from .compiled import CompiledCandidates, DisagreementError
from .narrowing import has_short_steps, narrowing_for
from .parts import most_samples
from .peak import Peak
from .program import Program
from .result import Plan, itemise
from .search import SearchResult, first_candidate, search
from .sizing import Space
from .timing import Costs, MachineLoad, fresh_byte_s
from .tracing import StepCounts, TracedStep

_LONG_RUN_STEPS = 100
_MOST_COUNTED_BYTES = 2**27
_ESTIMATE = (
    "This is a compile-time estimate, made without the GPU. It leaves out cuDNN and cuBLAS "
    "workspaces, so the real need is probably higher."
)


class Planner:
    """Finds the plan for one program.

    Making a planner traces the step and counts its solver steps. `plan` then searches.

    Args:
        program: The step and its example arguments.
        allowed: The strategies to choose from.
        budget: The memory that the plan may take.
        calls: How often the program will be called, if that is known.
        progress: Whether to say what is being done.
        allows_segments: Whether the field may be rematerialised, which needs a compiler flag.
        returns_counts: Whether the program is to return its step counts, if they can matter.
        longer: Its solves with the step counts of an earlier call, to be planned for at least.
    """

    def __init__(
        self,
        program: Program,
        allowed: AllowedStrategies,
        budget: Budget,
        *,
        calls: int | None,
        progress: bool,
        allows_segments: bool = True,
        returns_counts: bool = False,
        longer: Sequence[Solve] = (),
    ) -> None:
        def report(message: str) -> None:
            if progress:
                say(f"plan: {message}")

        self._program, device = program, program.device
        self._budget_bytes = device.budget_bytes(budget)
        self._free_bytes = device.free_bytes()
        self._limit_bytes = min(self._budget_bytes, self._free_bytes)

        step = TracedStep.of(program.on_this_machine(), allowed)
        if step.group == (NO_STRATEGY,):
            pinned = Candidate(NO_STRATEGY, scans=allowed.pinned.scans if allowed.pinned else ())
            is_timed = allowed.is_timed and bool(step.loops)
            allowed = dataclasses.replace(AllowedStrategies.exactly(pinned), is_timed=is_timed)
        if not step.is_differentiated:
            # Nothing is stored, so there is no size to choose and no need to count.
            step = dataclasses.replace(step, group=step.group[:1])
            allowed = dataclasses.replace(
                allowed,
                groups=(step.group,),
                is_resized=False,
                is_timed=allowed.is_timed and bool(step.loops),
            )
            counts = StepCounts(step.solves)
        elif device.target:
            counts = _count_for_target(program, allowed, step, report)
        else:
            counts = _count_steps(step, self._limit_bytes, report)
        if longer:
            counts = counts._replace(solves=list(map(_longer_of, counts.solves, longer)))

        self._step, self._counters = step, counts.compiled
        self._space = _space(program, allowed, step, counts, calls, allows_segments)
        self._compiled = CompiledCandidates(
            program,
            report,
            limit_bytes=self._limit_bytes,
            rough_bytes=self._space.rough_bytes,
            solves=self._space.solves,
            # Hosts could not agree on when to plan again without waiting for one another.
            returns_counts=returns_counts and allowed.is_resized and not device.spans_hosts,
        )
        is_measured = program.runnable and not effects.has_effects(step.traced.jaxpr)
        remembers = allowed.is_timed and is_measured and not device.spans_hosts
        self._key = _key(step, self._space, self._limit_bytes) if remembers else None

    def start_likeliest(self) -> Candidate | None:
        """Start compiling the likely winner in another thread, and return it if there is one.

        With ample memory the first candidate tends to win. On a GPU, compiling runs kernels, so
        nothing else may be compiled beside it.
        """
        space, device = self._space, self._program.device
        if self._limit_bytes < space.rough_bytes or not space.on_cpu or device.spans_hosts:
            return None
        known = _recall(space, self._key) if self._key else None
        likeliest = known or first_candidate(space, self._limit_bytes)
        with contextlib.suppress(LoweringError):  # The search will meet it again, and go without.
            self._compiled.start_compiling(likeliest)
        return likeliest

    def plan(self) -> Plan:
        """Return the fastest plan that fits, or raise `BudgetError`."""
        program, step, compiled = self._program, self._step, self._compiled
        device, solves = program.device, self._space.solves
        (found, fits), notes = self._search(self._space, self._key)
        if not fits:
            raise self._refusal(found)
        if self._free_bytes < self._budget_bytes:
            advice = "" if self._space.on_cpu or device.target else limit_advice()
            free = format_bytes(self._free_bytes)
            notes.append(f"Only {free} is free, so it keeps to that.{advice}")
        if device.target:
            notes.append(_ESTIMATE)
        executable = compiled.executable(found)
        footprint = executable.footprint
        compile_times = [*compiled.compile_times(), *(each.compile_s for each in self._counters)]
        return Plan(
            step=executable,
            adjoint=found.adjoint(),
            budget_bytes=self._budget_bytes,
            predicted_bytes=footprint.predicted_bytes,
            margin_bytes=footprint.needed_bytes - footprint.predicted_bytes,
            parts=itemise(footprint, found, solves),
            device=device.name,
            compilations=len(compile_times),
            compile_s=step.traced.trace_s + sum(compile_times),
            notes=(*compiled.failures.values(), *step.notes, *notes),
            executable=executable,
            candidate=found,
            solves=tuple(solves),
            loops=step.loops.listed(found.scans),
            is_estimate=device.target is not None,
            peak=functools.cache(
                functools.partial(Peak.of, executable, step.solve_lines, program.definition_line)
            ),
        )

    def _search(self, space: Space, key: list | None) -> tuple[SearchResult, list[str]]:
        """Search, and begin again without any compile option that fails or changes the results."""
        compiled = self._compiled
        try:
            result, notes = _recall_or_search(space, compiled, self._limit_bytes, key)
            is_untried = result.fits and result.candidate not in compiled.times
            if is_untried and CompileOptions.COMMAND_BUFFERS in result.candidate.options:
                compiled.time(result.candidate)  # Only a run shows whether XLA can capture it.
            return result, notes
        except DisagreementError as error:
            options, note = space.options.without(error.options), str(error)
        except (jax.errors.JaxRuntimeError, LoweringError) as error:
            if failure := failed_check(error):
                raise failure from None
            if not space.options.possible or self._program.device.spans_hosts:
                raise
            # Another XLA may not know an option, or may fail with it.
            options, key = SuitableOptions(), None
            note = f"XLA failed ({str(error).splitlines()[0]}), so it has no compile options."
        result, notes = self._search(dataclasses.replace(space, options=options), key)
        return result, [note, *notes]

    def _refusal(self, least: Candidate) -> BudgetError:
        """Return the error that says what the candidate with the least need would take."""
        if not (footprint := self._compiled.footprint(least)):
            return messages.ran_out_while_planning(2 * self._limit_bytes)
        step, solves = self._step, self._space.solves
        samples = most_samples(solves)
        solved_share = min((least.samples_at_once or samples) / samples, 1)
        real_solves = [solve for solve in solves if solve.state_bytes]
        executable = self._compiled.executable(least)
        return messages.refusal(
            footprint,
            self._budget_bytes,
            self._free_bytes,
            least.as_stored(solves) if least.samples_at_once == 1 else real_solves,
            itemise(footprint, least, solves),
            messages.largest_outside_solves(step.traced.jaxpr, solved_share),
            Peak.of(executable, step.solve_lines, self._program.definition_line),
            least.samples_at_once,
            step.loops.listed(least.scans),
        )


def _longer_of(solve: Solve, seen: Solve) -> Solve:
    if (seen.attempts or 0) <= (solve.attempts or 0):
        return solve
    return dataclasses.replace(
        solve, attempts=seen.attempts, accepted=seen.accepted, halving_steps=()
    )


def _count_steps(step: TracedStep, limit_bytes: int, report: Callable[[str], None]) -> StepCounts:
    if step.program.runnable and step.group != (NO_STRATEGY,):
        report("counting solver steps")
        with may_run_out():
            return step.counted(limit_bytes)
    return StepCounts(step.solves)


def _count_for_target(
    program: Program, allowed: AllowedStrategies, step: TracedStep, report: Callable[[str], None]
) -> StepCounts:
    """Count the solver steps of a program for an absent GPU, on a part of its batch."""
    # A CPU could take an hour to solve a batch that is made for a GPU.
    share = _MOST_COUNTED_BYTES / step.program.rough_bytes(step.traced)
    thinned = program.thinned_to(share) if share < 1 else None
    few = thinned and TracedStep.of(thinned, allowed)
    if not few or len(few.solves) != len(step.solves):
        return _count_steps(step, step.program.device.free_bytes(), report)
    counts = _count_steps(few, step.program.device.free_bytes(), report)
    solves = [
        dataclasses.replace(solve, attempts=counted.attempts, accepted=counted.accepted)
        for solve, counted in zip(step.solves, counts.solves, strict=True)
    ]
    return counts._replace(solves=solves)


def _space(
    program: Program,
    allowed: AllowedStrategies,
    step: TracedStep,
    counts: StepCounts,
    calls: int | None,
    allows_segments: bool,
) -> Space:
    will_grow, on_cpu = (calls or 0) >= _LONG_RUN_STEPS, program.device.platform == "cpu"
    solves = [
        dataclasses.replace(
            solve, will_grow=will_grow, narrowing=narrowing_for(solve, program.device.platform)
        )
        for solve in counts.solves
    ]
    options, costs = SuitableOptions(), Costs()
    if step.group[0].allows_compile_options:
        options = SuitableOptions.of(step.traced.jaxpr, program.device.platform, step.is_shared)
    is_tried = allowed.is_timed and counts.forward_s and not effects.has_effects(step.traced.jaxpr)
    if is_tried and all(has_short_steps(solve, program.device.platform) for solve in solves):
        # These gain most from it, and a short run has no time to try a second candidate.
        options = options.preferring(CompileOptions.COMMAND_BUFFERS)
    if on_cpu and counts.forward_s:
        costs = Costs(byte_s=program.device.agreed_max(fresh_byte_s()))
        # Fixed steps are counted without a call of the field, so their time says nothing.
        if all(solve.steps_vary for solve in solves):
            costs = dataclasses.replace(costs, forward_s=counts.forward_s)
    rough_bytes = program.rough_bytes(step.traced)
    return Space(
        allowed,
        step.group,
        solves,
        options,
        on_cpu,
        rough_bytes,
        costs,
        calls,
        allows_segments,
        step.higher_order,
        step.loops,
    )


def _key(step: TracedStep, space: Space, limit_bytes: int) -> list:
    """Return the key under which the winner of a search is remembered.

    One key covers a range of budgets, of step counts and of run lengths.
    """
    longest = max(solve.steps(rejected_too=True) for solve in space.solves)
    ranges = (
        f"{limit_bytes:.1e}",
        round(math.log(longest, 1.2)),
        round(math.log10(space.calls or 0.1)),
        [bool(solve.narrowing) for solve in space.solves],
    )
    return [fingerprint(step.traced.closed), step.program.device.name, *ranges]


def _recall_or_search(
    space: Space, compiled: CompiledCandidates, limit_bytes: int, key: list | None
) -> tuple[SearchResult, list[str]]:
    if key and (known := _recall(space, key)):
        compiled.check_peak(known)
        if (footprint := compiled.footprint(known)) and footprint.needed_bytes <= limit_bytes:
            return SearchResult(known, True), ["This choice is remembered from an earlier run."]
    load, result = MachineLoad(), search(space, compiled, limit_bytes)
    # What fitted on a crowded GPU says little about the next run.
    if key and result.fits and not result.candidate.memory_first and not compiled.failures:
        cache.remember(key, result.candidate.to_json(), was_busy=load.is_high())
    lines = [f"\n  {format_seconds(s):>8}  {each}" for each, s in compiled.times.items()]
    return result, ["".join(["Timed:", *lines])] if lines else []


def _recall(space: Space, key: list) -> Candidate | None:
    try:
        found = space.allowed.restore(cache.recall(key) or {})
    except (KeyError, TypeError):
        return None  # There is none, or another version wrote it.
    return found and found.with_(options=found.options & space.options.possible)
