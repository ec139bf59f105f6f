"""Turns a user's batches into equally shaped ones, placed on the device ahead of need."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

Batches = Iterable[PyTree] | Callable[[int], PyTree]
# One in the queue and one in the fetching thread's hands.
PREFETCHED = 2


def to_numpy(batch: PyTree) -> PyTree[np.ndarray]:
    def convert(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        if array.dtype.kind in "OSUMm":
            raise ValueError(f"Batches must hold arrays of numbers, not {type(leaf).__name__}.")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(convert, batch)


def sample_count(batch: PyTree) -> int | None:
    """The length of the first axis, if all arrays have the same."""
    lengths = {x.shape[0] if x.shape else None for x in jax.tree.leaves(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def _shapes(batch: PyTree, skip: int = 0) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[skip:])}", batch)


def _epochs(batches: Iterable[PyTree]) -> Iterator[PyTree]:
    """Go through `batches` again and again, until a pass gives nothing."""
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            return


def host_batches(batches: Batches, done: int) -> Iterator[PyTree[np.ndarray]]:
    """The batches after `done` steps, all shaped like the first so that nothing recompiles."""
    if isinstance(batches, dict | np.ndarray | jax.Array):
        raise ValueError("batches must be an iterable of batches. To repeat one, pass [batch].")
    if isinstance(batches, Iterable):
        return itertools.islice(_same_shape(map(to_numpy, _epochs(batches))), done, None)
    return _same_shape(to_numpy(batches(step)) for step in itertools.count(done + 1))


def _same_shape(batches: Iterator[PyTree]) -> Iterator[PyTree]:
    """A short batch, as at the end of an epoch, is filled up from the batches after it."""
    first = next(batches, None)
    if first is None:
        return
    size, shapes, held = sample_count(first), _shapes(first), None
    for batch in itertools.chain([first], batches):
        if held is None and _shapes(batch) == shapes:
            yield batch
            continue
        if not size or sample_count(batch) is None or _shapes(batch, 1) != _shapes(first, 1):
            raise ValueError(
                f"A batch holds {_shapes(batch)}, but the first held {shapes}. Pad batches to one "
                "shape; only a first axis that all arrays share may vary."
            )
        held = batch if held is None else jax.tree.map(lambda *x: np.concatenate(x), held, batch)
        while held is not None and (count := sample_count(held) or 0) >= size:
            yield jax.tree.map(lambda x: x[:size], held)
            held = jax.tree.map(lambda x: x[size:], held) if count > size else None


class Prefetcher:
    """Draws from `items` in a thread. Its errors are raised where its items are taken."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._ready: queue.SimpleQueue = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue = queue.SimpleQueue()
        for _ in range(PREFETCHED):
            self._wanted.put(True)
        self._thread = threading.Thread(target=self._work, args=(items,), daemon=True)
        self._thread.start()

    def _work(self, items: Iterator[Any]) -> None:
        try:
            while self._wanted.get():
                self._ready.put(next(items, None))
        except BaseException as error:
            self._ready.put(error)

    def take(self) -> Any:
        """The next item, or None when there are no more."""
        item = self._ready.get()
        if isinstance(item, BaseException):
            raise item
        # Asked for now, not after dispatch: on CPU, dispatch often returns only when it is done.
        self._wanted.put(True)
        return item

    def close(self) -> None:
        self._wanted.put(False)
        self._thread.join(timeout=2)
