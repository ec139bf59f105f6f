"""Plans what a run compiles for one shape of batch: the update, the loss and evaluation."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..backend import effects
from ..backend.compile_options import PLAIN, CompileOptions
from ..backend.footprint import may_run_out
from ..planning import BudgetError, Plan
from ..planning.executable import Executable
from ..planning.planner import Planner
from ..planning.program import Program
from ..planning.timing import seconds
from ..strategies.allowed import AllowedStrategies
from ..strategies.candidate import Candidate
from .batches import Inputs
from .evaluation import Evaluator
from .options import DISPATCH_BOUND_S, UPDATES_PER_CALL
from .run_memory import RunMemory
from .run_plan import Request, RunPlan
from .setup import TrainingSetup
from .state import TrainState
from .update import Update

# Compiling a version that makes several updates in a call pays only in a long run.
_LONG_RUN_STEPS = 5000

Evaluators = Mapping[str, Evaluator]


def plan_run(
    setup: TrainingSetup,
    state: TrainState,
    inputs: Inputs,
    request: Request,
    earlier: RunPlan | None = None,
) -> RunPlan:
    """Plan a run for these inputs, and take from the `earlier` plan whatever still suits.

    Raises:
        BudgetError: With the need of the update or of an evaluation, whichever is larger.
    """
    started, cores = time.perf_counter(), setup.devices.cores
    request = dataclasses.replace(request, budget_bytes=request.budget_bytes // cores)
    run = RunPrograms(setup, state, inputs, request)
    is_alike = earlier and earlier.update.max_steps == request.max_steps
    known = earlier.evaluators if earlier and is_alike else {}

    # Plan the update, with the fewest splits of the loss that fit.
    plan, splits, refusals = None, 1, []
    for splits in _split_counts(inputs.samples or 1, request, refusals):
        planner = run.planner(splits, request.allowed)
        if likely := planner.start_likeliest():
            # While XLA compiles that, compile the programs that would go with it.
            run.evaluators(splits, likely.options, known)
            run.forward(splits, likely)
        try:
            plan = planner.plan()
            break
        except BudgetError as error:
            refusals.append(error)

    # If its steps are so short that starting a call takes much of their time, let them share one.
    if plan and run.is_bound_by_dispatch(plan):
        shared = RunPrograms(
            setup, state, inputs.repeated(setup.devices, UPDATES_PER_CALL), request
        )
        with contextlib.suppress(BudgetError):
            plan = shared.planner(splits, AllowedStrategies.exactly(plan.candidate)).plan()
            known = run.evaluators(splits, plan.candidate.options, known)[0]
            run = shared

    # The evaluations are planned even after a refusal, so that the least budget covers them too.
    if plan:
        evaluators, refusals = run.evaluators(splits, plan.candidate.options, known)
    else:
        least = min(refusals, key=lambda error: error.minimum_bytes)
        evaluators, refusals = run.evaluators(1, PLAIN, known)
        refusals = [least, *refusals]
    if refusals or not plan:
        raise _for_all_cores(max(refusals, key=lambda error: error.minimum_bytes), cores)

    forward = run.forward(splits, plan.candidate)
    notes = (*plan.notes, *run.notes_on_splits(splits, plan))
    plan = dataclasses.replace(plan, notes=notes, host_bytes=run.memory.host_bytes)
    return RunPlan(
        update=run.update(splits),
        plan=_summed_over_cores(plan, cores),
        updates_per_call=run.inputs.rows,
        forward=forward,
        evaluators=evaluators,
        compile_s=time.perf_counter() - started,
        donates=run.memory.donates,
        planned_steps=request.planned_steps or plan.solver_steps or 0,
        inputs_bytes=run.memory.inputs_bytes,
    )


@contextlib.contextmanager
def only_informative() -> Iterator[None]:
    """Leave the block if the device refuses it, because training does not need its result."""
    try:
        with may_run_out():
            yield
    except jax.errors.JaxRuntimeError:
        if jax.process_count() > 1:
            raise  # The other hosts may be waiting for this one.


class RunPrograms:
    """Makes a run's programs for one device and one shape of inputs, and compiles each once."""

    def __init__(
        self, setup: TrainingSetup, state: TrainState, inputs: Inputs, request: Request
    ) -> None:
        self._setup, self._state, self.inputs, self._request = setup, state, inputs, request
        self.memory = RunMemory.of(setup, state, inputs, request)
        self._forwards: dict[tuple[int, str], Executable | None] = {}
        self._evaluators: dict[tuple[int, CompileOptions], tuple[dict, list[BudgetError]]] = {}

    def update(self, splits: int) -> Update:
        max_steps = self._request.max_steps
        return dataclasses.replace(self._setup.update, splits=splits, max_steps=max_steps)

    def program(self, splits: int, *, runnable: bool = True) -> Program:
        """Return the update as a program, with its loss cut into so many microbatches."""
        state, inputs, update = self._state, self.inputs, self.update(splits)

        def thinned(share: float) -> tuple[TrainState, Inputs]:
            count = splits * math.ceil(share * (inputs.samples or 1) / splits)
            batches = jax.tree.map(lambda x: x[:, :count], inputs.batches)
            return state, dataclasses.replace(inputs, batches=batches)

        return Program(
            update.train,
            (state, inputs),
            donate=[0] if self.memory.donates else [],
            keep=state.frozen,
            held=self.memory.held,
            target=self._request.target,
            runnable=runnable,
            defined_by=update.loss,
            thinned=thinned if inputs.samples else None,
        )

    def planner(self, splits: int, allowed: AllowedStrategies) -> Planner:
        request, progress = self._request, self._setup.shows_progress
        program = self.program(splits)
        return Planner(
            program, allowed, request.budget_bytes, calls=request.steps, progress=progress
        )

    def forward(self, splits: int, candidate: Candidate) -> Executable | None:
        """Return the loss without its gradient, or None if it cannot be run just to time it."""
        request = self._request
        if (key := (splits, repr(candidate))) not in self._forwards and not request.target:
            args = self._state, self.inputs
            program = Program(self.update(splits).forward, args, held=self.memory.held)
            self._forwards[key] = None
            with only_informative():
                traced = program.trace(candidate.adjoint())
                if not effects.has_effects(traced.jaxpr):
                    self._forwards[key] = program.compile(traced, candidate.options)
        found = self._forwards.get(key)
        return found if found and found.footprint.needed_bytes <= request.budget_bytes else None

    def evaluators(
        self, splits: int, options: CompileOptions, known: Evaluators
    ) -> tuple[dict[str, Evaluator], list[BudgetError]]:
        """Return the evaluations that fit by name, and an error for each of the others."""
        # XLA cannot capture every operation, and scoring is not tried before the first validation.
        options &= ~CompileOptions.COMMAND_BUFFERS
        if (splits, options) not in self._evaluators:
            self._evaluators[splits, options] = self._compile_evaluators(splits, options, known)
        return self._evaluators[splits, options]

    def _compile_evaluators(
        self, splits: int, options: CompileOptions, known: Evaluators
    ) -> tuple[dict[str, Evaluator], list[BudgetError]]:
        setup, request, held = self._setup, self._request, self.memory.held_in_scoring
        # No more samples than a training batch has seldom add to the peak.
        piece = math.ceil((self.inputs.samples_per_device(setup.devices) or 1) / splits)
        piece = min(piece, request.largest_scored_piece or piece)
        evaluators, refusals = {}, []
        for name, evaluation in setup.evaluations.items():
            reused = known.get(name) and known[name].reuse_if_fits(
                held=held, budget_bytes=request.budget_bytes
            )
            twins = (other.on_data_of(evaluation, piece) for other in evaluators.values())
            try:
                evaluators[name] = (
                    reused
                    or next(filter(None, twins), None)
                    or Evaluator.compile(
                        evaluation,
                        self.update(1),
                        self._state,
                        held,
                        piece,
                        request.budget_bytes,
                        request.target,
                        options,
                    )
                )
            except BudgetError as error:
                cause = f"Scoring the {name} data does not fit, even one sample at a time."
                refusals.append(BudgetError(f"{cause} {error}", error.minimum_bytes))
        return evaluators, refusals

    def is_bound_by_dispatch(self, plan: Plan) -> bool:
        """Return whether the run would gain from making several updates in one call, and may."""
        request = self._request
        is_wanted = request.may_share_calls and (request.steps or 0) >= _LONG_RUN_STEPS
        can_be_timed = not (request.target or self.memory.donates or plan.executable.has_effects)
        if is_wanted and can_be_timed and self._setup.devices.hosts == 1:
            with may_run_out():
                times = (seconds(plan.step, self._state, self.inputs) for _ in range(5))
                return min(times) < DISPATCH_BOUND_S
        return False

    def notes_on_splits(self, splits: int, plan: Plan) -> list[str]:
        """Return what a plan says about whether cutting the loss changes the update."""
        if splits == 1:
            return []
        forwards, losses = [self.forward(n, plan.candidate) for n in (1, splits)], []
        with only_informative():
            losses = [float(loss(self._state, self.inputs)) for loss in forwards if loss]
        samples = (self.inputs.samples or 1) // splits
        notes = [_split_note(splits, samples, plan, losses, self._setup.devices.shares)]
        if self._state.model_state:
            notes.append(
                "Warning: the model has state, and each part of the batch sees only its own "
                "samples. The parts update the state in turn."
            )
        return notes


def _split_counts(samples: int, request: Request, refusals: list[BudgetError]) -> Iterator[int]:
    """Yield the numbers of splits to try. After each, its refusal has to be last in `refusals`."""
    counts = [n for n in range(1, samples + 1) if samples % n == 0]
    if request.splits is not None and request.splits not in counts:
        raise ValueError(
            f"splits={request.splits} must divide the batch, and all arrays in a batch must "
            f"start with the sample axis. It can be one of {counts}."
        )
    counts = counts if request.splits is None else [request.splits]
    while counts:
        yield counts[0]
        shrink = max(2.0, refusals[-1].minimum_bytes / request.budget_bytes)
        counts = [n for n in counts[1:] if n >= shrink * counts[0] or n == samples]


def _for_all_cores(error: BudgetError, cores: int) -> BudgetError:
    if cores == 1:
        return error
    advice = f"That is for each of {cores} cores, and cores=1 gives one the whole budget."
    return BudgetError(f"{error} {advice}", cores * error.minimum_bytes)


def _summed_over_cores(plan: Plan, cores: int) -> Plan:
    """Return one core's plan with the sizes of all cores together, as they have one budget."""
    if cores == 1:
        return plan
    sizes = ("budget_bytes", "predicted_bytes", "margin_bytes")
    sums: dict[str, Any] = {name: cores * getattr(plan, name) for name in sizes}
    sums["parts"] = {name: cores * size for name, size in plan.parts.items()}
    note = (
        f"{cores} cores share each batch. The parts are their sum, and the arrays are one core's."
    )
    return dataclasses.replace(plan, **sums, notes=(*plan.notes, note))


def _split_note(
    splits: int, part_samples: int, plan: Plan, losses: list[float], shares: int
) -> str:
    note = f"The batch is split into {splits} parts, whose gradients are averaged. "
    if part_samples > 1 and any(
        s.adaptive and s.copies * shares < part_samples for s in plan.solves
    ):
        return note + (
            "Warning: samples share a step size controller, so splitting changes their steps and "
            "the update is the same only to the solver's tolerance."
        )
    if len(losses) < 2:
        return note + "The update is the same if the loss is a mean over samples (not checked)."
    if np.isclose(*losses, rtol=1e-3, atol=0, equal_nan=True):
        return note + "The loss on the first batch is the same as without splitting."
    return note + (
        f"Warning: that changes the loss from {losses[0]:.6g} to {losses[1]:.6g}. It is not a mean "
        "over independent samples, or it draws from `key`, so the update is not the same."
    )
