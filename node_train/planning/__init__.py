"""Budgets, footprints, and the search for the fastest adjoint that fits."""

from .budget import BudgetError
from .planner import plan
from .result import Plan

__all__ = ["BudgetError", "Plan", "plan"]
