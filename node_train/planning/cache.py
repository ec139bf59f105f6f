"""Remembers plans and compiled programs, so that a repeated run starts sooner."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import diffrax
import jax
import platformdirs

# Timings age: libraries, drivers and the machine's other work all change.
_KEPT_S = 30 * 24 * 3600
_KEPT_IF_BUSY_S = 3600
_MOST_COMPILED_BYTES = 2**30


def _folder() -> Path:
    return Path(os.environ.get("NODE_TRAIN_CACHE") or platformdirs.user_cache_dir("node_train"))


def _path(key: list[Any]) -> Path:
    # The key holds the traced program, and so any change to our own adjoints.
    versions = [jax.__version__, diffrax.__version__]
    return _folder() / f"{hashlib.sha256(repr([key, versions]).encode()).hexdigest()[:32]}.json"


def recall(key: list[Any]) -> dict[str, Any] | None:
    try:
        entry = json.loads(_path(key).read_text())
        return dict(entry["choice"]) if time.time() < entry["expires"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None  # Absent or damaged: measuring again replaces it.


def remember(key: list[Any], choice: dict[str, Any], *, was_busy: bool) -> None:
    entry = {"choice": choice, "expires": time.time() + (_KEPT_IF_BUSY_S if was_busy else _KEPT_S)}
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        _path(key).write_text(json.dumps(entry))


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has set it up."""
    if jax.config.jax_compilation_cache_dir:  # pyright: ignore[reportAttributeAccessIssue]
        return
    folder = _folder() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_COMPILED_BYTES)
        # Setting up a model compiles dozens of small programs.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
