"""What the forward and backward loops need from a solver."""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Bool, Int, PyTree

from ..outputs import Step
from ..trees import Time
from .batched import BatchedProblem, Point

Index = Int[Array, ""]


class Trial(NamedTuple):
    """An attempted step."""

    y: PyTree[Array]
    # What the next step inherits besides the state, such as the last slope or a Brownian level.
    carry: PyTree[Array]
    error: PyTree[Array] | None
    # Outputs inside the step are its first state plus a weighted sum of these.
    slopes: list[PyTree[Array]]


class Cotangents(NamedTuple):
    y: PyTree[Array]
    carry: PyTree[Array]
    params: PyTree[Array]


class Stepper(Protocol):
    """Takes, records and transposes single steps. A *window* has a *slot* for each record."""

    batched: BatchedProblem

    def first_carry(self, t: Time, y: PyTree) -> PyTree:
        """What a step from (t, y) would inherit."""
        ...

    def last_carry_bar(self) -> PyTree:
        """Zeros, or None if no gradient passes through the carry."""
        ...

    def pull_first_carry(self, carry_bar: PyTree) -> tuple[PyTree, Point]:
        """The cotangents of the parameters and the start, from that of the solve's first carry."""
        ...

    def window(self, slots: int) -> PyTree: ...

    def step(
        self, t0: Time, t1: Time, y: PyTree, carry: PyTree, window: PyTree, slot: Index
    ) -> tuple[Trial, PyTree]:
        """Try a step, and record it unless `window` is None."""
        ...

    def has_nonfinite_record(self, window: PyTree, slot: Index) -> Bool[Array, ""] | None:
        """Whether a sample that rejected this step would put NaN into its transpose.

        None if that can never be.
        """
        ...

    def recorded(self, window: PyTree, slot: Index, t0: Time, t1: Time) -> Step:
        """A step as its outputs see it. It has a state and slopes only if they need them."""
        ...

    def transpose(
        self, window: PyTree, slot: Index, step: Step, seen: Step | None, bars: Cotangents
    ) -> tuple[Cotangents, tuple[Time, Time] | None]:
        """Go back over a step, whose outputs gave it the cotangent `seen`.

        Also returns the cotangents of its start and end, if those are differentiated.
        """
        ...
