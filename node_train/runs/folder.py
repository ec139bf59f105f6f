"""A run's folder: one writer at a time, and no file ever half written or overwritten by mistake."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

FORMAT_VERSION = 1
_LOCK = ".lock"
_PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash or a full disk, `path` has its old content or its new, whole."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(plain({"version": FORMAT_VERSION} | content), indent=2)
    write_atomically(path, (text + "\n").encode())


def require_known_version(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}. Upgrade node_train to open it.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    require_known_version(content.get("version"), path)
    return content


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The records of a log. A last line that a crash cut short is left out."""
    if not path.exists():
        return
    with open(path, encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            try:
                record = json.loads(line) if line.strip() else None
            except json.JSONDecodeError:
                if not line.endswith("\n"):
                    return
                raise ValueError(f"{path}, line {number} is damaged. Delete that line.") from None
            if record:
                require_known_version(record.get("version"), path)
                yield record


def _contents(folder: Path) -> list[str]:
    names = [path.name for path in folder.glob("*")]
    return [name for name in names if name != _LOCK and not name.endswith(_PARTIAL)]


def require_free(folder: Path, *, continues: str | None, remedy: str) -> None:
    """`folder` must be new or empty, unless it has the file named by `continues`."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. Choose another run_dir.")
    if (names := _contents(folder)) and continues not in names:
        raise FileExistsError(f"{folder} already has files in it. {remedy}")


@contextlib.contextmanager
def claimed(folder: Path, *, continues: str | None, remedy: str) -> Iterator[None]:
    """Hold `folder`, which must be free, for writing."""
    is_new = not folder.exists()
    require_free(folder, continues=continues, remedy=remedy)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(
            f"Another process is writing to {folder}. Wait for it, or choose another run_dir."
        ) from None
    try:
        require_free(folder, continues=continues, remedy=remedy)
        yield
    finally:
        lock.release()
        if is_new and not _contents(folder):
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()
