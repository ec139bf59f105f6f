"""Plans a training step as `nt.fit` would, and trains nothing."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from ..planning import Plan
from ..planning.budget import Budget
from ..planning.planner import pinned
from ..planning.program import Program
from .arrangement import Request, arrange
from .devices import Devices
from .engine import seconds
from .feed import Batches, host_batches
from .fit import initial_state, make_update
from .loop import call_inputs
from .options import FitOptions
from .progress import trained


@dataclasses.dataclass(frozen=True, eq=False)
class DryRun:
    plan: Plan
    splits: int
    arguments: tuple

    def to_json(self) -> dict[str, Any]:
        return self.plan.to_json() | {"splits": self.splits}

    def step_s(self) -> float:
        times = [seconds(self.plan.step, *self.arguments) for _ in range(7)]
        return statistics.median(times[2:])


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
) -> DryRun:
    first = next(host_batches(batches, 0), None)
    devices = Devices(None if target else options.devices)
    if target and options.devices:
        # Every device runs the same program on its share of the samples.
        first = jax.tree.map(lambda x: x[: -(-len(x) // (options.devices or 1))], first)
    update = make_update(model, loss, optimizer, first, devices, options.seed)
    state = devices.replicate((trained(model), jax.tree.leaves(initial_state(model, optimizer))))
    inputs = call_inputs(devices, [first], 0, options.updates_per_call or 1)
    budget_bytes = Program(update.train, (*state, *inputs), target=target).budget_bytes(budget)
    strategy = pinned(options.strategy, options.checkpoints)
    request = Request(budget_bytes, strategy, options.splits, steps=steps, target=target)
    found = arrange(update, state, inputs, request, options.progress)
    return DryRun(found.plan, found.update.splits, (*state, *inputs))
