"""Budgets, footprints, and the search for the fastest adjoint that fits."""

from .api import plan
from .budget import BudgetError
from .pool import reserve
from .result import Plan

__all__ = ["BudgetError", "Plan", "plan", "reserve"]
