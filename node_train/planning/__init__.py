"""Budgets, and the search for the fastest adjoint that fits."""

from .api import plan
from .budget import BudgetError, reserve
from .result import Plan

__all__ = ["BudgetError", "Plan", "plan", "reserve"]
