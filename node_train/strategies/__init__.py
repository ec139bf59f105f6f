"""Strategies for computing a gradient. Each says what it supports, stores and recomputes.

To add one of your own, subclass `AbstractStrategy` and pass an instance as `strategy=`.
"""

from .base import AbstractStrategy
from .solves import Solve, Storage

__all__ = ["AbstractStrategy", "Solve", "Storage"]
