"""One explicit Runge-Kutta step and its transpose, over a batch whose times may differ."""

import dataclasses
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..interpolation import Step
from ..trees import Time, add, allocate, combine, dot, put, scale, zeros_like


def _each_stage(
    stages: range, prepare: Callable, evaluate: Callable, like: PyTree, carry: PyTree, unroll: bool
) -> tuple[list[PyTree], PyTree]:
    """Run `evaluate(i, prepare(i, earlier results), carry)` for each stage `i`.

    `evaluate` returns a result shaped as `like`, and a carry. This returns all the results, and the
    last carry.
    """
    if unroll or len(stages) == 1:
        results = []
        for i in stages:
            result, carry = evaluate(i, prepare(i, results), carry)
            results.append(result)
        return results, carry

    def first(count: int, stacked: PyTree) -> list[PyTree]:
        return [jax.tree.map(lambda x, n=n: x[n], stacked) for n in range(count)]

    def body(n: Array, state: PyTree) -> PyTree:
        stacked, latest, carry = state
        # A result is stacked a pass late. Otherwise XLA fuses the end of the field into the write,
        # and on a CPU runs that on one core.
        stacked = put(stacked, jnp.maximum(n - 1, 0), latest)
        branches = [lambda n=n, i=i: prepare(i, first(n, stacked)) for n, i in enumerate(stages)]
        latest, carry = evaluate(stages.start + stages.step * n, jax.lax.switch(n, branches), carry)
        return stacked, latest, carry

    start = allocate(len(stages) - 1, like), zeros_like(like), carry
    stacked, latest, carry = jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(stages)), body, start)
    return [*first(len(stages) - 1, stacked), latest], carry


@dataclasses.dataclass(frozen=True, eq=False)
class Scheme:
    """A Butcher tableau, cut down to the stages that this solve needs."""

    a: Float[np.ndarray, "stages stages"]
    b: Float[np.ndarray, " stages"]
    c: Float[np.ndarray, " stages"]
    error: Float[np.ndarray, " stages"] | None
    # Whether the last stage is reused as the next step's first.
    fsal: bool
    interpolation: Callable
    # Whether a slope is the field times the controls' increment, and needs no scaling.
    controlled: bool
    # Unrolled stages have less overhead, but the compiler interleaves them and holds all their
    # activations at once.
    unroll: bool = False

    @classmethod
    def of(
        cls, solver: Any, *, adaptive: bool, interpolated: bool, jumps: bool, controlled: bool
    ) -> "Scheme":
        """Return the scheme of a diffrax solver, without a last stage that nothing would read."""
        if isinstance(solver, diffrax.Euler):
            a, b, c = np.zeros((1, 1)), np.ones(1), np.zeros(1)
            return cls(a, b, c, None, False, solver.interpolation_cls, controlled)
        tableau = solver.tableau
        last_is_idle = tableau.b_sol[-1] == 0 and not adaptive and not interpolated
        stages = tableau.num_stages - int(last_is_idle)
        a = np.zeros((stages, stages))
        for i, row in enumerate(tableau.a_lower[: stages - 1], start=1):
            a[i, :i] = row
        return cls(
            a=a,
            b=tableau.b_sol[:stages],
            c=np.array([tableau.c1, *tableau.c])[:stages],
            error=tableau.b_error if adaptive else None,
            fsal=bool(tableau.fsal and not (jumps or last_is_idle or controlled)),
            interpolation=solver.interpolation_cls,
            controlled=controlled,
        )

    @property
    def evaluated(self) -> range:
        """Return the stages at which a step calls the field."""
        return range(int(self.fsal), len(self.b))

    def length(self, t0: Time, t1: Time) -> Time:
        """Return the factor on a step's slopes, which is zero for an idle sample."""
        return (t1 > t0).astype(t0.dtype) if self.controlled else t1 - t0

    def stage_time(self, stage: int, t0: Time, t1: Time) -> Time:
        return t1 if self.c[stage] == 1 else t0 + float(self.c[stage]) * (t1 - t0)

    def step(
        self, field: Callable, t0: Time, t1: Time, y: PyTree, f: PyTree, carry: PyTree
    ) -> tuple[PyTree, list[PyTree], PyTree]:
        """Take a step, and return the next state, every stage's slope and the last `carry`.

        `field(stage, (t, y), carry)` returns a slope and a carry. `f` is the last slope of the step
        before, which is used if `fsal`.
        """
        inherited = [f] if self.fsal else []
        length = self.length(t0, t1)

        def stage_input(i: int, slopes: list[PyTree]) -> tuple[Time, PyTree]:
            z = add(y, scale(length, combine(self.a[i], inherited + slopes)))
            return self.stage_time(i, t0, t1), z

        slopes, carry = _each_stage(self.evaluated, stage_input, field, y, carry, self.unroll)
        slopes = inherited + slopes
        return add(y, scale(length, combine(self.b, slopes))), slopes, carry

    def transpose(
        self,
        pull: Callable,
        t0: Time,
        t1: Time,
        y_bar: PyTree,
        slope_bars: list[PyTree],
        carry: PyTree,
    ) -> tuple[list[PyTree], PyTree, PyTree]:
        """Transpose `step`, given the cotangents of its next state and its slopes.

        This returns the cotangents of the stages' inputs, last first, that of `f`, and the last
        `carry`. `pull(stage, (t, slope_bar), carry)` returns the cotangent of that stage's input,
        and a carry.
        """
        length = self.length(t0, t1)

        def slope_bar(i: int, later: list[PyTree]) -> tuple[Time, PyTree]:
            through_steps = combine([self.b[i], *self.a[:i:-1, i]], [y_bar, *later])
            bar = add(slope_bars[i], scale(length, through_steps))
            return self.stage_time(i, t0, t1), scale(0, y_bar) if bar is None else bar

        z_bars, carry = _each_stage(
            self.evaluated[::-1], slope_bar, pull, y_bar, carry, self.unroll
        )
        return z_bars, slope_bar(0, z_bars)[1] if self.fsal else None, carry

    def length_bar(self, t: Time, slopes: list[PyTree], y_bar: PyTree, z_bars: list) -> Time:
        """Return the cotangent of `length`, from those that `transpose` takes and returns."""
        rows = zip([self.b, *self.a[::-1]], [y_bar, *z_bars], strict=False)
        return add(*(dot(bar, combine(row, slopes), t) for row, bar in rows if row.any()))

    def end(self, step: Step, t: Time | None = None) -> PyTree:
        """Return the state at the end of `step`."""
        return add(step.y0, scale(self.length(step.t0, step.t1), combine(self.b, step.slopes)))

    def dense_info(self, step: Step, batch_axes: int) -> dict[str, PyTree]:
        """Return the `dense_info` from which diffrax's own solver would interpolate `step`."""
        found = {"y0": step.y0, "y1": self.end(step)}
        if self.interpolation is diffrax.LocalLinearInterpolation:
            return found
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs, batch_axes), *step.slopes)
        return found | {"k": scale(self.length(step.t0, step.t1), stacked)}

    def weights(self, t0: Time, t1: Time, t: Time) -> list[Time]:
        """Return the `w` with y(t) = y(t0) + sum(w * slopes), by the solver's interpolation."""
        # Interpolation is linear, so applying it to unit slopes gives its weights.
        unit = jnp.eye(len(self.b), dtype=t.dtype)
        data = {"y0": jnp.zeros_like(unit[0]), "y1": jnp.asarray(self.b, t.dtype)}
        if self.interpolation is not diffrax.LocalLinearInterpolation:
            data["k"] = unit

        def weights(t0: Time, t1: Time, t: Time) -> Array:
            return self.length(t0, t1) * self.interpolation(t0=t0, t1=t1, **data).evaluate(t)

        return list(
            jnp.unstack(jnp.vectorize(weights, signature="(),(),()->(s)")(t0, t1, t), axis=-1)
        )
