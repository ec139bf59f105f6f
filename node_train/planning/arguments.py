"""Splits a step's arguments into arrays and the rest, and says how two sets of them differ."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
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
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def split(tree: PyTree) -> tuple[list[Any], Layout]:
    leaves, structure = jax.tree.flatten(tree)
    marked = [(leaf, is_dynamic(leaf)) for leaf in leaves]
    rest = [None if is_array else leaf for leaf, is_array in marked]
    return [leaf for leaf, is_array in marked if is_array], (structure, rest)


def join(arrays: Sequence[Any], layout: Layout) -> PyTree:
    structure, rest = layout
    remaining = iter(arrays)
    return structure.unflatten([next(remaining) if leaf is None else leaf for leaf in rest])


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


def array_names(names: Sequence[str], layout: Layout) -> list[str]:
    structure, rest = layout
    labelled = _named_leaves(names, structure.unflatten(range(len(rest))))
    return [name for name, place in labelled if rest[place] is None]


def changed_shapes(names: Sequence[str], args: Sequence[PyTree], planned: Shapes) -> str:
    """The first array in `args` whose shape or dtype is not the planned one, in words."""
    arrays = [(name, x) for name, x in _named_leaves(names, args) if is_dynamic(x)]
    for (name, x), (shape, dtype) in zip(arrays, planned, strict=True):
        ((new_shape, new_dtype),) = shapes_of([x])
        if (new_shape, new_dtype) != (shape, dtype):
            return f"`{name}` is {new_dtype}{list(new_shape)} and not {dtype}{list(shape)}"
    raise AssertionError("The shapes are the planned ones.")


def changed_layout(names: Sequence[str], new: Layout, planned: Layout) -> str:
    """Why arguments of the layout `new` cannot be taken."""
    parts = [structure.children() for structure, _ in (new, planned)]
    if len(parts[0]) != len(names):
        return f"The step takes {len(names)} arguments ({', '.join(names)}), not {len(parts[0])}."
    for name, found, expected in zip(names, *parts, strict=True):
        if found != expected:
            return (
                f"`{name}` has another tree structure or another static field than the planned "
                "one. Plan again for it."
            )
    labels = [name for name, _ in _named_leaves(names, new[0].unflatten(range(len(new[1]))))]
    name, *values = next(
        row for row in zip(labels, new[1], planned[1], strict=True) if row[1] != row[2]
    )
    found, expected = ("an array" if value is None else repr(value) for value in values)
    return (
        f"`{name}` is {found}, but was planned as {expected}. What is not an array is compiled "
        "in. Pass changing numbers as arrays, both when planning and calling, or plan again."
    )
