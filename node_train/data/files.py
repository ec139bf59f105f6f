"""What every reader checks before it opens a file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

GIB = 2**30
MAX_TEXT_BYTES = 1 * GIB
MAX_NPZ_BYTES = 4 * GIB


def existing(path: str | Path, limit_bytes: int | None) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path} (looked for {path.absolute()}).")
    if not path.is_file():
        raise ValueError(f"{path} is not an ordinary file. Give the path of the data file itself.")
    if limit_bytes:
        check_size(path, path.stat().st_size, limit_bytes)
    return path


def check_size(path: Path, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise ValueError(
            f"{path} holds {size_bytes / GIB:.2f} GiB, over the limit of {limit_bytes / GIB:g} "
            "GiB. Thin the data out, or pass batches to nt.fit from a loader of your own."
        )


@contextlib.contextmanager
def room_to_read(path: Path, need_bytes: int = 0) -> Iterator[None]:
    """Gives a lack of memory a message, if possible before the system ends the process for it."""
    try:
        if need_bytes > psutil.virtual_memory().available:
            raise MemoryError
        yield
    except MemoryError:
        raise MemoryError(
            f"There is not enough free memory to read {path}. Remove the rows and columns that "
            "are not needed, or save the needed ones as an NPZ file, which takes far less."
        ) from None
