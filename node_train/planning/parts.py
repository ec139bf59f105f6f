"""Sizes the microbatches in which solves take their batches."""

import dataclasses
import math
from collections.abc import Sequence

from ..strategies import Solve
from ..strategies.candidate import Candidate

# A part that takes less would be lost in the margin, and would only cost time.
_LEAST_PART_BYTES = 2**18
# A sample may store this many times its working memory, before parts are made larger instead.
_STORE_SHARE = 4


def most_samples(solves: Sequence[Solve]) -> int:
    return max(solve.samples for solve in solves)


def least_part(solves: Sequence[Solve], working_bytes: int) -> int | None:
    """Return the smallest microbatch worth solving, or None if splitting saves nothing."""
    samples = most_samples(solves)
    part = max(1, _LEAST_PART_BYTES * samples // max(working_bytes, 1))
    has_several = len(solves) > 1 or solves[0].repeats > 1
    return min(part, samples) if part < samples or has_several else None


@dataclasses.dataclass(frozen=True)
class Parts:
    """Estimates the memory of a candidate that solves in microbatches, to steer the search.

    `smallest` is the candidate with the smallest microbatches.
    """

    smallest: Candidate
    solves: Sequence[Solve]
    # What one more sample adds to the working memory of a solver step.
    sample_bytes: int
    # Whether the strategy's size may change too.
    is_resized: bool

    def estimate(self, candidate: Candidate) -> int:
        kept_bytes = candidate.store_bytes(self.solves) + candidate.tape_bytes(self.solves)
        return kept_bytes + (candidate.samples_at_once or 0) * self.sample_bytes

    def within(self, room_bytes: float) -> Candidate:
        """Return the candidate with the largest microbatches that seldom recompute a step.

        The memory that is left of `room_bytes` goes to its checkpoints.
        """
        total = most_samples(self.solves)
        samples = max(int(room_bytes // self.estimate(self._one_sample())), 1)
        samples = math.ceil(total / math.ceil(total / samples))
        found = self.smallest.with_(
            samples_at_once=max(samples, self.smallest.samples_at_once or 1)
        )
        if not self.is_resized:
            return found
        left_bytes = room_bytes - self.estimate(found) + found.store_bytes(self.solves)
        return found.best_within(left_bytes, self.solves)

    def _one_sample(self) -> Candidate:
        one, room_bytes = self.smallest.with_(samples_at_once=1), _STORE_SHARE * self.sample_bytes
        return leanest(one, self.solves, room_bytes) if self.is_resized else one


def leanest(smallest: Candidate, solves: Sequence[Solve], room_bytes: int = 1) -> Candidate:
    """Return about the smallest size of a candidate that recomputes each step at most once.

    Sizes are tried from `room_bytes` upwards.
    """
    sizes = (smallest.best_within(room_bytes * 1.5**n, solves) for n in range(100))
    stored = smallest.as_stored(solves)
    return next(
        (size for size in sizes if (size.strategy.recomputation(stored) or 0) <= 1), smallest
    )
