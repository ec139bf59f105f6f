"""Finds the sizes at which a step's strategies fit, from estimates and a few compilations."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from ..adjoints.nested_scan import Nesting
from ..backend.compile_options import CompileOptions, SuitableOptions
from ..backend.footprint import WORKING, Footprint
from ..strategies import AbstractStrategy, Solve
from ..strategies.allowed import AllowedStrategies
from ..strategies.candidate import Candidate
from .largest import largest_within
from .loops import Loops
from .parts import Parts, leanest, least_part, most_samples
from .timing import Costs, fastest

Option = TypeVar("Option")

# Recomputed steps for each solver step, above which a gradient takes about twice as long.
MAX_RECOMPUTATION = 4.0
# Above this, a call takes too long to run it only to measure its memory.
SLOW_RECOMPUTATION = 8 * MAX_RECOMPUTATION
# Records and checkpoints of so few bytes are lost in the margin.
_NEGLIGIBLE_BYTES = 2**15
# The margin grows with the prediction, so a store can have only this share of the room.
_USABLE_SHARE = 0.95
# A strategy is compiled if its estimated time is below this share of the leader's. The estimates
# leave out what a GPU's memory traffic costs, so there the next slower one is timed too.
_WORTH_TIMING_ON_CPU, _WORTH_TIMING_ON_GPU = 0.9, 1.4
# Where working memory is less than this share of the need, shrinking it is not worth a compilation.
_SEGMENTS_SHARE = 0.25
# Stands in for the size of a program that the device had no room to compile or run.
_RAN_OUT_FACTOR = 1.5
# Most steps need no more than this share of the generous guess that is made before compiling.
_LIKELY_SHARE = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class Space:
    """Holds what a search may choose from, and what is known of a step before compiling it."""

    allowed: AllowedStrategies
    # Those that can take the step, each at its smallest.
    strategies: Sequence[AbstractStrategy]
    solves: Sequence[Solve]
    options: SuitableOptions
    on_cpu: bool
    # A generous guess at the need of the smallest candidate.
    rough_bytes: int
    costs: Costs = Costs()
    # How often the step will be called, if that is known.
    calls: int | None = None
    allows_segments: bool = True
    higher_order: bool = False
    loops: Loops = Loops()
    # The nesting of the scans that has been chosen for all candidates.
    scans: Nesting = ()

    @functools.cached_property
    def first(self) -> Candidate:
        """The candidate with the first strategy at its smallest size, on the whole batch."""
        wanted = self.options.likeliest if self.allowed.options is None else self.allowed.options
        first = self.allowed.pinned or Candidate(self.strategies[0])
        return self.worth_running(
            first.with_(
                options=wanted & self.options.possible,
                higher_order=first.higher_order or self.higher_order,
                scans=first.scans or self.scans,
            )
        )

    def worth_running(self, smallest: Candidate) -> Candidate:
        """Return `smallest`, or a far faster size of it if that takes next to nothing more."""
        solves = self.solves
        if (
            not self.allowed.is_resized
            or (smallest.recomputation(solves) or 0) <= SLOW_RECOMPUTATION
        ):
            return smallest
        lean = leanest(smallest, solves)
        extra_bytes = lean.store_bytes(solves) - smallest.store_bytes(solves)
        return lean if extra_bytes <= _NEGLIGIBLE_BYTES else smallest


class Measure(Protocol):
    """The interface through which a search compiles and times candidates."""

    times: dict[Candidate, float]

    def __contains__(self, candidate: Candidate) -> bool:
        """Return whether the candidate has been compiled."""
        ...

    def footprint(self, candidate: Candidate) -> Footprint | None:
        """Compile a candidate once and return its memory, or None if it fails on the device."""
        ...

    def check_peak(self, candidate: Candidate) -> None:
        """Measure the memory that a candidate really takes, and correct all footprints by it."""
        ...

    def time(self, candidate: Candidate) -> bool:
        """Add a candidate's time to `times` unless it fails, and return whether it can be run."""
        ...

    def compile_times(self) -> list[float]: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Sizing:
    """Sizes candidates for one limit. It is the `Search` that strategies propose their sizes to."""

    space: Space
    measure: Measure
    limit_bytes: int
    # Of the kind that is being sized.
    smallest: Candidate
    # Whether the limit is so far above the rough guess that `smallest` need not be compiled.
    is_ample: bool = False

    @property
    def on_cpu(self) -> bool:
        return self.space.on_cpu

    @property
    def solves(self) -> Sequence[Solve]:
        return self.smallest.as_stored(self.space.solves)

    @property
    def leader(self) -> Candidate | None:
        """The fastest candidate that has been timed and still fits."""
        return fastest({each: s for each, s in self.measure.times.items() if self.fits(each)})

    def starting_at(self, smallest: Candidate) -> "Sizing":
        return dataclasses.replace(self, smallest=smallest)

    def needed_bytes(self, candidate: Candidate) -> int:
        found = self.measure.footprint(candidate)
        return found.needed_bytes if found else math.ceil(_RAN_OUT_FACTOR * self.limit_bytes)

    def fits(self, candidate: Candidate) -> bool:
        return self.needed_bytes(candidate) <= self.limit_bytes

    def room_bytes(self) -> int:
        if self.is_ample and self.smallest not in self.measure:
            return self.limit_bytes - self.space.rough_bytes
        own_bytes = self.smallest.store_bytes(self.space.solves)
        return self.limit_bytes - self.needed_bytes(self.smallest) + own_bytes

    def estimated_s(self, strategy: AbstractStrategy) -> float | None:
        return self.space.costs.gradient_s(strategy, self.solves)

    def may_win(self, strategy: AbstractStrategy) -> bool:
        if not (leader := self.leader):
            return True
        costs = self.space.costs.given(leader.strategy, self.solves, self.measure.times[leader])
        own_s, leader_s = (costs.gradient_s(s, self.solves) for s in (strategy, leader.strategy))
        share = _WORTH_TIMING_ON_CPU if self.on_cpu else _WORTH_TIMING_ON_GPU
        return own_s is None or leader_s is None or own_s < share * leader_s

    def largest_fitting(self, strategy: AbstractStrategy) -> AbstractStrategy | None:
        found = self.largest(self.smallest.with_(strategy=strategy))
        return found and found.strategy

    def largest(self, candidate: Candidate) -> Candidate | None:
        """Return a candidate at its best size that the compiler confirms to fit, if any."""
        solves, smallest, limit = self.space.solves, self.smallest, self.limit_bytes
        if candidate.samples_at_once:
            parts = self._parts(smallest := self._in_least_parts(candidate) or smallest)
            return self._largest_from(smallest, parts.within, parts.estimate)
        whole = candidate.best_within(2**62, solves)
        hoped_room = limit - _LIKELY_SHARE * self.space.rough_bytes
        if self.is_ample and whole.store_bytes(solves) < hoped_room and self.fits(whole):
            return whole
        within = functools.partial(candidate.best_within, solves=solves)
        return self._largest_from(smallest, within, lambda option: option.store_bytes(solves))

    def _largest_from(
        self,
        smallest: Candidate,
        within: Callable[[float], Candidate],
        estimate: Callable[[Candidate], int],
    ) -> Candidate | None:
        """Return the largest of `within(room)` that fits, predicted from the need of `smallest`."""

        def proposed(room_bytes: float) -> Candidate:
            found = within(room_bytes)
            is_same_kind = found.strategy.name == smallest.strategy.name and (
                found.with_(strategy=smallest.strategy) == smallest
            )
            # What is no larger than a candidate that has been compiled needs no compilation.
            return smallest if is_same_kind and estimate(found) <= estimate(smallest) else found

        start = estimate(smallest), self.needed_bytes(smallest)
        return largest_fitting(proposed, estimate, self.needed_bytes, start, self.limit_bytes)

    def smallest_candidates(self) -> Iterator[Candidate]:
        """Yield the candidates that need the least memory, with the quickest first.

        Each may depend on the footprints of those before it. Those that are predicted not to fit
        are left out, unless they may have the least need, which a refusal names.
        """
        space = self.space
        yield (first := space.first)
        if space.allowed.pinned:
            return
        working_bytes = self._working_bytes(first)
        fixed_bytes = self._compiled_bytes(first) - working_bytes
        # Products hold a copy of the input for each tap, for which there is no room.
        whole = first.with_(options=first.options & ~CompileOptions.PRODUCTS)
        if fixed_bytes < self.limit_bytes:
            yield from filter(None, [whole, self._in_least_parts(whole)])
        # So does a convolution with its channels last, if fewer.
        whole = whole.with_(options=whole.options & ~CompileOptions.CHANNELS_LAST)
        # XLA's own convolution copies the input's patches too, which only a run can show.
        direct, found = CompileOptions.DIRECT_CONVOLUTIONS, self.measure.footprint(first)
        if direct in space.options.possible and found and found.has_unforeseen_scratch:
            yield from (rivals := (whole, whole.with_(options=whole.options | direct)))
            whole = min(rivals, key=self.needed_bytes)
        least = self._in_least_parts(whole) or whole
        samples = most_samples(space.solves)
        working_bytes *= min(least.samples_at_once or samples, samples) / samples
        if working_bytes <= _SEGMENTS_SHARE * (fixed_bytes + working_bytes):
            yield least
            return
        # Those between a group's first and last are never the smallest.
        last = space.worth_running(least.with_(strategy=space.strategies[-1]))
        if least.samples_at_once and not last.strategy.allows_parts:
            last = last.with_(samples_at_once=None)
        may_segment = space.allows_segments and space.allowed.is_resized
        for each in (least, last):
            is_cut = may_segment and each.strategy.allows_segments
            yield each.with_(memory_first=is_cut, segmented=is_cut)

    def in_parts_if_it_recomputes_over(self, most: float) -> Candidate | None:
        """Return a candidate in microbatches, if the whole batch would recompute too much.

        That is when it repeats each solver step more than `most` times, and more than microbatches
        do.
        """
        solves, best = (
            self.space.solves,
            self.smallest.best_within(self.room_bytes(), self.space.solves),
        )
        whole = 0 if best.samples_at_once else best.recomputation(solves) or 0
        if whole <= most or not (split := self._in_least_parts(self.smallest)):
            return None
        working_bytes = self._working_bytes(self.space.first)
        room_bytes = self.limit_bytes - self.needed_bytes(self.smallest) + working_bytes
        again = self._parts(split).within(room_bytes).recomputation(solves) or 0
        return split if again < whole and self.fits(split) else None

    def _compiled_bytes(self, candidate: Candidate) -> int:
        """Return a candidate's need without any scratch space, which depends on its options."""
        if not (found := self.measure.footprint(candidate)):
            return self.needed_bytes(candidate)
        return dataclasses.replace(found, scratch_bytes=0, uncounted_bytes=0).needed_bytes

    def _working_bytes(self, candidate: Candidate) -> int:
        found = self.measure.footprint(candidate)
        return found.parts[WORKING] if found else self.needed_bytes(candidate)

    def _in_least_parts(self, candidate: Candidate) -> Candidate | None:
        """Return a candidate at its smallest in the smallest microbatches, if that can help."""
        if not candidate.strategy.allows_parts:
            return None
        smallest = next(s for s in self.space.strategies if s.name == candidate.strategy.name)
        samples = least_part(self.space.solves, self._working_bytes(self.space.first))
        split = candidate.with_(strategy=smallest, samples_at_once=samples)
        return self.space.worth_running(split) if samples else None

    def _parts(self, smallest: Candidate) -> Parts:
        first, solves = self.space.first, self.space.solves
        kept_bytes = first.store_bytes(solves) + first.tape_bytes(solves)
        sample_bytes = max((self._working_bytes(first) - kept_bytes) // most_samples(solves), 1)
        return Parts(smallest, solves, sample_bytes, self.space.allowed.is_resized)


def largest_fitting(
    within: Callable[[float], Option],
    estimate: Callable[[Option], int],
    measure: Callable[[Option], int],
    start: tuple[int, int],
    limit: int,
) -> Option | None:
    """Return the largest option whose measured need is at most `limit`, or None if there is none.

    `within(room)` proposes the best option whose `estimate` is at most `room`, or else the
    smallest. `start` is an estimate and a measured need that are known already.
    """
    options: dict[int, Option] = {}

    def rounded(room: float) -> int:
        option = within(room)
        options.setdefault(size := estimate(option), option)
        return size

    size, need = start
    first = rounded(size + _USABLE_SHARE * (limit - need))
    if first == size and measure(options[size]) == need <= limit:
        return options[size]  # A larger one is predicted not to fit.
    found = largest_within(
        lambda size: measure(options[size]),
        limit,
        start=first,
        most=math.inf,
        tries=2,
        precision=0.3,
        known={size: need},
        rounded=rounded,
    )
    return None if found is None else options[found]
