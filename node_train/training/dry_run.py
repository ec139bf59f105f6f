"""Plans a run as `nt.fit` would, and trains nothing."""

import dataclasses
import statistics
from collections.abc import Callable

import jax
import optax
from jaxtyping import PyTree

from ..backend.gpu_targets import compiling_for
from ..planning.budget import Budget
from ..planning.timing import seconds
from .backup import copied
from .batches import Batches, Inputs, host_batches
from .devices import Devices
from .evaluation import Evaluation
from .options import FitOptions
from .replanning import first_request
from .run_plan import RunPlan, plan_run
from .setup import TrainingSetup
from .state import TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class DryRun:
    run_plan: RunPlan
    state: TrainState
    inputs: Inputs
    warnings: list[str]

    def step_s(self) -> float:
        rows = self.run_plan.updates_per_call
        inputs = self.inputs.repeated(self.run_plan.update.devices, rows)
        states = (copied(self.state) if self.run_plan.donates else self.state for _ in range(7))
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
    with compiling_for(target):
        return DryRun(plan_run(setup, state, inputs, request), state, inputs, setup.warnings)
