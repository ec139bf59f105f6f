"""Stiff solvers and exact divergences that never form a dense Jacobian."""

from .divergence import sparse_divergence
from .kencarp import SplitKenCarp
from .kvaerno import KrylovKvaerno

__all__ = ["KrylovKvaerno", "SplitKenCarp", "sparse_divergence"]
