"""Measures what a compiled step really takes on a CPU, where libraries allocate unseen by XLA."""

import contextlib
import dataclasses
import functools

import jax

from .allocator import Allocator
from .cpu_peak import PeakMeter
from .program import Executable, Program

# Resident memory sometimes rises by itself, so a small excess has to show in all of these calls.
_MEASURED_CALLS, _SURE_BYTES = 3, 2**24
# A step that is over its budget is run to find its need only if that is less than compiling takes.
HARMLESS_BYTES = 2**28
# A budget below this multiple of the compiler's figure is always checked by measuring.
ROOM_TO_SPARE = 4


def with_real_peak(program: Program, executable: Executable) -> Executable:
    """`executable`, knowing how much more than the compiler's figure a call takes."""
    if program.platform != "cpu" or not program.runnable:
        return executable
    unmeasured, found = dataclasses.replace(executable, uncounted_bytes=0), []
    devices = [program.device] * program.local_device_count
    allocator = Allocator("cpu", unmeasured.needed_bytes, len(devices))
    allocator.expect(unmeasured)

    def call(arrays: list) -> None:
        allocator.run(functools.partial(executable.compiled, *arrays), keep_nothing=True)

    with contextlib.closing(allocator), contextlib.closing(PeakMeter(devices)) as meter:
        call(program.arguments())  # The first call also loads code and starts threads.
        for _ in range(_MEASURED_CALLS):
            arrays = jax.block_until_ready(program.arguments())
            meter.rebase(0)
            call(arrays)
            growth_bytes = meter.growth_bytes() - executable.fresh_bytes - program.copied_bytes
            uncounted_bytes = max(int(program.agreed_max(growth_bytes)), 0)
            found.append(dataclasses.replace(executable, uncounted_bytes=uncounted_bytes))
            if found[-1].safe_budget_bytes == unmeasured.needed_bytes:
                return found[-1]
            if uncounted_bytes > _SURE_BYTES:
                break
    return max(found, key=lambda each: each.uncounted_bytes)
