"""What the forward and backward loops need from a solver."""

from typing import Any, Literal, NamedTuple, Protocol

import diffrax
from jaxtyping import Array, Bool, Int, PyTree

from ..interpolation import Step
from ..trees import Time
from .batched import BatchedProblem

Index = Int[Array, ""]
Keep = Literal["stages", "activations"]


class Trial(NamedTuple):
    """An attempted step."""

    y: PyTree[Array]
    # What the next step inherits besides the state, such as the last slope or a Brownian level.
    carry: PyTree[Array]
    error: PyTree[Array] | None
    # As in a `Step`.
    slopes: list[PyTree[Array]]
    # None if it cannot fail.
    result: diffrax.RESULTS | None = None


class Start(NamedTuple):
    """Cotangents of what a solve starts from, with None for zero."""

    t: Any = None
    y: PyTree[Array] = None
    params: PyTree[Array] = None
    solver_state: PyTree[Array] = None


class Cotangents(NamedTuple):
    y: PyTree[Array]
    carry: PyTree[Array]
    params: PyTree[Array]


class Stepper(Protocol):
    """Takes, records and transposes single steps. A *window* has a *slot* for each record."""

    batched: BatchedProblem

    def first_carry(self) -> PyTree: ...

    def checkpoint(self, y: PyTree, carry: PyTree) -> PyTree:
        """The least from which the solve can go on."""
        ...

    def restored(self, t: Time, checkpoint: PyTree) -> tuple[PyTree, PyTree]:
        """The state and the carry."""
        ...

    def zero_slopes(self) -> list[PyTree]: ...

    def last_carry_bar(self) -> PyTree:
        """Zeros, or None if no gradient passes through the carry."""
        ...

    def pull_first_carry(self, carry_bar: PyTree) -> Start: ...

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
        """A step as its outputs see it. Its state and slopes are zeros unless they need them."""
        ...

    def transpose(
        self, window: PyTree, slot: Index, step: Step, seen: Step | None, bars: Cotangents
    ) -> tuple[Cotangents, tuple[Time, Time] | None]:
        """Go back over a step, whose outputs gave it the cotangent `seen`.

        Also returns the cotangents of its start and end, if those are differentiated.
        """
        ...
