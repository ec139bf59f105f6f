"""An algebraically reversible solver, whose gradient needs the same memory for any step count.

The method is McCallum and Foster's (arXiv 2410.11648). It carries two copies of the state, y and
z. With Ψ(t0, t1, x) the increment that the base solver adds to x, a step is

    y1 = λ y0 + (1 - λ) z0 + Ψ(t0, t1, z0)        z1 = z0 - Ψ(t1, t0, y1)

and the second line gives z0, then the first y0, so the backward pass rebuilds the trajectory.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from .call import Call
from .closure import close, strong
from .ending import end_state
from .interpolation import Step, WeightedSlopes
from .outputs import Outputs, Place
from .trees import Time, accumulate, add, cast_like, cotangents, scale, select, widened

Pair = tuple[PyTree, PyTree]


def _minus(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.subtract, a, b)


def _advance(increment: Callable, coupling: float, t0: Time, t1: Time, pair: Pair) -> Pair:
    """Take one step of the pair (y, z) from `t0` to `t1`."""
    y, z = pair
    y = add(z, scale(coupling, _minus(y, z)), increment(t0, t1, z))
    return y, _minus(z, increment(t1, t0, y))


def _retreat(increment: Callable, coupling: float, t0: Time, t1: Time, pair: Pair) -> Pair:
    """Undo `_advance`: return the pair at `t0`, given the pair at `t1`."""
    y, z = pair
    z = add(z, increment(t1, t0, y))
    return add(z, scale(1 / coupling, _minus(_minus(y, z), increment(t0, t1, z)))), z


class Reversible(diffrax.AbstractSolver):
    """Makes an explicit solver reversible, for fixed steps, at twice the cost of a step.

    Attributes:
        solver: The base solver, which is Euler's or an explicit Runge-Kutta method.
        coupling: The weight that ties the method's two copies of the state together, above 0 and at
            most 1. On y' = -a y with step h, the solve is stable only while a h is below about
            1 - `coupling`. Rebuilding n steps amplifies rounding errors by about `coupling`**-n.
    """

    solver: diffrax.AbstractSolver
    coupling: float = 0.999

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Callable] = diffrax.LocalLinearInterpolation  # pyright: ignore

    def __check_init__(self) -> None:
        if not isinstance(self.solver, diffrax.AbstractERK | diffrax.Euler):
            raise ValueError("Reversible needs an explicit solver, such as diffrax.Midpoint().")
        if not 0 < self.coupling <= 1:
            raise ValueError(f"coupling must be above 0 and at most 1, not {self.coupling}.")

    def order(self, terms: PyTree) -> int | None:
        return self.solver.order(terms)

    def func(self, terms: PyTree, t0: Any, y0: PyTree, args: PyTree) -> PyTree:
        return self.solver.func(terms, t0, y0, args)

    def init(self, terms: PyTree, t0: Any, t1: Any, y0: PyTree, args: PyTree) -> PyTree:
        return y0

    def increment(self, terms: PyTree, args: PyTree, t0: Time, t1: Time, x: PyTree) -> PyTree:
        """Return what one step of the base solver from `t0` to `t1` adds to `x`."""
        fresh = self.solver.init(terms, t0, t1, x, args)
        return _minus(self.solver.step(terms, t0, t1, x, args, fresh, False)[0], x)

    def step(
        self,
        terms: PyTree,
        t0: Any,
        t1: Any,
        y0: PyTree,
        args: PyTree,
        solver_state: PyTree,
        made_jump: Any,
    ) -> tuple:
        increment = functools.partial(self.increment, terms, args)
        y1, z1 = _advance(increment, self.coupling, t0, t1, (y0, solver_state))
        return y1, None, {"y0": y0, "y1": y1}, z1, diffrax.RESULTS.successful


class ReversibleAdjoint(diffrax.AbstractAdjoint):
    """Differentiates a `Reversible` solve by running it backwards.

    Its memory does not grow with the number of steps. The solve needs a constant step size, no
    event, and a `SaveAt` of `t0`, `t1` or `ts`. There is no gradient with respect to times.

    Attributes:
        drift_tolerance: How far the rebuilt initial state may be from the true one, relative to the
            size of the state. Beyond that, the backward pass raises an error.
    """

    drift_tolerance: float = 1e-3

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        solver, args, subs = call.solver, call.args, call.timed_subs
        if not (
            isinstance(solver, Reversible)
            and type(call.stepsize_controller) is diffrax.ConstantStepSize
            and not (call.event or call.saves_steps)
        ):
            raise ValueError(
                "The reversible strategy needs solver=nt.adjoints.Reversible(...), a constant step "
                "size, no events, and a SaveAt of t0, t1 or ts."
            )
        t0, t1, y0 = strong((call.t0, call.t1, call.y0))
        increment, params = close(
            lambda *point: (solver.increment(call.terms, args, *point),), t0, t1, y0
        )
        total = jnp.maximum(call.constant_step_count, 1)
        steps = jnp.minimum(total, call.max_steps or total)
        first_end = jnp.maximum(call.first_end, t0)  # diffrax turns an empty interval around.
        grid = _Grid(t0, first_end, t1, total, steps, [sub.ts for sub in subs])
        y, saved = _solve((params, y0, grid), increment, solver.coupling, self.drift_tolerance)
        buffers = [
            jax.vmap(sub.fn, (0, 0, None))(sub.ts, buffer, args)
            for sub, (*_, buffer) in zip(subs, saved, strict=True)
        ]
        cursors = [each.cursor for each in saved]
        counts = (grid.time(steps), diffrax.RESULTS.successful, steps, steps, cursors)
        return end_state(call, (y, buffers), counts), {}


class _Grid(NamedTuple):
    """The times of a solve of `total` fixed steps, of which `max_steps` allows `steps`."""

    t0: Time
    first_end: Time
    t1: Time
    total: Int[Array, ""]
    steps: Int[Array, ""]
    save_times: list[Array]

    def time(self, i: Int[Array, ""]) -> Time:
        """Return the time after `i` steps, as `ConstantStepSize` computes it.

        The first step is dt0, and later steps end at equal fractions of the interval.
        """
        share = i.astype(self.t0.dtype) / self.total.astype(self.t0.dtype)
        t = jnp.where(i == 1, self.first_end, self.t0 + (self.t1 - self.t0) * share)
        return jnp.where(i == self.total, self.t1, t)

    def outputs(self) -> list[Outputs]:
        return [
            Outputs(WeightedSlopes(lambda t0, t1, t: [t - t0]), times, None, 0)
            for times in self.save_times
        ]


def _slope(t0: Time, t1: Time, y0: PyTree, y1: PyTree) -> PyTree:
    return scale(1 / jnp.where(t1 > t0, t1 - t0, 1), _minus(y1, y0))


def _forward(inputs: tuple, increment: Callable, coupling: float) -> tuple[Pair, list]:
    """Return the last pair of states, and the saved outputs."""
    params, y0, grid = inputs

    def step(i: Array, carry: PyTree) -> PyTree:
        pair, saved = carry
        t0, t1 = grid.time(i), grid.time(i + 1)
        after = _advance(lambda *point: increment(params, *point)[0], coupling, t0, t1, pair)
        taken = Step(t0, t1, pair[0], [_slope(t0, t1, pair[0], after[0])])
        both = zip(grid.outputs(), saved, strict=True)
        return after, [outputs.save(old, jnp.array(True), None, taken) for outputs, old in both]

    blanks = [outputs.blank(None, Step(grid.t0, grid.t0, y0, [y0])) for outputs in grid.outputs()]
    return jax.lax.fori_loop(jnp.int32(0), grid.steps, step, ((y0, y0), blanks))


@eqx.filter_custom_vjp
def _solve(inputs: tuple, increment: Callable, coupling: float, tolerance: float) -> tuple:
    """Return the last state and the saved outputs, with a gradient that rebuilds the steps."""
    (y, _), saved = _forward(inputs, increment, coupling)
    return y, saved


@_solve.def_fwd
def _(perturbed: tuple, inputs: tuple, increment: Callable, coupling: float, _: float) -> tuple:
    if any(jax.tree.leaves(perturbed[2])):
        raise ValueError("The reversible strategy has no gradient with respect to times.")
    pair, saved = _forward(inputs, increment, coupling)
    return (pair[0], saved), (pair, [Place(each.cursor) for each in saved])


@_solve.def_bwd
def _(
    kept: tuple,
    bars: tuple,
    perturbed: tuple,
    inputs: tuple,
    increment: Callable,
    coupling: float,
    tolerance: float,
) -> tuple:
    last, cursors = kept
    all_params, y0, grid = inputs
    params, frozen = eqx.partition(all_params, perturbed[0])
    zero = jax.tree.map(jnp.zeros_like, y0)
    blanks = [
        outputs.blank(None, Step(grid.t0, grid.t0, y0, [y0])).values for outputs in grid.outputs()
    ]
    y_bar, buffer_bars = cotangents((y0, blanks), (bars[0], [bar.values for bar in bars[1]]))

    def bound(params: PyTree) -> Callable:
        return lambda *point: increment(eqx.combine(params, frozen), *point)[0]

    def step(done: Array, carry: PyTree) -> PyTree:
        rebuilt, pair_bar, params_bar, cursors = carry
        i = grid.steps - 1 - done
        t0, t1 = grid.time(i), grid.time(i + 1)
        rebuilt = _retreat(bound(params), coupling, t0, t1, rebuilt)
        # Rounding could carry a start at the edge of the field's domain beyond it.
        pair = select(i > 0, rebuilt, (y0, y0))

        seen = Step(None, None, zero, [zero]), None
        cursors = list(cursors)
        for n, outputs in enumerate(grid.outputs()):
            after = jnp.where(i > 0, t0, -jnp.inf)
            cursors[n], seen = outputs.transpose(
                cursors[n], buffer_bars[n], after, None, Step(t0, t1, None, []), seen
            )

        def retake(params: PyTree, pair: Pair) -> PyTree:
            after = _advance(bound(params), coupling, t0, t1, pair)
            return after, (Step(None, None, pair[0], [_slope(t0, t1, pair[0], after[0])]), None)

        params_part, pair_bar = jax.vjp(retake, params, pair)[1]((pair_bar, seen))
        return rebuilt, pair_bar, accumulate(params_bar, params_part), cursors

    start = (last, (y_bar, zero), jax.tree.map(jnp.zeros_like, widened(params)), cursors)
    # The second copy is rebuilt without a call of the field at the start.
    (_, rebuilt), pair_bar, params_bar, _ = jax.lax.fori_loop(jnp.int32(0), grid.steps, step, start)

    size = optax.tree.norm((y0, last[0]))
    drifted = jnp.isfinite(size) & ~(optax.tree.norm(_minus(rebuilt, y0)) <= tolerance * size)
    params_bar, y0_bar = eqx.error_if(
        (cast_like(params_bar, params), add(*pair_bar)),
        drifted,
        "Running the reversible solve backwards did not lead back to y0, so the gradient would be "
        "wrong. Use a coupling nearer 1, smaller steps, float64, or another strategy.",
    )
    return params_bar, y0_bar, jax.tree.map(lambda _: None, grid)
