"""Run folders in, tables and plots out."""

from .page import write_report

__all__ = ["write_report"]
