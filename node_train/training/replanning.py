"""Decides what a run plans for: at its start, on a resume, and when its solves change."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from ..backend.compile_options import PLAIN
from ..planning import BudgetError
from ..planning.budget import Budget
from ..planning.device import Device, device_bytes
from ..planning.growth import has_grown, recomputes_more
from ..runs.migrations import ANY_SHAPE
from ..strategies.allowed import AllowedStrategies
from .batches import Inputs
from .run_memory import WAITING_BATCHES
from .run_plan import Request, RunPlan
from .run_planner import plan_run
from .setup import TrainingSetup
from .state import TrainState

_NEAR_MAX_STEPS = 0.8
_MAX_STEPS_FACTOR = 4


class PlanSettings(NamedTuple):
    """Holds the user's settings that shape a plan, apart from the budget."""

    strategy: Any
    checkpoints: int | None
    splits: int | None
    updates_per_call: int | None
    devices: int
    state_axis: int | None

    @classmethod
    def of(cls, setup: TrainingSetup) -> "PlanSettings":
        options, devices, strategy = setup.options, setup.devices, setup.options.strategy
        if not isinstance(strategy, str):
            strategy = AllowedStrategies.of(strategy).groups[0][0].to_json()
        chosen = options.checkpoints, options.fixed_splits, options.updates_per_call
        return cls(strategy, *chosen, devices.count, devices.partition and devices.partition.axis)


def first_request(
    setup: TrainingSetup,
    model: PyTree,
    state: TrainState,
    inputs: Inputs,
    budget: Budget,
    steps: int | None,
    target: str | None = None,
) -> Request:
    options = setup.options
    device = Device(jax.tree.leaves((state, inputs)), target)
    given = setup.update.layout.state(model)
    on_device = [x for x in (*given.parameters, *given.model_state) if isinstance(x, jax.Array)]
    return Request(
        budget_bytes=device.budget_bytes(budget),
        allowed=AllowedStrategies.of(options.strategy, options.checkpoints),
        splits=1 if options.splits is None else options.fixed_splits,
        steps=steps,
        may_share_calls=options.updates_per_call is None,
        target=target,
        starting_model_bytes=device_bytes(on_device),
    )


def resumed(request: Request, setup: TrainingSetup, stored: Mapping[str, Any]) -> Request:
    """Return the request for a resumed run, which repeats its plans if no setting changed."""
    # Only the same program gives the same bits.
    request = dataclasses.replace(request, max_steps=stored["max_steps"])
    # "auto" and shares come out a little different each time.
    is_same_budget = abs(stored["budget_bytes"] / request.budget_bytes - 1) < 0.2
    if not is_same_budget or PlanSettings(*stored["settings"]) != PlanSettings.of(setup):
        return request
    return dataclasses.replace(request, winner=stored["adjoint"], recipes=stored["shapes"])


def plan_shape(
    setup: TrainingSetup,
    state: TrainState,
    inputs: Inputs,
    request: Request,
    earlier: RunPlan | None = None,
) -> RunPlan:
    """Return the plan for the first of a request's `attempts` that fits."""
    *others, last = attempts(request, inputs.signature, inputs.samples or 1)
    for attempt in others:
        with contextlib.suppress(BudgetError):
            return plan_run(setup, state, inputs, attempt, earlier)
    return plan_run(setup, state, inputs, last, earlier)


def attempts(request: Request, signature: str, samples: int) -> list[Request]:
    """Return the requests to try, in order.

    After a run's first plan none is timed or depends on the steps left, so that a resumed run
    chooses alike.
    """
    if not request.winner:
        return [request]
    allowed, splits = request.allowed, None if samples % (request.splits or 1) else request.splits
    again = dataclasses.replace(request, steps=None, splits=splits, may_share_calls=False)
    found = [dataclasses.replace(again, allowed=allowed.narrowed(request.winner))]
    if allowed.is_timed:
        # Another strategy may need less.
        found.append(dataclasses.replace(again, steps=1))
    recipe = request.recipes.get(signature) or request.recipes.get(ANY_SHAPE)
    # A run may have been stored with a loss that was cut although nobody asked for that.
    suits = recipe and splits in (None, recipe["splits"]) and samples % recipe["splits"] == 0
    if recipe and suits and (candidate := allowed.restore(recipe["adjoint"])):
        same = {name: recipe[name] for name in ("splits", "planned_steps")}
        found.insert(
            0, dataclasses.replace(again, allowed=AllowedStrategies.exactly(candidate), **same)
        )
    return found


def after_planning(request: Request, signature: str, found: RunPlan) -> Request:
    recipes = {k: v for k, v in request.recipes.items() if k not in (signature, ANY_SHAPE)}
    return dataclasses.replace(request, winner=found.recipe["adjoint"], recipes=recipes)


def for_new_shape(request: Request, current: RunPlan, inputs: Inputs) -> Request:
    """Return the request for a new shape of batch, with room for the largest so far."""
    # A batch of any shape may be waiting while one of another is trained on.
    largest_bytes = max(request.largest_inputs_bytes, device_bytes(inputs), current.inputs_bytes)
    return dataclasses.replace(request, largest_inputs_bytes=largest_bytes)


def still_fits(found: RunPlan, request: Request) -> bool:
    """Return whether a plan has room for the larger batches that may now be waiting."""
    devices = found.update.devices
    waiting = 0 if devices.is_accelerator else devices.cores * WAITING_BATCHES
    extra_bytes = waiting * (request.largest_inputs_bytes - found.inputs_bytes)
    return max(x.needed_bytes for x in found.footprints) + extra_bytes <= request.budget_bytes


def without_options(request: Request, current: RunPlan) -> Request:
    winner = current.plan.candidate.with_(options=PLAIN).to_json()
    return dataclasses.replace(request, winner=winner, recipes={})


def after_running_out(request: Request, current: RunPlan) -> Request:
    budget_bytes = min(current.footprints[0].retry_budget_bytes, request.budget_bytes)
    return dataclasses.replace(request, budget_bytes=budget_bytes, recipes={})


def with_more_steps(request: Request, max_steps: int, ceiling: int | None) -> Request | None:
    wanted = min(_MAX_STEPS_FACTOR * max_steps, ceiling or 0)
    return (
        dataclasses.replace(request, max_steps=wanted, recipes={}) if wanted > max_steps else None
    )


def is_near_max_steps(current: RunPlan, attempted: int) -> bool:
    is_near = attempted > _NEAR_MAX_STEPS * (current.plan.max_steps or math.inf)
    return is_near and any(solve.adaptive for solve in current.plan.solves)


def has_outgrown(request: Request, current: RunPlan, attempted: int, accepted: int) -> bool:
    if not (request.allowed.is_resized and has_grown(current.planned_steps, attempted)):
        return False
    return recomputes_more(current.plan, current.cost(attempted, accepted)[1])
