"""Defines the pure step of training: gradients, their accumulation, and the guarded update."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Float, Int, PyTree

from ..adjoints.step_limit import StepLimitAdjoint
from ..adjoints.trees import accumulate, cast_like, widened
from .batches import Inputs, sample_count
from .devices import Devices
from .loss import call_loss, metric_means
from .optimiser import learning_rate
from .state import ModelLayout, Role, TrainState
from .stats import NOT_FINITE, DeviceStats

# What a pass over some samples gives besides its value: the model's state, and the stats.
Aux = tuple[list[Array], DeviceStats]


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """Builds the pure functions of a run from its loss and its optimiser, ready to be compiled."""

    loss: Callable
    optimizer: optax.GradientTransformationExtraArgs
    layout: ModelLayout
    optimiser_structure: Any
    metric_names: tuple[str, ...]
    devices: Devices
    seed: int
    optimizer_conjugates: bool
    ema: float | None
    splits: int = 1
    max_steps: int | None = None

    def wrapped(
        self, adjoint: diffrax.AbstractAdjoint, *, scores: bool = False
    ) -> diffrax.AbstractAdjoint:
        """Return `adjoint` wrapped for the run's devices and its raised `max_steps`."""
        if self.max_steps:
            adjoint = StepLimitAdjoint(adjoint, least=self.max_steps)
        return self.devices.adjoint(adjoint, scores=scores)

    def _part_loss(
        self, parameters: list[Array], state: TrainState, batch: PyTree, key: Array, adjoint: Any
    ) -> tuple[Array, Aux]:
        model = self.layout.model(state._replace(parameters=parameters))
        output = call_loss(self.loss, model, batch, key, self.wrapped(adjoint))
        if (names := tuple(metric_means(output))) != self.metric_names:
            raise ValueError(f"The loss gave the metrics {self.metric_names} and now {names}.")
        carried = zip(self.layout.leaves(output.model, Role.STATE), state.model_state, strict=True)
        model_state = [jnp.asarray(new, old.dtype) for new, old in carried]
        stats = DeviceStats.of(output, batch, sample_count(batch) or 1)
        return jnp.mean(jnp.asarray(output.value)), (model_state, stats)

    def _whole(
        self, part: Callable, state: TrainState, batch: PyTree, key: Array
    ) -> tuple[PyTree, Aux]:
        """Return the mean of `part(parameters, state, batch, key)` over the microbatches.

        They run in turn, and each sees the model's state as the last one left it.
        """
        if self.splits == 1:
            return part(state.parameters, state, batch, key)
        parts = jax.tree.map(
            lambda x: x.reshape(self.splits, len(x) // self.splits, *x.shape[1:]), batch
        )
        inputs = (parts, jr.split(key, self.splits))

        def run(model_state: list[Array], inputs: tuple) -> tuple[PyTree, Aux]:
            return part(state.parameters, state._replace(model_state=model_state), *inputs)

        def add_part(carry: tuple, inputs: tuple) -> tuple[tuple, DeviceStats]:
            value, (model_state, stats) = run(carry[1], inputs)
            share = optax.tree.scale(1 / self.splits, widened(value))
            return (accumulate(carry[0], share), model_state), stats

        like = jax.eval_shape(run, state.model_state, jax.tree.map(lambda x: x[0], inputs))[0]
        start = (widened(optax.tree.zeros_like(like)), state.model_state)
        (total, model_state), stats = jax.lax.scan(add_part, start, inputs)
        return cast_like(total, like), (model_state, stats.over_parts())

    def _key(self, step: Array) -> Array:
        return jr.fold_in(jr.key(self.seed), step)

    def _objective(self, state: TrainState, batch: PyTree, key: Array, part: Callable) -> Callable:
        """Return the loss as a function of the trained arrays, for an optimiser's line search.

        Its derivative is the update's own gradient, so it is split in the same way and needs no
        more memory. Where a solve fails it is infinite.
        """

        def run(fn: Callable, parameters: list[Array]) -> tuple[Array, PyTree]:
            mean, (_, stats) = self._whole(fn, state._replace(parameters=parameters), batch, key)
            return jnp.where(stats.fault == 0, stats.loss, jnp.inf), mean

        value = jax.custom_jvp(lambda parameters: run(part, parameters)[0])

        @value.defjvp
        def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            loss, grads = run(jax.grad(part, has_aux=True), primals[0])
            terms = [jnp.sum(g * t).real for g, t in zip(grads, tangents[0], strict=True)]
            return loss, sum((term.astype(loss.dtype) for term in terms), jnp.zeros_like(loss))

        return lambda params: value(jax.tree.leaves(params))

    def _update(
        self, state: TrainState, batch: PyTree, step: Array, adjoint: Any
    ) -> tuple[TrainState, DeviceStats]:
        part, key = functools.partial(self._part_loss, adjoint=adjoint), self._key(step)
        grads, (model_state, stats) = self._whole(jax.grad(part, has_aux=True), state, batch, key)
        # JAX's gradient in a complex array is the conjugate of the direction of ascent.
        ascent = self.layout.trained(
            grads if self.optimizer_conjugates else list(map(jnp.conj, grads))
        )
        params = self.layout.trained(state.parameters)
        changes, optimiser_state = self.optimizer.update(
            ascent,
            self.optimiser_structure.unflatten(state.optimiser_state),
            params,
            value=stats.loss,
            grad=ascent,
            value_fn=self._objective(state, batch, key, part),
        )
        parameters = jax.tree.leaves(optax.apply_updates(params, changes))
        before = state._replace(frozen=[])
        share, pairs = 1 - (self.ema or 0), zip(state.averages, parameters, strict=False)
        averages = [mean + share * (new - mean) for mean, new in pairs]
        after = TrainState(parameters, model_state, [], jax.tree.leaves(optimiser_state), averages)

        checks = [jnp.isfinite(x) for x in (stats.loss, *grads)]
        checks += jax.tree.leaves(jax.tree.map(_is_sound, after.of_model(), before.of_model()))
        checks += _stay_finite(optimiser_state, state.optimiser_state)
        fault = jnp.maximum(stats.fault, jnp.where(_all(checks), 0, NOT_FINITE))
        kept = jax.tree.map(
            lambda new, old: jnp.where(fault == 0, jnp.asarray(new, old.dtype), old), after, before
        )
        of_update = optax.tree.norm(widened(grads)), learning_rate(optimiser_state)
        return kept, stats._replace(fault=fault, of_update=of_update)

    def train(
        self, state: TrainState, inputs: Inputs, *, adjoint: diffrax.AbstractAdjoint
    ) -> tuple[TrainState, Float[Array, "updates stats"], Int[Array, "updates samples"]]:
        """Make one update for each batch. The frozen arrays are left out of the new state."""
        return self.devices.step(functools.partial(self._train, adjoint), state, inputs)

    def _train(self, adjoint: Any, state: TrainState, inputs: Inputs) -> tuple:
        def one(i: Any, now: TrainState) -> tuple:
            now = now._replace(frozen=state.frozen)
            now, stats = self._update(now, inputs.batch(i), inputs.steps[i], adjoint)
            return now, stats.row(inputs.stop_signal), stats.sample_faults

        if inputs.rows == 1:
            after, row, faults = one(0, state)
            return after, row[None], faults[None]

        def body(i: Array, carry: tuple) -> tuple:
            after, row, faults = one(i, carry[0])
            return after, carry[1].at[i].set(row), carry[2].at[i].set(faults)

        rows = jnp.zeros((inputs.rows, DeviceStats.row_length(len(self.metric_names))), float)
        faults = jnp.zeros((inputs.rows, inputs.samples or 1), jnp.int8)
        start = (state._replace(frozen=[]), rows, faults)
        return jax.lax.fori_loop(0, jnp.sum(inputs.steps > 0), body, start)

    def forward(self, state: TrainState, inputs: Inputs, *, adjoint: Any) -> Float[Array, ""]:
        """Return the loss on the first batch of the inputs, with no gradient."""
        part = functools.partial(self._part_loss, adjoint=adjoint)

        def value(state: TrainState, inputs: Inputs) -> Array:
            return self._whole(part, state, inputs.batch(0), self._key(inputs.steps[0]))[0]

        return self.devices.step(value, state, inputs)


def _all(flags: list[Array]) -> Array:
    """Return whether all flags are set, with one reduction to compile for each shape."""
    by_shape: dict[tuple[int, ...], Array] = {}
    for each in flags:
        by_shape[each.shape] = by_shape.get(each.shape, True) & each
    # XLA would turn a last `all` into a chain, and compile a copy for each array that waits on it.
    return jnp.sum(~jnp.stack([each.all() for each in by_shape.values()])) == 0


def _is_sound(new: Array, old: Array) -> Array | None:
    """Return which elements are finite or unchanged, or None for an array of integers."""
    # A bound or a mask may hold inf from the start, but nothing may become inf or NaN.
    if jnp.issubdtype(old.dtype, jnp.inexact):
        return jnp.isfinite(new) | (new == old)
    return None


def _stay_finite(optimiser_state: PyTree, before: list[Array]) -> list[Array]:
    """Return for each array of an optimiser's state which elements have not overflowed."""
    # A finite gradient can overflow a moment, and every later update would then be zero.
    return [
        jnp.isfinite(new) | ~jnp.isfinite(old)
        for (path, new), old in zip(jax.tree.leaves_with_path(optimiser_state), before, strict=True)
        # A line search reports a trial that failed as an infinite error.
        if jnp.issubdtype(old.dtype, jnp.inexact) and jax.tree_util.GetAttrKey("info") not in path
    ]
