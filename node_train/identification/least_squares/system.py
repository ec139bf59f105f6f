"""A field with its start, its doses and its output, advanced by one Runge-Kutta step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...zoo.known import KnownField
from ..scaling import Scaling, State, state_scales
from .grid import Steps


class System(eqx.Module):
    """The state of known equations is in the user's units, and that of a network is scaled."""

    field: Callable[..., Array]
    scaling: Scaling
    size: int
    observed: tuple[str, ...]
    inputs: tuple[str, ...]
    # For a network: what the inputs add to the output at once, and what doses add to the state.
    feedthrough: Float[Array, "observed inputs"] | None = None
    dosing: Float[Array, "state doses"] | None = None

    @property
    def known(self) -> KnownField | None:
        return self.field if isinstance(self.field, KnownField) else None

    @property
    def estimated(self) -> Bool[np.ndarray, " state"]:
        """The states whose first value has to come from the opening rows."""
        given = self._initial(jnp.zeros(len(self.observed)), jnp.zeros(len(self.inputs)))
        return np.array([value is None for value in given])

    def typical(self) -> tuple[Float[np.ndarray, " state"], Float[np.ndarray, " state"]]:
        """A guess at the centre and spread of each state, before anything has been simulated."""
        if self.known is None:
            return np.zeros(self.size), np.ones(self.size)
        centre, spread = (np.array(x[: self.size]) for x in state_scales(self.scaling, self.size))
        return (np.exp(centre), np.exp(centre) * spread) if self.scaling.log else (centre, spread)

    def read_off(self, observed: Float[np.ndarray, "windows observed"]) -> np.ndarray:
        """The states that scaled observations show directly, and NaN for the others."""
        states = np.full((len(observed), self.size), np.nan)
        if self.known is None:
            states[:, : len(self.observed)] = observed
        elif self.known.output is None:
            states[:, : len(self.observed)] = self.scaling.restore(observed)
        return states

    def advance(self, state: State, step: Steps, is_start: Bool[Array, ""]) -> State:
        """The state at the end of `step`. At the start of a window it is there already."""
        if self.known and self.known.initial:
            given = self._initial(step.observed, step.inputs[3])
            first = [own if x is None else x for own, x in zip(state, given, strict=True)]
            state = jnp.where(step.is_first, jnp.array(first, state.dtype), state)
        span = jnp.where(is_start, 0, step.span)
        doses = jnp.where(is_start & ~step.is_first, 0, step.doses)
        state = self._dosed(state, doses[0])
        k1 = self._rate(step.time - span, state, step.inputs[0])
        k2 = self._rate(step.time - span / 2, state + span / 2 * k1, step.inputs[1])
        k3 = self._rate(step.time - span / 2, state + span / 2 * k2, step.inputs[1])
        k4 = self._rate(step.time, state + span * k3, step.inputs[2])
        return self._dosed(state + span / 6 * (k1 + 2 * k2 + 2 * k3 + k4), doses[1])

    def output(self, state: State, step: Steps) -> Float[Array, " observed"]:
        """Scaled, like the observations."""
        values, known = state[: len(self.observed)], self.known
        if known is None:
            return (
                values if self.feedthrough is None else values + self.feedthrough @ step.inputs[3]
            )
        if known.output:
            u = self._in_units(step.inputs[3])
            values = jnp.atleast_1d(jnp.asarray(known.call(known.output, step.time, state, u)))
            if values.shape != (len(self.observed),):
                raise ValueError(
                    f"model.output returns shape {values.shape}, but it must give one value for "
                    f"each of {list(self.observed)}."
                )
        if self.scaling.log:
            values = jnp.log(jnp.maximum(values, 1e-300))
        return (values - jnp.array(self.scaling.centre)) / jnp.array(self.scaling.spread)

    def _rate(self, time: Array, state: State, inputs: Array) -> State:
        scaling = self.scaling
        if self.known:
            return self.field(time, state, self._in_units(inputs))
        scaled_time = (time - scaling.time_centre) / scaling.time_spread
        return self.field(scaled_time, state, inputs if self.inputs else None) / scaling.time_unit

    def _in_units(self, inputs: Array) -> Array | None:
        if not self.inputs:
            return None
        return jnp.array(self.scaling.input_centre) + jnp.array(self.scaling.input_spread) * inputs

    def _dosed(self, state: State, amounts: Float[Array, " doses"]) -> State:
        if self.known and self.known.dosed:
            return state + amounts @ np.eye(self.size)[list(self.known.dosed)]
        return state if self.dosing is None else state + self.dosing @ amounts

    def _initial(self, observed: Array, inputs: Array) -> list[Any]:
        if self.known is None or self.known.initial is None:
            return [None] * self.size
        observed = jnp.array(self.scaling.centre) + jnp.array(self.scaling.spread) * observed
        observed = jnp.exp(observed) if self.scaling.log else observed
        row = dict(zip(self.observed, observed, strict=True))
        if (u := self._in_units(inputs)) is not None:
            row |= dict(zip(self.inputs, u, strict=True))
        try:
            given = list(self.known.call(self.known.initial, row))
        except KeyError as error:
            raise ValueError(
                f"model.initial reads the column {error}, but it is given only {list(row)}. Add "
                "that column to data.inputs."
            ) from None
        if len(given) != self.size:
            raise ValueError(
                f"model.initial gives {len(given)} values for {self.size} states. Check "
                "model.states."
            )
        return given
