"""Continuous normalising flows, for any field and any shape of state."""

from .flow import Flow

__all__ = ["Flow"]
