"""Describes a model's classes and settings as JSON, so that it can be rebuilt without pickle."""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

# Names here outlast their libraries' private layout, so they are tried first.
_PUBLIC_MODULES = ("jax.nn", "jax.numpy", "equinox.nn", "diffrax")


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
            return f"{module}:{own if own in names else names[0]}"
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
    kind = _import_path(type(node))
    if isinstance(node, eqx.Module):
        fields = {f.name: _encode(getattr(node, f.name)) for f in dataclasses.fields(node)}
        return {"module": kind, "fields": fields} if kind else {"unknown": type(node).__name__}
    if isinstance(node, tuple) and kind:
        return {"namedtuple": kind, "items": [_encode(item) for item in node]}
    if callable(node) and (path := _import_path(node)):
        return {"function": path}
    return {"unknown": getattr(node, "__qualname__", type(node).__name__)}


def _find(path: str, base: type = object) -> Any:
    module, name = path.split(":")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise UndescribedError(path) from None
    if base is not object and not (isinstance(found, type) and issubclass(found, base)):
        raise UndescribedError(path)
    return found


def rebuild(node: Any, tensors: Mapping[str, Any]) -> PyTree:
    """Imports what the description names, but calls none of it."""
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
        case {"namedtuple": path, "items": items}:
            return tuple.__new__(_find(path, tuple), map(again, items))
        case {"module": path, "fields": fields}:
            module = object.__new__(_find(path, eqx.Module))
            for name, value in fields.items():
                object.__setattr__(module, name, again(value))
            return module
        case {"function": path}:
            return _find(path)
        case {"unknown": name}:
            raise UndescribedError(name)
    return node


def differences(old: Any, new: Any, where: str = "model") -> Iterator[str]:
    """The settings in which two descriptions differ, in words."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            is_field = key not in ("fields", "tuple", "list", "dict", "items", "function", "module")
            yield from differences(old[key], new[key], f"{where}.{key}" if is_field else where)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for i, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}.{i}")
    elif repr(old) != repr(new):
        yield f"{where} was {old!r:.60} and is now {new!r:.60}"
