"""The `node-train` command. Everything after the verb is Hydra's."""

from .main import main

__all__ = ["main"]
