"""Run each from the checkout as `python -m benchmarks.NAME`, on an otherwise idle machine."""

import gc

from node_train.backend.gpu.targets import expect_no_gpu_without_driver

gc.set_threshold(100_000)  # Speeds up tracing.
expect_no_gpu_without_driver()
