"""What the loops of `passes` need from a solver."""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Bool, Int, PyTree

from ..outputs import Cursor
from ..trees import Time
from .bound import Bound

Index = Int[Array, ""]


class Trial(NamedTuple):
    """An attempted step."""

    y: PyTree[Array]
    # What the next step inherits besides the state, such as the last slope; may be None.
    carry: PyTree[Array]
    error: PyTree[Array] | None
    # Outputs inside the step are its first state plus a weighted sum of these.
    slopes: list[PyTree[Array]]


class Cotangents(NamedTuple):
    y: PyTree[Array]
    carry: PyTree[Array]
    params: PyTree[Array]
    # How many outputs of each set have not been reached yet on the way back.
    cursors: list[Cursor]


class Stepper(Protocol):
    """Takes, records and transposes single steps. A *window* has a *slot* for each record."""

    bound: Bound

    def first_carry(self, t: Time, y: PyTree) -> PyTree:
        """What a step from (t, y) would inherit."""
        ...

    def pull_first_carry(self, carry_bar: PyTree) -> tuple[PyTree, PyTree]:
        """The cotangents of the parameters and y0, from that of the solve's first carry."""
        ...

    def window(self, slots: int) -> PyTree: ...

    def step(
        self, t0: Time, t1: Time, y: PyTree, carry: PyTree, window: PyTree, slot: Index
    ) -> tuple[Trial, PyTree]:
        """Try a step, and record it unless `window` is None."""
        ...

    def is_spoilt(self, window: PyTree, slot: Index) -> Bool[Array, ""] | None:
        """Whether a sample that rejected this step would put NaN into its transpose.

        None if that can never be.
        """
        ...

    def transpose(
        self,
        window: PyTree,
        slot: Index,
        times: tuple[Time, Time, Time],
        output_bars: list[PyTree],
        bars: Cotangents,
    ) -> Cotangents:
        """Go back over one step. `times` are the end of the one before, its start and its end."""
        ...
