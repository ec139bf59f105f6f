"""The compiled part of training: gradients, their accumulation, and the guarded update."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Float, Int, PyTree

from ..adjoints.problem import sub_saveats
from .devices import AXIS, Devices

SOLVE_FAILED, NOT_FINITE = 2, 1


class Stats(NamedTuple):
    """One update's figures. They travel as one row of floats, as each transfer costs time."""

    loss: Any
    solver_steps_mean: Any
    accepted_steps_mean: Any
    solver_steps_max: Any
    accepted_steps_max: Any
    # Whether a solve that was getting somewhere ran into max_steps.
    cut_short: Any
    # The worst of SOLVE_FAILED, NOT_FINITE and 0.
    fault: Any
    stop_signal: Any


_MEANS = 3


class _MoreSteps(diffrax.AbstractAdjoint):
    """Raises `max_steps` from outside the user's loss."""

    adjoint: diffrax.AbstractAdjoint
    max_steps: int

    def loop(self, **call: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        saveat = call["saveat"]
        # Saved steps have their room allocated before an adjoint is asked.
        if call["max_steps"] and not (saveat.dense or any(s.steps for s in sub_saveats(saveat))):
            call["max_steps"] = max(call["max_steps"], self.max_steps)
        return self.adjoint.loop(**call)


def _solutions(returned: Any) -> tuple[Array, list[diffrax.Solution]]:
    is_solution = lambda x: isinstance(x, diffrax.Solution)  # noqa: E731
    if isinstance(returned, tuple) and len(returned) == 2:
        found = list(filter(is_solution, jax.tree.leaves(returned[1], is_leaf=is_solution)))
        if found and jnp.ndim(returned[0]) <= 1:
            return jnp.asarray(returned[0]), found
    raise ValueError(
        "The loss must return (value, solution): a scalar or one number for each sample, and the "
        "diffrax.Solution (or several), from which training learns whether the solve succeeded."
    )


def _faults(
    loss: Array, solutions: list[diffrax.Solution], batch: PyTree, samples: int
) -> tuple[Int[Array, " samples"], Array]:
    """Each sample's fault, as far as it can be told, and whether any solve failed."""

    def by_sample(flags: list[Array]) -> Array:
        own = [x.reshape(samples, -1).any(1) for x in flags if x.shape[:1] == (samples,) and x.size]
        return functools.reduce(jnp.logical_or, own, jnp.zeros(samples, bool))

    failed = [~jnp.asarray(diffrax.is_okay(solution.result)) for solution in solutions]
    given = [~jnp.isfinite(x) for x in jax.tree.leaves((loss, batch))]
    solved = [jnp.isnan(y) for solution in solutions for y in jax.tree.leaves(solution.ys)]
    faults = jnp.where(by_sample(failed), SOLVE_FAILED, NOT_FINITE * by_sample(given + solved))
    return faults.astype(jnp.int8), jnp.stack([x.any() for x in failed]).any()


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """Builds the functions to compile. State crosses as flat lists, which dispatch fastest."""

    loss: Callable
    optimizer: optax.GradientTransformation
    # The model without its trained arrays, and the shapes of the trees that those and the
    # optimiser's state come from.
    frozen: PyTree
    params_structure: Any
    state_structure: Any
    devices: Devices
    seed: int
    # On each device; None if the batch's arrays share no first axis.
    samples: int | None
    splits: int = 1
    max_steps: int | None = None

    def model(self, parameters: list[Array]) -> PyTree:
        return eqx.combine(self.params_structure.unflatten(parameters), self.frozen)

    def _part(self, parameters: list[Array], batch: PyTree, key: Array, adjoint: Any) -> tuple:
        """The loss on one part of the batch, with its figures and its samples' faults."""
        if self.max_steps:
            adjoint = _MoreSteps(adjoint, self.max_steps)
        keyed = {"key": key} if "key" in inspect.signature(self.loss).parameters else {}
        loss, solutions = _solutions(
            self.loss(self.model(parameters), batch, adjoint=adjoint, **keyed)
        )
        faults, failed = _faults(
            loss, solutions, batch, (self.samples or self.splits) // self.splits
        )

        def joined(values: Callable) -> Array:
            return jnp.concatenate([jnp.ravel(values(solution)) for solution in solutions])

        attempts = joined(lambda s: s.stats["num_steps"])
        accepted = joined(lambda s: s.stats["num_accepted_steps"])
        at_limit = joined(lambda s: s.result == diffrax.RESULTS.max_steps_reached)
        stats = Stats(
            loss=loss.mean(),
            solver_steps_mean=attempts.mean(),
            accepted_steps_mean=accepted.mean(),
            solver_steps_max=attempts.max(),
            accepted_steps_max=accepted.max(),
            cut_short=(at_limit & (3 * accepted > attempts)).any(),
            fault=SOLVE_FAILED * failed,
            stop_signal=0,
        )
        return loss.mean(), (jnp.stack([jnp.asarray(x, float) for x in stats]), faults)

    def _whole(self, part: Callable, batch: PyTree, step: Array) -> tuple[PyTree, Stats, Array]:
        """Average `part(batch, key)` over this device's splits and over the devices."""
        key = jr.fold_in(jr.key(self.seed), step)
        if self.devices.count > 1:
            key = jr.fold_in(key, jax.lax.axis_index(AXIS))
        if self.splits == 1:
            mean, (row, faults) = part(batch, key)
            rows = row[None]
        else:
            parts = jax.tree.map(lambda x: x.reshape(self.splits, -1, *x.shape[1:]), batch)
            inputs = (parts, jr.split(key, self.splits))

            def accumulate(total: PyTree, inputs: tuple) -> tuple[PyTree, tuple]:
                value, aux = part(*inputs)
                return optax.tree.add_scale(total, 1 / self.splits, value), aux

            like = jax.eval_shape(part, *jax.tree.map(lambda x: x[0], inputs))[0]
            mean, (rows, faults) = jax.lax.scan(accumulate, optax.tree.zeros_like(like), inputs)
        mean, means = self.devices.reduce(jax.lax.pmean, (mean, rows[:, :_MEANS].mean(0)))
        worst = self.devices.reduce(jax.lax.pmax, rows[:, _MEANS:].max(0))
        faults = self.devices.reduce(jax.lax.all_gather, faults).ravel()
        return mean, Stats(*means, *worst), faults

    def _update(self, state: tuple, batch: PyTree, control: Array, adjoint: Any) -> tuple:
        parameters, optimiser_state = state
        gradient = functools.partial(
            jax.grad(self._part, has_aux=True), parameters, adjoint=adjoint
        )
        grads, stats, faults = self._whole(gradient, batch, control[0])
        params, grads = map(self.params_structure.unflatten, (parameters, grads))
        changes, after = self.optimizer.update(
            grads, self.state_structure.unflatten(optimiser_state), params
        )
        updated = (jax.tree.leaves(optax.apply_updates(params, changes)), jax.tree.leaves(after))
        checked = jax.tree.leaves((stats.loss, grads, updated[0]))
        finite = jnp.stack([jnp.isfinite(x).all() for x in checked]).all()
        stats = stats._replace(
            fault=jnp.maximum(stats.fault, NOT_FINITE * ~finite),
            stop_signal=self.devices.reduce(jax.lax.pmax, control[1]),
        )
        state = jax.tree.map(
            lambda new, old: jnp.where(stats.fault == 0, new, old).astype(old.dtype), updated, state
        )
        return state, jnp.stack([jnp.asarray(x, float) for x in stats]), faults

    def train(
        self,
        parameters: list[Array],
        optimiser_state: list[Array],
        batch: PyTree,
        control: Int[Array, "updates devices 2"],
        *,
        adjoint: diffrax.AbstractAdjoint,
    ) -> tuple[tuple, Float[Array, "updates stats"], Int[Array, "updates samples"]]:
        """Make one update for each row of `batch`.

        `control` holds each update's step number, 0 for rows left unused, and any stop signal.
        """

        def on_device(state: tuple, batch: PyTree, control: Array) -> tuple:
            def one(i: Any, state: tuple) -> tuple:
                return self._update(
                    state, jax.tree.map(lambda x: x[i], batch), control[i, 0], adjoint
                )

            if len(control) == 1:
                state, row, faults = one(0, state)
                return state, row[None], faults[None]

            def body(i: Array, carry: tuple) -> tuple:
                state, row, faults = one(i, carry[0])
                return state, carry[1].at[i].set(row), carry[2].at[i].set(faults)

            rows = jnp.zeros((len(control), len(Stats._fields)), float)
            faults = jnp.zeros((len(control), (self.samples or 1) * self.devices.count), jnp.int8)
            return jax.lax.fori_loop(0, jnp.sum(control[:, 0, 0] > 0), body, (state, rows, faults))

        return self.devices.each(on_device, 1)((parameters, optimiser_state), batch, control)

    def forward(
        self, parameters: list[Array], batch: PyTree, control: Array, *, adjoint: Any
    ) -> Float[Array, ""]:
        """The loss on the first row of `batch`, with no gradient."""

        def on_device(parameters: list[Array], batch: PyTree, control: Array) -> Array:
            part = functools.partial(self._part, parameters, adjoint=adjoint)
            return self._whole(part, jax.tree.map(lambda x: x[0], batch), control[0, 0, 0])[0]

        return self.devices.each(on_device, 1)(parameters, batch, control)
