"""Run folders in, tables and plots out."""
