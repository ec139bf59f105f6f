"""Turns what earlier releases stored into today's form. tests/stored has their runs."""

from collections.abc import Collection
from typing import Any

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
# Revision 1 pooled the moments of a classifier's channels, gave no model an origin, let a CDE step
# over rows and see only increments, read only the arrays x, y, x_test and y_test, and took a
# file's axes and scales on trust.
REVISION = 2
# In a snapshot, the key of a plan for whichever shape the batches have.
ANY_SHAPE = "any"
_OLD_LEAST_SQUARES = "levenberg_marquardt"
_COMMON_SETTINGS = 5


def plan(stored: dict[str, Any]) -> dict[str, Any]:
    return (
        stored | {"strategy": LEAST_SQUARES} if stored["strategy"] == _OLD_LEAST_SQUARES else stored
    )


def config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a run's or a sweep's config with the keys that say what its release did."""
    task = stored.get("task") or {}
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


def snapshot_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("method") == _OLD_LEAST_SQUARES:
        return stored | {"method": LEAST_SQUARES, "is_adaptive": False}
    if not (plans := stored.get("execution")):
        return stored
    settings = plans["settings"]
    if "shapes" not in plans:
        # It had one shape, and ended its settings with the sample count.
        plans, settings = plans | {"shapes": {ANY_SHAPE: plans}}, settings[:_COMMON_SETTINGS]
    if len(settings) == _COMMON_SETTINGS:
        settings = [*settings, None]  # No state_axis.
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
