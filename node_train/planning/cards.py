"""What the NVIDIA driver says about this machine's cards. Asking does not start JAX."""

import csv
import importlib.util
import os
import subprocess
from typing import NamedTuple

_MIB = 2**20
_TIMEOUT_S = 30


class CardStatus(NamedTuple):
    name: str
    total_bytes: int
    free_bytes: int


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def ask_driver(query: str) -> list[list[str]]:
    """The rows of one of nvidia-smi's `--query-` options. There are none without a driver."""
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return list(csv.reader(done.stdout.splitlines(), skipinitialspace=True))


def visible_cards() -> list[CardStatus]:
    """In CUDA's order. Empty if that or any card is not known, as with MIG or shared memory."""
    rows = ask_driver("gpu=index,uuid,name,memory.total,memory.free")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = [word.strip() for word in (visible or "").split(",") if word.strip()]
    # The driver numbers cards by their bus, and CUDA by default puts the fastest first.
    is_by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    is_by_uuid = bool(wanted) and all(word.startswith("GPU-") for word in wanted)
    if len({tuple(row[2:3]) for row in rows}) > 1 and not (is_by_bus or is_by_uuid):
        return []
    if visible is not None:
        rows = [row for word in wanted for row in rows if word == row[0] or row[1].startswith(word)]
        if len(rows) != len(wanted):
            return []
    if not all(len(row) == 5 and row[3].isdigit() and row[4].isdigit() for row in rows):
        return []
    return [CardStatus(name, int(total) * _MIB, int(free) * _MIB) for *_, name, total, free in rows]
