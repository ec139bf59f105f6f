"""Arrays from NPZ files, with nothing unpickled."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from . import files


def read_arrays(
    path: str | Path,
    names: Sequence[str],
    optional: Sequence[str] = (),
    with_gaps: Sequence[str] = (),
) -> dict[str, np.ndarray]:
    """The named arrays of an NPZ file, and those of `optional` that it has.

    Each keeps its shape and dtype, and holds finite real numbers or booleans. Those
    `with_gaps` may hold NaN too.
    """
    arrays = load(path, names, optional)
    for name, array in arrays.items():
        check_numbers(path, name, array, missing=name in with_gaps)
    return arrays


def check_numbers(path: str | Path, name: str, array: np.ndarray, *, missing: bool) -> None:
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{path}, array {name!r}: it holds {array.dtype} values. Save real numbers instead."
        )
    bad = np.isinf(array) if missing else ~np.isfinite(array)
    if bad.any():
        index = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
        raise ValueError(
            f"{path}, array {name!r}, index {list(index)}: {array[index]} is not a finite number. "
            "Correct or remove it."
        )


def stored_names(path: str | Path) -> list[str]:
    """Return the names of the arrays in an NPZ file."""
    with _opened(files.existing(path, files.MAX_NPZ_BYTES)) as archive:
        return [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]


def load(
    path: str | Path, names: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    path, stored = files.existing(path, files.MAX_NPZ_BYTES), stored_names(path)
    for name in names:
        if name not in stored:
            raise ValueError(
                f"{path} has no array {name!r}. It has: {', '.join(stored) or 'none'}."
            )
    wanted = [name for name in (*names, *optional) if name in stored]
    with _opened(path) as archive:
        size = sum(_declared_bytes(path, archive, name) for name in wanted)
        files.check_size(path, size, files.MAX_NPZ_BYTES)
        return {name: _read(path, archive, name) for name in wanted}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise _damaged(path, error) from None


def _declared_bytes(path: Path, archive: zipfile.ZipFile, name: str) -> int:
    # NumPy allocates what the header declares, whatever the size of the file.
    with archive.open(f"{name}.npy") as member:
        try:
            if np.lib.format.read_magic(member) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(member)
        except ValueError as error:
            raise _damaged(path, error) from None
    if dtype.hasobject:
        raise ValueError(
            f"{path}, array {name!r}: it holds pickled Python objects, which are never loaded "
            "because they can run code. Save it as a rectangular array of numbers."
        )
    if math.prod(shape) <= 0:
        raise ValueError(f"{path}, array {name!r}: it is empty (shape {shape}).")
    return math.prod(shape) * dtype.itemsize


def _read(path: Path, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        try:
            array = np.lib.format.read_array(member, allow_pickle=False)
        except ValueError as error:
            raise _damaged(path, error) from None
    # JAX takes only the machine's byte order.
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{path} is not a complete NPZ file ({error}). Write it with numpy.savez(path, name=array)."
    )
