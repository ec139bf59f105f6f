"""Train neural ODEs as fast as a memory budget allows."""

from . import adjoints, solvers, zoo
from .planning import BudgetError, Plan, plan
from .solve import solve
from .training import Evaluation, FitOptions, FitResult, TrainingError, fit, load

__all__ = [
    "BudgetError",
    "Evaluation",
    "FitOptions",
    "FitResult",
    "Plan",
    "TrainingError",
    "adjoints",
    "fit",
    "load",
    "plan",
    "solve",
    "solvers",
    "zoo",
]
