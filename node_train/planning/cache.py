"""Remembers which strategy won, so that a repeated run need not measure again."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffrax
import jax
import platformdirs

from ..strategies import AbstractStrategy


def _path(key: list[Any]) -> Path:
    folder = os.environ.get("NODE_TRAIN_CACHE") or platformdirs.user_cache_dir("node_train")
    # The key holds the traced program, and so any change to our own adjoints.
    versions = [jax.__version__, diffrax.__version__]
    return Path(folder) / f"{hashlib.sha256(repr([key, versions]).encode()).hexdigest()[:32]}.json"


def recall(key: list[Any], restore: Callable) -> AbstractStrategy | None:
    try:
        return restore(json.loads(_path(key).read_text()))
    except (OSError, ValueError, KeyError, TypeError):
        return None  # Absent or damaged: measuring again replaces it.


def remember(key: list[Any], strategy: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        _path(key).write_text(json.dumps(strategy))
