"""Outputs that follow the solver's steps, and so have times that only the solve can tell."""

import dataclasses
from typing import Any, NamedTuple, final

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from ..interpolation import Step
from ..outputs import Outputs, Place, Saved, time_at, with_time
from ..trees import Time, add, select, zeros_like


class Reached(NamedTuple):
    """The time and the count of accepted steps after a step.

    Past a jump, `t` is a little after the step's end.
    """

    t: Time
    steps: Int[Array, "*grids"]


@final
@dataclasses.dataclass(frozen=True, eq=False)
class StepEnds(Outputs):
    """Saves an output at the end of every so many steps, for `SaveAt(steps=)` or `dense`.

    In the forward pass, `times` gives only the number of rows.
    """

    every: int

    def blank(self, params: PyTree, step: Step) -> Saved:
        return super().blank(params, step)._replace(times=self.times)

    def save(
        self,
        saved: Saved,
        accepted: Bool[Array, "*grids"],
        params: PyTree,
        step: Step,
        reached: Any = None,
    ) -> Saved:
        cursor, times, _ = saved
        assert times is not None
        now = accepted & (reached.steps % self.every == 0)
        times = with_time(times, cursor, jnp.where(now, reached.t, time_at(times, cursor)))
        value = self.reader.read(step, step.t1)
        return self._appended(saved._replace(times=times), now, params, reached.t, value)

    def _add_time_cotangent(
        self, place: Place, step_bar: Step, now: Array, t_bar: Time
    ) -> tuple[Place, Step]:
        """Add the cotangent of the output's time to that of the step's end."""
        assert place.times_bar is not None
        t_bar += jnp.where(now, time_at(place.times_bar, place.cursor), 0)
        return place, step_bar._replace(t1=step_bar.t1 + t_bar)

    def transpose(
        self,
        place: Place,
        values_bar: PyTree,
        after: Time,
        params: PyTree,
        step: Step,
        bars: tuple[Step, PyTree],
    ) -> tuple[Place, tuple[Step, PyTree]]:
        # The row of the step before has this step's start as its time, even across a jump.
        after = jnp.where(after > -jnp.inf, step.t0, after)
        return super().transpose(place, values_bar, after, params, step, bars)


@final
@dataclasses.dataclass(frozen=True, eq=False)
class LastStep:
    """Saves each sample's last step, in which a root finder looks for the event.

    Its times are the step's start and end, and its values are its first state and its slopes.
    """

    times: None = None

    def blank(self, params: PyTree, step: Step) -> Saved:
        t = step.t0
        values = zeros_like((step.y0, step.slopes))
        return Saved(jnp.zeros(t.shape, jnp.int32), jnp.stack([t, t], axis=-1), values)

    def save(
        self, saved: Saved, accepted: Array, params: PyTree, step: Step, reached: Reached
    ) -> Saved:
        times = jnp.stack([step.t0, step.t1], axis=-1)
        new = Saved(jnp.ones_like(saved.cursor), times, (step.y0, step.slopes))
        return select(accepted & (step.t1 > step.t0), new, saved)

    def transpose(
        self,
        place: Place,
        values_bar: PyTree,
        after: Time,
        params: PyTree,
        step: Step,
        bars: tuple[Step, PyTree],
    ) -> tuple[Place, tuple[Step, PyTree]]:
        cursor, times_bar = place
        now = (cursor > 0) & (step.t1 > step.t0)
        t0_bar, t1_bar = (None, None) if times_bar is None else jnp.unstack(times_bar, axis=-1)
        part = Step(t0_bar, t1_bar, *values_bar)
        step_bar = add(bars[0], select(now, part, zeros_like(part)))
        return Place(jnp.where(now, 0, cursor), times_bar), (step_bar, bars[1])
