"""Tells whether a name still stands for the code that a model was trained with.

A model file holds only the name of a user's function or class. By the time it is loaded, the name
may be bound to another function, or the function or a value that it reads may have been edited.
"""

import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from .migrations import is_unchanged_without_checksums

_PYTHON = sys.implementation.cache_tag
Reader = Callable[[types.FunctionType], str]


def of_code(thing: Any) -> dict[str, dict[str, str]]:
    """The checksums of a function, under "", or of each method of a class.

    Bytecode is what really runs, but only the source is the same in another version of Python.
    """
    functions = _methods(thing) if isinstance(thing, type) else {"": thing}
    readers = {_PYTHON: _bytecode, "source": _source}
    return {
        kind: {name: _checksum(x, _package(thing), read) for name, x in functions.items()}
        for kind, read in readers.items()
    }


def is_unchanged(thing: Any, name: str, stored: Mapping[str, dict[str, str]] | None) -> bool:
    """A class may have gained methods."""
    if stored is None:
        return is_unchanged_without_checksums(thing, name)
    kind = _PYTHON if _PYTHON in stored else "source"
    return stored[kind].items() <= of_code(thing)[kind].items()


def _methods(kind: type) -> dict[str, Any]:
    """Those that training may have called. `predict` is for afterwards, and may be mended."""
    own = [base for base in kind.__mro__ if _package(base) == _package(kind)]
    names = {name for base in own for name in vars(base) if not name.startswith("__")}
    members = {name: getattr(kind, name, None) for name in (names | {"__call__"}) - {"predict"}}
    return {k: x for k, x in sorted(members.items()) if callable(x) or isinstance(x, property)}


def _bytecode(function: types.FunctionType) -> str:
    def listed(x: Any) -> Any:
        if isinstance(x, types.CodeType):
            constants = [listed(c) for c in x.co_consts]
            return x.co_code, x.co_names, x.co_varnames, constants
        if isinstance(x, str) and x == function.__doc__:
            return None
        return sorted(map(repr, x)) if isinstance(x, frozenset) else x

    return repr(listed(function.__code__))


def _source(function: types.FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # It was typed at a prompt.
        return _bytecode(function)


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    return {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}.union(*inner)


def _checksum(root: Any, package: str, read: Reader) -> str:
    """Of a function, with the values that it reads and all that it calls in `package`."""
    seen = {}

    def parts(x: Any) -> Iterator[Any]:
        if x is None or isinstance(x, bool | int | float | complex | str | bytes):
            yield x
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            yield _of_array(x)
        elif id(x) not in seen:
            seen[id(x)] = x
            yield from contents(x)

    def contents(x: Any) -> Iterator[Any]:
        if isinstance(x, tuple | list):
            for item in x:
                yield from parts(item)
        elif isinstance(x, dict):
            yield from parts(list(x.items()))
        elif isinstance(x, functools.partial):
            yield from parts([x.func, x.args, x.keywords])
        elif isinstance(x, types.MethodType):
            yield from parts([x.__func__, x.__self__])
        elif isinstance(x, property):
            yield from parts(x.fget)
        elif isinstance(x, types.ModuleType):
            yield x.__name__
        elif not isinstance(x, type) and hasattr(x, "__wrapped__"):
            yield from parts(x.__wrapped__)
        elif _package(x) != package:
            # A library may be upgraded, so only which of its functions this is counts.
            yield getattr(x, "__name__", type(x).__name__)
        elif isinstance(x, type):
            yield from parts(_methods(x))
        elif isinstance(x, types.FunctionType):
            yield read(x)
            yield from parts([x.__defaults__, x.__kwdefaults__, _used_by(x)])
        else:
            yield from parts([type(x), getattr(x, "__dict__", None)])

    return hashlib.sha256(repr(list(parts(root))).encode()).hexdigest()


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _used_by(function: types.FunctionType) -> list[Any]:
    """What it has closed over, and the globals that it reads."""
    used = []
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # The variable was never assigned.
            continue
    names = sorted(_names(function.__code__) & set(function.__globals__))
    return used + [function.__globals__[name] for name in names]


def _of_array(x: Any) -> str:
    if isinstance(x, jax.core.Tracer):
        return "no value"
    if isinstance(x, jax.Array) and (x.is_deleted() or not x.is_fully_addressable):
        return "no value"
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return hashlib.sha256(np.asarray(x).tobytes()).hexdigest()
