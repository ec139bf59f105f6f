"""Lets a stored run resume with the command that made it, after a default has changed."""

import sys
from collections.abc import Iterable
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from ..runs.changes import flattened
from ..runs.folder import read_json

# Each key whose default has changed since a release, with the value that it had and has.
CHANGED_DEFAULTS = [
    ("task.validation", 0, 0.1),  # experiment=digits
    # experiment=series, and those that build on it
    ("task.method", None, "auto"),
    ("task.refit", None, True),
    ("task.hidden", 0, None),
    ("task.interpolation", "hold", None),
]
# The same for the default model, whose keys change together.
CHANGED_MODELS = [
    (
        {"_target_": "node_train.zoo.driven_field", "width": 64, "depth": 2},
        "node_train.zoo.corrected_linear_field",
    ),
]


def keep_earlier_defaults(config: DictConfig, stored: Path, overridden: Iterable[str]) -> None:
    """`stored` is a run's config.json or a sweep's sweep.json."""
    if not stored.is_file():
        return
    content = read_json(stored)
    before = flattened(content["config"] if stored.name == "sweep.json" else content)
    changed = list(CHANGED_DEFAULTS)
    for old, new in CHANGED_MODELS:
        targets = before.get("model._target_"), OmegaConf.select(config, "model._target_")
        if targets == (old["_target_"], new) and "model" not in overridden:
            changed += [(f"model.{key}", value, config.model[key]) for key, value in old.items()]
    for key, old, new in changed:
        is_affected = before.get(key) == old and OmegaConf.select(config, key, default=...) == new
        if is_affected and key not in overridden:
            OmegaConf.update(config, key, old)
            print(f"Keeping {key}={old}, with which {stored.parent} was made.", file=sys.stderr)
