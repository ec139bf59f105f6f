"""A field with all that it takes to simulate a user's series."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...adjoints import CheckpointAdjoint
from ...adjoints.unchecked import UncheckedAdjoint
from ...backend.default_adjoint import planned_adjoint
from ...integrator import Integrator
from ...zoo.known import KnownField
from ..conditions import Conditions
from ..prediction import FreeRun, predict
from ..readers import SeriesData
from ..scaling import Scaling, State, state_scales
from .initial import Inferred, Learned
from .windows import Window, WindowSampler

_SERIES_AT_ONCE = 64


class _Flattened(eqx.Module):
    """A field as a list of its leaves.

    diffrax's continuous adjoint fails on an empty tuple, which a model without inputs holds.
    """

    leaves: list[Any]
    structure: Any = eqx.field(static=True)

    def __call__(self, t: Float[Array, ""], state: State, window: Window) -> State:
        return self.structure.unflatten(self.leaves)(t, state, window)


class SeriesModel(eqx.Module):
    """The state is the scaled observed columns, followed by the hidden states."""

    field: Callable[..., Array]
    initial: Inferred | Learned
    integrator: Integrator
    scaling: Scaling
    data: dict[str, Any]  # the data keys of training, without the path
    observed: tuple[str, ...]
    inputs: tuple[str, ...]
    dated: bool
    hold: bool
    window: int
    warmup: int
    validation: float
    test: float
    # The least and the greatest value of each observed column in training.
    ranges: tuple[tuple[float, float], ...] = ()
    conditions: Conditions | None = None

    @property
    def size(self) -> int:
        if isinstance(self.initial, Learned):
            return self.initial.states.shape[1]
        return len(self.observed) + self.initial.hidden

    def predict(self, data: Mapping[str, Any]) -> Any:
        """A table of the simulated series in `data["path"]`."""
        return predict(self, data)

    def opening_rows(self, records: SeriesData) -> Bool[np.ndarray, " rows"]:
        sampler = WindowSampler(records, self.scaling, self.window, self.warmup)
        return records.offsets < sampler.warmup_rows

    def simulator(self, records: SeriesData) -> Callable[["SeriesModel", SeriesData], FreeRun]:
        return _free_run

    def start(self, opening: Window) -> State:
        def simulate(state: State) -> Float[Array, "rows observed"]:
            states = self.states(state, opening, adjoint=diffrax.ForwardMode(), is_checked=False)
            return states[:, : len(self.observed)]

        return self.initial(opening, simulate)

    def states(self, state: State, window: Window, **options: Any) -> Float[Array, "rows state"]:
        """Return the state at each row, all NaN if the solve fails. `options` go to `solve`."""
        solution = self.solve(state, window, **options)
        return jnp.where(solution.result == diffrax.RESULTS.successful, saved(solution), jnp.nan)

    def solve(
        self,
        state: State,
        window: Window,
        adjoint: diffrax.AbstractAdjoint | None = None,
        is_checked: bool = True,
    ) -> diffrax.Solution:
        """Solve over the window. With `is_checked`, diffrax checks the order of its times."""
        integrator, options = self.integrator, {}
        if integrator.dt is not None:
            integrator = dataclasses.replace(integrator, dt=integrator.dt / self.scaling.time_unit)
        elif self.inputs:
            options["stepsize_controller"] = self._stops(window)
        field = _Flattened(*jax.tree.flatten(self._rate))
        if not is_checked:
            # The rows were sorted when they were read, so a training step need not ask the host.
            runs_forward = window.times[0] < window.times[-1]
            adjoint = adjoint or planned_adjoint() or CheckpointAdjoint()
            adjoint = UncheckedAdjoint(adjoint, runs_forward, window.times, None)
        return integrator(field, state, window.times, window, adjoint, **options)

    def _stops(self, window: Window) -> diffrax.ClipStepSizeController:
        """Ends a solver step wherever an input changes, or a short pulse could be stepped over."""
        controller = diffrax.PIDController(rtol=self.integrator.rtol, atol=self.integrator.atol)
        changes = (jnp.diff(window.inputs, axis=0) != 0).any(axis=1)
        if not self.hold:
            changes |= jnp.append(changes[1:], False)
        times = window.times[1:]
        stops = jnp.append(jnp.where(changes & (times < window.times[-1]), times, jnp.inf), jnp.inf)
        if self.hold:
            return diffrax.ClipStepSizeController(controller, jump_ts=stops)
        return diffrax.ClipStepSizeController(controller, step_ts=stops)

    def _input(self, t: Float[Array, ""], window: Window) -> Float[Array, " inputs"]:
        times, inputs = window.times, window.inputs
        # A fixed step that should start on a row can be rounded to just before it.
        slack = 1e-3 * (self.integrator.dt or 0) / self.scaling.time_unit
        row = jnp.sum((times[1:] <= t + slack) & (times[1:] < times[-1]))
        if self.hold:
            return inputs[row]
        gap = times[row + 1] - times[row]
        share = (t - times[row]) / jnp.where(gap > 0, gap, 1)
        return inputs[row] + share * (inputs[row + 1] - inputs[row])

    def _rate(self, t: Float[Array, ""], state: State, window: Window) -> State:
        scaling = self.scaling
        u = self._input(t, window) if self.inputs else None
        time = window.origin + t * (scaling.time_unit / scaling.time_spread)
        if not isinstance(self.field, KnownField):
            return self.field(time, state, u)
        # Known equations and their constants are in the user's units.
        centre, spread = map(jnp.array, state_scales(scaling, len(state)))
        y = centre + spread * state
        if scaling.log:
            y = jnp.exp(y)
        if u is not None:
            u = jnp.array(scaling.input_centre) + jnp.array(scaling.input_spread) * u
        rate = self.field(scaling.time_centre + scaling.time_spread * time, y, u)
        return (rate / y if scaling.log else rate) * (scaling.time_unit / spread)


def saved(solution: diffrax.Solution) -> Float[Array, "rows state"]:
    assert solution.ys is not None
    return solution.ys


def _free_run(model: SeriesModel, records: SeriesData) -> FreeRun:
    seen = ~np.isnan(records.observed) & model.opening_rows(records)[:, None]
    counts = np.add.reduceat(seen, records.bounds[:-1], dtype=int)
    is_determined = counts.all(axis=1) & (counts.sum(axis=1) >= model.size)
    return FreeRun(_simulate(model, records), is_determined)


def _simulate(model: SeriesModel, records: SeriesData) -> Float[np.ndarray, "rows observed"]:
    """Predictions in the user's units, NaN from the window in which a solve fails."""
    sampler = WindowSampler(records, model.scaling, model.window, model.warmup)
    scaled = np.empty_like(records.observed)
    size = min(len(records.ids), _SERIES_AT_ONCE)
    # Series of like length go together, one window at a time, so all calls have the same shapes.
    firsts = sampler.firsts[np.argsort(records.lengths)]
    for group in np.split(firsts, range(size, len(firsts), size)):
        group = np.resize(group, size)
        last = sampler.ends[group, None] - 1
        state = _start(model, sampler.opening(group))
        for piece in range(sampler.pieces(group)):
            rows = group[:, None] + piece * (model.window - 1) + np.arange(model.window)
            states = np.asarray(_states(model, state, sampler.cut(np.minimum(rows, last)[:, 0])))
            scaled[rows[rows <= last]] = states[rows <= last][:, : len(model.observed)]
            state = states[:, -1]
    return model.scaling.restore(scaled)


@eqx.filter_jit
def _start(model: SeriesModel, openings: Window) -> Float[Array, "series state"]:
    return jax.vmap(model.start)(openings)


@eqx.filter_jit
def _states(model: SeriesModel, states: Any, windows: Window) -> Float[Array, "series rows state"]:
    return jax.vmap(model.states)(states, windows)
