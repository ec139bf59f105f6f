"""Lets checks compile side by side, and gives each the whole GPU while it takes a time."""

import contextlib
import fcntl

_lock = None


def join(scratch):
    """Waits until no other check has the GPU to itself."""
    global _lock
    _lock = open(scratch / "gpu.lock", "a")  # noqa: SIM115  It is held until the process ends.
    fcntl.flock(_lock, fcntl.LOCK_SH)


@contextlib.contextmanager
def alone():
    """Waits until every other check has ended, or is waiting here too."""
    fcntl.flock(_lock, fcntl.LOCK_UN)
    fcntl.flock(_lock, fcntl.LOCK_EX)
    yield
    fcntl.flock(_lock, fcntl.LOCK_SH)
