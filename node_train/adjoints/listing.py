"""Lays a jaxpr out as one list of operations, which can be run in any parts."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

from ..backend.jaxprs import as_written, unclosed


class Operation(NamedTuple):
    """An equation whose variables are numbered, since a jitted function may be called twice."""

    equation: JaxprEqn
    inputs: list[int]
    outputs: list[int]

    def __call__(self, operands: Sequence[Any], **changes: Any) -> list[Any]:
        """Return its results on `operands`, with `changes` to its parameters."""
        equation, primitive = self.equation, self.equation.primitive
        with as_written(equation):
            made = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
        return made if primitive.multiple_results else [made]


class Listing:
    """A jaxpr as one list of operations, with jitted functions inlined."""

    def __init__(self, closed: Any, arguments: Sequence[Any]) -> None:
        self.operations: list[Operation] = []
        # The arguments, constants and literals.
        self.given: dict[int, Any] = {}
        self._numbers = itertools.count()
        self.arguments = [self._give(x) for x in arguments]
        self.results = self._inline(closed, self.arguments)
        # The abstract values of the arguments, and of all that the operations make.
        self.types: dict[int, Any] = dict(zip(self.arguments, closed.in_avals, strict=True))
        for equation, _, outputs in self.operations:
            self.types |= zip(outputs, (v.aval for v in equation.outvars), strict=True)

    def _give(self, value: Any) -> int:
        """Give a number to a value that no operation makes, and return the number."""
        number = next(self._numbers)
        self.given[number] = value
        return number

    def _inline(self, closed: Any, inputs: list[int]) -> list[int]:
        """Append the operations of a closed jaxpr, and return the numbers of its results."""
        jaxpr = unclosed(closed)
        numbers = dict(zip(jaxpr.constvars, map(self._give, closed.consts), strict=True))
        numbers |= zip(jaxpr.invars, inputs, strict=True)

        def read(atoms: Sequence[Any]) -> list[int]:
            return [self._give(x.val) if isinstance(x, Literal) else numbers[x] for x in atoms]

        for equation in jaxpr.eqns:
            if equation.primitive.name == "jit":
                outputs = self._inline(equation.params["jaxpr"], read(equation.invars))
            else:
                outputs = [next(self._numbers) for _ in equation.outvars]
                self.operations.append(Operation(equation, read(equation.invars), outputs))
            numbers |= zip(equation.outvars, outputs, strict=True)
        return read(jaxpr.outvars)

    def depending_on(self, sources: Iterable[int]) -> set[int]:
        """Return `sources`, and the values that depend on them."""
        found = set(sources)
        for _, inputs, outputs in self.operations:
            if not found.isdisjoint(inputs):
                found.update(outputs)
        return found

    def needed_for(self, wanted: Iterable[int], known: Container[int] = ()) -> list[Operation]:
        """Return the operations that it takes to get the `wanted` values from the `known` ones."""
        missing, found = set(wanted), []
        for operation in reversed(self.operations):
            if any(n in missing and n not in known for n in operation.outputs):
                missing.update(operation.inputs)
                found.append(operation)
        return found[::-1]

    def compute(self, known: dict[int, Any], wanted: Sequence[int]) -> list[Any]:
        """Return the `wanted` values, from the `known` ones and only the operations they need."""
        return evaluate(self.needed_for(wanted, known), self.given | known, wanted)


def evaluate(
    operations: Sequence[Operation], known: dict[int, Any], wanted: Sequence[int]
) -> list[Any]:
    """Run `operations` from the `known` values, and return the `wanted` ones."""
    values = dict(known)
    for operation in operations:
        results = operation([values[n] for n in operation.inputs])
        values |= zip(operation.outputs, results, strict=True)
    return [values[n] for n in wanted]
