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
    # These are as `Step.slopes`.
    slopes: list[PyTree[Array]]
    # None if the solver's step cannot fail.
    result: diffrax.RESULTS | None = None


class Start(NamedTuple):
    """Cotangents of what a solve starts from, with None for zero."""

    t: Any = None
    y: PyTree[Array] = None
    params: PyTree[Array] = None
    solver_state: PyTree[Array] = None


class Factors(NamedTuple):
    """The cotangents that the deferred products of some steps need, with a row for each stage."""

    # The place among those steps of the next one to be transposed. It counts down to zero.
    place: Index
    rows: list[Array]


class Cotangents(NamedTuple):
    """The cotangents of the state and the carry between two steps, and the params' sum so far."""

    y: PyTree[Array]
    carry: PyTree[Array]
    params: PyTree[Array]
    # Only inside a loop over steps whose products for the params are deferred.
    factors: Factors | None = None


class Stepper(Protocol):
    """Takes, records and transposes single steps. A *window* has a *slot* for each record."""

    batched: BatchedProblem

    def first_carry(self) -> PyTree:
        """Return the carry that the first step inherits."""
        ...

    def checkpoint(self, y: PyTree, carry: PyTree) -> PyTree:
        """Return the least that must be stored to go on from this state and carry."""
        ...

    def restored(self, t: Time, checkpoint: PyTree) -> tuple[PyTree, PyTree]:
        """Return the state and the carry at time `t`, from what `checkpoint` returned."""
        ...

    def zero_slopes(self) -> list[PyTree]:
        """Return zeros in the shape of a step's `slopes`."""
        ...

    def last_carry_bar(self) -> PyTree:
        """Return the last carry's cotangent: zeros, or None if no gradient passes through it."""
        ...

    def pull_first_carry(self, carry_bar: PyTree) -> Start:
        """Transpose `first_carry`."""
        ...

    def window(self, slots: int) -> PyTree:
        """Allocate a window with room for the records of so many steps."""
        ...

    def step(
        self, t0: Time, t1: Time, y: PyTree, carry: PyTree, window: PyTree, slot: Index
    ) -> tuple[Trial, PyTree]:
        """Try a step, and record it unless `window` is None."""
        ...

    def has_nonfinite_record(self, window: PyTree, slot: Index) -> Bool[Array, ""] | None:
        """Return whether the record in `slot` has a value that is not finite.

        A sample that rejected the step would then put NaN into its transpose. The result is None if
        that can never happen.
        """
        ...

    def recorded(self, window: PyTree, slot: Index, t0: Time, t1: Time) -> Step:
        """Return the step in `slot`, for transposing its outputs.

        Its state and slopes are placeholders unless the outputs or the times need them.
        """
        ...

    def transpose(
        self, window: PyTree, slot: Index, step: Step, seen: Step | None, bars: Cotangents
    ) -> tuple[Cotangents, tuple[Time, Time] | None]:
        """Pull `bars` back through a step, to which its outputs gave the cotangent `seen`.

        Also returns the cotangents of its start and end, if those are differentiated.
        """
        ...
