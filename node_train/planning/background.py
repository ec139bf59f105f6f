"""Lets XLA compile one program while others are traced, as one compilation leaves cores idle."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_running: set[concurrent.futures.Future] = set()


def submit(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Start `work` in another thread. It must trace nothing, as JAX's settings are per thread."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    _running.add(future := pool.submit(work))
    future.add_done_callback(_running.discard)
    pool.shutdown(wait=False)
    return future


def wait() -> None:
    """Wait for all such work, which would disturb a measurement of the process's memory."""
    concurrent.futures.wait(list(_running))
