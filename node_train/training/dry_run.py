"""Plans a run as `nt.fit` would, and trains nothing."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable

import jax
import optax
from jaxtyping import PyTree

from ..backend.gpu.targets import compiling_for
from ..planning.batch_size import most_samples_within, with_samples
from ..planning.budget import Budget
from ..planning.program import Program
from ..planning.timing import seconds
from ..waiting import waiting
from .backup import device_copy
from .batches import Batches, Inputs, host_batches
from .coming_batches import ComingBatches, Seen, coming_batches, naming_batch
from .devices import Devices
from .evaluation import Evaluation
from .options import FitOptions
from .replanning import after_planning, first_request, for_new_shape, plan_shape
from .run_plan import Request, RunPlan
from .run_planner import RunPrograms, plan_run
from .setup import TrainingSetup
from .state import TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class DryRun:
    state: TrainState
    inputs: Inputs
    setup: TrainingSetup
    request: Request
    # `inputs` hold the first of these.
    coming: ComingBatches

    def _waiting(self, doing: str) -> contextlib.AbstractContextManager:
        return waiting(doing, is_shown=self.setup.shows_progress)

    def largest_batch(self, *, split: bool) -> int:
        """Return the most samples for which an update fits, without gradient accumulation."""
        setup, state, request = self.setup, self.state, self.request

        def program_of(samples: int) -> Program:
            batches = with_samples(self.inputs.batches, samples, axis=1)
            inputs = dataclasses.replace(self.inputs, batches=batches)
            return RunPrograms(setup, state, inputs, request).program(1, runnable=False)

        with compiling_for(request.target), self._waiting("finding the largest batch"):
            samples = self.inputs.samples or 1
            return most_samples_within(
                program_of, samples, request.allowed, request.budget_bytes, split
            )

    @functools.cached_property
    def run_plan(self) -> RunPlan:
        with compiling_for(self.request.target), self._waiting("tracing and compiling"):
            setup, (largest, *others) = self.setup, self.coming.largest
            with naming_batch(*largest, done=0):
                found = plan_run(setup, self.state, self.inputs, self.request)
            request = after_planning(self.request, self.inputs.signature, found)
            for step, batch in others:
                inputs = Inputs.of(setup.devices, [batch], 0, found.updates_per_call)
                with naming_batch(step, batch, done=0):
                    plan_shape(
                        setup, self.state, inputs, for_new_shape(request, found, inputs), found
                    )
        return found.with_note(self.coming.note) if self.coming.note else found

    def step_s(self) -> float:
        rows = self.run_plan.updates_per_call
        inputs = self.inputs.repeated(self.run_plan.update.devices, rows)
        states = (
            device_copy(self.state) if self.run_plan.donates else self.state for _ in range(7)
        )
        times = [seconds(self.run_plan.plan.step, state, inputs) for state in states]
        return statistics.median(times[2:]) / rows


def dry_run(
    model: PyTree,
    loss: Callable,
    optimizer: optax.GradientTransformation,
    batches: Batches,
    *,
    steps: int | None,
    last_step: int,
    budget: Budget,
    options: FitOptions,
    target: str | None = None,
    trainable: PyTree = None,
    **evaluations: Evaluation | None,
) -> DryRun:
    """Return the dry run of a run that ends at `last_step`, and is tuned as for `steps` updates."""
    first = next(host_batches(batches, 0), None)
    if target and options.state_axis and (options.devices or 1) > 1:
        raise ValueError("A plan for a target is for one GPU, so drop state_axis or target.")
    devices = Devices(None if target else options.devices, options.state_axis)
    shares = (options.devices or 1) if target else 1

    def own(batch: PyTree) -> PyTree:
        # Every device runs the same program on its share of the samples.
        return jax.tree.map(lambda x: x[: -(-len(x) // shares)], batch) if shares > 1 else batch

    setup = TrainingSetup.of(
        model,
        loss,
        optimizer,
        own(first),
        trainable=trainable,
        devices=devices,
        options=options,
        **evaluations,
    )
    state = devices.replicate(setup.initial_state(model))
    coming = coming_batches(batches, first, 0, last_step, spans_hosts=devices.hosts > 1)
    coming = coming._replace(largest=[Seen(step, own(batch)) for step, batch in coming.largest])
    inputs = Inputs.of(devices, [coming.largest[0].batch], 0, options.updates_per_call or 1)
    request = first_request(setup, model, state, inputs, budget, steps, target)
    return DryRun(state, inputs, setup, request, coming)
