"""Compiles, times and measures a step's candidates for the search."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from ..backend.compile_options import PLAIN, CompileOptions
from ..backend.footprint import Footprint, may_run_out
from ..strategies import Solve
from ..strategies.candidate import Candidate
from ..units import format_bytes, format_seconds
from . import background
from .distance import agree
from .executable import Executable, Traced
from .parts import most_samples
from .program import Program
from .real_peak import with_real_peak
from .timing import time_candidate
from .tracing import MarkSolvesAdjoint, marks_of


class DisagreementError(RuntimeError):
    """Raised when a strategy gives other results with some compile options than without them."""

    def __init__(self, options: CompileOptions) -> None:
        super().__init__(f'With "{options}" the step gave other results, so it goes without.')
        self.options = options


def _kind(candidate: Candidate) -> CompileOptions:
    """Return the compile options that decide which scratch space a candidate takes."""
    return candidate.options & CompileOptions.DIRECT_CONVOLUTIONS


class CompiledCandidates:
    """Compiles, times and measures candidates on a real device, as a search's `Measure`.

    Candidates are kept by their reprs, because not every adjoint can be hashed.
    """

    def __init__(
        self,
        program: Program,
        say: Callable[[str], None],
        *,
        limit_bytes: int,
        rough_bytes: int,
        solves: Sequence[Solve],
        returns_counts: bool = False,
    ) -> None:
        self._program, self._say, self._samples = program, say, most_samples(solves)
        self._solves, self._returns_counts = solves, returns_counts
        self._is_adaptive = any(solve.steps_vary for solve in solves)
        self._limit_bytes, self._rough_bytes = limit_bytes, rough_bytes
        self._started: dict[str, concurrent.futures.Future[Executable]] = {}
        self._traces: dict[str, Traced] = {}
        self._executables: dict[str, Executable] = {}
        self._measured: set[str] = set()
        # What the compiler was found not to count, by `_kind` and the samples solved at once.
        self._uncounted_bytes: dict[CompileOptions, dict[int, int]] = collections.defaultdict(dict)
        self.times: dict[Candidate, float] = {}
        # Why each candidate that has failed is out of the search.
        self.failures: dict[str, str] = {}

    def __contains__(self, candidate: Candidate) -> bool:
        return repr(candidate) in self._executables or repr(candidate) in self.failures

    def compile_times(self) -> list[float]:
        """Return the seconds of each compilation, with an even share of the time of tracing.

        All hosts get the same figures.
        """
        trace_s = sum(traced.trace_s for traced in self._traces.values())
        times = [x.compile_s + trace_s / len(self._executables) for x in self._executables.values()]
        return list(map(self._program.device.agreed_max, times))

    def executable(self, candidate: Candidate) -> Executable:
        """Return the program of a candidate that has been compiled.

        If its real peak was not measured, its scratch space is interpolated from similar
        candidates'.
        """
        executable = self._executables[repr(candidate)]
        known = self._uncounted_bytes[_kind(candidate)]
        if not known or repr(candidate) in self._measured:
            return executable
        samples, sizes = zip(*sorted(known.items()), strict=True)
        guess = int(np.interp(candidate.samples_at_once or self._samples, samples, sizes))
        footprint = dataclasses.replace(executable.footprint, uncounted_bytes=guess)
        return executable.with_footprint(footprint)

    def footprint(self, candidate: Candidate) -> Footprint | None:
        if candidate not in self:
            self._say(f"compiling {candidate}")
            with self._trying(candidate, "compiling"):
                self._executables[repr(candidate)] = self._compile(candidate)
                self._say(f"  {self._verdict(self.executable(candidate).footprint)}")
        return None if repr(candidate) in self.failures else self.executable(candidate).footprint

    def _verdict(self, footprint: Footprint) -> str:
        size = format_bytes(footprint.predicted_bytes)
        if footprint.needed_bytes <= self._limit_bytes:
            return f"{size}: fits"
        margin = format_bytes(footprint.needed_bytes - footprint.predicted_bytes)
        return f"{size} and a margin of {margin}: does not fit in {format_bytes(self._limit_bytes)}"

    def _trace(self, candidate: Candidate) -> Traced:
        """Trace the step, once for all candidates that differ only in how they are compiled."""
        program, key = self._program, repr(candidate.with_(options=PLAIN, memory_first=False))
        if key not in self._traces and self._returns_counts:
            marked = program.trace(MarkSolvesAdjoint(candidate.adjoint(), ()), candidate.scans)
            rows = marks_of(self._solves, marked.jaxpr) if candidate.scans else ()
            self._traces[key] = program.with_step_counts(marked, rows)
        elif key not in self._traces:
            self._traces[key] = program.trace(candidate.adjoint(), candidate.scans)
        return self._traces[key]

    def _compiler(self, candidate: Candidate) -> Callable[[], Executable]:
        """Trace and lower a candidate, and return the function that compiles it."""
        program, traced = self._program, self._trace(candidate)
        started = time.perf_counter()
        lowered = program.lower(traced, candidate.options)
        lower_s = time.perf_counter() - started

        def compile_() -> Executable:
            flags = candidate.compiler_options(program.device.platform)
            executable = program.compile(traced, candidate.options, flags, lowered)
            return dataclasses.replace(executable, compile_s=lower_s + executable.compile_s)

        return compile_

    def start_compiling(self, candidate: Candidate) -> None:
        """Let XLA compile a candidate in another thread, until its footprint is asked for."""
        self._started[repr(candidate)] = background.submit(self._compiler(candidate))

    def _compile(self, candidate: Candidate) -> Executable:
        started = self._started.pop(repr(candidate), None)
        return started.result() if started else self._compiler(candidate)()

    def check_peak(self, candidate: Candidate) -> None:
        key, program = repr(candidate), self._program
        if key in self._measured or not self.footprint(candidate):
            return
        with self._trying(candidate, "measuring"):
            before = self.executable(candidate)
            after = with_real_peak(program, before, self._limit_bytes, self._rough_bytes)
            if after is before:
                return
            self._executables[key], uncounted = after, after.footprint.uncounted_bytes
            self._measured.add(key)
            samples = candidate.samples_at_once or self._samples
            self._uncounted_bytes[_kind(candidate)][samples] = uncounted
            if after.footprint.needed_bytes > before.footprint.needed_bytes:
                self._say(f"  a call takes {format_bytes(uncounted)} more than the compiler counts")

    def time(self, candidate: Candidate) -> bool:
        program, footprint = self._program, self.executable(candidate).footprint
        # Timing a step that overwrites its arguments takes a copy of them.
        has_room = footprint.needed_bytes + program.donated_bytes <= self._limit_bytes
        if not (program.can_run(self.executable(candidate)) and has_room):
            return False
        with self._trying(candidate, "timing"):
            self.times = time_candidate(
                candidate,
                self.times,
                lambda each, calls: program.least_s(self.executable(each), calls),
                needs_warm_up=program.device.platform != "cpu",
            )
            self._say(f"  it takes {format_seconds(self.times[candidate])}")
            self._require_agreement(candidate)
        return True

    def _require_agreement(self, candidate: Candidate) -> None:
        """Compare its results with those of the same strategy under other options, if any ran."""
        name, program = candidate.strategy.name, self._program
        twins = [
            x for x in self.times if x.strategy.name == name and x.options != candidate.options
        ]
        if not twins or program.device.spans_hosts:
            return
        twin = min(twins, key=lambda other: len(other.options ^ candidate.options))
        outputs = [program.outputs(self.executable(each)) for each in (candidate, twin)]
        if not agree(*outputs, is_adaptive=self._is_adaptive):
            options = twin.options ^ candidate.options
            self.times = {each: s for each, s in self.times.items() if not each.options & options}
            raise DisagreementError(options)

    @contextlib.contextmanager
    def _trying(self, candidate: Candidate, doing: str) -> Iterator[None]:
        """Record a failure of XLA as this candidate's alone, provided that another has run."""
        failure = None
        try:
            with may_run_out() as attempt:
                yield
            failure = "The device ran out of memory" if attempt.ran_out else None
        except jax.errors.JaxRuntimeError as error:
            if not self.times or self._program.device.spans_hosts:
                raise
            failure = f"XLA failed ({str(error).splitlines()[0]})"
        if failure:
            self.failures[repr(candidate)] = f"{failure} in {doing} {candidate}."
            self._say(f"  {failure}.")
