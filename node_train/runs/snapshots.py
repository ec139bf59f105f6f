"""Models and training state on disk: named tensors in safetensors files, with a checksum."""

import dataclasses
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from ..integrator import allowing_steps
from . import checksums, migrations, structure
from .folder import FORMAT_VERSION, read_json, require_known_version, write_atomically
from .trust import is_known_safe, is_trusted

MODEL_FILE = "model.safetensors"
_USE_LIKE = "Build the model as for training, and call nt.load(run_dir, like=model)."
Tensors = dict[str, np.ndarray]


class DamagedError(ValueError):
    pass


class MismatchError(ValueError):
    """What is stored does not suit the model at hand."""


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named_tensors(tree: PyTree) -> Tensors:
    # safetensors writes the bytes as they lie, so they must be in C order.
    return {
        structure.tensor_name(path): np.asarray(
            jax.random.key_data(x) if _is_key(x) else x, order="C"
        )
        for path, x in jax.tree.leaves_with_path(tree)
        if eqx.is_array(x)
    }


def require_storable(tree: PyTree) -> None:
    arrays = [(path, x) for path, x in jax.tree.leaves_with_path(tree) if eqx.is_array(x)]
    first_of_each = {x.dtype: path for path, x in reversed(arrays) if not _is_key(x)}
    for dtype, path in first_of_each.items():
        try:
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch, "trial"), np.zeros(1, dtype), {})
                read(Path(scratch, "trial"))
        except (safetensors.SafetensorError, DamagedError, AttributeError, KeyError, TypeError):
            raise ValueError(
                f"{structure.tensor_name(path)} has dtype {dtype}, which a snapshot cannot hold. "
                "Use another dtype, store complex128 as its real and imaginary parts, or train "
                "without a run_dir."
            ) from None


def _checksum(tensors: Tensors, metadata: str) -> str:
    digest = hashlib.sha256(metadata.encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{tensors[name].shape}".encode())
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(path: Path, tree: PyTree, metadata: Mapping[str, Any]) -> None:
    tensors, text = named_tensors(tree), json.dumps({"version": FORMAT_VERSION, **metadata})
    header = {"node_train": text, "sha256": _checksum(tensors, text)}
    write_atomically(path, safetensors.numpy.save(tensors, header))


def read(path: Path) -> tuple[Tensors, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise DamagedError(f"{path} is damaged ({error}).") from None
    if header.get("sha256") != _checksum(tensors, header.get("node_train", "")):
        raise DamagedError(f"{path} is damaged (its checksum does not match).")
    metadata = json.loads(header["node_train"])
    require_known_version(metadata["version"], path)
    return tensors, metadata


def fill(like: PyTree, tensors: Tensors, place: Callable = jnp.asarray) -> PyTree:
    """`like` with the stored arrays in place of its own, which must match them exactly."""
    wanted = {
        structure.tensor_name(path): jax.random.key_data(x) if _is_key(x) else x
        for path, x in jax.tree.leaves_with_path(like)
        if eqx.is_array(x)
    }
    old, new = (
        {name: f"{x.dtype}{list(x.shape)}" for name, x in group.items()}
        for group in (tensors, wanted)
    )
    require_same(
        [
            f"{name} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
            for name in sorted(old | new)
            if old.get(name) != new.get(name)
        ]
    )

    def stored(path: Any, leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        array = place(tensors[structure.tensor_name(path)])
        return (
            jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else array
        )

    return jax.tree.map_with_path(stored, like)


def require_same(changes: list[str]) -> None:
    if changes:
        more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
        raise MismatchError(
            f"This is not what the run stored: {'; '.join(changes[:3])}{more}. Use the same "
            "settings as before, or another run_dir."
        )


def description(model: PyTree) -> dict[str, Any]:
    """Return the metadata from which `load` rebuilds a model around its arrays."""
    keys = [
        structure.tensor_name(path)
        for path, x in jax.tree.leaves_with_path(model)
        if eqx.is_array(x) and _is_key(x)
    ]
    described = structure.describe(model)
    code = {path: checksums.of_code(structure.find(path)) for path in _users_code(described)}
    return {"structure": described, "random_keys": keys, "code": code}


def write_model(run_dir: Path, model: PyTree, step: int, reached: int | None = None) -> None:
    """`model` is that of `step`, in a run that has got as far as the step `reached`."""
    metadata = {"step": step, **description(model), "reached": step if reached is None else reached}
    write(run_dir / MODEL_FILE, model, metadata)


def _users_code(described: Any) -> list[str]:
    return sorted(path for path in structure.named_code(described) if not is_known_safe(path))


def read_model(source: Path) -> tuple[Tensors, dict[str, Any]]:
    """Return the arrays and the description of the model in a run's folder, or in a snapshot."""
    path = source if source.is_file() or source.suffix == ".safetensors" else source / MODEL_FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist. Give the run_dir of a training run, or one of its snapshots."
        )
    tensors, metadata = read(path)
    if "structure" not in metadata:
        raise ValueError(
            f"{path} holds only the rounds of a least-squares fit, and no model. Load its run_dir."
        )
    if not {"method", "execution"} & metadata.keys():
        return tensors, metadata
    model, averages = (_under(name, tensors) for name in ("model", "average"))
    # Where weights are averaged, that is the model which is validated and saved.
    model |= {name: x.astype(model[name].dtype) for name, x in averages.items()}
    return model, {"random_keys": []} | metadata


def _under(part: str, tensors: Tensors) -> Tensors:
    """Return the tensors of one part of a snapshot, by their names inside that."""
    names = ((name, *name.partition(".")) for name in tensors)
    return {inner: tensors[name] for name, first, _, inner in names if first == part}


def snapshot_path(run_dir: Path, chosen: int | str) -> Path:
    """Return the snapshot that a step number, a file name or a path stands for."""
    stored = _snapshots(run_dir)
    name = _snapshot_name(chosen) if isinstance(chosen, int) else str(chosen)
    for path in (run_dir / "snapshots" / name, run_dir / name, Path(name).expanduser()):
        for each in filter(Path.is_file, (path, path.with_name(f"{path.name}.safetensors"))):
            return each
    steps = [int(path.stem.partition("-")[2]) for path in stored]
    raise FileNotFoundError(
        f"{run_dir} has no snapshot {chosen}. It has those of the steps {steps}."
    )


def _snapshot_name(step: int) -> str:
    return f"step-{step:09d}.safetensors"


def needs_float64(tensors: Tensors) -> bool:
    """Return whether JAX has to be in its 64-bit mode to hold the tensors as they are."""
    return any(x.dtype == np.float64 for x in tensors.values())


def load(run_dir: str | os.PathLike, *, like: PyTree = None, trust: Sequence[str] = ()) -> PyTree:
    """Return the model that a run trained: the best on validation, or else the latest.

    Args:
        run_dir: The run's folder. Or a file in its folder `snapshots`, for the model of that step,
            with averaged weights if the run has `ema`.
        like: A model built in the same way, whose arrays are replaced. Nothing is imported then.
            A model with parts that have no importable name, such as a local class, needs it.
        trust: The code that the file may name, beyond the layers, solvers and activations of
            node_train and its libraries. Each entry is "module:name", or a module or package,
            which stands for all that it defines. It is imported, and the model may call it.

    Raises:
        ValueError: If the model names other code, or code that has changed since training, or
            if it is float64 and JAX is not in its 64-bit mode.
    """
    trust = [trust] if isinstance(trust, str) else list(trust)
    if not all(isinstance(entry, str) and entry for entry in trust):
        raise ValueError(f'trust must list names, such as ["my_module"], not {trust!r}.')
    tensors, metadata = read_model(Path(run_dir))
    if needs_float64(tensors) and not jax.config.jax_enable_x64:  # pyright: ignore
        raise ValueError(
            f"The model in {run_dir} is float64, and JAX would round it to float32. Call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    if like is not None:
        return fill(like, tensors)
    arrays = {name: jnp.asarray(x) for name, x in tensors.items()}
    arrays |= {name: jax.random.wrap_key_data(arrays[name]) for name in metadata["random_keys"]}
    try:
        _require_trusted_and_unchanged(metadata, trust)
        model = structure.rebuild(metadata["structure"], arrays)
        # A snapshot has the model's first settings, and training may have raised this one since.
        return allowing_steps(model, metadata.get("execution", {}).get("max_steps"))
    except structure.UndescribedError as error:
        raise ValueError(
            f"The model contains {error}, which cannot be imported here. {_USE_LIKE}"
        ) from None


def _require_trusted_and_unchanged(metadata: Mapping[str, Any], trust: Sequence[str]) -> None:
    paths = _users_code(metadata["structure"])
    if refused := [path for path in paths if not is_trusted(path, trust)]:
        # The message offers a line to paste, so the file must not get to write more of it.
        if not all(re.fullmatch(r"[\w.]+:\w+", path) for path in refused):
            raise DamagedError(f"The model names {refused!r}, which are not all import paths.")
        wanted = [*trust, *refused]
        raise ValueError(
            f"The model names {', '.join(refused)}. Loading it would import that code, and using "
            f"it would run it. If you know the code and trust it, pass trust={wanted} to nt.load, "
            f"or 'trust=[{','.join(wanted)}]' to node-train predict. Or else: {_USE_LIKE}"
        )
    for path in paths:
        stored = metadata.get("code", {}).get(path)
        if not checksums.is_unchanged(structure.find(path), path.partition(":")[2], stored):
            raise ValueError(
                f"{path} may not be what the model was trained with: the name, its code or a "
                f"value that it reads can have changed since. Restore it. Or else: {_USE_LIKE}"
            )


def _snapshots(run_dir: Path) -> list[Path]:
    """Oldest first."""
    return sorted((run_dir / "snapshots").glob("step-*.safetensors"))


def write_snapshot(run_dir: Path, tree: PyTree, metadata: Mapping[str, Any], keep: int) -> None:
    path = run_dir / "snapshots" / _snapshot_name(metadata["step"])
    path.parent.mkdir(exist_ok=True)
    write(path, tree, metadata)
    for stale in [
        *[p for p in _snapshots(run_dir) if p <= path][:-keep],
        *path.parent.glob("*.partial"),
    ]:
        stale.unlink()


def _step_of_model(run_dir: Path, warn: Callable[[str], None]) -> int | None:
    """How far the run had got when it wrote its model. None if there is no sound model."""
    if not (run_dir / MODEL_FILE).exists():
        return None
    try:
        metadata = read_model(run_dir)[1]
    except DamagedError as error:
        warn(f"{error} It will be written again.")
        return None
    return migrations.reached_step(metadata)


def _latest_snapshot(run_dir: Path, warn: Callable[[str], None]) -> tuple[Tensors, dict] | None:
    paths = _snapshots(run_dir)
    for path in reversed(paths):
        try:
            return read(path)
        except DamagedError as error:
            warn(f"{error} Trying the snapshot before it.")
    if paths:
        raise DamagedError(f"Every snapshot in {run_dir} is damaged. Start in another run_dir.")
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """The latest sound snapshot of a run."""

    tensors: Tensors
    metadata: dict[str, Any]
    config: dict[str, Any] | None
    # The step at which the folder's model was written. It is later if snapshots have been lost.
    model_step: int

    @classmethod
    def find(cls, run_dir: Path, steps: int, warn: Callable[[str], None]) -> "Stored | None":
        """Refuses to go on to `steps` if that would replace the model with a less trained one."""
        model_step = _step_of_model(run_dir, warn)
        found, path = _latest_snapshot(run_dir, warn), run_dir / "config.json"
        if found is None:
            if model_step is None:
                return None
            raise ValueError(
                f"{run_dir} has a trained model but no snapshot, so resuming would start afresh "
                "and replace that model. To go on from its weights, train in another run_dir, "
                f"from nt.load's model or with init_from={run_dir}."
            )
        config = migrations.config(read_json(path)) if path.exists() else None
        stored = cls(found[0], migrations.snapshot_metadata(found[1]), config, model_step or 0)
        if max(stored.step, steps) < stored.model_step:
            raise ValueError(
                f"The model in {run_dir} is of step {stored.model_step}, but the latest sound "
                f"snapshot is of step {stored.step}, so steps={steps} would replace it with an "
                f"earlier one. Set steps to {stored.model_step} or more."
            )
        return stored

    @property
    def step(self) -> int:
        return self.metadata["step"]
