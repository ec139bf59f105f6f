"""What a run keeps on disk: its folder, its logs and its snapshots."""

from .snapshots import load

__all__ = ["load"]
