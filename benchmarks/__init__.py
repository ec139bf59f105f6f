"""Run each from the checkout as `python -m benchmarks.NAME`, on an otherwise idle machine."""

import gc

from node_train.planning.targets import expect_no_card_without_driver

gc.set_threshold(100_000)  # Speeds up tracing.
expect_no_card_without_driver()
