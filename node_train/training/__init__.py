"""The training loop: a pure step, a plan for the run, and the loop around them."""

from .evaluation import Evaluation
from .fit import FitResult, fit
from .loop import TrainingError
from .loss import Output
from .options import FitOptions

__all__ = ["Evaluation", "FitOptions", "FitResult", "Output", "TrainingError", "fit"]
