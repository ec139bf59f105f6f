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
]


def keep_earlier_defaults(config: DictConfig, stored: Path, overridden: Iterable[str]) -> None:
    """`stored` is a run's config.json or a sweep's sweep.json."""
    if not stored.is_file():
        return
    content = read_json(stored)
    before = flattened(content["config"] if stored.name == "sweep.json" else content)
    for key, old, new in CHANGED_DEFAULTS:
        is_affected = before.get(key, new) == old and OmegaConf.select(config, key) == new
        if is_affected and key not in overridden:
            OmegaConf.update(config, key, old)
            print(f"Keeping {key}={old}, with which {stored.parent} was made.", file=sys.stderr)
