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
    """In CUDA's order. Empty if any is not known, as with MIG or memory shared with the host."""
    rows = ask_driver("gpu=index,uuid,name,memory.total,memory.free")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = [word.strip() for word in visible.split(",") if word.strip()]
        rows = [row for word in wanted for row in rows if word == row[0] or row[1].startswith(word)]
        if len(rows) != len(wanted):
            return []
    if not all(len(row) == 5 and row[3].isdigit() and row[4].isdigit() for row in rows):
        return []
    return [CardStatus(name, int(total) * _MIB, int(free) * _MIB) for *_, name, total, free in rows]
