"""The stepper for any diffrax solver, whose own `step` it records and transposes."""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ...backend.roots import is_root
from ..interpolation import Step
from ..trees import Time, accumulate, add, allocate, at, put, select, zeros_like
from .batched import BatchedProblem
from .residuals import Activations
from .stepper import Cotangents, Index, Keep, Start, Trial


class Window(NamedTuple):
    """The records of the latest steps, with one row for each slot."""

    residuals: list[Array | None]
    # The step's first state and its `slopes`, if there are outputs.
    interpolants: PyTree[Array]
    # Whether each step's results were all finite, if one sample can reject what another accepts.
    is_finite: Bool[Array, " slots"] | None


def _floats(tree: PyTree) -> PyTree:
    return eqx.filter(tree, eqx.is_inexact_array)


def _all_finite(tree: PyTree) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool).all()


@final
class AnySolver:
    """A `Stepper` that differentiates a solver's own `step`. Its carry is the solver's state.

    A step's record is its input and the roots that it found, so that no Newton iteration is made
    again, or with `keep="activations"` all that its transpose reads.
    """

    def __init__(self, batched: BatchedProblem, keep: Keep) -> None:
        self.batched, self._step = batched, self._split_step
        if keep == "stages":
            self._step = jax.checkpoint(self._split_step, policy=is_root, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
        t = batched.solve_times.t0
        self._first = t, t, batched.safe_y0, batched.safe_solver_state
        self._like = jax.eval_shape(self._split_step, batched.params, *self._first)[0]
        self._activations: Any = None
        self._records_rejections = batched.may_idle and batched.problem.adaptive

    def _split_step(self, params: PyTree, t0: Time, t1: Time, y: PyTree, state: PyTree) -> tuple:
        """Take a step, and return its differentiable results and its other results apart."""
        # If no sample can be idle this is a constant, and the compiler drops the masks.
        moves = t1 > t0 if self.batched.may_idle else jnp.ones(t0.shape, bool)
        y1, error, dense, state, result = self.batched.solver_step(params, moves, t0, t1, y, state)
        floats, others = eqx.partition(state, eqx.is_inexact_array)
        dense = dense if self.batched.outputs else None
        return (y1, dense, floats), (jax.lax.stop_gradient(error), others, result)

    def _linearise(self, point: tuple) -> tuple[PyTree, Callable]:
        """Return a step's results, and its pullback to the params, the state and the carry."""
        t0, t1, y, state = point
        floats, others = eqx.partition(state, eqx.is_inexact_array)

        def step(params: PyTree, y: PyTree, floats: PyTree) -> tuple:
            return self._step(params, t0, t1, y, eqx.combine(floats, others))

        moving, pull, fixed = jax.vjp(step, self.batched.params, y, floats, has_aux=True)
        return (moving, fixed), pull

    @property
    def _records(self) -> Activations:
        """Return the means to record and transpose a step, which are traced at first use.

        A solve whose gradient is not taken may have no derivative to trace.
        """
        self._activations = self._activations or Activations(self._linearise, self._first)
        return self._activations

    def first_carry(self) -> PyTree:
        return self.batched.solver_state

    def checkpoint(self, y: PyTree, carry: PyTree) -> PyTree:
        return y, carry

    def restored(self, t: Time, checkpoint: PyTree) -> tuple[PyTree, PyTree]:
        return checkpoint

    def last_carry_bar(self) -> PyTree:
        return zeros_like(_floats(self.batched.solver_state))

    def pull_first_carry(self, carry_bar: PyTree) -> Start:
        return Start(solver_state=carry_bar)

    def zero_slopes(self) -> list[PyTree]:
        return zeros_like(list(self._like[:2]))

    def window(self, slots: int) -> Window:
        interpolant = (self.batched.y0, self.zero_slopes()) if self.batched.outputs else None
        is_finite = jnp.array(True) if self._records_rejections else None
        return Window(*allocate(slots, (self._records.like, interpolant, is_finite)))

    def step(
        self, t0: Time, t1: Time, y: PyTree, carry: PyTree, window: Any, slot: Index
    ) -> tuple[Trial, Window | None]:
        point = t0, t1, y, carry
        if self.batched.may_idle:
            # Idle samples take a step of length zero at their start, as `idle` explains.
            # They keep their flags, as one that says "first step" changes the whole batch's step.
            point = eqx.combine(select(t1 > t0, *_floats((point, self._first))), point)
        if window is None:
            moving, fixed = self._split_step(self.batched.params, *point)
        else:
            (moving, fixed), residuals = self._records.record(point)
            interpolant = (point[2], list(moving[:2])) if self.batched.outputs else None
            is_finite = None
            if self._records_rejections:
                error = select(t1 > t0, fixed[0], zeros_like(fixed[0]))
                is_finite = _all_finite((moving[:2], error))
            window = put(window, slot, Window([*residuals], interpolant, is_finite))
        y1, dense, floats = moving
        error, others, result = fixed
        return Trial(y1, eqx.combine(floats, others), error, [y1, dense], result), window

    def has_nonfinite_record(self, window: Window, slot: Index) -> Bool[Array, ""] | None:
        if not self._records_rejections:
            return None
        record = [x[None] for x in at(window.residuals, slot)]
        return ~at(window.is_finite, slot) | self._records.has_nonfinite(record)

    def recorded(self, window: Window, slot: Index, t0: Time, t1: Time) -> Step:
        y0, slopes = at(window.interpolants, slot) or (None, [])
        return Step(t0, t1, y0, slopes)

    def transpose(
        self, window: Window, slot: Index, step: Step, seen: Step | None, bars: Cotangents
    ) -> tuple[Cotangents, None]:
        y1_bar, dense_bar = seen.slopes if seen else (None, None)
        given = add(bars.y, y1_bar), dense_bar, bars.carry
        moved = step.t1 > step.t0
        pull = self._records.pullback(at(window.residuals, slot))
        untouched = given[0], bars.carry
        if self.batched.may_idle:
            params_part, *before = pull(select(moved, given, zeros_like(given)))
            y_bar, carry_bar = select(moved, tuple(before), untouched)
        else:
            # A branch is compiled apart. Fused with the reads of the record, a stencil's
            # transpose is not vectorised on jax 0.10.
            params_part, y_bar, carry_bar = jax.lax.cond(
                moved, lambda: pull(given), lambda: (zeros_like(self.batched.params), *untouched)
            )
        params_bar = accumulate(bars.params, params_part)
        return Cotangents(add(y_bar, seen and seen.y0), carry_bar, params_bar), None
