"""Checks the arguments of `nt.fit`, and puts them into the form that planning needs."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from .batches import sample_count
from .devices import Devices
from .evaluation import Evaluation
from .loss import inspect_loss
from .optimiser import conjugates_gradients
from .options import FitOptions
from .state import ModelLayout, Role, TrainState
from .update import Update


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
            ema=options.ema,
            optimizer_conjugates=conjugates_gradients(optimizer, params),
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
        state = layout.state(model, jax.tree.map(jnp.asarray, self.update.optimizer.init(params)))
        return state.averaging(self.update.ema is not None)
