"""Plans one program: traces it, counts its solver steps, searches, and remembers the winner."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence

import jax
from tqdm import tqdm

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
from . import cache, messages
from .budget import Budget, BudgetError, limit_advice
from .compiled import CompiledCandidates, DisagreementError
from .narrowing import has_short_steps, narrowing_for
from .parts import most_samples
from .peak import Peak
from .program import Program
from .result import Plan, itemise
from .search import SearchResult, search
from .sizing import Space
from .timing import Costs, MachineLoad, fresh_byte_s
from .tracing import StepCounts, TracedStep

_LONG_RUN_STEPS = 100
_MOST_COUNTED_BYTES = 2**27
_ESTIMATE = (
    "This is a compile-time estimate, made without the GPU. It leaves out cuDNN and cuBLAS "
    "workspaces, so the real need is probably higher."
)


def plan_program(
    program: Program,
    allowed: AllowedStrategies,
    budget: Budget,
    *,
    calls: int | None,
    progress: bool,
    allows_segments: bool = True,
    meanwhile: Callable[[Candidate], None] | None = None,
    returns_counts: bool = False,
    longer: Sequence[Solve] = (),
) -> Plan:
    """Return the fastest plan of a program that fits `budget`, or raise `BudgetError`.

    Args:
        calls: How often the program will be called, if that is known.
        meanwhile: May be called with the likely winner while that compiles.
        returns_counts: Whether the program is to return its step counts, if they can matter.
        longer: Its solves with the step counts of an earlier call, to be planned for at least.
    """

    def say(message: str) -> None:
        if progress:
            tqdm.write(f"plan: {message}", file=sys.stderr)

    budget_bytes, free_bytes = program.budget_bytes(budget), program.free_bytes()
    limit_bytes = min(budget_bytes, free_bytes)
    step = TracedStep.of(program.on_this_machine(), allowed)
    if step.group == (NO_STRATEGY,):
        allowed = AllowedStrategies.exactly(Candidate(NO_STRATEGY))
    if not step.is_differentiated:
        # Nothing is stored, so there is no size to choose and no need to count.
        allowed = dataclasses.replace(allowed, groups=(step.group[:1],), is_resized=False)
        step, counts = dataclasses.replace(step, group=step.group[:1]), StepCounts(step.solves)
    elif program.gpu:
        counts = _count_for_target(program, allowed, step, say)
    else:
        counts = _count_steps(step, limit_bytes, say)
    if longer:
        counts = counts._replace(solves=list(map(_longer_of, counts.solves, longer)))
    space = _space(program, allowed, step, counts, calls, allows_segments)
    compiled = CompiledCandidates(
        program,
        say,
        limit_bytes=limit_bytes,
        rough_bytes=space.rough_bytes,
        solves=space.solves,
        # Hosts could not agree on when to plan again without waiting for one another.
        returns_counts=returns_counts and allowed.is_resized and not program.spans_hosts,
        meanwhile=meanwhile,
    )
    is_measured = program.runnable and not effects.has_effects(step.traced.jaxpr)
    remembers = allowed.is_timed and is_measured and not program.spans_hosts
    key = _key(step, space, limit_bytes) if remembers else None
    (found, fits), notes = _search_with_sound_options(program, space, compiled, limit_bytes, key)
    if not fits:
        raise _refusal(program, step, space, compiled, found, budget_bytes, free_bytes)

    if free_bytes < budget_bytes:
        advice = "" if space.on_cpu or program.gpu else limit_advice()
        notes.append(f"Only {format_bytes(free_bytes)} is free, so it keeps to that.{advice}")
    if program.gpu:
        notes.append(_ESTIMATE)
    executable = compiled.executable(found)
    footprint = executable.footprint
    compile_times = [*compiled.compile_times(), *(each.compile_s for each in counts.compiled)]
    return Plan(
        step=executable,
        adjoint=found.adjoint(),
        budget_bytes=budget_bytes,
        predicted_bytes=footprint.predicted_bytes,
        margin_bytes=footprint.needed_bytes - footprint.predicted_bytes,
        parts=itemise(footprint, found, space.solves),
        device=program.device_name,
        compilations=len(compile_times),
        compile_s=step.traced.trace_s + sum(compile_times),
        notes=(*compiled.failures.values(), *step.notes, *notes),
        executable=executable,
        candidate=found,
        solves=tuple(space.solves),
        is_estimate=program.gpu is not None,
        peak=functools.cache(
            functools.partial(Peak.of, executable, step.solve_lines, program.definition_line)
        ),
    )


def _longer_of(solve: Solve, seen: Solve) -> Solve:
    if (seen.attempts or 0) <= (solve.attempts or 0):
        return solve
    return dataclasses.replace(
        solve, attempts=seen.attempts, accepted=seen.accepted, halving_steps=()
    )


def _search_with_sound_options(
    program: Program, space: Space, compiled: CompiledCandidates, limit_bytes: int, key: list | None
) -> tuple[SearchResult, list[str]]:
    """Search, and begin again without any compile option that fails or changes the results."""
    try:
        result, notes = _recall_or_search(space, compiled, limit_bytes, key)
        is_untried = result.fits and result.candidate not in compiled.times
        if is_untried and CompileOptions.COMMAND_BUFFERS in result.candidate.options:
            compiled.time(result.candidate)  # Only a run shows whether its loops can be captured.
        return result, notes
    except DisagreementError as error:
        options, note = space.options.without(error.options), str(error)
    except (jax.errors.JaxRuntimeError, LoweringError) as error:
        if failure := failed_check(error):
            raise failure from None
        if not space.options.possible or program.spans_hosts:
            raise
        # Another XLA may not know an option, or may fail with it.
        options, key = SuitableOptions(), None
        note = f"XLA failed ({str(error).splitlines()[0]}), so it has no compile options."
    space = dataclasses.replace(space, options=options)
    result, notes = _search_with_sound_options(program, space, compiled, limit_bytes, key)
    return result, [note, *notes]


def _count_steps(step: TracedStep, limit_bytes: int, say: Callable[[str], None]) -> StepCounts:
    if step.program.runnable and step.group != (NO_STRATEGY,):
        say("counting solver steps")
        with may_run_out():
            return step.counted(limit_bytes)
    return StepCounts(step.solves)


def _count_for_target(
    program: Program, allowed: AllowedStrategies, step: TracedStep, say: Callable[[str], None]
) -> StepCounts:
    """A CPU could take an hour to solve a batch that is made for a GPU."""
    share = _MOST_COUNTED_BYTES / step.program.rough_bytes(step.traced)
    thinned = program.thinned_to(share) if share < 1 else None
    few = thinned and TracedStep.of(thinned, allowed)
    if not few or len(few.solves) != len(step.solves):
        return _count_steps(step, step.program.free_bytes(), say)
    counts = _count_steps(few, step.program.free_bytes(), say)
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
    will_grow, on_cpu = (calls or 0) >= _LONG_RUN_STEPS, program.platform == "cpu"
    solves = [
        dataclasses.replace(
            solve, will_grow=will_grow, narrowing=narrowing_for(solve, program.platform)
        )
        for solve in counts.solves
    ]
    options, costs = SuitableOptions(), Costs()
    if step.group[0].allows_compile_options:
        options = SuitableOptions.of(step.traced.jaxpr, program.platform, step.is_shared)
    is_tried = allowed.is_timed and counts.forward_s and not effects.has_effects(step.traced.jaxpr)
    if is_tried and all(has_short_steps(solve, program.platform) for solve in solves):
        # These gain most from it, and a short run has no time to try a second candidate.
        options = options.preferring(CompileOptions.COMMAND_BUFFERS)
    if on_cpu and counts.forward_s:
        costs = Costs(byte_s=program.agreed_max(fresh_byte_s()))
        # Fixed steps are counted without a call of the field, so their time says nothing.
        if all(solve.steps_vary for solve in solves):
            costs = dataclasses.replace(costs, forward_s=counts.forward_s)
    rough_bytes = program.rough_bytes(step.traced)
    return Space(
        allowed, step.group, solves, options, on_cpu, rough_bytes, costs, calls, allows_segments
    )


def _key(step: TracedStep, space: Space, limit_bytes: int) -> list:
    """A winner is remembered for a range of budgets, of step counts and of run lengths."""
    longest = max(solve.steps(rejected_too=True) for solve in space.solves)
    ranges = (
        f"{limit_bytes:.1e}",
        round(math.log(longest, 1.2)),
        round(math.log10(space.calls or 0.1)),
        [bool(solve.narrowing) for solve in space.solves],
    )
    return [fingerprint(step.traced.closed), step.program.device_name, *ranges]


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


def _refusal(
    program: Program,
    step: TracedStep,
    space: Space,
    compiled: CompiledCandidates,
    least: Candidate,
    budget_bytes: int,
    free_bytes: int,
) -> BudgetError:
    if not (footprint := compiled.footprint(least)):
        return messages.ran_out_while_planning(2 * min(budget_bytes, free_bytes))
    solves, samples = space.solves, most_samples(space.solves)
    solved_share = min((least.samples_at_once or samples) / samples, 1)
    return messages.refusal(
        footprint,
        budget_bytes,
        free_bytes,
        least.as_stored(solves)
        if least.samples_at_once == 1
        else [s for s in solves if s.state_bytes],
        itemise(footprint, least, solves),
        messages.largest_outside_solves(step.traced.jaxpr, solved_share),
        Peak.of(compiled.executable(least), step.solve_lines, program.definition_line),
        least.samples_at_once,
    )
