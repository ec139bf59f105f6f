"""Turns what a user passes as `strategy=` and `checkpoints=` into strategies to choose from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import diffrax

from ..adjoints import (
    CheckpointAdjoint,
    ReplayAdjoint,
    ReversibleAdjoint,
    SegmentedAdjoint,
    SplitAdjoint,
)
from ..adjoints.checkpoint import DirectAdjoint
from ..adjoints.higher_order import ForwardMode, HigherOrderAdjoint
from ..backend.compile_options import CompileOptions
from .base import AbstractStrategy
from .candidate import Candidate, options_in
from .checkpoint import Checkpoint, DiffraxDefault
from .fixed import NO_STRATEGY, FixedAdjoint
from .replay import Activations, Stages

StrategyArgument = str | diffrax.AbstractAdjoint | AbstractStrategy | Candidate

FORWARD, DIRECT = FixedAdjoint(ForwardMode()), FixedAdjoint(DirectAdjoint())
# The built-in strategies by name. Those that the planner sizes are at their smallest.
_NAMED: dict[str, AbstractStrategy] = {
    strategy.name: strategy
    for strategy in (
        Checkpoint(),
        Stages(),
        Activations(),
        DiffraxDefault(),
        FixedAdjoint(diffrax.BacksolveAdjoint()),
        FixedAdjoint(ReversibleAdjoint()),
        FORWARD,
        DIRECT,
    )
}


@dataclasses.dataclass(frozen=True, eq=False)
class AllowedStrategies:
    """The strategies and compile options among which the planner may choose."""

    # The planner takes the first group whose first strategy can handle the step, and times the rest
    # of that group against it.
    groups: tuple[tuple[AbstractStrategy, ...], ...]
    # Whether the planner may change the strategies' sizes.
    is_resized: bool = True
    # None leaves the compile options to the planner.
    options: CompileOptions | None = None
    # A pinned candidate is used as it is, apart from its compile options.
    pinned: Candidate | None = None
    # Whether the choice is automatic, so that candidates may be timed.
    is_timed: bool = False

    @classmethod
    def of(cls, strategy: StrategyArgument, checkpoints: int | None = None) -> "AllowedStrategies":
        """Return what a user's `strategy=` and `checkpoints=` allow, or raise `ValueError`."""
        if checkpoints is not None:
            if type(checkpoints) is not int or checkpoints < 1:
                raise ValueError(f"checkpoints must be a whole number from 1, not {checkpoints!r}.")
            if strategy not in ("auto", "checkpoint"):
                raise ValueError(f'checkpoints= goes with strategy="checkpoint", not {strategy!r}.')
            return cls(((Checkpoint(checkpoints),),), is_resized=False)
        if isinstance(strategy, Candidate):
            return cls.exactly(strategy)
        if isinstance(strategy, AbstractStrategy):
            return cls(((strategy,),))
        if isinstance(strategy, diffrax.AbstractAdjoint):
            return dataclasses.replace(cls.exactly(_candidate_for(strategy)), options=None)
        if strategy == "auto":
            groups = (Stages(), Activations(), Checkpoint()), (Checkpoint(),), (FORWARD,), (DIRECT,)
            return cls(groups, is_timed=True)
        if isinstance(strategy, str) and strategy in _NAMED:
            return cls(((_NAMED[strategy],),))
        raise ValueError(f"Unknown strategy {strategy!r}. Choose from auto, {', '.join(_NAMED)}.")

    @classmethod
    def exactly(cls, candidate: Candidate) -> "AllowedStrategies":
        """Return the choice that allows only `candidate`."""
        return cls(((candidate.strategy,),), False, candidate.options, candidate)

    def _find(self, name: str) -> AbstractStrategy | None:
        return next((s for group in self.groups for s in group if s.name == name), None)

    def narrowed(self, winner: Mapping[str, Any]) -> "AllowedStrategies":
        """Return the choice of only an earlier plan's winner, if that is allowed.

        `winner` is a candidate's JSON. Timing the other strategies again would not pay.
        """
        if winner["strategy"] == NO_STRATEGY.name:
            return dataclasses.replace(self, is_timed=False)
        if not (found := self._find(winner["strategy"])):
            return self
        return dataclasses.replace(
            self, groups=((found,),), options=options_in(winner), is_timed=False
        )

    def restore(self, stored: Mapping[str, Any]) -> Candidate | None:
        """Return the candidate that `Candidate.to_json` wrote, or None if it is not allowed."""
        if stored["strategy"] == NO_STRATEGY.name and "scans" in stored:
            return Candidate.from_json(NO_STRATEGY, stored)
        if not (found := self._find(stored["strategy"])):
            return None
        restored = Candidate.from_json(found, stored)
        return restored if self.is_resized else restored.with_(strategy=found)


def pinned_from_json(stored: Mapping[str, Any]) -> Candidate:
    """Return the candidate in the "adjoint" of a plan.json, whose strategy must be built in."""
    if stored.get("strategy") == NO_STRATEGY.name:
        return Candidate.from_json(NO_STRATEGY, stored)
    if stored.get("strategy") not in _NAMED:
        raise ValueError(f"Unknown strategy {stored!r}. Choose from auto, {', '.join(_NAMED)}.")
    return Candidate.from_json(_NAMED[stored["strategy"]], stored)


def _candidate_for(adjoint: Any) -> Candidate:
    """Return the candidate that is equivalent to a user's own adjoint."""
    # Exact types, as a subclass may behave in its own way.
    if type(adjoint) is SplitAdjoint:
        return _candidate_for(adjoint.adjoint).with_(samples_at_once=adjoint.samples)
    if type(adjoint) is SegmentedAdjoint:
        return _candidate_for(adjoint.adjoint).with_(segmented=True)
    if type(adjoint) is HigherOrderAdjoint:
        return _candidate_for(adjoint.adjoint).with_(higher_order=True)
    if type(adjoint) is ReplayAdjoint:
        kind = Stages if adjoint.keep == "stages" else Activations
        sizes = adjoint.window, adjoint.checkpoints, adjoint.expected_steps
        return Candidate(kind(*sizes, adjoint.phases or None, adjoint.deferred or None))
    counted = {CheckpointAdjoint: Checkpoint, diffrax.RecursiveCheckpointAdjoint: DiffraxDefault}
    kind = counted.get(type(adjoint))
    return Candidate(kind(adjoint.checkpoints) if kind else FixedAdjoint(adjoint))
