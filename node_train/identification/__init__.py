"""System identification: fits a model to measured series, and simulates from the result.

Only `tasks/series.py` imports this package, so the rest of node_train can be read without it.
"""
