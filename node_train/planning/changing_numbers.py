"""Decides which Python numbers among a step's arguments are traced, once they have changed.

A number is static at first, as under `eqx.filter_jit`. One that changes, such as a counter, would
cost a plan at every call, so it is traced if the step then provably does what it did before.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .result import Plan
from .step_call import StepCall

Numbers = Mapping[int, int | float]


def _fits_32_bits(number: int | float) -> bool:
    """Return whether a number keeps its meaning in 32 bits."""
    # A large float, such as a time stamp, would lose its units, and a tiny one become zero.
    return number == 0 or 1e-30 < abs(number) < (2**31 if type(number) is int else 2**24)


@dataclasses.dataclass(frozen=True)
class TracedNumbers:
    """Says that the numbers at `places` are traced, while the others have the values `fixed`."""

    places: frozenset[int]
    fixed: Numbers
    # For each output leaf that is one of those numbers unchanged, that number's place.
    passed_on: Mapping[int, int]

    def suits(self, numbers: Numbers) -> bool:
        is_same = all(numbers[place] == value for place, value in self.fixed.items())
        return is_same and all(_fits_32_bits(numbers[place]) for place in self.places)


@dataclasses.dataclass
class NumberHistory:
    """Records the plans for calls that differ only in their Python numbers."""

    static: list[Numbers] = dataclasses.field(default_factory=list)
    traced: list[TracedNumbers] = dataclasses.field(default_factory=list)
    untraceable: set[frozenset[int]] = dataclasses.field(default_factory=set)

    def worth_trying(self, numbers: Numbers) -> Iterator[tuple[frozenset[int], Numbers]]:
        """Yield the places that have changed since a planned call, with that call's numbers."""
        changes = [
            (frozenset(place for place, x in numbers.items() if x != earlier[place]), earlier)
            for earlier in self.static
        ]
        for places, earlier in sorted(changes, key=lambda change: len(change[0])):
            values = [each[place] for each in (numbers, earlier) for place in places]
            is_hopeless = any(known <= places for known in self.untraceable)
            if places and not is_hopeless and all(map(_fits_32_bits, values)):
                yield places, earlier


def passed_on_if_alike(
    static: Plan, traced: Plan, call: StepCall, places: Collection[int]
) -> dict[int, int] | None:
    """Return `TracedNumbers.passed_on`, or None if tracing has changed what the step is.

    `static` was planned for `call`, and `traced` for the same with the numbers at `places` traced.
    """
    if [solve.max_steps for solve in static.solves] != [x.max_steps for x in traced.solves]:
        return None
    before, after = static.executable.traced, traced.executable.traced
    if before.outputs[0] != after.outputs[0]:
        return None
    numbers, passed_on = call.numbers, {}
    for leaf, (old, new) in enumerate(zip(before.output_leaves, after.output_leaves, strict=True)):
        place = after.passed_on.get(leaf)
        if place in places:
            passed_on[leaf] = place
        elif not _is_alike(old, new, [numbers[place] for place in places]):
            return None
    return passed_on


def _is_alike(old: Any, new: Any, numbers: list[int | float]) -> bool:
    """Compare output leaves, each of which is an array's type or a static value."""
    if hasattr(old, "shape") and hasattr(new, "shape"):
        return (old.shape, old.dtype) == (new.shape, new.dtype)
    if type(old) in (int, float) and hasattr(new, "shape"):
        # A number that came back unchanged and no longer does has been taken for a weight.
        return new.shape == () and not any(old is number for number in numbers)
    return not hasattr(old, "shape") and not hasattr(new, "shape") and bool(old == new)
