"""What a task hands to `nt.fit`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import PyTree

from ..planning.budget import Budget
from ..runs.records import Summary
from ..sizes import require_room
from ..training import Evaluation, FitOptions
from ..training.batches import Batches, sample_count
from ..training.loop import OnStep


@runtime_checkable
class Predictor(Protocol):
    """A model that `node-train predict` can use."""

    def predict(self, data: Mapping[str, Any]) -> Any:
        """A pandas table for the `data` keys of the command."""
        ...


class Finished(NamedTuple):
    summary: Summary
    # `present(run_dir)` may print, and write into the folder.
    present: Callable[[Path], None]


class NewData(NamedTuple):
    """How a trained model is scored on a file that it has not seen.

    A builder whose model keeps something of its data, such as a scaling, has an attribute
    `on_new_data(model, keys)` that returns this. `keys` are the builder's own.
    """

    # Or the scores themselves.
    test: Evaluation | Mapping[str, float]
    present: Callable[[PyTree, Path], None] | None = None


class Choice(NamedTuple):
    """What a builder will return, as far as can be told before any data is read.

    A builder that can return a `Fitter` has an attribute `choose(keys, fit_keys, needs_task)` that
    returns this. `keys` are the builder's own, `fit_keys` name the options that are set and that
    only `nt.fit` reads, and `needs_task` says that the command will plan or time the gradient.
    """

    may_be_task: bool = True
    may_be_fitter: bool = False
    # The keys to build with in place of the config's, and what to tell the user of them.
    keys: Mapping[str, Any] = {}
    note: str | None = None


class Fitter(Protocol):
    """In place of a `Task`: a problem that is fitted by a method of its own, not `nt.fit`."""

    def __call__(
        self, *, steps: int, budget: Budget, run_dir: Path | None, options: FitOptions
    ) -> Finished: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """Holds the arguments of `nt.fit` that depend on the problem.

    Attributes:
        model: The pytree to train.
        loss: `loss(model, batch)`, as for `nt.fit`.
        batches: An iterable of batches, or a function of the step number.
        validation: What is scored during training, to choose the best model.
        test: What is scored once, at the end.
        present: `present(model, run_dir)` is called after training, and may print or plot.
        on_step: `on_step(row, model)` is called after each update, and may end the run.
        stored_prefixes: The prefixes under which a `Fitter` of the same problem stores this
            model's arrays.
    """

    model: PyTree
    loss: Callable
    batches: Batches
    validation: Evaluation | None = None
    test: Evaluation | None = None
    present: Callable[[PyTree, Path], None] | None = None
    on_step: OnStep | None = None
    stored_prefixes: tuple[str, ...] = ()

    def share(self, host: int, hosts: int) -> "Task":
        """The task with one host's part of every batch."""

        def part(x: Any) -> Any:
            if len(x) % hosts:
                raise ValueError(f"batch_size must be a multiple of the {hosts} hosts.")
            return x[host * len(x) // hosts : (host + 1) * len(x) // hosts]

        whole = self.batches
        if isinstance(whole, Iterable):
            raise ValueError("On several hosts, a task's batches must be a function of the step.")
        return dataclasses.replace(self, batches=lambda step: jax.tree.map(part, whole(step)))


def shuffled(data: PyTree[np.ndarray], batch_size: int, seed: int) -> Callable[[int], PyTree]:
    """Each step's batch, from a new order in each epoch. A batch may straddle two epochs."""
    count = sample_count(data) or 0
    sample_bytes = sum(x[:1].nbytes for x in jax.tree.leaves(data))
    require_room("A batch", batch_size * sample_bytes, {"batch_size": batch_size})

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(count)

    def batch(step: int) -> PyTree:
        epochs, places = np.divmod(np.arange((step - 1) * batch_size, step * batch_size), count)
        rows = np.concatenate(
            [order(e)[places[epochs == e]] for e in range(epochs[0], epochs[-1] + 1)]
        )
        return jax.tree.map(lambda x: x[rows], data)

    return batch


def split(data: PyTree[np.ndarray], share: float) -> tuple[PyTree, PyTree]:
    """Hold out a share of the samples: the same ones whatever the seed of training."""
    count = sample_count(data) or 0
    held = round(share * count)
    if not 0 < held < count:
        raise ValueError(
            f"Cannot hold out {share:.0%} of {count} samples. Give more data or change the share."
        )
    order = np.random.default_rng(0).permutation(count)
    return jax.tree.map(lambda x: x[order[held:]], data), jax.tree.map(
        lambda x: x[order[:held]], data
    )
