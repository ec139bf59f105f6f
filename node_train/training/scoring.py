"""Scores a model outside any run, in the pieces and the budget that a run would."""

import contextlib

import equinox as eqx
import jax
import optax
from jaxtyping import PyTree

from ..backend.compile_options import PLAIN, CompileOptions
from ..planning.budget import Budget
from ..planning.device import Device, device_bytes
from .devices import Devices
from .evaluation import Evaluation, Evaluator
from .state import ModelLayout, Role
from .update import Update


def score(
    model: PyTree, evaluation: Evaluation, budget: Budget, most_samples: int, seed: int
) -> dict[str, float]:
    """Return the scores of `model`, with up to `most_samples` on the device at a time."""
    roles = [
        Role.FROZEN if eqx.is_inexact_array(x) else Role.CONSTANT for x in jax.tree.leaves(model)
    ]
    layout, devices = ModelLayout.of(model, roles), Devices(None)
    state = devices.replicate(layout.state(model))
    # Scoring takes from an update only its layout, its devices and its seed.
    nothing = optax.with_extra_args_support(optax.identity())
    update = Update(evaluation.measure, nothing, layout, None, (), devices, seed, False, None)
    device = Device(jax.tree.leaves(state))
    budget_bytes = device.budget_bytes(budget)
    options = PLAIN if devices.is_accelerator else CompileOptions.CHANNELS_LAST
    held = {"parameters": device_bytes(state)}
    evaluator = Evaluator.compile(
        evaluation, update, state, held, most_samples, budget_bytes, None, options
    )
    with contextlib.closing(device.memory(budget_bytes)) as memory:
        memory.expect(evaluator.executable.footprint)
        return evaluator.score(state, memory)
