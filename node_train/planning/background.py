"""Lets XLA compile one program while others are prepared, as one compilation leaves cores idle."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_running: set[concurrent.futures.Future] = set()


def beside(work: Callable[[], T], meanwhile: Callable[[], None]) -> T:
    """`work` gets another thread, so it must trace nothing: JAX's settings are per thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        _running.add(future := pool.submit(work))
        future.add_done_callback(_running.discard)
        meanwhile()
        return future.result()


def wait() -> None:
    """Call this before measuring the process's memory."""
    concurrent.futures.wait(list(_running))
