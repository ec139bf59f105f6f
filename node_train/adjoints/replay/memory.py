"""What the forward pass leaves for the backward pass.

A *tape* holds the times of every accepted step. A *window* holds records of the latest steps,
from which they can be transposed without recomputing the solve. Earlier steps are reached from a
stack of *checkpoints*, which Revolve places at multiples of the window's length.

A batch moves in lockstep: a tape entry is a step that some sample accepted, and the others are
entered with length zero.

Where `max_steps` is generous, the tape has room for only a few times the expected steps. A solve
that outgrows it is taken again in the backward pass, for one tape's length at a time.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from ..schedule import next_checkpoint
from ..trees import Time, at, put
from .stepper import Index

NEVER = jnp.iinfo(jnp.int32).max

# A tape for diffrax's default `max_steps` costs less than the code that can do without it.
_LONGEST_WHOLE_TAPE = 4096
_SHORTEST_TAPE = 1024
_TAPE_HEADROOM = 4


def tape_steps(max_steps: int, expected_steps: int) -> int:
    """Return the number of steps for which a tape has room."""
    if max_steps <= _LONGEST_WHOLE_TAPE:
        return max_steps
    return min(max_steps, max(_SHORTEST_TAPE, _TAPE_HEADROOM * expected_steps))


class Layout(NamedTuple):
    """The sizes of the window and of the stack of checkpoints."""

    window: int
    checkpoints: int
    # The forward pass cannot know the step count, so it places checkpoints for this many.
    expected_steps: int
    # The steps whose products for the weights' gradient are made at once, if those are deferred.
    deferred: int = 0


class Tape(NamedTuple):
    """The times of the steps that the forward pass took."""

    length: Index
    # The number of entries without a last one that no sample accepted.
    useful: Index
    # Entry i + 1 ends step i. Starts differ from the previous end only across a jump.
    ends: Float[Array, "steps+1 *grids"]
    starts: Float[Array, "steps *grids"] | None
    # The derivatives of the ends, if times are differentiated.
    rates: Float[Array, "steps+1 *grids directions"] | None

    @property
    def capacity(self) -> int:
        return len(self.ends) - 1

    def step(self, i: Index) -> tuple[Time, Time]:
        """Return the start and end times of step `i`."""
        if self.starts is None:
            return at(self.ends, i), at(self.ends, i + 1)
        start = at(self.starts, i)
        return start, jnp.maximum(start, at(self.ends, i + 1))


class Stack(NamedTuple):
    """The checkpoints, each with the index of the step that starts from it."""

    depth: Index
    positions: Int[Array, " checkpoints"]
    states: PyTree[Array]

    def push(self, position: Index, state: PyTree) -> "Stack":
        stored = put((self.positions, self.states), self.depth, (position, state))
        return Stack(self.depth + 1, *stored)

    def next_stop(self, position: Index, end: Index | int, window: int) -> Index:
        """Return the step at which to put the next checkpoint, to reverse the steps up to `end`."""
        blocks = -((position - end) // window)
        distance = next_checkpoint(blocks, len(self.positions) - self.depth + 1)
        # The last block goes straight into the window, so it needs no checkpoint.
        return jnp.where(distance < blocks - 1, position + distance * window, NEVER)


class Memory(NamedTuple):
    """All that the forward pass stores. There is no stack if the window holds `max_steps`."""

    tape: Tape
    window: PyTree[Array]
    stack: Stack | None
