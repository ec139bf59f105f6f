"""On a resume, each key that was not typed has the value with which the run was made."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ..runs import migrations
from ..runs.changes import FILE_CHECKSUMS, flattened
from ..runs.folder import read_json
from ..runs.trust import is_known_safe, is_trusted
from ..waiting import say
from .experiment import Config

_GROUPS = ("task", "model", "solver", "optimizer")
# These say where and how a command runs, or are not settings at all.
_NOT_KEPT = ("version", "run_dir", "resume", "progress", "hosts", FILE_CHECKSUMS)


def with_stored_keys(
    config: Config, unresolved: Config, path: Path, typed: Collection[str], known_code: set[str]
) -> Config:
    """`path` is a run's config.json or a sweep's sweep.json. It may name only `known_code`."""
    if not path.is_file():
        return config
    content = read_json(path)
    stored = migrations.config(content["config"] if path.name == "sweep.json" else content)
    if "experiment" in typed and not migrations.is_same_experiment(stored, config):
        return config
    typed = {*typed, *_following(unresolved, typed)}
    kept = {key: value for key, value in stored.items() if key not in _NOT_KEPT}
    # A group's keys are the arguments of its `_target_`, so those of two are not mixed.
    merged = config | {
        key: _merged(config.get(key), value, key in _GROUPS) for key, value in kept.items()
    }
    for key in sorted(typed):
        merged = _with_key(merged, config, key.split("."))
    if unknown := dict(named_code(merged)).keys() - known_code - dict(named_code(config)).keys():
        name = min(unknown)
        raise ValueError(
            f"{path} names the code {name!r} under {dict(named_code(merged))[name]}, and a run's "
            "files may not choose what is run. Give that key as in the command that made the run."
        )
    before, after = flattened(config), flattened(merged)
    # What an interpolation copies has been named already.
    copies = [key for key, value in flattened(unresolved).items() if "${" in str(value)]
    for key, value in after.items():
        if before.get(key) != value and not any(f"{key}.".startswith(f"{x}.") for x in copies):
            say(f"Keeping {key}={value}, with which {path.parent} was made.")
    return merged


def for_evaluation(given: Config, typed: Collection[str], known_code: set[str]) -> Config:
    """Return the config of the run to score, with the typed keys, and what those change."""
    if given["run_dir"] is None:
        raise ValueError("Name the run to score: run_dir=DIR.")
    if not (path := Path(str(given["run_dir"]), "config.json").expanduser()).is_file():
        raise FileNotFoundError(f"{path} does not exist. Give the run_dir of a `node-train train`.")
    config = migrations.config(read_json(path))
    if "_target_" not in (config.get("task") or {}):
        raise ValueError(f"{path} names no task. Score a run of nt.fit in Python, after nt.load.")
    trust = given["trust"] or []
    for name, where in named_code({group: config.get(group) for group in _GROUPS[:3]}):
        code = ":".join(name.rsplit(".", 1))
        is_allowed = name in known_code or is_known_safe(code)
        if not (is_allowed or is_trusted(code, [trust] if isinstance(trust, str) else trust)):
            raise ValueError(
                f"{path} names the code {name!r} under {where}. If you know it and trust it, give "
                "its module as 'trust=[MODULE]'."
            )
    changed = {key.split(".")[0] for key in typed}
    if "data" in changed and "data" not in config["task"]:
        raise ValueError(f"The task of {given['run_dir']} reads no file, so it takes no data keys.")
    source = given | {"task": given["task"] | {"data": given["data"]}}
    for key in sorted(typed):
        if key.split(".")[0] in ("batch_size", "data", "solver", "task"):
            config = _with_key(config, source, re.sub(r"^data\b", "task.data", key).split("."))
    changes = {"changes_data": "data.path" in typed, "changes_solver": "solver" in changed}
    return {"training": config, **changes}


def named_code(node: Any, where: str = "") -> Iterator[tuple[str, str]]:
    """Each import path that building from a config would run, with its key."""
    if isinstance(node, dict) and "_target_" in node:
        target = str(node["_target_"])
        # Hydra's helpers import whatever their arguments name.
        yield (f"{target} {sorted(node.items())}" if target.startswith("hydra.") else target), where
    items = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for key, value in items:
        yield from named_code(value, f"{where}.{key}".lstrip("."))


def _following(unresolved: Config, typed: Collection[str]) -> Iterator[str]:
    """The keys that take their values from typed ones."""
    for key, value in flattened(unresolved).items():
        for source in re.findall(r"\$\{(?:[\w.]+:)?([\w.]+)", str(value)):
            for other in typed:
                if f"{source}.".startswith(f"{other}."):
                    yield key
                elif other.startswith(f"{source}."):
                    yield key + other.removeprefix(source)


def _merged(new: Any, stored: Any, is_whole: bool) -> Any:
    """Return `new` overlaid with `stored`.

    `OmegaConf.merge` would parse their text again, and refuse a name that holds "${".
    """
    if is_whole or not (isinstance(new, dict) and isinstance(stored, dict)):
        return stored
    return new | {key: _merged(new.get(key), value, False) for key, value in stored.items()}


def _with_key(node: Any, source: Any, path: list[str]) -> Any:
    """`node`, with what `source` has at `path`, or without that key if it was deleted."""
    if not (path and isinstance(node, dict) and isinstance(source, dict)):
        return source
    key, *rest = path
    if key not in source:
        return {name: value for name, value in node.items() if name != key}
    return node | {key: _with_key(node.get(key), source[key], rest)}
