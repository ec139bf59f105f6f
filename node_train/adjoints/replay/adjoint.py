"""An adjoint that transposes accepted solver steps from records of them."""

import functools
import math
from dataclasses import replace
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from ...backend.diffrax_internals import saves_state
from ..batch import Vmaps, call_with_batch
from ..call import Call, UnsupportedError
from ..trees import cotangents, size_bytes
from .any_solver import AnySolver
from .backward import ForwardEnd, Results, at_end, at_start
from .batched import BatchedProblem, Varies
from .finish import Counts, finish
from .forward import Position, start
from .memory import Layout, tape_steps
from .phases import Phases
from .problem import Inputs, Problem, extract, has_jumps, looped_subs, scheme_of
from .runge_kutta import RungeKutta
from .stepper import Keep, Stepper
from .transposed_weights import with_transposed_weights

# Stages are unrolled if the state, and one step's activations, are this small.
_UNROLL_STATE_BYTES = 16 * 2**10
_UNROLL_ACTIVATION_BYTES = 2**20
_ONE_SAMPLE = Vmaps((), ())
# A phase gets up to so many checkpoints, so that it recomputes little if it outlasts its window.
_PHASE_CHECKPOINTS = 8
# The key in a solution's `stats` for the number of steps that some sample of its batch accepted.
BATCH_STEPS = "num_batch_steps"


class ReplayAdjoint(diffrax.AbstractAdjoint):
    """Computes the same discrete gradient as `RecursiveCheckpointAdjoint`, with less recomputed.

    It keeps records of the latest solver steps, from which they are transposed directly, and
    reaches earlier steps from checkpoints. Any number of steps up to `max_steps` works.

    Attributes:
        keep: What a step's record holds. "stages" keeps the input of each stage, and evaluates the
            vector field again in the backward pass. "activations" keeps the field's residuals,
            which takes more memory and saves that evaluation.
        window: The number of steps whose records are kept at one time.
        checkpoints: The number of states kept, from which earlier steps are recomputed.
        expected_steps: The likely number of steps. It only guides where the first checkpoints go,
            and the length of the tape that holds the steps' times.
        phases: For a batch whose samples take very different numbers of steps, the phases in which
            to drop those that have finished. Each is a pair of a divisor of the batch size, rising
            from 1, and a window. A phase lasts until the unfinished samples fit into the next.
        deferred: If it is not zero, the products for the weights' gradient are taken out of the
            loop, and made for so many steps at once. Large matrices also get a transposed copy.
            That is faster where the weights outweigh a batch's activations. It needs
            `keep="activations"`, and acts on explicit Runge-Kutta methods.
    """

    keep: Keep
    window: int
    checkpoints: int
    expected_steps: int
    phases: tuple[tuple[int, int], ...] = ()
    deferred: int = 0

    def __check_init__(self) -> None:
        if self.keep not in ("stages", "activations") or min(self.window, self.checkpoints) < 1:
            raise ValueError(
                'keep must be "stages" or "activations", and window and checkpoints at least 1.'
            )
        if self.deferred < 0 or (self.deferred and self.keep != "activations"):
            raise ValueError('deferred must be a number of steps, and needs keep="activations".')
        shares = [share for share, window in self.phases if window >= 1]
        if self.phases and (
            shares[:1] != [1] or sorted(set(shares)) != [x for x, _ in self.phases]
        ):
            raise ValueError(
                "phases must be pairs of a divisor, rising from 1, and a window from 1."
            )

    def tape_steps(self, max_steps: int) -> int:
        """Return the steps for which the tape has room, unless the solve saves all of its steps."""
        longest = max(self.expected_steps, self.window, *(window for _, window in self.phases))
        return tape_steps(max_steps, longest)

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        problem, inputs = extract(call)
        window = min(self.window, problem.max_steps)
        layout = Layout(window, self.checkpoints, self.expected_steps, self.deferred)
        narrowing = [
            (share, phase_layout(window, layout, problem.max_steps))
            for share, window in self.phases
        ]
        like = jax.eval_shape(lambda: _ending(start(_stepper(problem, _ONE_SAMPLE, inputs))))
        capacity = problem.max_steps if call.saves_steps else self.tape_steps(problem.max_steps)
        run = functools.partial(_run, problem, self.keep, layout, narrowing, capacity)
        ending = call_with_batch(run, inputs, like)
        stats = {BATCH_STEPS: ending[1].batch_steps}
        return finish(self, call, problem.scheme, inputs.solve_times, *ending), stats


def phase_layout(window: int, whole: Layout, max_steps: int) -> Layout:
    """Return the layout of a phase with this window, given that of the whole solve.

    It has checkpoints because a phase lasts as long as the whole solve if a later batch is even.
    """
    count = min(math.ceil(whole.expected_steps / window), _PHASE_CHECKPOINTS)
    count = max(count, whole.checkpoints)
    return Layout(min(window, max_steps), count, (count + 1) * window, whole.deferred)


def record_and_weight_bytes(call: Call, keep: Keep) -> tuple[int, int]:
    """Return the bytes of one sample's record of one step, and of the floats that a step reads."""
    problem, inputs = extract(call)
    weights = eqx.filter(inputs.params, eqx.is_inexact_array)
    return _record_bytes(problem, _ONE_SAMPLE, inputs, keep), size_bytes(weights)


def tape_bytes(call: Call) -> int:
    """Return the bytes of one sample's tape, if it has room for `max_steps`."""
    return (call.max_steps or 0) * (1 + has_jumps(call)) * call.t0.dtype.itemsize


def timed_bytes(call: Call) -> tuple[int, int]:
    """Return the bytes that a gradient in times adds to one sample's record and to its tape."""
    has_slopes = not all(map(saves_state, looped_subs(call)))
    scheme = scheme_of(call)
    states = 1 + len(scheme.b) if scheme and not has_slopes else 0
    # The directions are t0, t1 and the first step's end. `ConstantStepSize` keeps copies of the
    # first two.
    directions = 5 if type(call.stepsize_controller) is diffrax.ConstantStepSize else 3
    return states * size_bytes(call.y0), (call.max_steps or 0) * directions * call.t0.dtype.itemsize


def evaluations(call: Call) -> tuple[int, int] | None:
    """Return the calls of the field in each step and before the first, if they are known."""
    scheme = scheme_of(call)
    return scheme and (len(scheme.evaluated), int(scheme.fsal))


def _stepper(
    problem: Problem,
    vmaps: Vmaps,
    inputs: Inputs,
    keep: Keep = "stages",
    varies: Varies | None = None,
    transposes_weights: bool = False,
) -> Stepper:
    """Return the stepper for a batch: `RungeKutta` if the problem has a scheme, or `AnySolver`."""
    varies = varies or Varies([False] * len(inputs.params))
    batched = BatchedProblem(problem, vmaps, inputs, varies)
    if transposes_weights and problem.scheme:
        batched.field = with_transposed_weights(
            batched.field, batched.params, *batched.first_point()
        )
    return RungeKutta(batched, problem.scheme, keep) if problem.scheme else AnySolver(batched, keep)


def _record_bytes(problem: Problem, vmaps: Vmaps, inputs: Inputs, keep: Keep) -> int:
    floats = Varies([eqx.is_inexact_array(x) for x in inputs.params])
    try:
        window = jax.eval_shape(lambda: _stepper(problem, vmaps, inputs, keep, floats).window(1))
    except (NotImplementedError, RuntimeError, ValueError) as error:
        # The field has been traced already, so this comes from differentiating it.
        raise UnsupportedError("a field that has no derivative in one of its arrays") from error
    return size_bytes(window)


def _ending(end: Position) -> tuple[Results, Counts]:
    return Results.of(end), Counts.of(end)


def _varies(vmaps: Vmaps, inputs: Inputs, perturbed: Any) -> Varies:
    """Return which inputs are differentiated, or raise `UnsupportedError` if one cannot be.

    `perturbed` is a tree of flags like `inputs`, as `eqx.filter_custom_vjp` gives it.
    """
    state = jax.eval_shape(lambda: vmaps.fill(inputs, lambda x: x.solve_times.controller_state))
    leaves = zip(
        *map(jax.tree.leaves, (state, perturbed.solve_times.controller_state)), strict=True
    )
    # Each differentiated number costs a tape, so a whole list of times is too many.
    moves_a_list = any(moves and x.shape != vmaps.shape for x, moves in leaves)
    if moves_a_list or any(perturbed.controller_params):
        raise UnsupportedError("a gradient with respect to the step size controller's settings")
    is_timed = any(jax.tree.leaves(perturbed.solve_times))
    return Varies(perturbed.params, perturbed.solve_times if is_timed else None)


def _run(
    problem: Problem,
    keep: Keep,
    layout: Layout,
    narrowing: list[tuple[int, Layout]],
    capacity: int,
    vmaps: Vmaps,
    inputs: Inputs,
) -> Any:
    """Solve the whole batch under a `custom_vjp`, and return its `Results` and `Counts`."""
    if problem.has_shared_custom_vjp and vmaps.shape and any(vmaps.varies.params):
        raise UnsupportedError(
            "a custom_vjp that acts on the weights alone, inside a batched solve"
        )
    state_bytes = size_bytes(jax.eval_shape(lambda: vmaps.fill(inputs, lambda x: x.y0)))
    if (
        problem.scheme
        # XLA would fuse a stage into the next, and compute it again for each neighbour.
        and not problem.has_stencil
        and state_bytes <= _UNROLL_STATE_BYTES
        and _record_bytes(problem, vmaps, inputs, "activations") <= _UNROLL_ACTIVATION_BYTES
    ):
        problem = replace(problem, scheme=replace(problem.scheme, unroll=True))

    def phases(inputs: Inputs, perturbed: Any = None) -> Phases:
        options = {"keep": keep, "varies": _varies(vmaps, inputs, perturbed)} if perturbed else {}
        stepper_for = functools.partial(
            _stepper, problem, transposes_weights=bool(layout.deferred), **options
        )
        return Phases.of(stepper_for, vmaps, inputs, layout, narrowing, capacity)

    @eqx.filter_custom_vjp
    def run(inputs: Inputs) -> tuple:
        return _ending(phases(inputs).solve(stores=False)[0])

    @run.def_fwd
    def _(perturbed: Any, inputs: Inputs) -> tuple:
        end, stored = phases(inputs, perturbed).solve(stores=True)
        return _ending(end), (stored, ForwardEnd.of(end), end.batch_steps > 0)

    @run.def_bwd
    def _(kept: tuple, bars: tuple, perturbed: Any, inputs: Inputs) -> Inputs:
        stored, forward_end, has_moved = kept
        all_phases = phases(inputs, perturbed)
        stepper = all_phases.stepper
        given = cotangents(jax.eval_shape(lambda: Results.of(start(stepper))), bars[0])
        reached = all_phases.reverse(
            stored, forward_end, given, at_end(stepper, forward_end, given)
        )
        y0_bar, params_bar, solve_times_bar, state_bar = at_start(
            stepper, stored.memory.tape, has_moved, reached
        )
        found = jax.tree.map(lambda _: None, inputs)._replace(
            y0=vmaps.collect(inputs, lambda x: x.y0, y0_bar),
            params=params_bar,
            solver_state=vmaps.collect(inputs, lambda x: x.solver_state, state_bar),
        )
        if solve_times_bar is None:
            return found
        if stepper.batched.own_time:
            solve_times_bar = vmaps.collect(inputs, lambda x: x.solve_times, solve_times_bar)
        return found._replace(solve_times=solve_times_bar)

    results, counts = run(inputs)

    def for_each_sample(x: jax.Array) -> jax.Array:
        """Broadcast `x` over the batch axes, which a time grid that is shared lacks."""
        return jnp.broadcast_to(x, vmaps.shape + x.shape[results.t.ndim :])

    t, times, counts = jax.tree.map(for_each_sample, (results.t, results.times, counts))
    return results._replace(t=t, times=times), counts
