"""Strategies with nothing to choose: any other adjoint, or none."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, final

import diffrax

from ..adjoints import ReversibleAdjoint
from ..adjoints.call import Call, UnsupportedError
from ..adjoints.higher_order import ForwardMode
from .base import AbstractStrategy
from .solves import Solve, Storage

_NAMES = {
    diffrax.BacksolveAdjoint: "continuous",
    ReversibleAdjoint: "reversible",
    ForwardMode: "forward",
}


@final
@dataclasses.dataclass(frozen=True, eq=False)
class FixedAdjoint(AbstractStrategy):
    """Uses a given adjoint as it is.

    It has no size to choose. Its settings stay in the adjoint, and are never rebuilt from JSON.
    """

    given: diffrax.AbstractAdjoint

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return _NAMES.get(type(self.given), type(self.given).__name__)

    def adjoint(self) -> diffrax.AbstractAdjoint:
        return self.given

    def storage(self, call: Call) -> Storage:
        # `BacksolveAdjoint` by default solves backwards with the same solver, on a term that is not
        # an `ODETerm`.
        is_backsolve = isinstance(self.given, diffrax.BacksolveAdjoint)
        keeps_solver = is_backsolve and "solver" not in getattr(self.given, "kwargs", {})
        if keeps_solver and call.solver.term_structure is diffrax.ODETerm:
            raise UnsupportedError(f"the solver {type(call.solver).__name__}")
        return Storage()

    def to_json(self) -> dict[str, Any]:
        counts = {key: value for key, value in vars(self.given).items() if type(value) is int}
        return {"strategy": self.name, **counts}

    def from_json(self, stored: Mapping[str, Any]) -> Self:
        return self


@final
@dataclasses.dataclass(frozen=True)
class _NoStrategy(AbstractStrategy):
    name: ClassVar[str] = "none"
    allows_parts: ClassVar[bool] = False
    allows_compile_options: ClassVar[bool] = False

    def adjoint(self) -> diffrax.AbstractAdjoint:
        return diffrax.RecursiveCheckpointAdjoint()


# These stand in when a step has no solve to plan, and is only checked against its budget.
NO_STRATEGY = _NoStrategy()
NO_SOLVE = Solve(None, False, 0, 0, False, 0, False, None, ((NO_STRATEGY.name, Storage()),))
