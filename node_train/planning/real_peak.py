"""Measures the memory that a step takes on a CPU beyond what the compiler counts."""

import contextlib
import dataclasses

from ..backend.compile_options import CompileOptions
from ..backend.cpu.memory import CpuMemory
from . import background, scratch
from .executable import Executable
from .program import Program

# Resident memory sometimes rises by itself, so a small excess has to show in all of these calls.
_MEASURED_CALLS, _SURE_BYTES = 3, 2**24
# A budget below this multiple of the compiler's figure is always checked by measuring.
_ROOM_TO_SPARE = 4
# By the operation and the compile options. Many candidates have the same operations.
_operation_bytes: dict[tuple[str, CompileOptions], int] = {}


def with_real_peak(
    program: Program, executable: Executable, limit_bytes: int, rough_bytes: int
) -> Executable:
    """Return the executable with a measured footprint, or unchanged where that cannot matter."""
    counted = dataclasses.replace(executable.footprint, uncounted_bytes=0)
    if program.device.platform != "cpu" or not program.device.has_room_to_run(counted, limit_bytes):
        return executable
    operations = executable.traced.library_operations
    spare_bytes = limit_bytes - max((each.most_bytes for each in operations), default=0)
    if spare_bytes > max(rough_bytes, _ROOM_TO_SPARE * executable.footprint.needed_bytes):
        return executable

    background.wait()
    was_run = program.can_run(executable)
    sizes = [_excess_bytes(program, executable)] if was_run else []
    if not program.device.spans_hosts:
        alone = scratch.worth_running_alone(operations, was_run=was_run)
        sizes += [_scratch_bytes(operation, executable.options) for operation in alone]
    if not sizes:
        return executable
    return executable.with_footprint(dataclasses.replace(counted, uncounted_bytes=max(sizes)))


def _scratch_bytes(operation: scratch.Operation, options: CompileOptions) -> int:
    options &= ~CompileOptions.ONE_KERNEL
    if (key := (operation.key, options)) not in _operation_bytes:
        program = Program(*operation.alone())
        _operation_bytes[key] = _excess_bytes(program, program.compile(program.trace(), options))
    return _operation_bytes[key]


def _excess_bytes(program: Program, executable: Executable) -> int:
    """Run it, and return by how much its peak passes the compiler's figure."""
    counted = dataclasses.replace(executable.footprint, uncounted_bytes=0)

    def peak_growth_bytes(*, is_measured: bool) -> int:
        arrays = program.arguments()
        memory = CpuMemory(counted.needed_bytes, program.device.local_count)
        with contextlib.closing(memory):
            memory.expect(counted)
            if is_measured:
                memory.measure_from_here(0)
            memory.run(lambda: executable.compiled(*arrays), is_warm_up=True)
            return int(program.device.agreed_max(memory.peak_bytes() or 0))

    peak_growth_bytes(is_measured=False)  # The first call also loads code and starts threads.
    most_bytes = 0
    for _ in range(_MEASURED_CALLS):
        excess = max(
            peak_growth_bytes(is_measured=True) - counted.fresh_bytes - program.copied_bytes, 0
        )
        found = dataclasses.replace(counted, uncounted_bytes=excess)
        if found.safe_budget_bytes == counted.needed_bytes:
            return excess
        if (most_bytes := max(most_bytes, excess)) > _SURE_BYTES:
            break
    return most_bytes
