"""Compiles each candidate once, from one trace of each strategy."""

from collections.abc import Callable

from .budget import format_bytes
from .exhaustion import may_run_out
from .program import Executable, Program, Traced
from .race import Candidate


class Shelf:
    """Its keys are reprs, as not every adjoint can be hashed."""

    def __init__(self, program: Program, say: Callable[[str], None]) -> None:
        self._program, self._say = program, say
        self._traces: dict[str, Traced] = {}
        # None where the device ran out of memory.
        self._executables: dict[str, Executable | None] = {}
        self.failures: list[str] = []

    def __contains__(self, candidate: Candidate) -> bool:
        return repr(candidate) in self._executables

    def get(self, candidate: Candidate, limit_bytes: int) -> Executable | None:
        """`limit_bytes` serves only to say whether it fits."""
        if candidate not in self:
            self._say(f"compiling {candidate}")
            with may_run_out() as compiling:
                executable = self._executables[repr(candidate)] = self._compile(candidate)
                verdict = "fits" if executable.needed_bytes <= limit_bytes else "does not fit"
                self._say(f"  {format_bytes(executable.predicted_bytes)}: {verdict}")
            if compiling.ran_out:
                self.give_up(candidate, "compiling")
        return self._executables[repr(candidate)]

    def _compile(self, candidate: Candidate) -> Executable:
        program, (strategy, form) = self._program, candidate
        if repr(strategy) not in self._traces:
            self._traces[repr(strategy)] = program.trace(adjoint=strategy.adjoint())
        options = strategy.compiler_options(program.platform)
        return program.compile(self._traces[repr(strategy)], options, form)

    def give_up(self, candidate: Candidate, doing: str) -> None:
        self._executables[repr(candidate)] = None
        self.failures.append(f"The device ran out of memory in {doing} {candidate}.")
        self._say("  out of memory: does not fit")
