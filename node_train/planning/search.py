"""Chooses the fastest candidate that fits a limit."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, cast

from ..adjoints.nested_scan import Nesting
from ..backend.compile_options import CompileOptions
from ..strategies.candidate import Candidate
from .parts import leanest
from .sizing import MAX_RECOMPUTATION, SLOW_RECOMPUTATION, Measure, Sizing, Space, largest_fitting
from .timing import fastest

_MAX_TIMED_COMPILATIONS = 5
# The share of a run's time that trying one more candidate might plausibly save.
_HOPED_GAIN = 0.2
# Recomputed steps for each solver step, above which solving in parts may be faster.
_WORTH_SPLITTING = 2.0


class SearchResult(NamedTuple):
    # The winner or, if nothing fits, the candidate with the least need.
    candidate: Candidate
    fits: bool


def search(space: Space, measure: Measure, limit_bytes: int) -> SearchResult:
    is_ample = limit_bytes >= space.rough_bytes and space.allowed.is_resized
    while True:
        nested = space if is_ample else _with_scans_that_fit(space, measure, limit_bytes)
        sizing = Sizing(nested, measure, limit_bytes, nested.first, is_ample)
        if not is_ample:
            sizing = sizing.starting_at(_smallest(sizing))
            if not sizing.fits(sizing.smallest):
                return SearchResult(sizing.smallest, fits=False)
        if found := _best(sizing):
            measure.check_peak(found := _recomputed_if_faster(sizing, found))
            if sizing.fits(found):
                return SearchResult(found, fits=True)
        # The guess was wrong, or all footprints have been corrected by a real peak.
        is_ample = False


class _Asked(Exception):
    """Carries the first candidate that a search asks about."""


class _Unmeasured:
    """A `Measure` that ends the search at its first question."""

    times: ClassVar[dict[Candidate, float]] = {}

    def __contains__(self, candidate: Candidate) -> bool:
        return False

    def footprint(self, candidate: Candidate) -> None:
        raise _Asked(candidate)

    check_peak = footprint


def first_candidate(space: Space, limit_bytes: int) -> Candidate:
    """Return the candidate that `search` would compile first."""
    try:
        return search(space, cast(Measure, _Unmeasured()), limit_bytes).candidate
    except _Asked as asked:
        return asked.args[0]


def _with_scans_that_fit(space: Space, measure: Measure, limit_bytes: int) -> Space:
    """Return `space` with the least recomputation of its scans that fits, or else with the most."""
    nestings, solves = space.loops.nestings(), space.solves
    if len(nestings) == 1 or space.first.scans:
        return space
    sizing = Sizing(space, measure, limit_bytes, space.first)

    def needed_bytes(nesting: Nesting) -> int:
        # Solves that are left with no room for records would recompute far more than a scan does.
        smallest = space.first.with_(scans=nesting)
        lean = leanest(smallest, solves) if space.allowed.is_resized else smallest
        records_bytes = lean.store_bytes(solves) - smallest.store_bytes(solves)
        return sizing.needed_bytes(smallest) + records_bytes

    def within(room_bytes: float) -> Nesting:
        return next((x for x in nestings if space.loops.kept_bytes(x) <= room_bytes), nestings[-1])

    found = largest_fitting(within, space.loops.kept_bytes, needed_bytes, (0, 0), limit_bytes)
    return dataclasses.replace(space, scans=nestings[-1] if found is None else found)


def _recomputed_if_faster(sizing: Sizing, found: Candidate) -> Candidate:
    """Return `found`, or the same with its scans in blocks if that is timed to be faster."""
    measure, space = sizing.measure, sizing.space
    rival = found.with_(scans=space.loops.perhaps_faster(found.scans))
    if rival.scans == found.scans or not (space.allowed.is_timed and sizing.fits(found)):
        return found
    if found not in measure.times:
        measure.time(found)
    if found in measure.times and _may_pay(sizing, found) and sizing.fits(rival):
        measure.time(rival)
    return fastest({x: measure.times[x] for x in (found, rival) if x in measure.times}) or found


def _may_pay(sizing: Sizing, leader: Candidate) -> bool:
    """Return whether the calls to come could repay compiling and timing one more candidate."""
    step_s, compile_times = sizing.measure.times[leader], sizing.measure.compile_times()
    cost_s, calls = sum(compile_times) / len(compile_times) + 4 * step_s, sizing.space.calls
    return calls is None or _HOPED_GAIN * calls * step_s >= cost_s


def _smallest(sizing: Sizing) -> Candidate:
    """Return the quickest of the smallest candidates that fits, or else the very smallest."""
    if fitting := next(filter(sizing.fits, sizing.smallest_candidates()), None):
        return fitting
    measure, solves = sizing.measure, sizing.space.solves
    compiled = filter(measure.footprint, sizing.smallest_candidates())
    least = measured = min(compiled, key=sizing.needed_bytes, default=sizing.smallest)
    # With one checkpoint a long solve would take hours. More have the same scratch space.
    is_slow = (least.recomputation(solves) or 0) > SLOW_RECOMPUTATION
    if is_slow and sizing.space.allowed.is_resized and sizing.on_cpu:
        measured = leanest(least, solves)
    # So that the least budget which a refusal names covers the real peak.
    measure.check_peak(measured)
    return least


def _best(sizing: Sizing) -> Candidate | None:
    allowed = sizing.space.allowed
    if allowed.is_resized:
        split = sizing.in_parts_if_it_recomputes_over(MAX_RECOMPUTATION)
        sizing = sizing.starting_at(split or sizing.smallest)
    elif allowed.pinned or not sizing.smallest.samples_at_once:
        return sizing.smallest
    found = _fastest(sizing) if allowed.is_timed else None
    return (
        found or sizing.largest(sizing.smallest) or (None if sizing.is_ample else sizing.smallest)
    )


def _fastest(sizing: Sizing) -> Candidate | None:
    measure = sizing.measure
    for candidate in _to_time(sizing):
        footprint = measure.footprint(candidate)
        if not (measure.time(candidate) or sizing.leader):
            return candidate
        if leader := sizing.leader:
            is_enough = len(measure.compile_times()) >= _MAX_TIMED_COMPILATIONS
            if not _may_pay(sizing, leader) or is_enough:
                break
        elif footprint and sizing.needed_bytes(sizing.smallest) <= footprint.retry_budget_bytes:
            # The device ran out of memory, so it has less than was thought.
            return search(sizing.space, measure, footprint.retry_budget_bytes).candidate
    return sizing.leader


def _to_time(sizing: Sizing) -> Iterator[Candidate]:
    """Yield the candidates that are worth timing.

    Each is compiled only when it is asked for, and depends on the times of those before it.
    """
    if not (first := next(_strategies(sizing), None)):
        return
    yield first
    # Compile options come first, since they differ by more than strategies do.
    for option in sizing.space.options.rivals(first.options, thorough=bool(sizing.space.calls)):
        if leader := sizing.leader:
            yield from _with_options(sizing, leader, leader.options ^ option)
    options = (sizing.leader or first).options
    others = _strategies(sizing.starting_at(sizing.smallest.with_(options=options)))
    yield from (other for other in others if other not in sizing.measure.times)


def _strategies(sizing: Sizing) -> Iterator[Candidate]:
    """Yield each strategy at the sizes that fit, with the likeliest winner first."""
    smallest, strategies = sizing.smallest, list(sizing.space.strategies)
    if smallest.memory_savers:
        yield sizing.largest(smallest) or smallest
        return
    strategies = strategies[[each.name for each in strategies].index(smallest.strategy.name) :]
    for strategy in sorted(strategies, key=lambda strategy: not strategy.leads(sizing)):
        sizes = (smallest.with_(strategy=size) for size in strategy.candidates(sizing) if size)
        yield from filter(sizing.fits, sizes)
    if split := sizing.in_parts_if_it_recomputes_over(_WORTH_SPLITTING):
        yield sizing.largest(split) or split


def _with_options(
    sizing: Sizing, leader: Candidate, options: CompileOptions
) -> Iterator[Candidate]:
    """Yield the fastest candidate so far with other compile options, if that fits.

    It is resized if the options leave it less memory, or more that it can use.
    """
    has_more_room = CompileOptions.PRODUCTS in leader.options & ~options
    is_cramped = (leader.recomputation(sizing.space.solves) or 0) > 1
    sizing = sizing.starting_at(sizing.smallest.with_(options=options))
    candidate = leader.with_(options=options)
    if (has_more_room and is_cramped) or not sizing.fits(candidate):
        candidate = sizing.largest(candidate) or candidate
    if sizing.fits(candidate):
        yield candidate
