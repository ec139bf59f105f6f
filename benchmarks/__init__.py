"""Run each from the checkout as `python -m benchmarks.NAME`, on an otherwise idle machine."""

from node_train.planning.targets import expect_no_card_without_driver

expect_no_card_without_driver()
