"""Turns what earlier releases stored into today's form. tests/stored has their runs."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from .records import LEAST_SQUARES

_SERIES, _NOW = "node_train.tasks.series", "node_train.identification"
# Our classes are stored under the path that they had when first released. This says where those
# that have moved since are now.
MOVED = {
    "node_train.tasks.integrator:Integrator": "node_train.integrator:Integrator",
    f"{_SERIES}.conditions:Conditions": f"{_NOW}.conditions:Conditions",
    f"{_SERIES}.scaling:Scaling": f"{_NOW}.scaling:Scaling",
    f"{_SERIES}.model:SeriesModel": f"{_NOW}.gradient.model:SeriesModel",
    f"{_SERIES}.initial:Inferred": f"{_NOW}.gradient.initial:Inferred",
    f"{_SERIES}.initial:Learned": f"{_NOW}.gradient.initial:Learned",
    f"{_SERIES}.squares.model:IdentifiedModel": f"{_NOW}.least_squares.model:IdentifiedModel",
    f"{_SERIES}.squares.fitted:Fitted": f"{_NOW}.least_squares.fitted:Fitted",
    f"{_SERIES}.squares.system:System": f"{_NOW}.least_squares.system:System",
}
# Of the built-in tasks. A config stores it, so that a resumed run builds the model that it began.
REVISION = 2
# In a snapshot, the key of a plan for whichever shape the batches have.
ANY_SHAPE = "any"
_OLD_LEAST_SQUARES = "levenberg_marquardt"
_COMMON_SETTINGS = 5


class TaskSettings(NamedTuple):
    """What the built-in tasks do today, and did not do in revision 1."""

    # Revision 1 read only the arrays x, y, x_test and y_test, and took axes and scales on trust.
    checks_files: bool = True
    # It took no origin off data that lie far from zero, and pooled a classifier's channels.
    scales_exactly: bool = True
    # Its CDE stepped over rows and saw only increments.
    reads_levels: bool = True
    # It knew a constant column of a series only by a tiny spread, which many rows round up.
    finds_constants_by_range: bool = True


class SearchSettings(NamedTuple):
    """What the search of a least-squares fit does today, and did not do in release 0.1.0."""

    adapts_opening: bool = True
    windows_follow_bends: bool = True
    allows_for_noise: bool = True
    adds_two_states: bool = True
    tries_fewer_states: bool = True
    lengthens_windows: bool = True


def task_settings(revision: int) -> TaskSettings:
    """Return the settings with which a run of that revision builds its task."""
    return TaskSettings(*[revision > 1] * len(TaskSettings._fields))


def search_settings(metadata: Mapping[str, Any]) -> SearchSettings:
    """Return the settings of the search that a snapshot began, which a resumed fit retraces."""
    if "search" in metadata:
        return SearchSettings(**metadata["search"])
    # Release 0.1.0 stored nothing of its search, and later ones a single flag.
    return SearchSettings(*[metadata.get("is_adaptive", False)] * len(SearchSettings._fields))


def candidate(stored: Any) -> Any:
    """Return a plan's "adjoint", or a config's `strategy`, without the keys that are gone."""
    if not isinstance(stored, dict):
        return stored
    return {key: value for key, value in stored.items() if key != "step_limit"}


def _with_candidate(stored: dict[str, Any], key: str) -> dict[str, Any]:
    return stored | {key: candidate(stored[key])} if key in stored else stored


def plan(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a plan.json in today's form."""
    if stored["strategy"] == _OLD_LEAST_SQUARES:
        stored = stored | {"strategy": LEAST_SQUARES}
    return _with_candidate(stored, "adjoint")


def config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a run's or a sweep's config with the keys that say what its release did."""
    stored, task = _with_candidate(stored, "strategy"), stored.get("task") or {}
    if task.get("_target_") == f"{_SERIES}.build":
        stored = stored | {"task": task | _series_method(stored)}
    return {"revision": 1} | stored if "_target_" in task else stored


def _series_method(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the keys for a series that was trained by gradients, and would not be today."""
    task, hosts = stored["task"], stored.get("hosts") or {}
    if not task.get("method"):
        return {"method": "gradient", "hidden": task.get("hidden") or 0}
    is_shared = any((stored.get("devices"), stored.get("state_axis"), hosts.get("coordinator")))
    was_switched = "revision" not in stored and task["method"] == "auto" and is_shared
    return {"method": "gradient"} if was_switched else {}


def is_same_experiment(stored: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Compare two configs. Those of early releases name their task, but not their experiment."""
    if "experiment" in stored:
        return stored["experiment"] == new.get("experiment")
    return stored["task"]["_target_"] == new["task"]["_target_"]


def sweep_job(identity: list[Any], task_keys: Mapping[str, Any]) -> list[Any]:
    """Return what a sweep's job is named after, given the task's keys that a sweep overrides.

    Release 0.1.0 measured a smaller model where there are any, so its jobs must not be found again.
    """
    return [*identity, *task_keys.values()]


def reached_step(metadata: Mapping[str, Any]) -> int:
    """Return how far a run had got when it wrote a model. Early models have only their own step."""
    return metadata.get("reached", metadata["step"])


def is_unchanged_without_checksums(thing: Any, name: str) -> bool:
    """Judge code that an early model names. A name that was only assigned could be anything."""
    return getattr(thing, "__qualname__", None) == name


def field_defaults(kind: type) -> dict[str, Any]:
    """Return the values for the fields that a class may have gained since a model was stored."""
    fields = dataclasses.fields(kind)
    return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}


def snapshot_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("method") == _OLD_LEAST_SQUARES:
        return stored | {"method": LEAST_SQUARES}
    if not (plans := stored.get("execution")):
        return stored
    settings = plans["settings"]
    if "shapes" not in plans:
        # It had one shape, and ended its settings with the sample count.
        plans, settings = plans | {"shapes": {ANY_SHAPE: plans}}, settings[:_COMMON_SETTINGS]
    if len(settings) == _COMMON_SETTINGS:
        settings = [*settings, None]  # No state_axis.
    shapes = {shape: _with_candidate(each, "adjoint") for shape, each in plans["shapes"].items()}
    plans = _with_candidate(plans, "adjoint") | {"shapes": shapes}
    # Every short batch was filled up, which sets the run's place in its data.
    defaults = {"refills_batches": True, "ingredients": {}}
    return defaults | stored | {"execution": {"cores": 1} | plans | {"settings": settings}}


def snapshot_tensors(
    tensors: dict[str, Any], metadata: dict[str, Any], wanted: Collection[str]
) -> dict[str, Any]:
    """Snapshots without checksums gave an optimiser state even to arrays that are not trained."""
    if metadata["ingredients"]:
        return tensors
    return {k: x for k, x in tensors.items() if k in wanted or not k.startswith("optimizer.")}


def was_not_described(stored: Any, where: str) -> bool:
    """Whether a part of a stored model's structure says nothing that could be compared."""
    absent = ("model.ranges", {"tuple": []}), ("model.conditions", None)
    return stored == {"unknown": "State"} or (where, stored) in absent
