"""Arrays from NPZ files, with nothing unpickled."""

import contextlib
import dataclasses
import math
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from . import files

_PIECE_BYTES = 2**22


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


def stored_names(path: str | Path, limit_bytes: int | None = files.MAX_NPZ_BYTES) -> list[str]:
    """Return the names of the arrays in an NPZ file, which may be no larger than the limit."""
    with _opened(files.existing(path, limit_bytes)) as archive:
        return [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]


def _require_stored(path: Path, names: Sequence[str], stored: Sequence[str]) -> None:
    for name in names:
        if name not in stored:
            raise ValueError(
                f"{path} has no array {name!r}. It has: {', '.join(stored) or 'none'}."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class OnDisk:
    """An array of an NPZ file, of any size, from which parts are read as they are needed.

    A compressed one is unpacked into a temporary file first.
    """

    file: BinaryIO
    offset: int
    header: "_Header"

    shape = property(lambda self: self.header.shape)
    dtype = property(lambda self: self.header.dtype)

    @classmethod
    def of(cls, path: Path, name: str) -> "OnDisk":
        _require_stored(path, [name], stored_names(path, None))
        with _opened(path) as archive, archive.open(f"{name}.npy") as member:
            header, info = _header(path, name, member), archive.getinfo(f"{name}.npy")
            if info.file_size - member.tell() < header.size_bytes:
                raise _damaged(path, ValueError(f"the array {name!r} is cut short"))
            if info.compress_type == zipfile.ZIP_STORED:
                file: Any = open(path, "rb")  # noqa: SIM115
                offset = _member_offset(file, info) + member.tell()
                # Only reading a member to its end checks it against its checksum.
                while member.read(_PIECE_BYTES):
                    pass
            else:
                file, offset = _unpacked(path, name, member, header.size_bytes), 0
        found = cls(file, offset, header)
        weakref.finalize(found, file.close)
        return found

    def read(self, index: tuple) -> np.ndarray:
        # A lasting map would come to hold every page that has been read.
        shape, is_fortran, dtype = self.header
        whole = np.memmap(self.file, dtype, "r", self.offset, shape, "F" if is_fortran else "C")
        return np.array(whole[index])


def _member_offset(file: BinaryIO, info: zipfile.ZipInfo) -> int:
    """Return where a member's bytes begin, after a header of 30 bytes, its name and its extras."""
    file.seek(info.header_offset + 26)
    return info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def _unpacked(path: Path, name: str, member: Any, size_bytes: int) -> BinaryIO:
    if size_bytes > shutil.disk_usage(tempfile.gettempdir()).free:
        raise ValueError(
            f"{path}, array {name!r}: it is compressed, and {tempfile.gettempdir()} cannot hold "
            f"its {size_bytes / files.GIB:.1f} GiB. Save it with numpy.savez, or set TMPDIR."
        )
    file = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(member, file, _PIECE_BYTES)
    file.flush()
    return file


def load(
    path: str | Path, names: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    path, stored = files.existing(path, files.MAX_NPZ_BYTES), stored_names(path)
    _require_stored(path, names, stored)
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


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _declared_bytes(path: Path, archive: zipfile.ZipFile, name: str) -> int:
    # NumPy allocates what the header declares, whatever the size of the file.
    with archive.open(f"{name}.npy") as member:
        return _header(path, name, member).size_bytes


def _header(path: Path, name: str, member: Any) -> _Header:
    try:
        if np.lib.format.read_magic(member) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(member)
    except ValueError as error:
        raise _damaged(path, error) from None
    if dtype.hasobject:
        raise ValueError(
            f"{path}, array {name!r}: it holds pickled Python objects, which are never loaded "
            "because they can run code. Save it as a rectangular array of numbers."
        )
    if math.prod(shape) <= 0:
        raise ValueError(f"{path}, array {name!r}: it is empty (shape {shape}).")
    return _Header(shape, is_fortran, dtype)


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
