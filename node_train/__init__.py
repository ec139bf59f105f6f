"""Train neural ODEs as fast as a memory budget allows."""

from . import adjoints, solvers, strategies, zoo
from .adjoints.mixed_precision import mixed_precision
from .backend.gpu.targets import use_cpu_if_no_driver as _use_cpu_if_no_driver
from .flows import Flow
from .integrator import Integrator
from .planning import BudgetError, Comparison, Plan, compare, jit, largest_batch, plan, reserve
from .runs import load
from .solve import solve
from .training import Evaluation, FitOptions, FitResult, Output, TrainingError, fit

__all__ = [
    "BudgetError",
    "Comparison",
    "Evaluation",
    "FitOptions",
    "FitResult",
    "Flow",
    "Integrator",
    "Output",
    "Plan",
    "TrainingError",
    "adjoints",
    "compare",
    "fit",
    "jit",
    "largest_batch",
    "load",
    "mixed_precision",
    "plan",
    "reserve",
    "solve",
    "solvers",
    "strategies",
    "zoo",
]

_use_cpu_if_no_driver()
