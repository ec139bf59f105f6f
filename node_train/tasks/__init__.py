"""Problems to train on. A task is a model, a loss and its batches; `conf/experiment` names them."""

from ..integrator import Integrator
from .task import Task

__all__ = ["Integrator", "Task"]
