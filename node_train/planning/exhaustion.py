"""Tells running out of device memory from other failures."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from .program import Executable

_SHARE_AFTERWARDS = 0.7


def is_out_of_memory(error: BaseException) -> bool:
    # JAX raises ValueError for a buffer that it cannot allocate.
    is_from_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    says_so = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    return is_from_jax and says_so


def smaller_budget(executable: Executable) -> int:
    """What to plan for, once the device has had no room for this."""
    margin_bytes = executable.needed_bytes - executable.predicted_bytes
    return int(_SHARE_AFTERWARDS * executable.predicted_bytes) + margin_bytes


@dataclasses.dataclass
class Attempt:
    ran_out: bool = False


@contextlib.contextmanager
def may_run_out() -> Iterator[Attempt]:
    """Leaves the block if the device runs out of memory, and says so in what it yields."""
    attempt = Attempt()
    try:
        yield attempt
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # One host cannot change the plan alone.
        if not is_out_of_memory(error) or jax.process_count() > 1:
            raise
        attempt.ran_out = True
