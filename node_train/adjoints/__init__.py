"""Gradient strategies, each a diffrax adjoint. `nt.plan` picks and sizes them."""

from .checkpoint import CheckpointAdjoint
from .replay import ReplayAdjoint
from .reversible import Reversible, ReversibleAdjoint

__all__ = ["CheckpointAdjoint", "ReplayAdjoint", "Reversible", "ReversibleAdjoint"]
