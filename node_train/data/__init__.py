"""Readers for users' files. Bad input raises ValueError naming the file, the place and a remedy."""

from .npz import read_arrays
from .table import read_table

__all__ = ["read_arrays", "read_table"]
