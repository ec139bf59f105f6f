"""Takes a run's progress to a snapshot and back, and notices what has changed in between."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from ..planning.program import fingerprint
from ..runs import changes, snapshots, structure
from ..runs.folder import read_json
from ..runs.log import Log
from .anatomy import Role
from .feed import Batches, to_numpy
from .job import Job
from .more_steps import model_with_more_steps
from .state import Counters, Progress, TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """The latest sound snapshot of a run."""

    tensors: snapshots.Tensors
    facts: dict[str, Any]
    config: dict[str, Any] | None
    # The step at which the folder's model was written. It is later if snapshots have been lost.
    model_step: int

    @classmethod
    def find(cls, run_dir: Path, steps: int, warn: Callable[[str], None]) -> "Stored | None":
        """Refuses to go on to `steps` if that would replace the model with a less trained one."""
        model_step = snapshots.step_of_model(run_dir, warn)
        found, path = snapshots.latest_snapshot(run_dir, warn), run_dir / "config.json"
        if found is None:
            if model_step is None:
                return None
            raise ValueError(
                f"{run_dir} has a trained model but no snapshot, so resuming would start afresh "
                "and replace that model. To go on from its weights, train in another run_dir, "
                f"from nt.load's model or with init_from={run_dir}."
            )
        stored = cls(*found, read_json(path) if path.exists() else None, model_step or 0)
        if max(stored.step, steps) < stored.model_step:
            raise ValueError(
                f"The model in {run_dir} is of step {stored.model_step}, but the latest sound "
                f"snapshot is of step {stored.step}, so steps={steps} would replace it with an "
                f"earlier one. Set steps to {stored.model_step} or more."
            )
        return stored

    @property
    def step(self) -> int:
        return self.facts["step"]

    @property
    def refills_batches(self) -> bool:
        # The first release filled every short batch up, which sets its place in the data.
        return self.facts.get("refills_batches", True)


def ingredients(job: Job, state: TrainState, batches: Batches, first: PyTree) -> dict[str, Any]:
    """Checksums of what a snapshot does not hold. `first` is the batch of step 1, if at hand."""
    data = {f"the {name} data": evaluation.data for name, evaluation in job.evaluations.items()}
    if type(batches) in (list, tuple):
        data["the batches"] = [to_numpy(batch) for batch in batches]  # pyright: ignore
    elif callable(batches):
        data["the batches"] = to_numpy(batches(1)) if first is None else first
    files = (job.options.config or {}).get(changes.FILE_CHECKSUMS, {})
    update = job.update
    params = update.anatomy.trained(state.parameters)

    def change(params: PyTree, optimiser_state: list) -> PyTree:
        whole = update.optimiser_structure.unflatten(optimiser_state)
        extras = {
            "value": 0.0,
            "grad": params,
            "value_fn": lambda p: optax.tree.norm(p).astype(float),
        }
        return update.optimizer.update(params, whole, params, **extras)

    traced = jax.make_jaxpr(change)(params, state.optimiser_state)
    return {
        "data": {name: changes.describe_data(x) for name, x in data.items()} | dict(files),
        "optimizer": [fingerprint(traced), changes.describe_data(_numbers(traced.consts))],
        "libraries": [jax.__version__, optax.__version__],
        "trained": [structure.tensor_name(path) for path, _ in jax.tree.leaves_with_path(params)],
    }


def _numbers(arrays: list) -> list:
    return [x for x in arrays if not jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)]


@dataclasses.dataclass(frozen=True, eq=False)
class Keeper:
    job: Job
    # Stored with each snapshot.
    facts: Mapping[str, Any]
    # Until the run has caught up with the model in its folder, that one stays.
    model_step: int = 0

    def _tree(self, state: TrainState, best: TrainState | None) -> dict[str, PyTree]:
        update = self.job.update
        return {
            "model": update.anatomy.model(state),
            "optimizer": update.optimiser_structure.unflatten(state.optimiser_state),
            "best": best and update.anatomy.model(best),
        }

    def require_storable(self, state: TrainState) -> None:
        snapshots.require_storable(self._tree(state, None))

    def save(self, run_dir: Path, progress: Progress, execution: dict[str, Any], log: Log) -> None:
        """Write a snapshot, and the model that `nt.load` returns. `log` notes what fails."""
        update, counters = self.job.update, progress.counters
        tree = self._tree(update.devices.local_copy(progress.state), progress.best)
        facts = {"seed": update.seed, "structure": structure.describe(tree["model"])}
        facts |= {"execution": execution, **self.facts, **dataclasses.asdict(counters)}
        with log.writing(counters.step, "snapshots"):
            snapshots.write_snapshot(run_dir, tree, facts, self.job.options.keep_snapshots)
        if counters.step < self.model_step:
            log.unsaved[snapshots.MODEL_FILE] = f"that of step {self.model_step} was kept"
            return
        model = model_with_more_steps(
            tree["best" if progress.best else "model"], execution["max_steps"]
        )
        # The model is the smaller file, and may fit where the snapshot did not.
        with log.writing(counters.step, snapshots.MODEL_FILE):
            step = counters.best_step or counters.step
            snapshots.write_model(run_dir, model, step, counters.step)

    def restore(self, stored: Stored, fresh: TrainState, log: Log) -> Progress:
        """The stored progress, on the host. Harmless changes are logged, and others refused."""
        old, new = stored.facts.get("ingredients", {}), self.facts["ingredients"]
        config = self.job.options.config
        has_configs = stored.config is not None and config is not None
        settings = changes.of_config(stored.config or {}, config or {}) if has_configs else []
        data = changes.of_data(old.get("data", {}), new["data"])
        data_note = f"The data changed ({', '.join(data)})."
        try:
            progress = self._fill(stored, fresh)
        except snapshots.MismatchError as error:
            if data:
                raise ValueError(f"{data_note} {error}") from None
            if has_configs and not old and all(s.startswith("steps ") for s in settings):
                raise ValueError(
                    f"No key differs, so most likely the data changed. {error}"
                ) from None
            raise
        if not (has_configs and any(not s.startswith("steps ") for s in settings)):
            settings += changes.of_ingredients(old, new)
        if settings:
            log.event(stored.step, "changed", f"Resumed with changes: {'; '.join(settings)}.")
        if data:
            log.event(stored.step, "warning", f"{data_note} Training goes on with the new data.")
            progress = progress.counted(validations_since_best=0)
        validation = "the validation data"
        if old and stored.step and validation in new["data"].keys() - old["data"].keys():
            # Without validation the latest model was the result, so it is the one to beat.
            best = progress.best or progress.state.of_model()
            best_step = progress.counters.best_step or stored.step
            progress = dataclasses.replace(progress, best=best).counted(best_step=best_step)
        return progress

    def _fill(self, stored: Stored, fresh: TrainState) -> Progress:
        facts, tensors, anatomy = stored.facts, stored.tensors, self.job.update.anatomy
        like = self._tree(fresh, fresh if facts["best_step"] else None)
        if "ingredients" not in facts and {Role.STATE, Role.FROZEN} & set(anatomy.roles):
            # The first release gave every floating-point array an optimiser state.
            wanted = snapshots.named_tensors(like)
            tensors = {
                k: x for k, x in tensors.items() if k in wanted or not k.startswith("optimizer.")
            }
        # The device may have no room for them until the fresh state has gone.
        tree = snapshots.fill(like, tensors, np.asarray)
        differences = [
            *structure.differences(facts["structure"], structure.describe(like["model"])),
            *structure.differences(facts["seed"], self.job.update.seed, "seed"),
        ]
        snapshots.require_same(differences)
        counters = Counters(**{f.name: facts[f.name] for f in dataclasses.fields(Counters)})
        best = anatomy.state(tree["best"]) if facts["best_step"] else None
        return Progress(anatomy.state(tree["model"], tree["optimizer"]), best, counters)
