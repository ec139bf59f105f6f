"""Any other adjoint, taken as it is."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, final

import diffrax

from ..adjoints import ReversibleAdjoint
from .base import AbstractStrategy

_NAMES = {diffrax.BacksolveAdjoint: "continuous", ReversibleAdjoint: "reversible"}


@final
@dataclasses.dataclass(frozen=True, eq=False)
class Given(AbstractStrategy):
    """It has no size, and its settings are never rebuilt from JSON: they stay in the adjoint."""

    given: diffrax.AbstractAdjoint

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return _NAMES.get(type(self.given), type(self.given).__name__)

    def adjoint(self) -> diffrax.AbstractAdjoint:
        return self.given

    def to_json(self) -> dict[str, Any]:
        counts = {key: value for key, value in vars(self.given).items() if type(value) is int}
        return {"strategy": self.name, **counts}

    def from_json(self, stored: Mapping[str, Any]) -> Self:
        return self
