"""Turns what earlier releases stored into today's form. tests/stored has their runs."""

from collections.abc import Collection
from typing import Any

from .records import LEAST_SQUARES

_SERIES = "node_train.tasks.series"
# Our classes are stored under the path that they had when first released. This says where those
# that have moved since are now.
MOVED = {
    "node_train.tasks.integrator:Integrator": "node_train.integrator:Integrator",
    f"{_SERIES}.model:SeriesModel": f"{_SERIES}.gradient.model:SeriesModel",
    f"{_SERIES}.initial:Inferred": f"{_SERIES}.gradient.initial:Inferred",
    f"{_SERIES}.initial:Learned": f"{_SERIES}.gradient.initial:Learned",
    f"{_SERIES}.squares.model:IdentifiedModel": f"{_SERIES}.least_squares.model:IdentifiedModel",
    f"{_SERIES}.squares.fitted:Fitted": f"{_SERIES}.least_squares.fitted:Fitted",
    f"{_SERIES}.squares.system:System": f"{_SERIES}.least_squares.system:System",
}
# In a snapshot, the key of a plan for whichever shape the batches have.
ANY_SHAPE = "any"
_OLD_LEAST_SQUARES = "levenberg_marquardt"
_COMMON_SETTINGS = 5


def plan(stored: dict[str, Any]) -> dict[str, Any]:
    return (
        stored | {"strategy": LEAST_SQUARES} if stored["strategy"] == _OLD_LEAST_SQUARES else stored
    )


def config(stored: dict[str, Any]) -> dict[str, Any]:
    """A series without a method was trained by gradients, with the hidden states that it gave."""
    task = stored.get("task") or {}
    if task.get("_target_") != f"{_SERIES}.build" or task.get("method"):
        return stored
    return stored | {"task": task | {"method": "gradient", "hidden": task.get("hidden") or 0}}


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
