"""`init_from=` and `freeze=`: a model's arrays, by the names that they are stored under."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..cautions import caution
from ..runs import snapshots
from ..runs.structure import tensor_name


def _names(model: PyTree) -> list[str]:
    leaves = jax.tree.leaves_with_path(model)
    return [tensor_name(path) for path, x in leaves if eqx.is_inexact_array(x)]


def _listed(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def started_from(model: PyTree, run_dir: Path, prefixes: Sequence[str] = ()) -> PyTree:
    """Return `model` with each weight that the run stored with its shape and its name.

    The stored name may start with one of `prefixes`.
    """
    tensors, taken = snapshots.read_model(run_dir)[0], []
    for prefix in prefixes:
        tensors |= {name.removeprefix(prefix): x for name, x in tensors.items()}

    def stored(path: tuple, x: PyTree) -> PyTree:
        found = tensors.get(tensor_name(path))
        if not eqx.is_inexact_array(x) or found is None or found.shape != x.shape:
            return x
        taken.append(tensor_name(path))
        return jnp.asarray(found, x.dtype)

    started = jax.tree.map_with_path(stored, model)
    if not taken:
        raise ValueError(
            f"init_from={run_dir} has no array with the name and shape of one of this model's. It "
            f"has {_listed(sorted(tensors))}. Use the same experiment and model keys."
        )
    if fresh := [name for name in _names(model) if name not in taken]:
        caution(
            f"{run_dir} has no array of the right shape for {_listed(fresh)}, so these start "
            "afresh."
        )
    return started


def all_but(model: PyTree, patterns: list[str]) -> PyTree:
    """A filter spec of the arrays that no pattern names, itself or through a part that holds it."""
    names, frozen = _names(model), set()
    for pattern in patterns:
        found = [*fnmatch.filter(names, pattern), *fnmatch.filter(names, f"{pattern}.*")]
        if not found:
            raise ValueError(f"freeze names {pattern!r}, but the model has only {_listed(names)}.")
        frozen.update(found)
    return jax.tree.map_with_path(lambda path, _: tensor_name(path) not in frozen, model)
