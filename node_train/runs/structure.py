"""Describes a model's classes and settings as JSON, so that it can be rebuilt without pickle."""

import dataclasses
import functools
import importlib
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import diffrax
import equinox as eqx
import jax
from jaxtyping import PyTree

from .migrations import MOVED, field_defaults, was_not_described

# Names here outlast their libraries' private layout, so they are tried first.
_PUBLIC_MODULES = ("jax.nn", "jax.numpy", "equinox.nn", "diffrax")
_TAGS = {path: tag for tag, path in MOVED.items()}


def _markers() -> dict[str, Any]:
    """Objects of other libraries that have no name to import them by, by the name of their type."""
    marker = diffrax.Kvaerno3().root_finder.rtol  # Stands for the controller's tolerance.
    return {type(marker).__name__: marker}


class UndescribedError(ValueError):
    """A part of the model, such as a local function, that no other process can find by name."""


@dataclasses.dataclass(frozen=True)
class _Tensor:
    name: str


def tensor_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _import_path(thing: Any) -> str | None:
    for module in (*_PUBLIC_MODULES, getattr(thing, "__module__", "")):
        names = [k for k, v in vars(sys.modules.get(module, object)).items() if v is thing]
        if names:
            own = getattr(thing, "__name__", None)
            path = f"{module}:{own if own in names else names[0]}"
            return _TAGS.get(path, path)
    return None


def describe(model: PyTree) -> Any:
    def named(path: Any, leaf: Any) -> Any:
        return _Tensor(tensor_name(path)) if eqx.is_array(leaf) else leaf

    return _encode(jax.tree.map_with_path(named, model))


def _encode(node: Any) -> Any:
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, _Tensor):
        return {"tensor": node.name}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_encode(item) for item in node]}
    if type(node) is dict:
        return {"dict": [[_encode(key), _encode(value)] for key, value in node.items()]}
    if isinstance(node, eqx.nn.State):
        values, keys = node.tree_flatten()
        # A state that `make_with_state` did not make has keys that no other process shares.
        if all(isinstance(key, str) for key in keys):
            return {"state": _encode(dict(zip(keys, values, strict=True)))}
    kind = _import_path(type(node))
    if isinstance(node, eqx.Module):
        fields = {f.name: _encode(getattr(node, f.name)) for f in dataclasses.fields(node)}
        return {"module": kind, "fields": fields} if kind else {"unknown": type(node).__name__}
    if isinstance(node, tuple) and kind:
        return {"namedtuple": kind, "items": [_encode(item) for item in node]}
    if callable(node) and (path := _import_path(node)):
        return {"function": path}
    return {"unknown": getattr(node, "__qualname__", type(node).__name__)}


def named_code(node: Any) -> set[str]:
    """The import path, as it is today, of each class and function in a description."""
    if isinstance(node, list):
        return set().union(*map(named_code, node))
    if not isinstance(node, dict):
        return set()
    paths = [str(node[key]) for key in ("module", "namedtuple", "function") if key in node]
    # The names of fields are the user's, and may be any of those three.
    inner = [
        list(x.values()) if isinstance(x, dict) and k == "fields" else x for k, x in node.items()
    ]
    return {MOVED.get(path, path) for path in paths} | named_code(inner)


def find(path: str, base: type = object) -> Any:
    module, _, name = MOVED.get(path, path).partition(":")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise UndescribedError(path) from None
    if base is not object and not (isinstance(found, type) and issubclass(found, base)):
        raise UndescribedError(path)
    return found


def _with_defaults(old: dict[str, Any]) -> dict[str, Any]:
    try:
        defaults = field_defaults(find(old["module"], eqx.Module))
    except UndescribedError:
        return old
    return old | {"fields": {k: _encode(v) for k, v in defaults.items()} | old["fields"]}


def rebuild(node: Any, tensors: Mapping[str, Any]) -> PyTree:
    """Imports all that the description names, so check its `named_code` first."""
    again = functools.partial(rebuild, tensors=tensors)
    match node:
        case {"tensor": name}:
            return tensors[name]
        case {"tuple": items}:
            return tuple(map(again, items))
        case {"list": items}:
            return list(map(again, items))
        case {"dict": pairs}:
            return {again(key): again(value) for key, value in pairs}
        case {"state": items}:
            values = again(items)
            return eqx.nn.State.tree_unflatten(tuple(values), tuple(values.values()))
        case {"namedtuple": path, "items": items}:
            return tuple.__new__(find(path, tuple), map(again, items))
        case {"module": path, "fields": fields}:
            kind = find(path, eqx.Module)
            # Any other name could stand in for a method.
            if extra := set(fields) - {field.name for field in dataclasses.fields(kind)}:
                raise UndescribedError(f"{path} with a field {min(extra)!r}")
            module = object.__new__(kind)
            values = field_defaults(kind) | {k: again(v) for k, v in fields.items()}
            for name, value in values.items():
                object.__setattr__(module, name, value)
            return module
        case {"function": path}:
            return find(path)
        case {"unknown": name} if name in _markers():
            return _markers()[name]
        case {"unknown": name}:
            raise UndescribedError(name)
    return node


def _differ_by_rounding(old: Any, new: Any) -> bool:
    """What is computed from the data, such as a mean, can end in other digits on another CPU."""
    are_floats = isinstance(old, float) and isinstance(new, float)
    return are_floats and math.isclose(old, new, rel_tol=1e-12, abs_tol=1e-15)


def differences(old: Any, new: Any, where: str = "model") -> Iterator[str]:
    """The settings in which two descriptions differ, in words."""
    if was_not_described(old, where):
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == {"module", "fields"}:
        old = _with_defaults(old) if old["module"] == new.get("module") else old
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            is_field = key not in ("fields", "tuple", "list", "dict", "items", "function", "module")
            yield from differences(old[key], new[key], f"{where}.{key}" if is_field else where)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for i, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}.{i}")
    elif repr(old) != repr(new) and not _differ_by_rounding(old, new):
        yield f"{where} was {old!r:.60} and is now {new!r:.60}"
