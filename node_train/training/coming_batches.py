"""Finds the largest batches that a run has yet to meet, so that they are planned at its start."""

import contextlib
import dis
import inspect
import itertools
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..adjoints.trees import size_bytes
from ..planning import BudgetError
from .batches import Batches, Prefetcher, signature, to_numpy

# Looking ends after this time, once so many steps have been seen.
_LOOKING_S, _LEAST_STEPS, _MOST_STEPS = 0.5, 8, 10_000
# A function may wait for data that are made while training runs.
_LONGEST_CALL_S = 20
# Several hosts have to look at the same steps, however long that takes each.
_STEPS_ON_HOSTS = 32
# Each is planned before the first update.
_MOST_SHAPES = 3
_ONLY_FIRST = (
    "Only the first batch has been seen, as {}. A later one of a larger shape is planned when it "
    "comes, and may not fit."
)


class Seen(NamedTuple):
    step: int
    batch: PyTree[np.ndarray]


class ComingBatches(NamedTuple):
    """The batches that no other is larger than along every axis, with the most bytes first."""

    largest: list[Seen]
    # For the plan: what has been looked at, unless all was alike.
    note: str | None


def coming_batches(
    batches: Batches, first: PyTree, done: int, steps: int, *, spans_hosts: bool = False
) -> ComingBatches:
    """Look ahead from `first`, which follows step `done`, to the last of `steps`."""
    largest, left = [Seen(done + 1, first)], steps - done
    if left <= 1:
        return ComingBatches(largest, None)
    if isinstance(batches, list | tuple) and not spans_hosts:
        listed, left = batches, min(left, len(batches))
        batches = lambda step: listed[(step - 1) % len(listed)]  # noqa: E731
    elif isinstance(batches, Iterable) or _ignores_its_argument(batches):
        return ComingBatches(
            largest, _ONLY_FIRST.format("the batches are not a function of the step")
        )
    count, started, shapes = 1, time.monotonic(), {signature(first)}
    for seen in _looked_at(
        batches, done + 1, done + left, None if spans_hosts else _LONGEST_CALL_S
    ):
        count += 1
        if signature(seen.batch) not in shapes:
            shapes.add(signature(seen.batch))
            largest = _with_batch(largest, seen)
        is_late = count >= _LEAST_STEPS and time.monotonic() - started > _LOOKING_S
        if count >= _STEPS_ON_HOSTS if spans_hosts else is_late or count >= _MOST_STEPS:
            break
    if count == 1 < left:
        return ComingBatches(largest, _ONLY_FIRST.format("the later ones cannot be had yet"))
    words = []
    if largest[0].batch is not first:
        step, batch = largest[0]
        words.append(
            f"It is for the largest batch to come, that of step {step}: {signature(batch)}."
        )
    if len(shapes) > 1 and count < left:
        words.append(f"Of the later batches, {count - 1} from all over the run have been seen.")
    return ComingBatches(largest, " ".join(words) or None)


@contextlib.contextmanager
def naming_batch(step: int, batch: PyTree, done: int) -> Iterator[None]:
    """Have a refusal in this block say which batch it is for, unless that is the next."""
    try:
        yield
    except BudgetError as error:
        if step == done + 1:
            raise
        cause = f"The batch of step {step} will hold {signature(batch)}."
        raise BudgetError(f"{cause} {error}", error.minimum_bytes) from None


def _ignores_its_argument(function: Callable) -> bool:
    """Return whether a function is known not to read its argument, like `lambda _: next(it)`."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_argcount <= inspect.ismethod(function):
        return False
    name = code.co_varnames[inspect.ismethod(function)]
    # From Python 3.13, one instruction can name two variables.
    used = jax.tree.leaves([x.argval for x in dis.get_instructions(code) if "FAST" in x.opname])
    return name not in (*used, *code.co_cellvars)


def _looked_at(
    batches: Callable[[int], PyTree], first: int, last: int, timeout_s: float | None
) -> Iterator[Seen]:
    """Yield the batches after step `first`: the last, and then ever more of those between."""

    def fetched(step: int) -> PyTree:
        own = (to_numpy(batches(step), copy=True) for _ in range(1))
        with contextlib.closing(Prefetcher(own)) as feed:
            return feed.take(timeout_s)

    for step in itertools.chain([last] * (last > first), _halving(first, last)):
        try:
            batch = fetched(step)
            # A function with a state of its own loses a draw for each batch that is looked at.
            is_drawn = step == last and not _are_equal(batch, fetched(step))
        except queue.Empty:
            return
        except Exception:
            # The user's function may raise anything. Training goes as far as that step, saves and
            # raises it then.
            continue
        yield Seen(step, batch)
        if is_drawn:
            return


def _halving(first: int, last: int) -> Iterator[int]:
    """Yield each step between the two, always in the middle of a longest gap."""
    gaps = [(first, last)]
    for low, high in gaps:
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]


def _are_equal(a: PyTree, b: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=False)
    return signature(a) == signature(b) and all(x.tobytes() == y.tobytes() for x, y in pairs)


def _is_within(small: PyTree, large: PyTree) -> bool:
    if jax.tree.structure(small) != jax.tree.structure(large):
        return False
    pairs = zip(jax.tree.leaves(small), jax.tree.leaves(large), strict=True)
    return all(x.ndim == y.ndim and np.all(np.less_equal(x.shape, y.shape)) for x, y in pairs)


def _with_batch(largest: list[Seen], new: Seen) -> list[Seen]:
    if any(_is_within(new.batch, each.batch) for each in largest):
        return largest
    kept = [each for each in largest if not _is_within(each.batch, new.batch)]
    return sorted([*kept, new], key=lambda each: -size_bytes(each.batch))[:_MOST_SHAPES]
