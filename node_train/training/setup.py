"""The arguments of `nt.fit`, checked and put into the form that planning needs."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from .batches import sample_count
from .devices import Devices
from .evaluation import Evaluation
from .loss import inspect_loss
from .options import FitOptions
from .state import ModelLayout, Role, TrainState
from .update import Update

# Enough for a warm-up or an accumulation of gradients to start moving.
_TRIAL_UPDATES = 64


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSetup:
    update: Update
    evaluations: dict[str, Evaluation]
    options: FitOptions
    warnings: list[str]

    @classmethod
    def of(
        cls,
        model: PyTree,
        loss: Callable,
        optimizer: optax.GradientTransformation,
        batch: PyTree,
        *,
        trainable: PyTree,
        devices: Devices,
        options: FitOptions,
        **evaluations: Evaluation | None,
    ) -> "TrainingSetup":
        if batch is None:
            raise ValueError(
                "There are no batches to train on. If they came from an iterator, it is used up."
            )
        if not any(map(eqx.is_inexact_array, jax.tree.leaves(model))):
            raise ValueError("The model has no floating-point arrays to train.")
        if devices.hosts > 1:
            # The loss sees the samples of all hosts.
            batch = jax.tree.map(
                lambda x: np.concatenate([x] * devices.hosts) if x.ndim else x, batch
            )
        parts = options.fixed_splits or 1
        if (samples := sample_count(batch)) and samples % parts == 0:
            batch = jax.tree.map(lambda x: x[: samples // parts], batch)
        trainable = eqx.is_inexact_array if trainable is None else trainable
        roles, metric_names, warnings = inspect_loss(model, loss, batch, trainable)
        if Role.TRAINED not in roles:
            raise ValueError(
                "Every floating-point array is frozen or is state, so none is trained."
            )
        layout = ModelLayout.of(model, roles)
        params = layout.trained(layout.leaves(model, Role.TRAINED))
        optimizer = optax.with_extra_args_support(optimizer)
        update = Update(
            loss=loss,
            optimizer=optimizer,
            layout=layout,
            optimiser_structure=jax.tree.structure(jax.eval_shape(optimizer.init, params)),
            metric_names=metric_names,
            devices=devices,
            seed=options.seed,
            optimizer_conjugates=_conjugates_gradients(optimizer, params),
        )
        given = {name: found for name, found in evaluations.items() if found is not None}
        return cls(update, given, options, warnings)

    @property
    def devices(self) -> Devices:
        return self.update.devices

    @property
    def shows_progress(self) -> bool:
        return self.options.progress and self.devices.is_writer

    def on(self, devices: Devices) -> "TrainingSetup":
        return dataclasses.replace(self, update=dataclasses.replace(self.update, devices=devices))

    def initial_state(self, model: PyTree) -> TrainState:
        layout = self.update.layout
        params = layout.trained(layout.leaves(model, Role.TRAINED))
        return layout.state(model, jax.tree.map(jnp.asarray, self.update.optimizer.init(params)))


def _conjugates_gradients(optimizer: optax.GradientTransformationExtraArgs, params: PyTree) -> bool:
    """Whether `optimizer` turns JAX's gradient into the direction of ascent by itself.

    JAX gives the conjugate of that direction. optax expects the direction, but users who know
    this put a conjugation in front. To tell, it is given a gradient of -i, and watched.
    """
    if not any(map(jnp.iscomplexobj, jax.tree.leaves(params))):
        return False
    start = optax.tree.zeros_like(params)
    target = jax.tree.map(lambda x: x + 1j if jnp.iscomplexobj(x) else x, start)

    def value_fn(params: PyTree) -> Array:
        return 0.5 * optax.tree.norm(optax.tree.sub(params, target), squared=True)

    def update(_: int, carry: tuple) -> tuple:
        state, rise = carry
        ascent = optax.tree.sub(start, target)
        extras = {"value": value_fn(start), "grad": ascent, "value_fn": value_fn}
        changes, after = optimizer.update(ascent, state, start, **extras)
        first_rise = sum(jnp.imag(x).sum().astype(float) for x in jax.tree.leaves(changes))
        return optax.tree.cast_like(after, state), jnp.where(rise == 0, first_rise, rise)

    first = (optimizer.init(start), jnp.zeros(()))
    return bool(jax.lax.fori_loop(0, _TRIAL_UPDATES, update, first)[1] < 0)
