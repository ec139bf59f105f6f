"""Takes a run's progress to a snapshot and back, and notices what has changed in between."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from ..backend.jaxprs import fingerprint
from ..runs import changes, migrations, snapshots, structure
from ..runs.recorder import Recorder
from ..runs.snapshots import Stored
from .batches import Batches, to_numpy
from .optimiser import is_rate
from .setup import TrainingSetup
from .state import Counters, Progress, TrainState
from .update import Update

# Where a snapshot's metadata holds `checksums`, and the runner's plans.
CHECKSUMS, PLANS = "ingredients", "execution"


def checksums(
    setup: TrainingSetup, state: TrainState, batches: Batches, first: PyTree
) -> dict[str, Any]:
    """Return checksums of what a snapshot does not hold, such as the data.

    `first` is the batch of step 1, if it is at hand.
    """
    data = {f"the {name} data": evaluation.data for name, evaluation in setup.evaluations.items()}
    if type(batches) in (list, tuple):
        data["the batches"] = [to_numpy(batch) for batch in batches]  # pyright: ignore
    elif callable(batches):
        data["the batches"] = to_numpy(batches(1)) if first is None else first
    files = (setup.options.config or {}).get(changes.FILE_CHECKSUMS, {})
    update = setup.update
    params = update.layout.trained(state.parameters)

    def change(params: PyTree, optimiser_state: list) -> PyTree:
        whole = update.optimiser_structure.unflatten(optimiser_state)
        extras = {
            "value": 0.0,
            "grad": params,
            "value_fn": lambda p: optax.tree.norm(p).astype(float),
        }
        return update.optimizer.update(params, whole, params, **extras)

    traced = jax.make_jaxpr(change)(params, state.optimiser_state)
    optimiser = [fingerprint(traced), changes.describe_data(_numbers(traced.consts))]
    whole = update.optimiser_structure.unflatten(state.optimiser_state)
    return {
        "data": {name: changes.describe_data(x) for name, x in data.items()} | dict(files),
        # One with a `Rate` is built from a config, which says more.
        "optimizer": None
        if any(map(is_rate, jax.tree.leaves(whole, is_leaf=is_rate)))
        else optimiser,
        "libraries": [jax.__version__, optax.__version__],
        "trained": [structure.tensor_name(path) for path, _ in jax.tree.leaves_with_path(params)],
    }


def _numbers(arrays: list) -> list:
    return [x for x in arrays if not jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)]


def snapshot_tree(update: Update, state: TrainState, best: TrainState | None) -> dict[str, PyTree]:
    optimiser_state = update.optimiser_structure.unflatten(state.optimiser_state)
    return {
        "model": update.layout.model(state),
        "optimizer": jax.tree.map(
            lambda x: None if is_rate(x) else x, optimiser_state, is_leaf=is_rate
        ),
        "average": update.layout.trained(state.averages) if state.averages else None,
        "best": best and update.layout.model(best),
    }


def save(
    recorder: Recorder, update: Update, progress: Progress, metadata: Mapping[str, Any]
) -> None:
    """Write a snapshot, and the model that `nt.load` returns."""
    state, counters = update.devices.local_copy(progress.state), progress.counters
    tree = snapshot_tree(update, state, progress.best)
    own = {"seed": update.seed, **snapshots.description(tree["model"])}
    recorder.save_snapshot(tree, {**own, **metadata, **dataclasses.asdict(counters)})
    # The model is the smaller file, and may fit where the snapshot did not.
    model = update.layout.model(progress.best or state.to_score(), update.max_steps)
    recorder.save_model(model, counters.best_step or counters.step, counters.step)


def restore(
    recorder: Recorder, setup: TrainingSetup, stored: Stored, fresh: TrainState, new: dict[str, Any]
) -> Progress:
    """Return the stored progress on the host, and log or refuse what has changed since.

    `new` are the checksums of the run as it is now.
    """
    if PLANS not in stored.metadata:
        snapshots.require_same(["it was fitted with task.method=least_squares"])
    old, config = stored.metadata[CHECKSUMS], setup.options.config
    has_configs = stored.config is not None and config is not None
    settings = changes.of_config(stored.config or {}, config or {}) if has_configs else []
    data = changes.of_data(old.get("data", {}), new["data"])
    data_note = f"The data changed ({', '.join(data)})."
    try:
        progress = _filled(setup.update, stored, fresh)
    except snapshots.MismatchError as error:
        if data:
            raise ValueError(f"{data_note} {error}") from None
        if has_configs and not old and all(s.startswith("steps ") for s in settings):
            raise ValueError(f"No key differs, so most likely the data changed. {error}") from None
        raise
    if not (has_configs and any(not s.startswith("steps ") for s in settings)):
        settings += changes.of_checksums(old, new)
    if settings:
        recorder.event(stored.step, "changed", f"Resumed with changes: {'; '.join(settings)}.")
    if data:
        recorder.warn(stored.step, f"{data_note} Training goes on with the new data.")
        progress = progress.counted(validations_since_best=0)
    validation = "the validation data"
    if old and stored.step and validation in new["data"].keys() - old["data"].keys():
        # Without validation the latest model was the result, so it is the one to beat.
        best = progress.best or progress.state.to_score()
        best_step = progress.counters.best_step or stored.step
        progress = dataclasses.replace(progress, best=best).counted(best_step=best_step)
    return progress


def _filled(update: Update, stored: Stored, fresh: TrainState) -> Progress:
    metadata = stored.metadata
    tensors = stored.tensors
    fresh = fresh.averaging(any(name.startswith("average") for name in tensors))
    like = snapshot_tree(update, fresh, fresh if metadata["best_step"] else None)
    if fresh.model_state or fresh.frozen:
        names = {structure.tensor_name(path) for path, _ in jax.tree.leaves_with_path(like)}
        tensors = migrations.snapshot_tensors(tensors, metadata, names)
    # The device may have no room for them until the fresh state has gone.
    tree = snapshots.fill(like, tensors, np.asarray)
    differences = [
        *structure.differences(metadata["structure"], structure.describe(like["model"])),
        *structure.differences(metadata["seed"], update.seed, "seed"),
    ]
    snapshots.require_same(differences)
    fields = dataclasses.fields(Counters)
    counters = Counters(**{f.name: metadata.get(f.name, f.default) for f in fields})
    best = update.layout.state(tree["best"]) if metadata["best_step"] else None
    stored_state, fresh_state = (
        tree["optimizer"],
        update.optimiser_structure.unflatten(fresh.optimiser_state),
    )
    optimiser_state = jax.tree.map(
        lambda new, old: new if is_rate(new) else old, fresh_state, stored_state, is_leaf=is_rate
    )
    state = update.layout.state(tree["model"], optimiser_state)
    state = state._replace(averages=jax.tree.leaves(tree["average"]))
    return Progress(state.averaging(update.ema is not None), best, counters)
