"""Finds the highest value of a counter that keeps no peak of its own."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
_POLL_S = 2e-4


def highest_during(call: Callable[[], Result], read: Callable[[], int]) -> tuple[Result, int]:
    """Return `call()`, and the highest value of `read()` that a thread saw meanwhile."""
    done = threading.Event()

    def watch() -> int:
        highest = read()
        while not done.wait(_POLL_S):
            highest = max(highest, read())
        return highest

    with concurrent.futures.ThreadPoolExecutor(1) as watcher:
        highest = watcher.submit(watch)
        try:
            result = call()
        finally:
            done.set()
    return result, highest.result()
