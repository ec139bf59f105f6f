"""Checks for `benchmarks.gpu_check` that need no GPU, and misbehave in every way."""

import os
import sys
import time


def device(small, scratch):
    return {} if small else sys.exit("JAX sees no GPU.")


def hanging(small, scratch):
    yield {"passed": True, "gradient_error": 1e-7}
    print("compiling the rest")
    time.sleep(600)


def crashing(small, scratch):
    os._exit(3)


def quick(small, scratch):
    return {"passed": True, "table": "| a table |", "process": os.getpid()}


def environment(check, small, scratch):
    return os.environ


ALONE, SIDE_BY_SIDE = (device, hanging), (crashing, quick)
