"""Splits a step's arguments into arrays and the rest, and says how two sets of them differ."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
from jaxtyping import PyTree

# A tree's structure, and its leaves with None where the arrays were.
Layout = tuple[Any, list[Any]]
Shapes = tuple[tuple[tuple[int, ...], Any], ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """Carries what is not an array out of a traced function."""

    value: Any


def is_dynamic(leaf: Any) -> bool:
    return eqx.is_array(leaf) or type(leaf) in (jax.ShapeDtypeStruct, jax.Ref)


def split(tree: PyTree) -> tuple[list[Any], Layout]:
    leaves, structure = jax.tree.flatten(tree)
    marked = [(leaf, is_dynamic(leaf)) for leaf in leaves]
    rest = [None if is_array else leaf for leaf, is_array in marked]
    return [leaf for leaf, is_array in marked if is_array], (structure, rest)


def join(arrays: Sequence[Any], layout: Layout) -> PyTree:
    structure, rest = layout
    remaining = iter(arrays)
    return structure.unflatten([next(remaining) if leaf is None else leaf for leaf in rest])


def require_concrete(arrays: Sequence[Any]) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise ValueError(
            "Call nt.plan, and a function under nt.jit, outside jit, grad and vmap: they "
            "compile the step themselves. Move nt.jit to the outermost function."
        ) from None


def require_hashable(names: Sequence[str], layout: Layout) -> None:
    for name, leaf in zip(_leaf_names(names, layout), layout[1], strict=True):
        try:
            hash(leaf)
        except TypeError:
            raise TypeError(
                f"`{name}` is neither an array nor hashable, so a change in it could not be seen. "
                f"Make {type(leaf).__name__} a frozen dataclass or a pytree, such as an eqx.Module."
            ) from None


def shapes_of(arrays: Sequence[Any]) -> Shapes:
    canonical = jax.dtypes.canonicalize_dtype
    return tuple((x.shape, canonical(x.dtype, allow_extended_dtype=True)) for x in arrays)


def names_of(fn: Callable, count: int) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[i] if i < len(named) else f"argument {i}" for i in range(count)]


def _named_leaves(names: Sequence[str], args: Sequence[PyTree]) -> list[tuple[str, Any]]:
    return [
        (name + jax.tree_util.keystr(path), leaf)
        for name, arg in zip(names, args, strict=True)
        for path, leaf in jax.tree.leaves_with_path(arg)
    ]


def _leaf_names(names: Sequence[str], layout: Layout) -> list[str]:
    structure, rest = layout
    return [name for name, _ in _named_leaves(names, structure.unflatten(range(len(rest))))]


def array_names(names: Sequence[str], layout: Layout) -> list[str]:
    pairs = zip(_leaf_names(names, layout), layout[1], strict=True)
    return [name for name, static in pairs if static is None]


def changed_shapes(names: Sequence[str], args: Sequence[PyTree], planned: Shapes) -> str | None:
    """Describe the first array in `args` whose shape or dtype is not the planned one, if any."""
    arrays = [(name, x) for name, x in _named_leaves(names, args) if is_dynamic(x)]
    for (name, x), (shape, dtype) in zip(arrays, planned, strict=True):
        ((new_shape, new_dtype),) = shapes_of([x])
        if (new_shape, new_dtype) != (shape, dtype):
            return f"`{name}` is {new_dtype}{list(new_shape)} and not {dtype}{list(shape)}"
    return None


def changed_layout(names: Sequence[str], new: Layout, planned: Layout) -> str:
    """Return a message that says how the layout `new` differs from the planned one."""
    parts = [structure.children() for structure, _ in (new, planned)]
    if len(parts[0]) != len(names):
        return f"The step takes {len(names)} arguments ({', '.join(names)}), not {len(parts[0])}."
    for name, found, expected in zip(names, *parts, strict=True):
        if found != expected:
            return (
                f"`{name}` has another tree structure or another static field than the planned "
                "one. Plan again for it."
            )
    labels = _leaf_names(names, new)
    name, *values = next(
        row for row in zip(labels, new[1], planned[1], strict=True) if row[1] != row[2]
    )
    found, expected = ("an array" if value is None else repr(value) for value in values)
    return (
        f"`{name}` is {found}, but was planned as {expected}. What is not an array is compiled "
        "in. Pass changing numbers as arrays, both when planning and calling, or plan again."
    )
