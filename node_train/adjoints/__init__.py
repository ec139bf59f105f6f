"""The diffrax adjoints behind the gradient strategies. `nt.plan` picks and sizes them."""

from .checkpoint import CheckpointAdjoint
from .replay import ReplayAdjoint
from .reversible import Reversible, ReversibleAdjoint
from .segmented import SegmentedAdjoint
from .split import SplitAdjoint

__all__ = [
    "CheckpointAdjoint",
    "ReplayAdjoint",
    "Reversible",
    "ReversibleAdjoint",
    "SegmentedAdjoint",
    "SplitAdjoint",
]
