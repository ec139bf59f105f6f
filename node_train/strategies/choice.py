"""Turns what a user passes as `strategy=` and `checkpoints=` into strategies to choose from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import diffrax

from ..adjoints import CheckpointAdjoint, ReplayAdjoint, ReversibleAdjoint, SegmentedAdjoint
from .base import AbstractStrategy
from .checkpoint import Checkpoint, Stock
from .form import KEY, Form
from .frugal import Frugal
from .given import Given
from .replay import Activations, Stages


@dataclasses.dataclass(frozen=True)
class Pinned:
    """A strategy to be used as it is, without a search."""

    strategy: AbstractStrategy
    form: Form | None = None


Asked = str | diffrax.AbstractAdjoint | AbstractStrategy | Pinned

DIRECT = Given(diffrax.DirectAdjoint())
# Each at its smallest.
_NAMED: dict[str, AbstractStrategy] = {
    strategy.name: strategy
    for strategy in (
        Checkpoint(),
        Stages(),
        Activations(),
        Stock(),
        Given(diffrax.BacksolveAdjoint()),
        Given(ReversibleAdjoint()),
        DIRECT,
    )
}


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    # The planner takes the first tier whose first strategy can handle the step, and times the rest
    # of that tier against it.
    tiers: tuple[tuple[AbstractStrategy, ...], ...]
    # Whether the planner may change their sizes.
    is_resized: bool = True
    # None leaves it to the planner.
    form: Form | None = None

    @property
    def is_timed(self) -> bool:
        return len(self.tiers) > 1

    @classmethod
    def of(cls, strategy: Asked, checkpoints: int | None = None) -> "Choice":
        if checkpoints is not None:
            if type(checkpoints) is not int or checkpoints < 1:
                raise ValueError(f"checkpoints must be a whole number from 1, not {checkpoints!r}.")
            if strategy not in ("auto", "checkpoint"):
                raise ValueError(f'checkpoints= goes with strategy="checkpoint", not {strategy!r}.')
            return cls.exactly(Checkpoint(checkpoints))
        if isinstance(strategy, Pinned):
            return cls.exactly(strategy.strategy, strategy.form)
        if isinstance(strategy, AbstractStrategy):
            return cls(((strategy,),))
        if isinstance(strategy, diffrax.AbstractAdjoint):
            return cls.exactly(_holding(strategy))
        if strategy == "auto":
            return cls(((Stages(), Activations(), Checkpoint()), (Checkpoint(),), (DIRECT,)))
        if isinstance(strategy, str) and strategy in _NAMED:
            return cls(((_NAMED[strategy],),))
        raise ValueError(f"Unknown strategy {strategy!r}. Choose from auto, {', '.join(_NAMED)}.")

    @classmethod
    def exactly(cls, strategy: AbstractStrategy, form: Form | None = None) -> "Choice":
        return cls(((strategy,),), is_resized=False, form=form)

    def _find(self, name: str) -> AbstractStrategy | None:
        return next((s for tier in self.tiers for s in tier if s.name == name), None)

    def narrowed(self, winner: Mapping[str, Any]) -> "Choice":
        """Only the strategy that has won already, as timing the others again would not pay."""
        if not (found := self._find(winner["strategy"])):
            return self
        return dataclasses.replace(self, tiers=((found,),), form=Form.from_json(winner))

    def restore(self, stored: Mapping[str, Any]) -> AbstractStrategy | None:
        """The strategy that `to_json` wrote, if it is among these."""
        found = self._find(stored["strategy"])
        return _as_stored(found, stored) if found and self.is_resized else found


def pinned_from_json(stored: Mapping[str, Any]) -> Pinned:
    """A built-in strategy, from the "adjoint" of a plan.json."""
    if stored.get("strategy") not in _NAMED:
        raise ValueError(f"Unknown strategy {stored!r}. Choose from auto, {', '.join(_NAMED)}.")
    return Pinned(_as_stored(_NAMED[stored["strategy"]], stored), Form.from_json(stored))


def _as_stored(strategy: AbstractStrategy, stored: Mapping[str, Any]) -> AbstractStrategy:
    return Frugal.as_stored(strategy, {key: value for key, value in stored.items() if key != KEY})


def _holding(adjoint: Any) -> AbstractStrategy:
    # Exact types, as a subclass may behave in its own way.
    if type(adjoint) is ReplayAdjoint:
        kind = Stages if adjoint.keep == "stages" else Activations
        return kind(adjoint.window, adjoint.checkpoints, adjoint.expected_steps)
    if type(adjoint) is SegmentedAdjoint:
        return Frugal(_holding(adjoint.adjoint), segmented=True)
    counted = {CheckpointAdjoint: Checkpoint, diffrax.RecursiveCheckpointAdjoint: Stock}
    kind = counted.get(type(adjoint))
    return kind(adjoint.checkpoints) if kind else Given(adjoint)
