"""Run each from the checkout as `python -m benchmarks.NAME`, on an otherwise idle machine."""

import gc

gc.set_threshold(100_000)  # Speeds up tracing.
