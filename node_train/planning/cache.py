"""Remembers which adjoint won, so that a repeated run need not measure again."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from . import strategies


def _path(key: list[Any]) -> Path:
    folder = os.environ.get("NODE_TRAIN_CACHE") or platformdirs.user_cache_dir("node_train")
    versions = [importlib.metadata.version(name) for name in ("node-train", "jaxlib", "diffrax")]
    return Path(folder) / f"{hashlib.sha256(repr([key, versions]).encode()).hexdigest()[:32]}.json"


def recall(key: list[Any]) -> strategies.Adjoint | None:
    try:
        return strategies.from_json(json.loads(_path(key).read_text()))
    except (OSError, ValueError, KeyError, TypeError):
        return None  # Absent or damaged: measuring again replaces it.


def remember(key: list[Any], adjoint: strategies.Adjoint) -> None:
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        _path(key).write_text(json.dumps(strategies.to_json(adjoint)))
