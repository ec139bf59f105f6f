"""Follows the arrays of a compiled program through its text, to find what is live at each point.

The text lists operations in the order in which they run, for a CPU, a GPU and a target alike. XLA's
own buffer assignment would not do: it is missing for a target, and has no lifetimes on a CPU.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

_OPERATION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)(\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|condition|to_apply|_computation|_computations)=(\{[^}]*\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
_DTYPES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex", "pred": "bool"}
_SAME_ARRAYS = ("bitcast", "while", "opt-barrier", "add-dependency")
_NEVER_IN_PLACE = ("copy", "dot", "convolution", "transpose")


@dataclasses.dataclass(eq=False)
class Array:
    """An array that a compiled program makes or is given."""

    shape: tuple[int, ...]
    dtype: str
    bytes: int
    # The attributes of the operation that makes it.
    origin: str
    # The array's position among the program's arguments, if it is one.
    argument: int | None = None


class _Operation(NamedTuple):
    name: str
    types: str
    kind: str
    operands: str
    attributes: str


class Lifetimes:
    """Finds the arrays that are live at each operation of a compiled program's HLO text.

    A loop's body is visited once. An operation is assumed to overwrite an operand of the same shape
    and dtype that nothing reads afterwards.
    """

    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[_Operation]] = {}
        for block in text.split("\n\n"):
            head, *lines = block.strip().splitlines() or [""]
            found = [_Operation(*x.groups()) for x in map(_OPERATION.match, lines) if x]
            if found and (name := _NAME.search(head)):
                self._computations["" if head.startswith("ENTRY") else name[1]] = found
        self._files = dict(re.findall(r'^(\d+) "(.*)"$', text.partition("FunctionNames")[0], re.M))
        places = re.findall(r"^(\d+) \{file_name_id=(\d+) .*? line=(\d+)", text, re.M)
        self._places = {number: (file, int(line)) for number, file, line in places}
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text, re.M)
        # XLA prints a parent's number one too high.
        self._frames = {int(number): (place, int(parent) - 1) for number, place, parent in frames}
        # `profile` has the live bytes at each operation, and `at_peak` the arrays at its maximum.
        self.profile: list[int] = []
        self.at_peak: list[Array] = []
        self._peak_bytes = -1
        self.arguments = sum(x.kind == "parameter" for x in self._computations.get("", ()))
        self._run("", None, set())

    def frames(self, array: Array) -> Iterator[tuple[str, int]]:
        """Yield the file and line of each frame that made `array`, the innermost first."""
        found = re.search(r"stack_frame_id=(\d+)", array.origin)
        number = int(found[1]) if found else 0
        while number in self._frames:
            place, parent = self._frames[number]
            yield self._files[self._places[place][0]], self._places[place][1]
            number = min(parent, number - 1)

    def _run(self, name: str, arguments: list[Any] | None, outside: set[Array]) -> None:
        """Visit one computation's operations, while the arrays `outside` stay live."""
        operations = self._computations.get(name, [])
        values = {}
        given = {}
        for operation in operations:
            given[operation.name] = [
                values[x] for x in _NAME.findall(operation.operands) if x in values
            ]
            values[operation.name] = _value(operation, given[operation.name], arguments)
        last_use = {x: n for n, each in enumerate(operations) for x in _leaves(given[each.name])}
        results = _leaves(values[operations[-1].name]) if operations else []
        own_arguments = [
            x for value in values.values() for x in _leaves(value) if x.argument is not None
        ]
        last_use |= dict.fromkeys([*results, *own_arguments], len(operations))
        # The caller has counted what it passes, and where the results go.
        live: dict[Array, Array | None] = {x: x for x in (*_leaves(arguments), *own_arguments)}
        if arguments is not None:
            live |= dict.fromkeys(results)
        for n, operation in enumerate(operations):
            dying = [x for x in dict.fromkeys(_leaves(given[operation.name])) if last_use[x] == n]
            reusable = (
                [] if operation.kind in _NEVER_IN_PLACE else [x for x in dying if live.get(x)]
            )
            for new in (x for x in _leaves(values[operation.name]) if x not in live):
                like = next(
                    (x for x in reusable if (x.shape, x.dtype) == (new.shape, new.dtype)), None
                )
                live[new] = live[reusable.pop(reusable.index(like))] if like else new
            now = outside | set(filter(None, live.values()))
            self._note(now)
            if operation.kind in ("while", "call", "conditional"):
                self._run_called(operation, given[operation.name], now)
            unused = [x for x in _leaves(values[operation.name]) if x not in last_use]
            for array in (*dying, *unused):
                live[array] = None

    def _run_called(self, operation: _Operation, operands: list[Any], outside: set[Array]) -> None:
        """Visit the computations that a loop, a call or a conditional runs."""
        names = _NAME.findall(" ".join(_CALLED.findall(operation.attributes)))
        for number, name in enumerate(names, start=1):
            is_branch = operation.kind == "conditional"
            self._run(name, operands[number : number + 1] if is_branch else operands, outside)

    def _note(self, live: set[Array]) -> None:
        self.profile.append(sum(array.bytes for array in live))
        if self.profile[-1] > self._peak_bytes:
            self._peak_bytes = self.profile[-1]
            self.at_peak = sorted(live, key=lambda array: (-array.bytes, array.origin))


def _leaves(value: Any) -> list[Array]:
    return jax.tree.leaves(value)


def _value(operation: _Operation, operands: list[Any], arguments: list[Any] | None) -> Any:
    """Return an operation's result: an array, a list for a tuple, or None if it takes no memory."""
    kind = operation.kind
    if kind == "tuple":
        return operands
    if kind == "get-tuple-element":
        index = int(operation.attributes.partition("index=")[2].split(",")[0])
        is_known = isinstance(operands[0], list) and index < len(operands[0])
        return operands[0][index] if is_known else None
    if kind in _SAME_ARRAYS or kind.endswith("-done"):
        return operands[0]
    if kind == "constant":
        return None
    argument = int(operation.operands) if kind == "parameter" else None
    if argument is not None and arguments is not None:
        return next(itertools.islice(arguments, argument, None), None)
    arrays = []
    for letters, bits, rest, sizes in _ARRAY.findall(operation.types):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        dtype = f"{_DTYPES.get(letters, letters)}{bits}{rest and f'_{rest}'}"
        size_bytes = math.prod(shape) * int(bits or 8) // 8
        arrays.append(Array(shape, dtype, size_bytes, operation.attributes, argument))
    return arrays if operation.types.startswith("(") else next(iter(arrays), None)
