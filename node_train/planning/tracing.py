"""Traces a step once, to find its solves, their step counts and the strategies that suit them."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from ..adjoints import SplitAdjoint
from ..adjoints.call import Call, UnsupportedError
from ..backend import diffrax_internals, effects, sources
from ..backend.compile_options import CompileOptions, SuitableOptions
from ..backend.footprint import WORKING
from ..backend.jaxprs import equations, equations_under, has_any
from ..backend.lowering import LoweringError
from ..backend.marks import MARK, step_counts
from ..backend.run_time_errors import RunTimeCheckError
from ..strategies import AbstractStrategy, Solve
from ..strategies.allowed import DIRECT, FORWARD, AllowedStrategies
from ..strategies.candidate import Candidate
from ..strategies.checkpoint import Checkpoint, DiffraxDefault
from ..strategies.fixed import NO_SOLVE, NO_STRATEGY
from ..strategies.replay import Stages
from .executable import Executable, Traced
from .largest import largest_within
from .loops import Loops
from .parts import most_samples
from .program import Program

Group = tuple[AbstractStrategy, ...]

# A first call also loads the code, which matters below this.
_SHORT_CALL_S = 0.1
_DIFFERENTIATED = "a loss that differentiates the solution, or forward-mode derivatives"
_NO_FORWARD_MODE = "derivatives of the gradient of a solve whose field has no forward mode"
_GATHERED = (
    "Warning: throw=True gathers the whole solution on one device to check it. Pass throw=False, "
    "and look at the solution's result."
)
_SHARED_RESULT = "second derivatives of a solve, or a result that a vmap leaves unmapped"
_SHARED_TIMES = "a gradient in times that a vmap shares"
# JAX has no exception types for these. tests/test_fallbacks.py notices if the words change.
_FEATURE_BEHIND = {
    "Reverse-mode differentiation does not work for lax.while_loop": _DIFFERENTIATED,
    "can't apply forward-mode autodiff (jvp) to a custom_vjp function": _DIFFERENTIATED,
    "rule for 'custom_lin' not implemented": _DIFFERENTIATED,
    # From `jax.hessian`, or from a `vmap` whose `out_axes` expects times that the batch shares.
    "got axis spec None but output was batched": _SHARED_RESULT,
    # What older versions multiply, jax 0.12 refuses.
    "has a primal output that is shared across the batch": _SHARED_TIMES,
}


class MarkSolvesAdjoint(diffrax.AbstractAdjoint):
    """Solves with `adjoint`, and marks the solve with what each of `strategies` would store."""

    adjoint: diffrax.AbstractAdjoint
    strategies: tuple[AbstractStrategy, ...] = eqx.field(static=True)

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        solve = Solve.of(call, {s.name: s.storage(call) for s in self.strategies})
        state, stats = self.adjoint.loop(**keywords)
        arrays, rest = eqx.partition(diffrax_internals.results(state), eqx.is_inexact_array)
        leaves, structure = jax.tree.flatten(arrays)
        times = sum((sub.ts[0] for sub in call.timed_subs), call.t0 + call.first_end + call.t1)
        facts = (*diffrax_internals.step_counts(state), times)
        marked = structure.unflatten(MARK.bind(*facts, *leaves, solve=solve))
        return diffrax_internals.with_results(state, eqx.combine(marked, rest)), stats


def _solves_in(jaxpr: Jaxpr) -> list[Solve]:
    """Return every marked solve in a jaxpr, in the order of the program."""
    return [solve for equation in jaxpr.eqns for solve in _solves_under(equation, jaxpr)]


def _solves_under(equation: JaxprEqn, outer: Jaxpr) -> list[Solve]:
    if equation.primitive is MARK:
        return [equation.params["solve"]]
    found = [solve for inner in jaxprs_in_params(equation.params) for solve in _solves_in(inner)]
    if found and _is_transposed_later(equation, outer):
        length = equation.params["length"]
        return [solve.in_scan(length) for solve in found]
    return found


def marks_of(solves: Sequence[Solve], jaxpr: Jaxpr) -> list[list[int]]:
    """Return, for each of `solves`, the numbers of the marks in `jaxpr` of solves that are like it.

    A scan that is recomputed has several copies of each solve in its body.
    """

    def kind(solve: Solve) -> tuple:
        return solve.max_steps, solve.adaptive, solve.tolerance, solve.saved_states, solve.samples

    kinds = list(map(kind, _solves_in(jaxpr)))
    return [[n for n, other in enumerate(kinds) if other == kind(solve)] for solve in solves]


class _SolveCall(NamedTuple):
    """Holds the source lines that lead to a `diffeqsolve`, with the innermost first."""

    users: tuple[str, ...] = ()
    others: tuple[str, ...] = ()

    def lies_within(self, call: "_SolveCall") -> bool:
        """Return whether `call` has all these lines, and perhaps those of a loop between them."""
        return all(set(own) <= set(whole) for own, whole in zip(self, call, strict=True))


def _solve_calls(jaxpr: Jaxpr, outer: _SolveCall) -> Iterator[tuple[_SolveCall, bool]]:
    """Yield each forward pass of a `diffeqsolve`, and whether it is marked."""
    for equation in jaxpr.eqns:
        is_marked = any(each.primitive is MARK for each in equations_under(equation))
        is_backward = not is_marked and "transpose(" in str(equation.source_info.name_stack)
        if is_backward or not (inner := list(jaxprs_in_params(equation.params))):
            continue
        frames = sources.frames_of(equation)
        users, others = sources.users_lines(frames), sources.models_lines(frames)
        call = _SolveCall((*users, *outer.users), (*others, *outer.others))
        if equation.params.get("name") == "diffeqsolve":
            yield call, is_marked
        else:
            yield from (found for each in inner for found in _solve_calls(each, call))


def _is_transposed_later(loop: JaxprEqn, outer: Jaxpr) -> bool:
    """Return whether a scan has a backward scan, and so keeps residuals for every pass.

    That is so for a scan over the blocks of a model, and not for one over whole gradients.
    """
    scans = [equation.params for equation in equations(outer) if equation.primitive.name == "scan"]
    return loop.primitive.name == "scan" and any(
        other["length"] == loop.params["length"] and other["reverse"] != loop.params["reverse"]
        for other in scans
    )


class _Attempt(NamedTuple):
    """A group of strategies with which to trace a step, and whether for any derivative."""

    group: Group
    higher_order: bool = False

    @property
    def adjoint(self) -> diffrax.AbstractAdjoint:
        return Candidate(self.group[0], higher_order=self.higher_order).adjoint()


def _attempts(groups: Sequence[Group]) -> list[_Attempt]:
    """Return the ways to trace a step, in the order in which to try them."""
    attempts = [_Attempt(group) for group in groups]
    if able := tuple(strategy for strategy in groups[0] if strategy.allows_higher_derivatives):
        attempts.append(_Attempt(able, higher_order=True))
    return sorted(attempts, key=lambda attempt: attempt.group[0].name == DIRECT.name)


def _trace(program: Program, attempt: _Attempt) -> Traced:
    """Trace a program with its solves marked, using the first strategy of a group.

    It raises `UnsupportedError` for the errors that may mean that the step is beyond the group.
    """
    first, adjoint = attempt.group[0], MarkSolvesAdjoint(attempt.adjoint, attempt.group)
    if first.name == DIRECT.name:
        return program.trace(adjoint)
    other = _NO_FORWARD_MODE if attempt.higher_order else _DIFFERENTIATED
    try:
        traced = program.trace(adjoint)
        # Forward mode alone leaves this behind, and would fail only when compiled.
        lacks_forward_mode = has_any(traced.jaxpr, "custom_lin")
    except UnsupportedError:
        raise
    except (TypeError, ValueError, NotImplementedError) as error:
        features = [feature for words, feature in _FEATURE_BEHIND.items() if words in str(error)]
        if attempt.higher_order or first is FORWARD:
            raise UnsupportedError(other, defeats_checkpoints=True) from error
        if not features:
            raise
        defeats_checkpoints = features[0] == _DIFFERENTIATED or (
            features[0] == _SHARED_RESULT and isinstance(first, Checkpoint | DiffraxDefault)
        )
        raise UnsupportedError(features[0], defeats_checkpoints=defeats_checkpoints) from error
    if lacks_forward_mode:
        raise UnsupportedError(other, defeats_checkpoints=True)
    return traced


def _first_that_traces(program: Program, attempts: list[_Attempt]) -> tuple[_Attempt, Traced, str]:
    """Return the first attempt that can trace the step, its trace, and what defeated the others."""
    errors: list[UnsupportedError] = []
    while attempts:
        attempt, *attempts = attempts
        try:
            return attempt, _trace(program, attempt), errors[-1].feature if errors else ""
        except UnsupportedError as error:
            # That a step is not in forward mode alone is no news.
            if attempt.group[0] is not FORWARD or not errors:
                errors.append(error)
            if error.defeats_checkpoints:
                attempts = [x for x in attempts if not isinstance(x.group[0], Checkpoint)]
    if errors[0].__cause__:
        # If the fault is in the user's own code, this raises it again.
        _trace(program, _Attempt((DIRECT,)))
    raise errors[-1] if errors[0].defeats_checkpoints else errors[0]


def trace_unplanned(program: Program) -> Traced:
    """Trace a program with the first adjoint that can take its derivatives, at a modest size."""
    replay = Stages(window=4, checkpoints=16, expected_steps=64)
    attempts = [_Attempt((Checkpoint(None),)), *_attempts([(replay,), (FORWARD,), (DIRECT,)])[1:]]
    return _first_that_traces(program, attempts)[1]


@dataclasses.dataclass(frozen=True, eq=False)
class TracedStep:
    program: Program
    group: Group
    traced: Traced
    # With no step counts.
    solves: list[Solve]
    # Where the planned solves are called, as "file:line".
    solve_lines: list[str]
    notes: list[str]
    loops: Loops
    # Whether it takes derivatives of a solve that need `HigherOrderAdjoint`.
    higher_order: bool = False

    @classmethod
    def of(cls, program: Program, allowed: AllowedStrategies) -> "TracedStep":
        attempt, traced, feature = _first_that_traces(program, _attempts(allowed.groups))
        group, higher_order = attempt
        notes = []
        if group[0] is FORWARD:
            notes.append("It takes no gradient of a solve, so nothing is stored.")
        elif feature and not higher_order:
            notes.append(f"Only the {group[0].name} strategy can handle {feature}.")
        # A baseline has to stay as it is.
        is_baseline = isinstance(group[0], DiffraxDefault)
        loops = Loops() if is_baseline else Loops.of(traced.jaxpr, program.definition_line)
        calls = list(_solve_calls(traced.jaxpr, _SolveCall((), (program.definition_line,))))
        marked = {call: (call.users + call.others)[0] for call, is_marked in calls if is_marked}
        planned = list(marked.values())
        # What JAX hoists out of a loop has the lines of its planned solve, and no mark.
        alone = (x for x, _ in calls if not any(map(x.lies_within, marked)))
        if own := dict.fromkeys((x.users + x.others)[0] for x in alone):
            notes.append(f"Solves that name their own adjoint are left alone: {', '.join(own)}.")
        if not (solves := _solves_in(traced.jaxpr)):
            return cls(program, (NO_STRATEGY,), traced, [NO_SOLVE], planned, notes, loops)
        if group[0] is FORWARD:
            solves = [dataclasses.replace(solve, is_differentiated=False) for solve in solves]
        if is_baseline and any(solve.shares_differentiated_times for solve in solves):
            # diffrax multiplies what comes through the solution's `ts` by the batch size.
            raise UnsupportedError(_SHARED_TIMES)
        # Under `shard_map`, a solve is traced at one device's size already.
        if program.device.shards > 1 and not has_any(traced.jaxpr, "shard_map"):
            solves = [solve.shared_by(program.device.shards) for solve in solves]
            if any(solve.throws for solve in solves):
                notes.append(_GATHERED)
        return cls(program, group, traced, solves, planned, notes, loops, higher_order)

    @property
    def is_differentiated(self) -> bool:
        return any(solve.is_differentiated for solve in self.solves)

    @property
    def is_shared(self) -> bool:
        """Whether any part of the step runs on several devices."""
        shares = has_any(self.traced.jaxpr, "shard_map", "sharding_constraint", "reshard")
        return shares or self.program.device.local_count > 1 or self.program.device.spans_hosts

    def counted(self, limit_bytes: int) -> "StepCounts":
        """Run the solves on the example arguments, on parts of their batches if need be."""
        if not effects.can_run_without_effects(self.traced.jaxpr):
            return StepCounts(self.solves)
        program, counters = self.program, self._counters(limit_bytes)
        counter = counters[-1]
        if not program.device.has_room_to_run(counter.footprint, limit_bytes):
            return StepCounts(self.solves, None, counters)
        started = time.perf_counter()
        counts = np.asarray(program.call(counter).addressable_data(0)).tolist()
        forward_s = program.device.agreed_max(time.perf_counter() - started)
        # A solve that fails on the zeros which stand in for the host's data tells nothing.
        if effects.reads_from_host(self.traced.jaxpr) and any(row[2] for row in counts):
            return StepCounts(self.solves, None, counters)
        self._raise_any_failure([row[2] for row in counts])
        if forward_s < _SHORT_CALL_S:
            forward_s = min(forward_s, program.least_s(counter))
        solves = [
            dataclasses.replace(
                solve,
                attempts=attempts or None,
                accepted=accepted or None,
                halving_steps=tuple(halvings),
            )
            for solve, (attempts, accepted, _, *halvings) in zip(self.solves, counts, strict=True)
        ]
        return StepCounts(solves, forward_s, counters)

    def _counters(self, limit_bytes: int) -> list[Executable]:
        """Compile counters for fewer and fewer samples at once, until the last of them fits."""
        counters, samples = [self._counter(self.traced)], most_samples(self.solves)
        whole = counters[0].footprint
        # Without room for one sample the step will be refused, and the counts only word that.
        is_hopeless = whole.needed_bytes - whole.parts[WORKING] >= limit_bytes
        can_run_anyway = is_hopeless and self.program.device.has_room_to_run(whole, limit_bytes)
        if can_run_anyway or not self.group[0].allows_parts:
            return counters

        def needed_bytes(at_once: int) -> int:
            if at_once < samples:
                split = SplitAdjoint(_Attempt(self.group, self.higher_order).adjoint, at_once)
                counters.append(
                    self._counter(self.program.trace(MarkSolvesAdjoint(split, self.group)))
                )
            return counters[-1].footprint.needed_bytes

        largest_within(needed_bytes, limit_bytes, samples, tries=1)
        return counters

    def _raise_any_failure(self, failures: list[int]) -> None:
        for solve, failure in zip(self.solves, failures, strict=True):
            if solve.throws and (message := diffrax_internals.raised_message(failure)):
                lines = ", ".join(dict.fromkeys(self.solve_lines))
                raise RunTimeCheckError(f"A solve fails on these arguments ({lines}). {message}")

    def _counter(self, marked: Traced) -> Executable:
        """Compile a program without effects that gives only the step counts of a marked trace."""
        program = self.program
        traced = program.trace_arrays(lambda *arrays: step_counts(marked.closed, arrays))
        traced = dataclasses.replace(traced, keeps_effects=False)
        likeliest = SuitableOptions.of(
            marked.jaxpr, program.device.platform, self.is_shared
        ).likeliest
        options = likeliest & CompileOptions.CHANNELS_LAST
        try:
            return program.compile(traced, options)
        except LoweringError:
            return program.compile(traced)


class StepCounts(NamedTuple):
    solves: list[Solve]
    # What counting took, if it could be run.
    forward_s: float | None = None
    compiled: Sequence[Executable] = ()
