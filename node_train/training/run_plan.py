"""Plans all that a run compiles for one shape of batch: the update, its splits and evaluation."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..backend import effects
from ..backend.compile_options import PLAIN, CompileOptions
from ..backend.footprint import Footprint, may_run_out
from ..planning import BudgetError, Plan
from ..planning.planner import plan_program
from ..planning.program import Executable, Program, device_bytes
from ..planning.timing import seconds
from ..runs.records import PlanRecord
from ..strategies.allowed import AllowedStrategies
from ..strategies.candidate import Candidate
from .batches import PREFETCHED, Inputs
from .evaluation import Evaluator
from .options import DISPATCH_BOUND_S, UPDATES_PER_CALL
from .setup import TrainingSetup
from .state import TrainState
from .update import Update

# Compiling a version that makes several updates in a call pays only in a long run.
_LONG_RUN_STEPS = 5000
# Those that are prefetched, and the one that is being put together. All are in the host's memory.
WAITING_BATCHES = PREFETCHED + 1
# A second copy of a smaller state is lost in the margin.
_LEAST_DONATED_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Request:
    """What to plan for. None leaves a choice to the planner."""

    budget_bytes: int
    allowed: AllowedStrategies
    # Into how many parts the loss is cut. None asks for as few as fit.
    splits: int | None
    max_steps: int | None = None
    # How many updates are to come.
    steps: int | None = None
    may_share_calls: bool = False
    # Of any shape, since it may be waiting while a smaller one is trained on.
    largest_inputs_bytes: int = 0
    target: str | None = None
    # What the caller's own copy of the starting weights takes on the device.
    starting_model_bytes: int = 0
    largest_scored_piece: int | None = None
    # In place of the longest solve of the example.
    planned_steps: int = 0
    # The candidate that won last, as JSON, and the `RunPlan.recipe`s of the run that this resumes.
    winner: Mapping[str, Any] | None = None
    recipes: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class RunPlan:
    update: Update
    plan: Plan
    updates_per_call: int
    # The loss alone, for timing; None for a GPU that is not here.
    forward: Executable | None
    evaluators: dict[str, Evaluator]
    compile_s: float
    # Whether a call overwrites its state.
    donates: bool
    # The longest solve that it was sized for.
    planned_steps: int
    # The largest inputs of any shape that it was sized for, on one device or core.
    inputs_bytes: int

    @property
    def footprints(self) -> list[Footprint]:
        """Of all that it runs, for all cores together."""
        scoring = [evaluator.executable for evaluator in self.evaluators.values()]
        present = filter(None, [self.plan.executable, self.forward, *scoring])
        return [each.footprint.times(self.update.devices.cores) for each in present]

    @property
    def has_effects(self) -> bool:
        """Whether a call can be seen from outside, and so is made only to train."""
        return self.plan.executable.has_effects

    @property
    def recipe(self) -> dict[str, Any]:
        """Enough to compile the very same program again."""
        adjoint, splits = self.plan.candidate.to_json(), self.update.splits
        return {"adjoint": adjoint, "splits": splits, "planned_steps": self.planned_steps}

    def with_note(self, note: str) -> "RunPlan":
        plan = dataclasses.replace(self.plan, notes=(*self.plan.notes, note))
        return dataclasses.replace(self, plan=plan)

    @functools.cached_property
    def cost(self) -> Callable[[int, int], tuple[int | None, float | None]]:
        """From attempted and accepted steps: field evaluations, and recomputed steps for each."""
        return functools.cache(self._cost)

    def _cost(self, attempts: int, accepted: int) -> tuple[int | None, float | None]:
        candidate, solves = self.plan.candidate, self.plan.solves
        solve = dataclasses.replace(solves[0], attempts=attempts, accepted=accepted)
        # With several solves, the counts do not say which took how many steps.
        is_alone = len(solves) == 1 and solve.repeats == 1
        count = candidate.field_evaluations(solve, attempts, accepted) if is_alone else None
        return count and count * self.update.splits, candidate.recomputation([solve])

    def record(self) -> PlanRecord:
        devices = self.update.devices
        return PlanRecord(
            **self.plan.to_json(),
            splits=self.update.splits,
            updates_per_call=self.updates_per_call,
            devices=devices.count // devices.cores,
            cores=devices.cores,
            matmul_precision=jax.config.jax_default_matmul_precision,  # pyright: ignore[reportAttributeAccessIssue]
            state_axis=devices.partition and devices.partition.axis,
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


def _has_own_memory(setup: TrainingSetup, request: Request) -> bool:
    return setup.devices.has_own_memory or request.target is not None


def _donates(setup: TrainingSetup, state: TrainState, inputs: Inputs, request: Request) -> bool:
    """On a CPU, the host's copy that makes up for an overwritten state would cost what it saves.

    A call of several updates may have to be made again from its first, so it keeps its state.
    """
    is_large = device_bytes(state._replace(frozen=[])) >= _LEAST_DONATED_BYTES
    return _has_own_memory(setup, request) and is_large and inputs.rows == 1


def _model_bytes(state: TrainState) -> int:
    return device_bytes((state.parameters, state.model_state))


def _inputs_bytes(inputs: Inputs, request: Request) -> int:
    return max(device_bytes(inputs), request.largest_inputs_bytes)


def _host_bytes(state: TrainState, inputs_bytes: int, donates: bool) -> int:
    """Return what a GPU's host keeps: the best model, the backup, batches and a snapshot."""
    snapshot_bytes = device_bytes(state) + _model_bytes(state)
    kept_bytes = _model_bytes(state) + donates * device_bytes(state)
    return kept_bytes + WAITING_BATCHES * inputs_bytes + 3 * snapshot_bytes


def _held_bytes(
    setup: TrainingSetup, state: TrainState, inputs: Inputs, request: Request
) -> dict[str, int]:
    """All that training keeps on a device between calls."""
    held = {
        "parameters": device_bytes(state.parameters),
        "model state": device_bytes(state.model_state),
        "frozen arrays": device_bytes(state.frozen),
        "optimiser_state": device_bytes(state.optimiser_state),
        "averaged weights": device_bytes(state.averages),
        "batch": device_bytes(inputs.batches),
        "control": device_bytes(inputs.control),
    }
    if _has_own_memory(setup, request):
        return held | {"starting model": request.starting_model_bytes}
    return held | {
        "prefetched batches": WAITING_BATCHES * _inputs_bytes(inputs, request),
        # The best model so far, and the copies that are made while a snapshot is written.
        "snapshot buffers": _model_bytes(state) + 2 * device_bytes(state),
    }


def plan_run(
    setup: TrainingSetup,
    state: TrainState,
    inputs: Inputs,
    request: Request,
    earlier: RunPlan | None = None,
) -> RunPlan:
    """Raises the `BudgetError` with the largest need. What still suits is taken from `earlier`."""
    if (cores := setup.devices.cores) == 1:
        return _plan_device(setup, state, inputs, request, earlier)
    share = dataclasses.replace(request, budget_bytes=request.budget_bytes // cores)
    try:
        found = _plan_device(setup, state, inputs, share, earlier)
    except BudgetError as error:
        advice = f"That is for each of {cores} cores, and cores=1 gives one the whole budget."
        raise BudgetError(f"{error} {advice}", cores * error.minimum_bytes) from None
    sizes = ("budget_bytes", "predicted_bytes", "margin_bytes")
    sums: dict[str, Any] = {name: cores * getattr(found.plan, name) for name in sizes}
    sums["parts"] = {name: cores * size for name, size in found.plan.parts.items()}
    found = dataclasses.replace(found, plan=dataclasses.replace(found.plan, **sums))
    return found.with_note(
        f"{cores} cores share each batch. The parts are their sum, and the arrays are one core's."
    )


def _plan_device(
    setup: TrainingSetup,
    state: TrainState,
    inputs: Inputs,
    request: Request,
    earlier: RunPlan | None,
) -> RunPlan:
    is_alike = earlier and earlier.update.max_steps == request.max_steps
    known = earlier.evaluators if earlier and is_alike else {}
    refusals, found, early = [], None, {}

    def prepare(splits: int, options: CompileOptions) -> None:
        with contextlib.suppress(BudgetError):
            early[splits, options] = _evaluators(
                setup, state, inputs, request, splits, options, known
            )

    try:
        found = _plan_update(setup, state, inputs, request, prepare)
    except BudgetError as error:
        refusals.append(error)
    if found and _is_bound_by_dispatch(found, state, inputs, request):
        same = AllowedStrategies.exactly(found.plan.candidate)
        shared = dataclasses.replace(request, allowed=same, splits=found.update.splits)
        many = inputs.repeated(setup.devices, UPDATES_PER_CALL)
        with contextlib.suppress(BudgetError):
            faster = _plan_update(setup, state, many, shared)
            found = dataclasses.replace(faster, compile_s=found.compile_s + faster.compile_s)
            inputs = many

    form = (found.update.splits, found.plan.candidate.options) if found else (1, PLAIN)
    evaluators, started = {}, time.perf_counter()
    try:
        evaluators = _evaluators(setup, state, inputs, request, *form, early.get(form, known))
    except BudgetError as error:
        refusals.append(error)
    if refusals or found is None:
        raise max(refusals, key=lambda error: error.minimum_bytes)
    compile_s = found.compile_s + time.perf_counter() - started
    return dataclasses.replace(found, evaluators=evaluators, compile_s=compile_s)


def _evaluators(
    setup: TrainingSetup,
    state: TrainState,
    inputs: Inputs,
    request: Request,
    splits: int,
    options: CompileOptions,
    known: Mapping[str, Evaluator],
) -> dict[str, Evaluator]:
    held = _held_bytes(setup, state, inputs, request)
    if _has_own_memory(setup, request):
        # At the end the best model comes back from the host, beside the last.
        held["best model"] = _model_bytes(state) * ("validation" in setup.evaluations)
    # Pieces no larger than a training batch seldom add to the peak.
    piece = math.ceil((inputs.samples_per_device(setup.devices) or 1) / splits)
    piece = min(piece, request.largest_scored_piece or piece)
    update = dataclasses.replace(setup.update, max_steps=request.max_steps)
    # XLA cannot capture every operation, and scoring is not tried before the first validation.
    options &= ~CompileOptions.COMMAND_BUFFERS
    evaluators, refusals = {}, []
    for name, evaluation in setup.evaluations.items():
        try:
            reused = known.get(name) and known[name].reuse_if_fits(
                held=held, budget_bytes=request.budget_bytes
            )
            twins = (other.on_data_of(evaluation, piece) for other in evaluators.values())
            reused = reused or next(filter(None, twins), None)
            evaluators[name] = reused or Evaluator.compile(
                evaluation,
                update,
                state,
                held,
                piece,
                request.budget_bytes,
                request.target,
                options,
            )
        except BudgetError as error:
            cause = f"Scoring the {name} data does not fit, even one sample at a time."
            refusals.append(BudgetError(f"{cause} {error}", error.minimum_bytes))
    if refusals:
        raise max(refusals, key=lambda error: error.minimum_bytes)
    return evaluators


def _is_bound_by_dispatch(
    found: RunPlan, state: TrainState, inputs: Inputs, request: Request
) -> bool:
    is_long = (request.steps or 0) >= _LONG_RUN_STEPS
    if (
        not (request.may_share_calls and is_long)
        or request.target
        or found.donates
        or found.has_effects
        or found.update.devices.hosts > 1
    ):
        return False
    with may_run_out():
        return min(seconds(found.plan.step, state, inputs) for _ in range(5)) < DISPATCH_BOUND_S
    return False


def _split_counts(samples: int, wanted: int | None) -> list[int]:
    counts = [n for n in range(1, samples + 1) if samples % n == 0]
    if wanted is not None and wanted not in counts:
        raise ValueError(
            f"splits={wanted} must divide the batch, and all arrays in a batch must "
            f"start with the sample axis. It can be one of {counts}."
        )
    return counts if wanted is None else [wanted]


def update_program(
    setup: TrainingSetup,
    update: Update,
    state: TrainState,
    inputs: Inputs,
    request: Request,
    *,
    runnable: bool = True,
) -> Program:
    def thinned(share: float) -> tuple[TrainState, Inputs]:
        count = update.splits * math.ceil(share * (inputs.samples or 1) / update.splits)
        batches = jax.tree.map(lambda x: x[:, :count], inputs.batches)
        return state, dataclasses.replace(inputs, batches=batches)

    return Program(
        update.train,
        (state, inputs),
        donate=[0] if _donates(setup, state, inputs, request) else [],
        keep=state.frozen,
        held=_held_bytes(setup, state, inputs, request),
        target=request.target,
        runnable=runnable,
        defined_by=update.loss,
        thinned=thinned if inputs.samples else None,
    )


def _plan_update(
    setup: TrainingSetup,
    state: TrainState,
    inputs: Inputs,
    request: Request,
    prepare: Callable[[int, CompileOptions], None] | None = None,
) -> RunPlan:
    """The update with the fewest splits of the loss that fit.

    `prepare` may get the likely splits and compile options while the update compiles.
    """
    samples = inputs.samples or 1
    counts, held = (
        _split_counts(samples, request.splits),
        _held_bytes(setup, state, inputs, request),
    )
    donates = _donates(setup, state, inputs, request)
    forwards: dict[tuple[int, str], Executable | None] = {}

    def forward_of(update: Update, candidate: Candidate) -> Executable | None:
        if (key := (update.splits, repr(candidate))) not in forwards and not request.target:
            program = Program(update.forward, (state, inputs), held=held)
            with only_informative():
                traced = program.trace(adjoint=candidate.adjoint())
                if not effects.has_effects(traced.jaxpr):
                    forwards[key] = program.compile(traced, candidate.options)
        found = forwards.get(key)
        return found if found and found.footprint.needed_bytes <= request.budget_bytes else None

    def meanwhile(update: Update, candidate: Candidate) -> None:
        if prepare:
            prepare(update.splits, candidate.options)
        forward_of(update, candidate)

    best, refusals, started = None, [], time.perf_counter()
    while counts:
        update = dataclasses.replace(setup.update, splits=counts[0], max_steps=request.max_steps)
        program = update_program(setup, update, state, inputs, request)
        try:
            settings: dict[str, Any] = {"calls": request.steps, "progress": setup.shows_progress}
            settings["meanwhile"] = functools.partial(meanwhile, update)
            best = update, plan_program(program, request.allowed, request.budget_bytes, **settings)
            break
        except BudgetError as error:
            refusals.append(error)
            shrink = max(2.0, error.minimum_bytes / request.budget_bytes)
        counts = [n for n in counts[1:] if n >= shrink * counts[0] or n == samples]
    if best is None:
        raise min(refusals, key=lambda error: error.minimum_bytes)
    update, plan = best

    forward, notes = forward_of(update, plan.candidate), list(plan.notes)
    if update.splits > 1:
        whole = forward_of(dataclasses.replace(update, splits=1), plan.candidate)
        losses = []
        with only_informative():
            losses = [float(loss(state, inputs)) for loss in (whole, forward) if loss]
        notes.append(
            _split_note(
                update.splits, samples // update.splits, plan, losses, update.devices.shares
            )
        )
    if state.model_state and update.splits > 1:
        notes.append(
            "Warning: the model has state, and each part of the batch sees only its own samples. "
            "The parts update the state in turn."
        )
    inputs_bytes = _inputs_bytes(inputs, request)
    host_bytes = _host_bytes(state, inputs_bytes, donates) if _has_own_memory(setup, request) else 0
    plan = dataclasses.replace(plan, notes=tuple(notes), host_bytes=host_bytes)
    compile_s, planned_steps = (
        time.perf_counter() - started,
        request.planned_steps or plan.solver_steps or 0,
    )
    return RunPlan(
        update, plan, inputs.rows, forward, {}, compile_s, donates, planned_steps, inputs_bytes
    )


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
