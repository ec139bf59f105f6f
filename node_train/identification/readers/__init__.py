"""Reads measured series from users' files, with the readers of tables and arrays in `data`."""

from .records import SeriesData, Source
from .series import read_series

__all__ = ["SeriesData", "Source", "read_series"]
