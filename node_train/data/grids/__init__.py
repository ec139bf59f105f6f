"""Reads runs of fields on a grid from a file, a few frames at a time."""

from .clock import is_same_step
from .files import GridFile, read_grid_file
from .runs import Runs

__all__ = ["GridFile", "Runs", "is_same_step", "read_grid_file"]
