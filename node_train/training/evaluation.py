"""Scores a model on held-out data, in pieces that fit the budget."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from ..backend.compile_options import PLAIN, CompileOptions
from ..backend.cpu.memory import CpuMemory
from ..backend.default_adjoint import with_adjoint
from ..backend.footprint import may_run_out
from ..backend.gpu.memory import GpuMemory
from ..planning.arguments import split
from ..planning.device import device_bytes
from ..planning.executable import Executable
from ..planning.largest import largest_within
from ..planning.messages import ran_out_while_planning, refusal
from ..planning.peak import Peak
from ..planning.program import Program
from ..planning.real_peak import with_real_peak
from ..planning.tracing import trace_unplanned
from .batches import sample_count, signature, to_numpy
from .state import TrainState
from .update import Update


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Describes how to score a model on held-out data.

    Attributes:
        measure: `measure(model, batch)` gives named arrays with one row for each sample. If it
            takes `key=`, it gets one sample at a time, whose key is the same in every scoring.
        data: Arrays that start with a sample axis. They stay on the host.
        summarise: Turns all samples' rows into named numbers. The default takes means.
        load: Turns some rows of `data` into the batch that `measure` gets. It runs on the host, so
            `data` can be the indices of samples that are too large to hold together.
    """

    measure: Callable[..., Mapping[str, ArrayLike]]
    data: PyTree[ArrayLike]
    summarise: Callable[[dict[str, np.ndarray]], Mapping[str, float]] | None = None
    load: Callable[[PyTree], PyTree] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluator:
    """Holds an `Evaluation` that is compiled for the largest piece of its data that fits."""

    evaluation: Evaluation
    executable: Executable
    piece_samples: int
    update: Update
    held: dict[str, int]
    options: CompileOptions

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
        options: CompileOptions,
    ) -> "Evaluator":
        evaluation = dataclasses.replace(evaluation, data=to_numpy(evaluation.data))
        if not (count := sample_count(evaluation.data)):
            raise ValueError("All arrays in an Evaluation's data must start with the sample axis.")

        def rows_of(
            adjoint: Any, model: PyTree, batch: PyTree, **key: Array
        ) -> dict[str, ArrayLike]:
            scored = with_adjoint(evaluation.measure, update.wrapped(adjoint, scores=True))
            rows = scored(model, batch, **key)
            if not isinstance(rows, Mapping) or sample_count(dict(rows)) != sample_count(batch):
                raise ValueError("measure must return a dict of arrays with a row for each sample.")
            return dict(rows)

        def measure(
            state: TrainState, piece: tuple[PyTree, Array], *, adjoint: Any
        ) -> dict[str, ArrayLike]:
            model = update.layout.model(state, update.max_steps)
            if "key" not in inspect.signature(evaluation.measure).parameters:
                return rows_of(adjoint, model, piece[0])

            def alone(sample: PyTree, number: Array) -> dict[str, ArrayLike]:
                # A key for each sample, or the size of the pieces would change the scores.
                key = jax.random.fold_in(jax.random.fold_in(jax.random.key(update.seed), 0), number)
                rows = rows_of(adjoint, model, jax.tree.map(lambda x: x[None], sample), key=key)
                return jax.tree.map(lambda x: x[0], rows)

            return jax.vmap(alone)(*piece)

        compiled: dict[int, tuple[Program, Executable | None]] = {}

        def needed_bytes(size: int, options: CompileOptions) -> int | None:
            local, piece = update.devices.for_scoring(state.of_model(), _piece(evaluation, 0, size))
            parts = held | {"evaluated samples": device_bytes(piece)}
            program = Program(
                measure, (local, piece), held=parts, target=target, defined_by=evaluation.measure
            )
            executable = None
            with may_run_out():
                executable = program.compile(traced := trace_unplanned(program), options)
                if size == 1 or executable.footprint.needed_bytes <= budget_bytes:
                    rough_bytes = program.rough_bytes(traced)
                    executable = with_real_peak(program, executable, budget_bytes, rough_bytes)
            compiled[size] = program, executable
            return executable and executable.footprint.needed_bytes

        # Compile options can take memory, so one sample at a time is tried without them too.
        searches = [(options, min(count, largest_piece))] + [(PLAIN, 1)] * bool(options)
        for tried, most in searches:
            need = functools.partial(needed_bytes, options=tried)
            if size := largest_within(need, budget_bytes, most, tries=1):
                return cls(
                    evaluation, cast(Executable, compiled[size][1]), size, update, held, tried
                )
        program, least = compiled[1]
        if least is None:
            raise ran_out_while_planning(2 * budget_bytes)
        peak = Peak.of(least, [], program.definition_line)
        raise refusal(least.footprint, budget_bytes, budget_bytes, peak=peak)

    def on_data_of(self, other: Evaluation, largest_piece: int) -> "Evaluator | None":
        """Return this program for the data of `other`, or None if more than the samples differ."""
        other = dataclasses.replace(other, data=to_numpy(other.data))
        count = sample_count(other.data)
        if other.measure != self.evaluation.measure or not count:
            return None
        own, wanted = _piece(self.evaluation, 0, 1), _piece(other, 0, 1)
        same_tree = jax.tree.structure(own) == jax.tree.structure(wanted)
        is_alike = same_tree and signature(own) == signature(wanted)
        suits = is_alike and self.piece_samples == min(count, largest_piece)
        return dataclasses.replace(self, evaluation=other) if suits else None

    def in_pieces_of(self, samples: int, state: TrainState) -> "Evaluator":
        limit_bytes = self.executable.footprint.needed_bytes
        return self.compile(
            self.evaluation, self.update, state, self.held, samples, limit_bytes, None, self.options
        )

    def reuse_if_fits(self, *, held: dict[str, int], budget_bytes: int) -> "Evaluator | None":
        """Return this evaluator if it fits the budget beside the `held` bytes of training."""
        footprint = self.executable.footprint.with_parts(held)
        same = dataclasses.replace(self, executable=self.executable.with_footprint(footprint))
        return same if footprint.needed_bytes <= budget_bytes else None

    def load_code(self, state: TrainState) -> None:
        """Run one piece, so that the library code which it needs is in memory."""
        if self.executable.has_effects:
            return
        piece = _piece(self.evaluation, 0, self.piece_samples)
        arrays, _ = split(self.update.devices.for_scoring(state, piece))
        jax.block_until_ready(self.executable.on_arrays(arrays))

    def score(self, state: TrainState, memory: CpuMemory | GpuMemory) -> dict[str, float]:
        """Return the scores of the model in `state`, which holds no optimiser state."""
        data, summarise = self.evaluation.data, self.evaluation.summarise
        count, pieces = sample_count(data) or 0, []
        for start in range(0, count, self.piece_samples):
            state, piece = self.update.devices.for_scoring(
                state, _piece(self.evaluation, start, self.piece_samples)
            )
            call = functools.partial(self.executable, state, piece)
            pieces.append(jax.tree.map(np.array, memory.run(call)))
        rows = jax.tree.map(lambda *x: np.concatenate(x)[:count], *pieces)
        summary = summarise(rows) if summarise else jax.tree.map(np.mean, rows)
        return {name: float(value) for name, value in summary.items()}


def _piece(evaluation: Evaluation, start: int, size: int) -> tuple[PyTree, np.ndarray]:
    """Return `size` samples from `start` on, and their indices."""
    # The last piece repeats a sample, so that it needs no other program.
    rows = np.minimum(np.arange(start, start + size), (sample_count(evaluation.data) or 0) - 1)
    piece = jax.tree.map(lambda x: x[rows], evaluation.data)
    return to_numpy(evaluation.load(piece)) if evaluation.load else piece, rows.astype(np.int32)
