"""Readers for users' files. Bad input raises ValueError naming the file, the place and a remedy."""

from .npz import read_arrays
from .records import SeriesData, Source
from .series import read_series
from .table import read_table

__all__ = ["SeriesData", "Source", "read_arrays", "read_series", "read_table"]
