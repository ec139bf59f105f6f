"""Fitting measured series from a file, and simulating from the result."""

from .gradient.model import SeriesModel
from .prediction import predict
from .task import build

__all__ = ["SeriesModel", "build", "predict"]
