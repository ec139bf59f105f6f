"""Compiles, times and measures a step's candidates for the search."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ..backend.compile_options import PLAIN
from ..backend.footprint import Footprint, may_run_out
from ..strategies.candidate import Candidate
from ..units import format_bytes, format_seconds
from .program import Executable, Program, Traced
from .timing import time_candidate


class CompiledCandidates:
    """The `Measure` of a real device. Its keys are reprs, as not every adjoint can be hashed."""

    def __init__(
        self,
        program: Program,
        say: Callable[[str], None],
        *,
        limit_bytes: int,
        rough_bytes: int,
        samples: int,
        meanwhile: Callable[[Candidate], None] | None = None,
    ) -> None:
        self._program, self._say, self._samples = program, say, samples
        self._limit_bytes, self._rough_bytes = limit_bytes, rough_bytes
        # With ample memory the first candidate tends to win. On a GPU, compiling runs kernels.
        is_likely = limit_bytes >= rough_bytes and program.platform == "cpu"
        self._meanwhile = meanwhile if is_likely and not program.spans_hosts else None
        self._traces: dict[str, Traced] = {}
        self._executables: dict[str, Executable] = {}
        self._measured: set[str] = set()
        # What the compiler was found not to count, by the samples that were solved at once.
        self._uncounted_bytes: dict[int, int] = {}
        self.times: dict[Candidate, float] = {}
        # Why each candidate that has failed is out of the search.
        self.failures: dict[str, str] = {}

    def __contains__(self, candidate: Candidate) -> bool:
        return repr(candidate) in self._executables or repr(candidate) in self.failures

    def compile_times(self) -> list[float]:
        """With an even share of the tracing. All hosts get the same."""
        trace_s = sum(traced.trace_s for traced in self._traces.values())
        times = [x.compile_s + trace_s / len(self._executables) for x in self._executables.values()]
        return list(map(self._program.agreed_max, times))

    def executable(self, candidate: Candidate) -> Executable:
        """Of a candidate that has a footprint. Unless measured, it is taken to be like the rest."""
        executable = self._executables[repr(candidate)]
        if not self._uncounted_bytes or repr(candidate) in self._measured:
            return executable
        samples, sizes = zip(*sorted(self._uncounted_bytes.items()), strict=True)
        guess = int(np.interp(candidate.samples_at_once or self._samples, samples, sizes))
        footprint = dataclasses.replace(executable.footprint, uncounted_bytes=guess)
        return executable.with_footprint(footprint)

    def footprint(self, candidate: Candidate) -> Footprint | None:
        if candidate not in self:
            self._say(f"compiling {candidate}")
            with self._trying(candidate, "compiling"):
                self._executables[repr(candidate)] = self._compile(candidate)
                found = self.executable(candidate).footprint
                verdict = "fits" if found.needed_bytes <= self._limit_bytes else "does not fit"
                self._say(f"  {format_bytes(found.predicted_bytes)}: {verdict}")
        return None if repr(candidate) in self.failures else self.executable(candidate).footprint

    def _compile(self, candidate: Candidate) -> Executable:
        program, key = self._program, repr(candidate.with_(options=PLAIN, memory_first=False))
        if key not in self._traces:
            self._traces[key] = program.trace(adjoint=candidate.adjoint())
        flags = candidate.compiler_options(program.platform)
        meanwhile = self._meanwhile and functools.partial(self._meanwhile, candidate)
        self._meanwhile = None
        return program.compile(self._traces[key], candidate.options, flags, meanwhile)

    def check_peak(self, candidate: Candidate) -> None:
        key, program = repr(candidate), self._program
        if key in self._measured or not program.runnable or not self.footprint(candidate):
            return
        with self._trying(candidate, "measuring"):
            before = self.executable(candidate)
            after = program.with_real_peak(before, self._limit_bytes, self._rough_bytes)
            if after is before:
                return
            self._executables[key], uncounted = after, after.footprint.uncounted_bytes
            self._measured.add(key)
            self._uncounted_bytes[candidate.samples_at_once or self._samples] = uncounted
            if after.footprint.needed_bytes > before.footprint.needed_bytes:
                self._say(f"  a call takes {format_bytes(uncounted)} more than the compiler counts")

    def time(self, candidate: Candidate) -> bool:
        program, footprint = self._program, self.executable(candidate).footprint
        # Timing a step that overwrites its arguments takes a copy of them.
        has_room = footprint.needed_bytes + program.donated_bytes <= self._limit_bytes
        if not (program.runnable and has_room):
            return False
        with self._trying(candidate, "timing"):
            self.times = time_candidate(
                candidate,
                self.times,
                lambda each, calls: program.least_s(self.executable(each), calls),
                needs_warm_up=program.platform != "cpu",
            )
            self._say(f"  it takes {format_seconds(self.times[candidate])}")
        return True

    @contextlib.contextmanager
    def _trying(self, candidate: Candidate, doing: str) -> Iterator[None]:
        """Once one candidate has run, XLA's refusal of another costs only that one."""
        failure = None
        try:
            with may_run_out() as attempt:
                yield
            failure = "The device ran out of memory" if attempt.ran_out else None
        except jax.errors.JaxRuntimeError as error:
            if not self.times or self._program.spans_hosts:
                raise
            failure = f"XLA failed ({str(error).splitlines()[0]})"
        if failure:
            self.failures[repr(candidate)] = f"{failure} in {doing} {candidate}."
            self._say(f"  {failure}.")
