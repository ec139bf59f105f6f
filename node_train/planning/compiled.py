"""Compiles each candidate once, and knows how much memory it needs."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ..strategies.candidate import Candidate
from ..strategies.form import PLAIN
from .budget import format_bytes
from .exhaustion import may_run_out
from .program import Executable, Program, Traced
from .real_peak import with_real_peak


class CompiledCandidates:
    """Its keys are reprs, as not every adjoint can be hashed. `samples` are in a whole batch."""

    def __init__(self, program: Program, samples: int, say: Callable[[str], None]) -> None:
        self._program, self._samples, self._say = program, samples, say
        self._traces: dict[str, Traced] = {}
        # None where the device ran out of memory.
        self._executables: dict[str, Executable | None] = {}
        self._measured: set[str] = set()
        # What the compiler was found not to count, by the samples that were solved at once.
        self._uncounted_bytes: dict[int, int] = {}
        self.failures: list[str] = []

    def __contains__(self, candidate: Candidate) -> bool:
        return repr(candidate) in self._executables

    def get(self, candidate: Candidate, limit_bytes: int) -> Executable | None:
        """`limit_bytes` serves only to say whether it fits."""
        if candidate not in self:
            self._say(f"compiling {candidate}")
            with may_run_out() as compiling:
                self._executables[repr(candidate)] = self._compile(candidate)
            if compiling.ran_out:
                self.give_up(candidate, "compiling")
            elif executable := self._corrected(candidate):
                verdict = "fits" if executable.needed_bytes <= limit_bytes else "does not fit"
                self._say(f"  {format_bytes(executable.predicted_bytes)}: {verdict}")
        return self._corrected(candidate)

    def _compile(self, candidate: Candidate) -> Executable:
        program, key = self._program, repr(candidate.with_(form=PLAIN, memory_first=False))
        if key not in self._traces:
            self._traces[key] = program.trace(adjoint=candidate.adjoint())
        options = candidate.compiler_options(program.platform)
        return program.compile(self._traces[key], options, candidate.form)

    def _corrected(self, candidate: Candidate) -> Executable | None:
        """One that has not been measured is taken to be like those that have."""
        executable = self._executables[repr(candidate)]
        if not executable or not self._uncounted_bytes or repr(candidate) in self._measured:
            return executable
        samples, sizes = zip(*sorted(self._uncounted_bytes.items()), strict=True)
        guess = np.interp(candidate.samples_at_once or self._samples, samples, sizes)
        return dataclasses.replace(executable, uncounted_bytes=int(guess))

    def measure(self, candidate: Candidate) -> None:
        """Run a candidate that has been compiled, and correct the needs by its real peak."""
        key = repr(candidate)
        if key in self._measured or not (executable := self._executables[key]):
            return
        with may_run_out() as measuring:
            measured = self._executables[key] = with_real_peak(self._program, executable)
            self._measured.add(key)
            samples = candidate.samples_at_once or self._samples
            self._uncounted_bytes[samples] = measured.uncounted_bytes
            if measured.needed_bytes > executable.needed_bytes:
                more = format_bytes(measured.uncounted_bytes)
                self._say(f"  a call takes {more} more than the compiler counts")
        if measuring.ran_out:
            self.give_up(candidate, "measuring")

    def give_up(self, candidate: Candidate, doing: str) -> None:
        self._executables[repr(candidate)] = None
        self.failures.append(f"The device ran out of memory in {doing} {candidate}.")
        self._say("  out of memory: does not fit")
