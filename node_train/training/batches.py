"""Turns a user's batches into the inputs of each call, in a thread that works ahead."""

import dataclasses
import functools
import itertools
import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from .devices import Devices

Batches = Iterable[PyTree] | Callable[[int], PyTree]
# One in the queue and one in the fetching thread's hands.
PREFETCHED = 2


def to_numpy(batch: PyTree, *, copy: bool = False) -> PyTree[np.ndarray]:
    def convert(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        if array.dtype.kind in "OSUMm":
            raise ValueError(f"Batches must hold arrays of numbers, not {type(leaf).__name__}.")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=copy)

    return jax.tree.map(convert, batch)


def sample_count(batch: PyTree) -> int | None:
    """Return the length of the first axis of a batch's arrays, or None if they differ."""
    lengths = {x.shape[0] if x.shape else None for x in jax.tree.leaves(batch)}
    return lengths.pop() if len(lengths) == 1 else None


def signature(batch: PyTree, skip: int = 0) -> str:
    """Return a batch's dtypes and shapes as text, without the first `skip` axes."""
    leaves = jax.tree.leaves_with_path(batch)
    return ", ".join(f"{_label(path)}{x.dtype.name}{list(x.shape[skip:])}" for path, x in leaves)


def _label(path: tuple) -> str:
    return f"{jax.tree_util.keystr(path, simple=True, separator='.')}: " if path else ""


def _form(batch: PyTree) -> Any:
    """Return a key that is equal for batches of one `signature`, and is quicker to make."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, [(x.shape, x.dtype) for x in leaves]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """Holds the batches of one compiled call, with a row for each update that it can make."""

    batches: PyTree
    # Each row's step number, 0 if the row is unused, and any stop signal that this host has had.
    # They share an array because each transfer costs time.
    control: Int[Array | np.ndarray, "rows senders 2"]
    signature: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, devices: Devices, batches: list[PyTree], done: int, rows: int) -> "Inputs":
        """Return the inputs of the call that follows step `done`, placed on the devices."""
        return cls.on_host(devices, batches, done, rows).placed(devices)

    @classmethod
    def on_host(
        cls,
        devices: Devices,
        batches: list[PyTree],
        done: int,
        rows: int,
        signal: int = 0,
        known_signature: str | None = None,
    ) -> "Inputs":
        # On one host, a solve shares out whatever batch it finds.
        samples, local = sample_count(batches[0]), len(devices.local) if devices.hosts > 1 else 1
        if devices.hosts > 1 and (samples is None or samples % local):
            raise ValueError(
                "On several hosts, all arrays in a batch must start with a sample axis whose "
                f"length is a multiple of the host's {local} devices, but a batch holds "
                f"{signature(batches[0])}. Change batch_size, and have the loss close over arrays "
                "that the samples share."
            )
        control = np.zeros((rows, local, 2), np.int32)
        control[: len(batches), :, 0] = done + 1 + np.arange(len(batches))[:, None]
        control[..., 1] = signal
        padded = batches + batches[-1:] * (rows - len(batches))
        stack = (lambda x: x[None]) if rows == 1 else (lambda *x: np.stack(x))
        return cls(jax.tree.map(stack, *padded), control, known_signature or signature(batches[0]))

    def placed(self, devices: Devices) -> "Inputs":
        """Return these inputs on the devices, which costs nothing if they are there already."""
        return self if isinstance(self.control, jax.Array) else devices.share_out(self)

    @property
    def rows(self) -> int:
        return len(self.control)

    @property
    def steps(self) -> Int[Array, " rows"]:
        return jnp.asarray(self.control)[:, 0, 0]

    @property
    def stop_signal(self) -> Int[Array, ""]:
        return self.control[0, :, 1].max()

    def batch(self, row: Any) -> PyTree:
        return jax.tree.map(lambda x: x[row], self.batches)

    @property
    def samples(self) -> int | None:
        """The number of samples in a batch, or None if its arrays share no first axis."""
        lengths = {x.shape[1:2] for x in jax.tree.leaves(self.batches)}
        shared = lengths.pop() if len(lengths) == 1 else ()
        return shared[0] if shared else None

    def samples_per_device(self, devices: Devices) -> int | None:
        return self.samples and math.ceil(self.samples / devices.shares)

    def repeated(self, devices: Devices, rows: int) -> "Inputs":
        """Return example inputs for planning, with the first row repeated `rows` times."""
        # Only a run on one host changes its number of rows.
        if rows == self.rows:
            return self
        first = jax.tree.map(lambda x: np.asarray(x)[0], self.batches)
        return Inputs.of(devices, [first] * rows, int(np.asarray(self.control)[0, 0, 0]) - 1, rows)


def _epochs(batches: Iterable[PyTree]) -> Iterator[PyTree]:
    """Go through `batches` again and again, until a pass gives nothing."""
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            return


def host_batches(batches: Batches, done: int, refill: bool = False) -> Iterator[PyTree[np.ndarray]]:
    """Return an iterator over the batches that follow step `done`, as NumPy arrays.

    With `refill`, a short batch of an iterable is filled up from the batches after it.
    """
    if isinstance(batches, dict | np.ndarray | jax.Array):
        raise ValueError("batches must be an iterable of batches. To repeat one, pass [batch].")
    # A loader may fill its buffer again while a batch waits, and JAX may not have copied it.
    own = functools.partial(to_numpy, copy=True)
    if not isinstance(batches, Iterable):
        return (own(batches(step)) for step in itertools.count(done + 1))
    stream = map(own, _epochs(batches))
    return itertools.islice(_refilled(stream) if refill else stream, done, None)


def _refilled(batches: Iterator[PyTree]) -> Iterator[PyTree]:
    """Yield batches of one size, filling up a short one from the batches after it."""
    size, held = None, None
    for batch in batches:
        size = size or sample_count(batch)
        if not size or sample_count(batch) is None:
            yield batch
            continue
        if held is not None and signature(held, 1) != signature(batch, 1):
            # What is left over cannot be joined to a batch of another form.
            yield held
            held = None
        held = batch if held is None else jax.tree.map(lambda *x: np.concatenate(x), held, batch)
        while held is not None and (count := sample_count(held) or 0) >= size:
            yield jax.tree.map(lambda x, n=size: x[:n], held)
            held = jax.tree.map(lambda x, n=size: x[n:], held) if count > size else None


def runs_of_one_shape(batches: Iterator[PyTree]) -> Iterator[tuple[str, Iterator[PyTree]]]:
    """Yield each stretch of batches that have the same shapes, with its signature."""
    for _, stretch in itertools.groupby(batches, _form):
        first = next(stretch)
        yield signature(first), itertools.chain([first], stretch)  # noqa: B031


class Prefetcher:
    """Draws from `items` in a thread. Its errors are raised where its items are taken."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._ready: queue.SimpleQueue = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue = queue.SimpleQueue()
        for _ in range(PREFETCHED):
            self._wanted.put(True)
        # As a context, this setting holds only in the thread that entered it.
        work = jax.enable_x64(jax.config.jax_enable_x64)(self._work)  # pyright: ignore[reportAttributeAccessIssue]
        self._thread = threading.Thread(target=work, args=(items,), daemon=True)
        self._thread.start()

    def _work(self, items: Iterator[Any]) -> None:
        try:
            while self._wanted.get():
                self._ready.put(next(items, None))
        except BaseException as error:
            self._ready.put(error)

    def take(self, timeout_s: float | None = None) -> Any:
        """Return the next item, or None if there are no more. It may raise `queue.Empty`."""
        item = self._ready.get(timeout=timeout_s)
        if isinstance(item, BaseException):
            raise item
        # Asked for now, not after dispatch: on CPU, dispatch often returns only when it is done.
        self._wanted.put(True)
        return item

    def close(self) -> None:
        self._wanted.put(False)
        self._thread.join(timeout=2)
