"""Trains a surrogate of a field on a grid, from runs of a simulation or one long record."""

from .task import build

__all__ = ["build"]
