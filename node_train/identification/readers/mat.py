"""Arrays from MATLAB files."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.io
from scipy.io.matlab import MatReadError

from ...data import files


def load(path: str | Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Row and column vectors lose their spare axis. A struct's field is named `struct.field`."""
    path = files.existing(path, files.MAX_NPZ_BYTES)
    try:
        stored = _flattened(scipy.io.loadmat(path, simplify_cells=True))
    except (
        MatReadError,
        NotImplementedError,
        ValueError,
        IndexError,
        OSError,
        zlib.error,
    ) as error:
        raise ValueError(
            f"{path} is not a MAT file that can be read ({error}). Save it with save(..., '-v7')."
        ) from None
    for name in names:
        if name not in stored:
            raise ValueError(f"{path} has no array {name!r}. It has: {', '.join(stored)}.")
    return {name: stored[name] for name in names}


def _flattened(variables: dict, prefix: str = "") -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in variables.items():
        if isinstance(value, dict):
            arrays |= _flattened(value, f"{prefix}{name}.")
        elif not name.startswith("__"):
            arrays[prefix + name] = np.asarray(value, object if isinstance(value, list) else None)
    return arrays
