"""Finds the user's differentiated scans in a traced step, and the ways to recompute them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr

from ..adjoints.nested_scan import (
    LONGEST_UNROLLED,
    Blocks,
    Nesting,
    Origin,
    best_blocks,
    kept_bytes,
)
from ..backend import sources
from ..backend.jaxprs import inner_jaxprs
from ..backend.scans import split_outputs

_MOST_LEVELS = 3
# A saving below this would be lost in the margin, and would only cost time.
_LEAST_SAVING_BYTES = 2**18
# Residuals that take less stay in a CPU's caches, and then recomputing them is not faster.
_WORTH_TIMING_BYTES = 2**23


class Loop(NamedTuple):
    """A differentiated `jax.lax.scan` or `fori_loop` in a planned step."""

    # As "file:line".
    source: str
    length: int
    # The steps in a recomputed block at each level, outermost first. Empty if it is as written.
    blocks: Blocks
    # If so, it is never recomputed.
    has_effects: bool


class _Found(NamedTuple):
    """One equation that comes from a scan of the user's."""

    loop: Loop
    is_transposed: bool
    # The lengths of the scans around it, outermost first.
    around: tuple[int, ...]
    carry_bytes: int
    # Its residuals, and any outputs that the user stacks.
    stacked_bytes: int

    @property
    def inside(self) -> tuple[int, ...]:
        """What the scans in its body have as `around`."""
        return (*self.around, self.loop.length)


def _size_bytes(types: Sequence[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in types if hasattr(x, "dtype"))


def _equations(jaxpr: Jaxpr, source: str, around: tuple[int, ...]) -> Iterator[_Found]:
    for equation in jaxpr.eqns:
        if not (inner := list(inner_jaxprs(equation))):
            continue
        frames = sources.frames_of(equation)
        own = next(iter(sources.users_lines(frames) + sources.models_lines(frames)), source)
        inside = around
        if origin := Origin.of(equation):
            loop = Loop(own, equation.params["length"], (), origin.has_effects)
            sizes = map(_size_bytes, split_outputs(equation))
            yield (found := _Found(loop, origin.is_transposed, around, *sizes))
            inside = found.inside
        for each in inner:
            yield from _equations(each, own, inside)


@dataclasses.dataclass(frozen=True)
class Loops:
    """The differentiated scans of a step. Their sizes are estimates, which only steer a search."""

    _found: tuple[_Found, ...] = ()

    @classmethod
    def of(cls, jaxpr: Jaxpr, step_line: str) -> "Loops":
        """Return the loops of a step that was traced with its scans as written."""
        equations = list(_equations(jaxpr, step_line, ()))
        # A backward scan does not always have the source line of its forward scan.
        lengths = {each.loop.length for each in equations if each.is_transposed}
        largest: dict[tuple, _Found] = {}
        for each in equations:
            if each.loop.length in lengths and not each.is_transposed:
                known = largest.setdefault(key := (each.loop, each.around), each)
                largest[key] = max(known, each, key=lambda x: x.stacked_bytes)
        return cls(tuple(each for each in largest.values() if each.loop.length > 1))

    def __bool__(self) -> bool:
        return bool(self._found)

    def listed(self, nesting: Nesting) -> tuple[Loop, ...]:
        """Return each loop with the blocks that `nesting` gives it."""
        loops = dict.fromkeys(each.loop for each in self._found)
        return tuple(loop._replace(blocks=_blocks(loop, nesting)) for loop in loops)

    def kept_bytes(self, nesting: Nesting) -> int:
        """Return about how many bytes all the loops keep for the backward pass."""
        return sum(self._kept_bytes(each, nesting) for each in self._outermost())

    def nestings(self) -> list[Nesting]:
        """Return the nestings worth trying. Each recomputes more than the last, and keeps less."""
        found: list[Nesting] = [()]
        while deeper := [x for each in self._found if (x := self._deeper(each, found[-1]))]:
            found.append(min(deeper, key=self.kept_bytes))
        return found

    def perhaps_faster(self, nesting: Nesting) -> Nesting:
        """Return `nesting`, with one level of blocks where that saves enough traffic to pay."""
        for each in self._outermost():
            other = _with_blocks(nesting, each.loop.length, self._best(each, nesting, levels=1))
            if self.kept_bytes(nesting) - self.kept_bytes(other) >= _WORTH_TIMING_BYTES:
                nesting = other
        return nesting

    def _outermost(self) -> list[_Found]:
        bodies = {each.inside for each in self._found}
        return [each for each in self._found if each.around not in bodies]

    def _inside(self, outer: _Found) -> list[_Found]:
        return [each for each in self._found if each.around == outer.inside]

    def _step_bytes(self, found: _Found, nesting: Nesting) -> int:
        """Return the residuals of one step, which include what the scans inside it keep."""
        inside = self._inside(found)
        saved = sum(self._kept_bytes(x, ()) - self._kept_bytes(x, nesting) for x in inside)
        whole = found.stacked_bytes // found.loop.length
        return max(whole - saved, min(whole, found.carry_bytes), 1)

    def _kept_bytes(self, found: _Found, nesting: Nesting) -> int:
        sizes = found.carry_bytes, self._step_bytes(found, nesting)
        own = kept_bytes(found.loop.length, _blocks(found.loop, nesting), *sizes)
        # If the user recomputes the body, the scans inside it are no part of its residuals.
        return own + sum(self._kept_bytes(each, nesting) for each in self._inside(found))

    def _best(self, found: _Found, nesting: Nesting, levels: int) -> Blocks:
        sizes = found.carry_bytes, self._step_bytes(found, nesting)
        return best_blocks(found.loop.length, levels, *sizes)

    def _deeper(self, found: _Found, nesting: Nesting) -> Nesting | None:
        """Return `nesting` with the least more recomputation of one loop that saves memory."""
        options = [(size + 1,) for size in range(LONGEST_UNROLLED)]
        options += [self._best(found, nesting, levels + 1) for levels in range(_MOST_LEVELS)]
        most_bytes = self.kept_bytes(nesting) - _LEAST_SAVING_BYTES
        others = (_with_blocks(nesting, found.loop.length, blocks) for blocks in options)
        return next((other for other in others if self.kept_bytes(other) <= most_bytes), None)


def _blocks(loop: Loop, nesting: Nesting) -> Blocks:
    return () if loop.has_effects else dict(nesting).get(loop.length, ())


def _with_blocks(nesting: Nesting, length: int, blocks: Blocks) -> Nesting:
    return tuple(sorted((dict(nesting) | {length: blocks}).items()))
