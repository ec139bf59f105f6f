"""Splits one call of a user's step into what is traced and what is compiled in."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from ..backend.jit_keys import jit_key
from . import nnx
from .arguments import Layout, is_dynamic, join, split


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class StepCall:
    """Holds the arguments of a call: the positional ones, and then the values of `keywords`."""

    arrays: list[Any]
    layout: Layout
    keywords: tuple[str, ...]
    # Whether NNX objects have been turned into plain data.
    has_objects: bool

    @property
    def args(self) -> tuple:
        # A Python number that is traced has to look like an array to the planner.
        return join([x if is_dynamic(x) else jnp.asarray(x) for x in self.arrays], self.layout)

    @property
    def numbers(self) -> dict[int, int | float]:
        """The static Python numbers, by their place among the leaves."""
        return {place: x for place, x in enumerate(self.layout[1]) if type(x) in (int, float)}

    def key(self) -> tuple[Hashable, tuple]:
        """Return all that tells programs apart: first the rest, and then the Python numbers."""
        structure, rest = self.layout
        # The types are there since 1, 1.0 and True are equal.
        types, numbers = tuple(map(type, rest)), {}
        if int in types or float in types:
            numbers = self.numbers
            rest = [None if place in numbers else x for place, x in enumerate(rest)]
        static = self.keywords, structure, types, tuple(rest)
        return (static, jit_key(self.arrays)), tuple(numbers.items())

    def with_numbers(self, numbers: Mapping[int, int | float]) -> "StepCall":
        structure, rest = self.layout
        rest = [numbers.get(place, x) for place, x in enumerate(rest)]
        return dataclasses.replace(self, layout=(structure, rest))

    def with_traced(self, places: Sequence[int] | frozenset[int]) -> "StepCall":
        """Return the call with the Python numbers at those places among its arrays."""
        (structure, rest), remaining = self.layout, iter(self.arrays)
        leaves = [next(remaining) if x is None else x for x in rest]
        rest = [None if place in places else x for place, x in enumerate(rest)]
        arrays = [leaf for leaf, static in zip(leaves, rest, strict=True) if static is None]
        return StepCall(arrays, (structure, rest), self.keywords, self.has_objects)

    def positional(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Return `step` as a function of arguments that are laid out as this call's are."""
        keywords, has_objects = self.keywords, self.has_objects

        def call(*args: PyTree) -> PyTree:
            count = len(args) - len(keywords)
            return step(*args[:count], **dict(zip(keywords, args[count:], strict=True)))

        return (lambda *args: nnx.call_on_pytrees(call, args)) if has_objects else call


def with_call(action: Callable[[StepCall], Any], args: tuple, kwargs: dict, *, runs: bool) -> Any:
    """Return `action(call)`. If that `runs` the step, NNX objects among the arguments change."""
    keywords = tuple(sorted(kwargs))
    args = (*args, *map(kwargs.get, keywords))
    if not nnx.has_objects(args):
        return action(StepCall(*split(args), keywords, has_objects=False))
    with nnx.as_pytrees(args) as args:
        result = action(StepCall(*split(args), keywords, has_objects=True))
        return nnx.update_objects(result) if runs else result
