"""Readers for users' files. Bad input raises ValueError naming the file, the place and a remedy."""

from node_train.data.npz import read_arrays
from node_train.data.records import Records, Source
from node_train.data.series import read_series
from node_train.data.table import read_table

__all__ = ["Records", "Source", "read_arrays", "read_series", "read_table"]
