"""Scores a model on held-out data, in pieces that fit the budget."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..adjoints import CheckpointAdjoint
from ..planning.allocator import Allocator
from ..planning.program import Executable, Program, device_bytes
from ..planning.refusal import refusal
from .feed import sample_count, to_numpy
from .more_steps import model_with_more_steps, with_more_steps
from .state import TrainState
from .update import Update


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """How to score a model.

    Attributes:
        measure: `measure(model, batch)` gives named arrays with one row for each sample. If it
            takes `adjoint=` and passes that to its solves, they follow a raised `max_steps`.
        data: Arrays that start with a sample axis. They stay on the host.
        summarise: Turns all samples' rows into named numbers. The default takes means.
    """

    measure: Callable[..., Mapping[str, ArrayLike]]
    data: PyTree[ArrayLike]
    summarise: Callable[[dict[str, np.ndarray]], Mapping[str, float]] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluator:
    """An `Evaluation`, compiled for the largest piece of its data that fits."""

    evaluation: Evaluation
    executable: Executable
    piece_samples: int

    @classmethod
    def compile(
        cls,
        evaluation: Evaluation,
        update: Update,
        state: TrainState,
        held: dict[str, int],
        largest_piece: int,
        budget_bytes: int,
        target: str | None,
    ) -> "Evaluator":
        evaluation = dataclasses.replace(evaluation, data=to_numpy(evaluation.data))
        if not (count := sample_count(evaluation.data)):
            raise ValueError("All arrays in an Evaluation's data must start with the sample axis.")
        keywords = {}
        if "adjoint" in inspect.signature(evaluation.measure).parameters:
            keywords["adjoint"] = with_more_steps(CheckpointAdjoint(), update.max_steps)

        def measure(state: TrainState, batch: PyTree) -> dict[str, ArrayLike]:
            model = model_with_more_steps(update.anatomy.model(state), update.max_steps)
            rows = evaluation.measure(model, batch, **keywords)
            if not isinstance(rows, Mapping) or sample_count(dict(rows)) != sample_count(batch):
                raise ValueError("measure must return a dict of arrays with a row for each sample.")
            return dict(rows)

        local, size = update.devices.local_copy(state.of_model()), min(count, largest_piece)
        while True:
            piece = _piece(evaluation.data, 0, size)
            parts = held | {"evaluated samples": device_bytes(piece)}
            program = Program(measure, (local, piece), held=parts, target=target)
            executable = program.compile(program.trace())
            if executable.needed_bytes <= budget_bytes:
                return cls(evaluation, executable, size)
            if size == 1:
                raise refusal(executable, budget_bytes, budget_bytes)
            size = max(1, size // max(2, math.ceil(executable.needed_bytes / budget_bytes)))

    def beside(self, held: dict[str, int], budget_bytes: int) -> "Evaluator | None":
        """The same program, if it still fits while training holds this."""
        executable = dataclasses.replace(self.executable, parts=self.executable.parts | held)
        fits = executable.needed_bytes <= budget_bytes
        return dataclasses.replace(self, executable=executable) if fits else None

    def score(self, state: TrainState, allocator: Allocator) -> dict[str, float]:
        """`state` is that of the model alone, on one device."""
        data, summarise = self.evaluation.data, self.evaluation.summarise
        count, pieces = sample_count(data) or 0, []
        for start in range(0, count, self.piece_samples):
            call = functools.partial(
                self.executable, state, _piece(data, start, self.piece_samples)
            )
            pieces.append(jax.tree.map(np.array, allocator.run(call)))
        rows = jax.tree.map(lambda *x: np.concatenate(x)[:count], *pieces)
        summary = summarise(rows) if summarise else jax.tree.map(np.mean, rows)
        return {name: float(value) for name, value in summary.items()}


def _piece(data: PyTree, start: int, size: int) -> PyTree:
    """The last piece repeats its last sample, so that it needs no program of its own."""
    rows = np.minimum(np.arange(start, start + size), (sample_count(data) or 0) - 1)
    return jax.tree.map(lambda x: x[rows], data)
