"""Runs an uneven batch in phases of shrinking width, so that finished samples cost nothing more.

A phase ends when its unfinished samples fit into the next. They are gathered, go on from where
they are, and are put back at the end. The backward pass goes through the phases in reverse.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from ..batch import Vmaps
from . import backward, forward
from .backward import BackwardCarry, ForwardEnd, Results
from .forward import Position
from .memory import Layout, Memory
from .problem import Inputs
from .stepper import Stepper

Rows = Int[Array, " width"]


class Stored(NamedTuple):
    """What one phase stored, the samples that went on, and what the later phases stored."""

    memory: Memory | None
    rows: Rows | None = None
    later: "Stored | None" = None

    def has_outgrown_a_tape(self) -> Bool[Array, ""]:
        assert self.memory is not None
        is_outgrown = self.memory.tape.length > self.memory.tape.capacity
        return is_outgrown | self.later.has_outgrown_a_tape() if self.later else is_outgrown

    def emptied(self, where: Bool[Array, ""]) -> "Stored":
        """Return a copy with no step on any tape, if `where` holds."""
        assert self.memory is not None
        tape = self.memory.tape
        length, useful = (jnp.where(where, 0, count) for count in (tape.length, tape.useful))
        memory = self.memory._replace(tape=tape._replace(length=length, useful=useful))
        return Stored(memory, self.rows, self.later and self.later.emptied(where))


def _take(tree: PyTree, rows: Rows, is_mapped: PyTree = True) -> PyTree:
    """Gather `rows` from the parts of `tree` that `is_mapped` flags."""

    def take(flag: bool, part: PyTree) -> PyTree:
        return (
            jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), part) if flag else part
        )

    return jax.tree.map(take, is_mapped, tree)


def _put(tree: PyTree, rows: Rows, new: PyTree, is_mapped: PyTree = True) -> PyTree:
    """Scatter `new` into `rows` of the parts that `is_mapped` flags, and replace the others."""

    def one(x: Array, y: Array) -> Array:
        return x.at[rows].set(y, mode="promise_in_bounds", unique_indices=True)

    return jax.tree.map(
        lambda flag, x, y: jax.tree.map(one, x, y) if flag else y, is_mapped, tree, new
    )


_PER_SAMPLE = Position(y=True, carry=True, status=True, saved=True, batch_steps=False)  # pyright: ignore[reportArgumentType]


@dataclasses.dataclass(frozen=True, eq=False)
class Phases:
    """Runs the first phase of `plan`, and the later ones by recursion through `_next`."""

    stepper_for: Callable[[Vmaps, Inputs], Stepper]
    vmaps: Vmaps
    inputs: Inputs
    # For each phase, how many samples it takes at once and how it stores their steps.
    plan: Sequence[tuple[int, Layout]]
    # The steps for which each phase's tape has room.
    capacity: int
    stepper: Stepper

    @classmethod
    def of(
        cls,
        stepper_for: Callable[[Vmaps, Inputs], Stepper],
        vmaps: Vmaps,
        inputs: Inputs,
        whole: Layout,
        narrowing: Sequence[tuple[int, Layout]],
        capacity: int,
    ) -> "Phases":
        """Return the phases for a batch, or a single phase if the batch cannot be narrowed.

        `narrowing` has each phase's divisor of the batch size, and its layout.
        """
        stepper = stepper_for(vmaps, inputs)
        plan = [(vmaps.samples, whole)]
        batched = stepper.batched
        if narrowing and len(vmaps.shape) == 1 and batched.may_idle and not batched.problem.jumps:
            # Phases that a small batch makes equally wide are one, with the last one's layout.
            widths = {math.ceil(vmaps.samples / share): layout for share, layout in narrowing}
            plan = list(widths.items()) if len(widths) > 1 else plan
        return cls(stepper_for, vmaps, inputs, plan, capacity, stepper)

    def _next(self, rows: Rows) -> "Phases":
        """Return the phases after this one, for the samples in `rows`."""
        vmaps = self.vmaps.resized(0, len(rows))
        inputs = _take(self.inputs, rows, vmaps.mapped[0])
        stepper = self.stepper_for(vmaps, inputs)
        return Phases(self.stepper_for, vmaps, inputs, self.plan[1:], self.capacity, stepper)

    def solve(self, *, stores: bool, first: Position | None = None) -> tuple[Position, Stored]:
        """Run all phases forward, and keep what the backward pass needs if `stores`."""
        first = first or forward.start(self.stepper)
        left = self.plan[1][0] if self.plan[1:] else 0
        if stores:
            end, memory = forward.forward(self.stepper, self.plan[0][1], self.capacity, first, left)
        else:
            end, memory = forward.solve(self.stepper, first, left), None
        if not left:
            return end, Stored(memory)
        rows = jnp.argsort(~end.status.active, stable=True)[:left].astype(jnp.int32)
        last, later = self._next(rows).solve(stores=stores, first=_take(end, rows, _PER_SAMPLE))
        return _put(end, rows, last, _PER_SAMPLE), Stored(memory, rows, later)

    def reverse(
        self, stored: Stored, end: ForwardEnd, given: Results, reached: BackwardCarry
    ) -> BackwardCarry:
        """Go back over all phases. If one outgrew its tape, the first takes the whole solve."""
        if self.capacity >= self.stepper.batched.problem.max_steps:
            return self._reverse(stored, end, given, reached, None)
        is_outgrown = stored.has_outgrown_a_tape()
        return self._reverse(stored.emptied(is_outgrown), end, given, reached, is_outgrown)

    def _reverse(
        self,
        stored: Stored,
        end: ForwardEnd,
        given: Results,
        reached: BackwardCarry,
        is_outgrown: Bool[Array, ""] | None,
    ) -> BackwardCarry:
        if stored.later and (rows := stored.rows) is not None:
            own = reached.bars._replace(y=True, carry=True, params=self.vmaps.mapped[0].params)
            own = BackwardCarry(own, True, True)  # pyright: ignore[reportArgumentType]
            later = self._next(rows)._reverse(
                stored.later, _take(end, rows), _take(given, rows), _take(reached, rows, own), None
            )
            reached = _put(reached, rows, later, own)
        assert stored.memory is not None
        layout = self.plan[0][1]
        memory = stored.memory
        return backward.reverse(self.stepper, layout, memory, end, given, reached, is_outgrown)
