"""Says how a resumed run differs from the one that was stored."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

# In a config, the checksum of each data file by its key.
FILE_CHECKSUMS = "file_checksums"
_UNREMARKABLE = (
    "version",
    "resume",
    "run_dir",
    "progress",
    "experiment",
    "revision",
    FILE_CHECKSUMS,
)


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted keys, as on the command line."""
    flat = {}
    for key, value in config.items():
        is_group = isinstance(value, Mapping) and value
        flat |= flattened(value, f"{prefix}{key}.") if is_group else {f"{prefix}{key}": value}
    return flat


def describe_data(data: PyTree) -> dict[str, str]:
    arrays, digest = [np.asarray(x, order="C") for x in jax.tree.leaves(data)], hashlib.sha256()
    for x in arrays:
        digest.update(x.reshape(-1).view(np.uint8).data)
    shapes = dict.fromkeys(f"{x.dtype}{list(x.shape)}" for x in arrays)
    return {"shapes": ", ".join(shapes), "sha256": digest.hexdigest()}


def of_config(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = flattened(old), flattened(new)
    return [
        f"{key} was {before.get(key)} and is now {after.get(key)}"
        for key in before | after
        # A key that only a later release has is null unless it is used.
        if before.get(key) != after.get(key) and key.split(".")[0] not in _UNREMARKABLE
    ]


def of_data(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Each maps the name of some data to `describe_data` of it, or to a file's checksum."""

    def is_comparable(name: str) -> bool:
        # Batches of another size hold other samples, although the data are the same.
        return name != "the batches" or old[name]["shapes"] == new[name]["shapes"]

    return [name for name in new if name in old and old[name] != new[name] and is_comparable(name)]


def of_checksums(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What can be seen of a run's settings without a config."""
    found = []
    batches = [side.get("data", {}).get("the batches", {}).get("shapes") for side in (old, new)]
    if all(batches) and batches[0] != batches[1]:
        found.append(f"the batch size or shapes were {batches[0]} and are now {batches[1]}")
    # Another JAX or optax may trace the same optimiser differently.
    is_comparable = old.get("libraries") == new["libraries"] and new["optimizer"]
    if is_comparable and old["optimizer"] != new["optimizer"]:
        found.append("the optimiser or one of its settings, such as the learning rate, is another")
    if moved := sorted(set(old.get("trained", new["trained"])) ^ set(new["trained"])):
        found.append(f"whether {', '.join(moved[:3])} is trained")
    return found
