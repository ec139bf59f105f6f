"""Counts the bytes that a compiled program needs, and recognises running out of memory."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

WORKING = "working memory"
# So much of the margin's fixed part is meant for the scratch space of a library.
_SCRATCH_IN_FLOOR_BYTES = 2**20
# Resident memory wanders by this much from one call to the next.
_MEASUREMENT_SLACK_BYTES = 2**19
_SHARE_AFTER_RUNNING_OUT = 0.7


def margin_bytes(predicted_bytes: int, platform: str, scratch_bytes: int = 0) -> int:
    """Return the room to leave for what the compiler omits: library scratch and fragmentation."""
    share, floor = (0.02, 3 * 2**20) if platform == "cpu" else (0.05, 2**23)
    uncovered_bytes = max(scratch_bytes - _SCRATCH_IN_FLOOR_BYTES, 0)
    return math.ceil(share * predicted_bytes) + floor + uncovered_bytes


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The bytes that a compiled program needs on one device."""

    parts: dict[str, int]
    platform: str
    # Memory beyond the compiler's figure: first as estimated from the program's text, then as
    # measured.
    scratch_bytes: int = 0
    uncounted_bytes: int = 0

    @classmethod
    def of(
        cls, compiled: Any, platform: str, *, argument_bytes: int, closed_over_bytes: int
    ) -> "Footprint":
        """Return a compiled program's footprint, which does not yet include its arguments."""
        memory = compiled.memory_analysis()
        if memory is None or (argument_bytes and not memory.argument_size_in_bytes):
            raise RuntimeError(
                f"The compiler gives no memory figures for this {platform}, so no budget can be "
                "kept. Use a CPU or CUDA build of jaxlib."
            )
        # Closed-over arrays stay alive, and unless JAX passes them as arguments the executable
        # holds a second copy.
        is_copied = memory.argument_size_in_bytes - argument_bytes < closed_over_bytes
        parts = {
            "closed-over arrays": closed_over_bytes * (2 if is_copied else 1),
            "outputs": memory.output_size_in_bytes - memory.alias_size_in_bytes,
            WORKING: memory.temp_size_in_bytes,
            "code": memory.generated_code_size_in_bytes,
        }
        return cls(parts, platform)

    def with_parts(self, parts: dict[str, int]) -> "Footprint":
        return dataclasses.replace(self, parts=self.parts | parts)

    def times(self, devices: int) -> "Footprint":
        """Return the footprint with every part multiplied by `devices`."""
        return self.with_parts({name: devices * size for name, size in self.parts.items()})

    @property
    def predicted_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def needed_bytes(self) -> int:
        """Return the predicted bytes plus a margin for what the compiler does not count."""
        return self._needed_bytes(_MEASUREMENT_SLACK_BYTES)

    @property
    def safe_budget_bytes(self) -> int:
        """Return a budget that still suffices if a second measurement comes out higher."""
        return self._needed_bytes(2 * _MEASUREMENT_SLACK_BYTES + self.uncounted_bytes // 10)

    @property
    def has_unforeseen_scratch(self) -> bool:
        """Return whether a measurement has raised the need above the estimate."""
        return self.needed_bytes > dataclasses.replace(self, uncounted_bytes=0).needed_bytes

    def _needed_bytes(self, slack_bytes: int) -> int:
        predicted, uncounted = self.predicted_bytes, self.uncounted_bytes
        estimated = margin_bytes(predicted, self.platform, self.scratch_bytes)
        return predicted + max(estimated, uncounted + uncounted // 20 + slack_bytes)

    @property
    def fresh_bytes(self) -> int:
        """Return the bytes that each call allocates: its working memory and its outputs."""
        return self.parts[WORKING] + self.parts["outputs"]

    @property
    def retry_budget_bytes(self) -> int:
        """Return the smaller budget to plan for after this program ran out of memory."""
        return self.needed_bytes - int((1 - _SHARE_AFTER_RUNNING_OUT) * self.predicted_bytes)


def is_out_of_memory(error: BaseException) -> bool:
    # JAX raises ValueError for a buffer that it cannot allocate.
    is_from_jax = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    says_so = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    return is_from_jax and says_so


@dataclasses.dataclass
class Attempt:
    """Says whether the block under `may_run_out` ran out of memory."""

    ran_out: bool = False


@contextlib.contextmanager
def may_run_out() -> Iterator[Attempt]:
    """Leave the block if the device runs out of memory, and set `ran_out` on what is yielded."""
    attempt = Attempt()
    try:
        yield attempt
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # One host cannot change the plan alone.
        if not is_out_of_memory(error) or jax.process_count() > 1:
            raise
        attempt.ran_out = True
