"""Defines what an update reports: its loss, solver steps, faults and the user's metrics."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from ..adjoints.replay import BATCH_STEPS
from .loss import Output, metric_means, solutions_in

SOLVE_FAILED, NOT_FINITE = 2, 1
# A sample's flags are those two, and what its part of the batch holds.
HOLDS_NAN, HOLDS_INF = 4, 8


class DeviceStats(NamedTuple):
    """Holds an update's statistics on the device, grouped by how microbatches combine them."""

    loss: Float[Array, ""]
    # Attempted and accepted solver steps, and then the metrics.
    means: Float[Array, " means"]
    # Attempted and accepted solver steps, and `Stats.cut_short`, `holds_nan` and `holds_inf`.
    maxima: Float[Array, " 5"]
    fault: Int[Array, ""]
    sample_faults: Int[Array, " samples"]
    # The gradient's norm, and the learning rate or NaN.
    of_update: tuple[Array, ...] = ()

    @classmethod
    def of(cls, output: Output, batch: PyTree, samples: int) -> "DeviceStats":
        solutions = solutions_in(output)
        attempts = _joined([s.stats["num_steps"] for s in solutions])
        accepted = _joined([s.stats["num_accepted_steps"] for s in solutions])
        # Replay counts the steps that some sample accepted, as the whole batch goes back over them.
        stepped = _joined(
            [s.stats.get(BATCH_STEPS, s.stats["num_accepted_steps"]) for s in solutions]
        )
        at_limit = _joined([s.result == diffrax.RESULTS.max_steps_reached for s in solutions])
        cut_short = (at_limit & (3 * accepted > attempts)).any()

        failed = [~jnp.asarray(diffrax.is_okay(s.result)) for s in solutions]
        solved = [jnp.isnan(y) for s in solutions for y in jax.tree.leaves(s.ys)]
        floats = [x for x in jax.tree.leaves(batch) if jnp.issubdtype(x.dtype, jnp.inexact)]
        holds_nan = _by_sample(list(map(jnp.isnan, floats)), samples)
        holds_inf = _by_sample(list(map(jnp.isinf, floats)), samples)
        faults = (
            SOLVE_FAILED * _by_sample(failed, samples)
            + NOT_FINITE * _by_sample([~jnp.isfinite(output.value), *solved], samples)
            + HOLDS_NAN * holds_nan
            + HOLDS_INF * holds_inf
        )
        return cls(
            loss=jnp.asarray(jnp.mean(jnp.asarray(output.value)), float),
            means=_floats([attempts.mean(), accepted.mean(), *metric_means(output).values()]),
            maxima=_floats(
                [attempts.max(), stepped.max(), cut_short, holds_nan.any(), holds_inf.any()]
            ),
            fault=jnp.where(_joined(failed).any(), SOLVE_FAILED, 0),
            sample_faults=faults.astype(jnp.int8),
        )

    def over_parts(self) -> "DeviceStats":
        """Combine the statistics of microbatches that are stacked along a first axis."""
        return DeviceStats(
            self.loss.mean(),
            self.means.mean(0),
            self.maxima.max(0),
            self.fault.max(),
            self.sample_faults.ravel(),
        )

    @staticmethod
    def row_length(metrics: int) -> int:
        return len(Stats._fields) - 1 + metrics

    def row(self, stop_signal: Array) -> Float[Array, " stats"]:
        """Return all but the samples' faults as one array, because each transfer costs time."""
        scalars = _floats([self.loss, self.fault, stop_signal, *self.of_update])
        return jnp.concatenate([scalars, self.maxima, self.means])


class Stats(NamedTuple):
    """Holds an update's statistics on the host, as read from `DeviceStats.row`."""

    loss: float
    # The worst of SOLVE_FAILED, NOT_FINITE and 0.
    fault: float
    stop_signal: float
    gradient_norm: float
    learning_rate: float
    solver_steps_max: float
    accepted_steps_max: float
    # Whether a solve that was getting somewhere ran into max_steps.
    cut_short: float
    holds_nan: float
    holds_inf: float
    solver_steps_mean: float
    accepted_steps_mean: float
    metrics: dict[str, float]

    @classmethod
    def read(cls, row: list[float], metric_names: Sequence[str]) -> "Stats":
        own = len(cls._fields) - 1
        return cls(*row[:own], metrics=dict(zip(metric_names, row[own:], strict=True)))

    @property
    def gap_flags(self) -> int:
        """The kinds of non-finite value in the batch that did no harm, and so mark gaps."""
        return 0 if self.fault else int(HOLDS_NAN * self.holds_nan + HOLDS_INF * self.holds_inf)

    def samples_at_fault(self, flags: Int[np.ndarray, " samples"], gap_flags: int) -> list[int]:
        """Return the samples that made this update fail, as far as their flags tell.

        A sample's data count against it only if no sample's own solve or loss has failed, and then
        only with values that are not known as `gap_flags`.
        """
        if self.fault == SOLVE_FAILED:
            return np.flatnonzero(flags & SOLVE_FAILED).tolist()
        # A NaN that reaches the loss makes it NaN, and never infinite.
        harmless = gap_flags | (HOLDS_NAN if np.isinf(self.loss) else 0)
        suspect = NOT_FINITE if (flags & NOT_FINITE).any() else (HOLDS_NAN | HOLDS_INF) & ~harmless
        return np.flatnonzero(flags & suspect).tolist()


def _joined(values: list) -> Array:
    """Concatenate the solutions' values. A loss without a solution counts as one of no steps."""
    return jnp.concatenate([jnp.ravel(x) for x in values or [False]])


def _floats(scalars: list) -> Float[Array, " count"]:
    return jnp.stack([jnp.asarray(x, float) for x in scalars])


def _by_sample(flags: list[Array], samples: int) -> Array:
    """Return whether each sample has a flag set, as far as the first axis tells."""
    own = [x.reshape(samples, -1).any(1) for x in flags if x.shape[:1] == (samples,) and x.size]
    return functools.reduce(jnp.logical_or, own, jnp.zeros(samples, bool))
