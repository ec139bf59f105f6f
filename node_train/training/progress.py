"""Everything that a run must remember to continue exactly, and its way to and from a snapshot."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from . import snapshots, structure
from .update import Update


@dataclasses.dataclass(frozen=True)
class Progress:
    """Random keys and the position in the data follow from the seed and `step`."""

    parameters: list[Any]
    optimiser_state: list[Any]
    best_parameters: list[Any] | None = None
    step: int = 0
    skipped: int = 0
    failures_in_a_row: int = 0
    best_loss: float = math.inf
    best_step: int = 0
    validations_since_best: int = 0

    @property
    def state(self) -> tuple[list[Any], list[Any]]:
        return self.parameters, self.optimiser_state

    def counters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[3:]}


def trained(model: PyTree) -> list[Any]:
    return jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))


def restore(
    run_dir: Path, model: PyTree, optimiser_state: PyTree, seed: int, warn: Callable[[str], None]
) -> tuple[Progress, dict[str, Any]] | None:
    """The latest sound snapshot, and how it was being run."""
    found = snapshots.latest_snapshot(run_dir, warn)
    if found is None:
        return None
    tensors, facts = found
    best = model if facts["best_step"] else None
    stored = snapshots.fill({"model": model, "optimizer": optimiser_state, "best": best}, tensors)
    changes = list(structure.differences(facts["structure"], structure.describe(model)))
    snapshots.require_same([*changes, *structure.differences(facts["seed"], seed, "seed")])
    progress = Progress(trained(stored["model"]), jax.tree.leaves(stored["optimizer"]))
    counters = {name: facts[name] for name in progress.counters()}
    best_parameters = trained(stored["best"]) if facts["best_step"] else None
    return dataclasses.replace(progress, best_parameters=best_parameters, **counters), facts[
        "execution"
    ]


def save(
    run_dir: Path, progress: Progress, update: Update, execution: dict[str, Any], keep: int
) -> None:
    """Write a snapshot, and the model that `nt.load` returns."""
    parameters, optimiser_state = update.devices.local_copy(progress.state)
    model = update.model(parameters)
    best = update.model(progress.best_parameters) if progress.best_parameters else None
    tree = {
        "model": model,
        "optimizer": update.state_structure.unflatten(optimiser_state),
        "best": best,
    }
    facts = {"seed": update.seed, "structure": structure.describe(model), "execution": execution}
    snapshots.write_snapshot(run_dir, tree, progress.counters() | facts, keep)
    snapshots.write_model(
        run_dir, model if best is None else best, progress.best_step or progress.step
    )
