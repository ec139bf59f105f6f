"""What a budget means in bytes, and the error for a step that cannot meet it."""

import math
import numbers
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from .cards import visible_cards

Budget = int | str

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_AUTO_SHARE = 0.9
# So much of the margin's fixed part is meant for the scratch space of a library.
_SCRATCH_IN_FLOOR_BYTES = 2**20
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class BudgetError(MemoryError):
    """The step cannot fit. `minimum_bytes` is a budget that does work."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return self.args[0]


def format_bytes(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if count >= _UNITS[unit.lower()]:
            return f"{count / _UNITS[unit.lower()]:.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def parse_budget(budget: Budget, free_bytes: Callable[[], int]) -> int:
    """The budget in bytes. `free_bytes` is asked only for a share or for "auto"."""
    whole = isinstance(budget, numbers.Real) and float(budget).is_integer()
    text = str(int(budget) if whole and not isinstance(budget, bool) else budget).strip().lower()
    if text == "auto":
        return int(_AUTO_SHARE * free_bytes())
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z%]*)", text):
        amount, unit = float(match[1]), match[2]
        if unit == "%" and 0 < amount <= 100:
            return int(amount / 100 * free_bytes())
        if unit in _UNITS and amount * _UNITS[unit] >= 1 and (unit or amount.is_integer()):
            return round(amount * _UNITS[unit])
    raise ValueError(
        f"Cannot read the budget {budget!r}. Give a whole number of bytes, a size such as "
        '"8GiB" or "500 MB", a share of free memory up to "100%", or "auto".'
    )


def margin_bytes(predicted_bytes: int, platform: str, scratch_bytes: int = 0) -> int:
    """Room for what the compiler does not count: library scratch space and fragmentation."""
    share, floor = (0.02, 3 * 2**20) if platform == "cpu" else (0.05, 2**23)
    uncovered_bytes = max(scratch_bytes - _SCRATCH_IN_FLOOR_BYTES, 0)
    return math.ceil(share * predicted_bytes) + floor + uncovered_bytes


def _preallocates() -> bool:
    return os.environ.get(PREALLOCATE, "true").lower() not in ("false", "0")


def free_bytes(device: Any) -> int | None:
    """What `device`'s allocator could still hand out, or None if it does not say."""
    stats = device.memory_stats()
    if not (stats and stats.get("bytes_limit")):
        return _host_free_bytes() if device.platform == "cpu" else None
    # On a shared card the limit is still a share of the whole card, which JAX cannot have.
    capacity, pool_bytes = stats["bytes_limit"], stats.get("pool_bytes")
    if pool_bytes and _preallocates():
        capacity = min(capacity, pool_bytes)
    elif pool_bytes is not None:
        cards, index = visible_cards(), getattr(device, "local_hardware_id", None) or 0
        if index < len(cards):
            capacity = min(capacity, pool_bytes + cards[index].free_bytes)
    return capacity - stats["bytes_in_use"]


def _host_free_bytes() -> int:
    return min(psutil.virtual_memory().available, _container_room_bytes())


def _container_room_bytes(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """In a container or a Slurm job, the machine's free RAM is not all ours.

    File cache is given back under pressure, so only anonymous memory counts as used.
    """
    groups = membership.read_text() if membership.exists() else ""

    def folders(mount: Path, controller: str) -> list[Path]:
        # A container may see its own group as the mount's root, whatever its path is.
        found = re.search(rf"^\d+:{controller}:/(.*)$", groups, re.MULTILINE)
        group = Path(found[1] if found else "")
        return [mount / x for x in (group, *group.parents) if (mount / x / "memory.stat").exists()]

    room = 2**62
    for folder in folders(root, ""):  # Version 2 of control groups.
        limit = folder / "memory.max"
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            room = min(room, int(text) - _memory_statistics(folder)["anon"])
    for folder in folders(root / "memory", r"(?:\w+,)*memory(?:,\w+)*"):  # Version 1.
        stat = _memory_statistics(folder)
        if "hierarchical_memory_limit" in stat:
            room = min(room, stat["hierarchical_memory_limit"] - stat["total_rss"])
    return room


def _memory_statistics(group: Path) -> dict[str, int]:
    rows = map(str.split, (group / "memory.stat").read_text().splitlines())
    return {name: int(value) for name, value in rows}
