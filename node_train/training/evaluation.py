"""Scores a model on held-out data, in pieces that fit the budget."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ..planning.program import Program
from ..planning.result import refusal
from .feed import sample_count, to_numpy


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """How to score a model.

    Attributes:
        measure: `measure(model, batch)` gives named arrays with one row for each sample.
        data: Arrays that start with a sample axis. They stay on the host.
        summarise: Turns all samples' rows into named numbers. The default takes means.
    """

    measure: Callable[[PyTree, PyTree], Mapping[str, ArrayLike]]
    data: PyTree[ArrayLike]
    summarise: Callable[[dict[str, np.ndarray]], Mapping[str, float]] | None = None


class Evaluator:
    """An `Evaluation`, compiled for the largest piece of its data that fits."""

    def __init__(
        self,
        evaluation: Evaluation,
        model: Callable[[list[Array]], PyTree],
        parameters: list[Array],
        budget_bytes: int,
        reserved: dict[str, int],
        largest_piece: int,
    ) -> None:
        self._summarise, self._data = evaluation.summarise, to_numpy(evaluation.data)
        self._count = sample_count(self._data) or 0
        if not self._count:
            raise ValueError("All arrays in an Evaluation's data must start with the sample axis.")

        def measure(parameters: list[Array], batch: PyTree) -> dict[str, ArrayLike]:
            rows = evaluation.measure(model(parameters), batch)
            if not isinstance(rows, Mapping) or sample_count(dict(rows)) != self._size:
                raise ValueError("measure must return a dict of arrays with a row for each sample.")
            return dict(rows)

        self._size, self.compile_s = min(self._count, largest_piece), 0.0
        while True:
            program = Program(measure, (parameters, self._piece(0)), reserved=reserved)
            self._executable = program.compile(program.trace())
            self.compile_s += program.compile_s
            self.predicted_bytes = self._executable.predicted_bytes
            need = self._executable.needed_bytes
            if need <= budget_bytes:
                break
            if self._size == 1:
                raise refusal(self._executable, budget_bytes, budget_bytes, ())
            self._size = max(1, self._size // max(2, math.ceil(need / budget_bytes)))

    def _piece(self, start: int) -> PyTree:
        """The last piece repeats its last sample, so that it needs no program of its own."""
        rows = np.minimum(np.arange(start, start + self._size), self._count - 1)
        return jax.tree.map(lambda x: x[rows], self._data)

    def __call__(self, parameters: list[Array]) -> dict[str, float]:
        pieces = [
            jax.tree.map(np.array, self._executable(parameters, self._piece(start)))
            for start in range(0, self._count, self._size)
        ]
        rows = jax.tree.map(lambda *x: np.concatenate(x)[: self._count], *pieces)
        summary = self._summarise(rows) if self._summarise else jax.tree.map(np.mean, rows)
        return {name: float(value) for name, value in summary.items()}
