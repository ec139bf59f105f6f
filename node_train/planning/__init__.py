"""Budgets, and the search for the fastest adjoint that fits."""

from .api import plan
from .batch_size import largest_batch
from .budget import BudgetError, reserve
from .comparison import Comparison, compare
from .jit import jit
from .result import Plan

__all__ = [
    "BudgetError",
    "Comparison",
    "Plan",
    "compare",
    "jit",
    "largest_batch",
    "plan",
    "reserve",
]
