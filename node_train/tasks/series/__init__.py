"""Fitting measured series from a file, and simulating from the result."""

from node_train.tasks.series.model import SeriesModel
from node_train.tasks.series.prediction import predict
from node_train.tasks.series.task import build

__all__ = ["SeriesModel", "build", "predict"]
