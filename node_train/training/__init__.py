"""The training loop, its cost log and its snapshots."""

from .evaluation import Evaluation
from .fit import FitResult, fit
from .loop import TrainingError
from .options import FitOptions
from .snapshots import load

__all__ = ["Evaluation", "FitOptions", "FitResult", "TrainingError", "fit", "load"]
