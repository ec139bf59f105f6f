"""Decides which of the classes and functions that a model file names may be rebuilt.

A file can name anything, importing a module runs it, and a rebuilt model calls what it holds. So
by default only code that can do nothing but compute is accepted.
"""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.special

# Their modules only call what their fields hold, which is checked in its turn.
_LIBRARIES = ("equinox", "diffrax", "optimistix", "lineax")
_OWN_FUNCTIONS = ("node_train.zoo", "node_train.solvers")
_OWN_CLASSES = (
    *_OWN_FUNCTIONS,
    "node_train.adjoints",
    "node_train.flows",
    "node_train.identification",
    "node_train.integrator",
    "node_train.tasks",
)
# The defaults of those libraries' layers and solvers.
_LIBRARY_FUNCTIONS = ("_identity", "max_norm", "rms_norm", "two_norm")
_JITTED = type(jax.jit(abs))
_OF_JAX_NUMPY = ("abs", "max", "mean", "min", "prod", "ravel", "sum")
_OF_JAX_LAX = ("add", "max", "min", "erf", "exp", "logistic", "sin", "cos", "stop_gradient", "tanh")


def _is_within(module: str, packages: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _home(thing: Any) -> str:
    return getattr(thing, "__module__", None) or ""


def _only_computes(thing: Any) -> bool:
    # jax.numpy also has functions that read and write files. Those are not compiled.
    compiled = [
        x for x in vars(jnp).values() if isinstance(x, (_JITTED, jnp.ufunc, jax.custom_jvp))
    ]
    functions = [
        *compiled,
        *(getattr(jnp, name) for name in _OF_JAX_NUMPY),
        *(getattr(jax.lax, name) for name in _OF_JAX_LAX),
        *(x for module in (jax.nn, jax.scipy.special) for x in _public(module) if callable(x)),
    ]
    return isinstance(thing, type(jnp.float32)) or any(thing is x for x in functions)


def _public(module: Any) -> list[Any]:
    return [value for name, value in vars(module).items() if not name.startswith("_")]


def is_known_safe(path: str) -> bool:
    """`path` is "module:name". Nothing but our own modules is imported to find out."""
    module, _, name = path.partition(":")
    if _is_within(module, _OWN_CLASSES):
        try:
            importlib.import_module(module)
        except ModuleNotFoundError:
            return False
    elif not _is_within(module, ("jax", *_LIBRARIES)):
        return False
    thing = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if _only_computes(thing):
        return True
    # A module also holds all that it has imported, so what counts is where a thing was defined.
    if isinstance(thing, type):
        return issubclass(thing, eqx.Module) and _is_within(_home(thing), _OWN_CLASSES + _LIBRARIES)
    if _is_within(_home(thing), _LIBRARIES):
        return name in _LIBRARY_FUNCTIONS
    return callable(thing) and _is_within(_home(thing), _OWN_FUNCTIONS)


def is_trusted(path: str, trust: Sequence[str]) -> bool:
    """Whether the user has named `path` itself, or a module or package that defines it."""
    module, _, name = path.partition(":")
    if path in trust:
        return True
    if not _is_within(module, trust):
        return False
    try:
        thing = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return True  # Rebuilding says that it is missing.
    return _is_within(_home(thing), trust)
