"""Times compiled candidates against one another."""

import math
import time

import psutil

from ..strategies.candidate import Candidate
from .budget import format_seconds
from .program import Executable, Program

_TIMING_NOISE = 1.1
# One call each tells apart two long calls that differ by this factor.
_CLEAR_LEAD = 1.5
_TIMING_S = 0.3
_MOST_CALLS = 30
# The share of the cores that other work may take before timings are in doubt.
_BUSY_SHARE = 0.25


def _others_cpu_s() -> float:
    times = psutil.cpu_times()
    return sum(times) - times.idle - getattr(times, "iowait", 0) - time.process_time()


class Load:
    """What other processes take of the machine from now on."""

    def __init__(self) -> None:
        self._wall_s, self._others_s = time.perf_counter(), _others_cpu_s()

    def is_high(self) -> bool:
        core_s = (time.perf_counter() - self._wall_s) * (psutil.cpu_count() or 1)
        return _others_cpu_s() - self._others_s > _BUSY_SHARE * core_s


class Race:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._executables: dict[Candidate, Executable] = {}
        self.times: dict[Candidate, float] = {}
        self.load = Load()

    def enter(self, candidate: Candidate, executable: Executable) -> None:
        self._warm_up(executable)
        seconds = self._least_s(executable, calls=1)
        if seconds < _TIMING_S:
            calls = min(_MOST_CALLS, math.ceil(_TIMING_S / seconds))
            seconds = self._least_s(executable, calls)
        leader = self.winner() if self.times else None
        if leader and 1 / _CLEAR_LEAD < seconds / self.times[leader] < _CLEAR_LEAD:
            # The leader was timed a compilation ago, and the machine's pace may have changed since.
            calls = min(_MOST_CALLS, math.ceil(_TIMING_S / seconds))
            self._warm_up(self._executables[leader])
            again_s = self._least_s(self._executables[leader], calls)
            self.times[leader] = min(self.times[leader], again_s)
            seconds = min(seconds, self._least_s(executable, calls))
        self._executables[candidate], self.times[candidate] = executable, seconds

    def _warm_up(self, executable: Executable) -> None:
        """On a GPU a first call records CUDA graphs, and each new executable evicts the others'."""
        if self._program.platform != "cpu":
            self._program.run(executable)

    def _least_s(self, executable: Executable, calls: int) -> float:
        return self._program.agreed_max(min(self._program.run(executable) for _ in range(calls)))

    def winner(self) -> Candidate:
        """Within the noise of timing, the earlier candidate wins."""
        good_enough_s = _TIMING_NOISE * min(self.times.values())
        return next(candidate for candidate, s in self.times.items() if s <= good_enough_s)

    def __str__(self) -> str:
        lines = [f"  {format_seconds(s):>8}  {candidate}" for candidate, s in self.times.items()]
        return "\n".join(["Timed:", *lines])
