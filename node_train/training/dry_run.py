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
from .devices import Devices
from .evaluation import Evaluation
from .options import FitOptions
from .replanning import first_request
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
            return plan_run(self.setup, self.state, self.inputs, self.request)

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
    budget: Budget,
    options: FitOptions,
    target: str | None = None,
    trainable: PyTree = None,
    **evaluations: Evaluation | None,
) -> DryRun:
    first = next(host_batches(batches, 0), None)
    if target and options.state_axis and (options.devices or 1) > 1:
        raise ValueError("A plan for a target is for one GPU, so drop state_axis or target.")
    devices = Devices(None if target else options.devices, options.state_axis)
    if target and options.devices:
        # Every device runs the same program on its share of the samples.
        first = jax.tree.map(lambda x: x[: -(-len(x) // (options.devices or 1))], first)
    setup = TrainingSetup.of(
        model,
        loss,
        optimizer,
        first,
        trainable=trainable,
        devices=devices,
        options=options,
        **evaluations,
    )
    state = devices.replicate(setup.initial_state(model))
    inputs = Inputs.of(devices, [first], 0, options.updates_per_call or 1)
    request = first_request(setup, model, state, inputs, budget, steps, target)
    return DryRun(state, inputs, setup, request)
