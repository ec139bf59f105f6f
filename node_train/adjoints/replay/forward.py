"""The forward loop, which takes the steps that `diffeqsolve` would."""

import functools
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from ...backend.diffrax_internals import any_in_batch, snap_threshold
from ..idle import unless_idle
from ..interpolation import Step
from ..outputs import Saved
from ..trees import Time, allocate, at, put, select
from .batched import BatchedProblem
from .events import Check
from .memory import NEVER, Layout, Memory, Stack, Tape
from .rates import Pace, first_rates, next_rates
from .step_outputs import Reached
from .stepper import Index, Stepper, Trial


class Status(NamedTuple):
    """What the step size controller has decided so far, for each time grid."""

    t: Time
    next_t: Time
    controller_state: PyTree[Array]
    result: diffrax.RESULTS
    attempts: Int[Array, "*grids"]
    accepted: Int[Array, "*grids"]
    active: Bool[Array, "*grids"]
    # None without an event.
    check: Check | None
    # None unless times are differentiated.
    rates: Any


class Position(NamedTuple):
    """What the forward loop carries from step to step."""

    y: PyTree[Array]
    carry: PyTree[Array]
    status: Status
    saved: list[Saved]
    # The number of attempts that some sample accepted.
    batch_steps: Int[Array, ""]


def _judge(
    batched: BatchedProblem, now: Position, trial: Trial, snap: Time
) -> tuple[Array, Status]:
    """Return which samples accept the trial, and the next status, as `diffeqsolve` would."""
    before = now.status
    evidence = None
    if trial.error is not None:
        error = jax.tree.map(lambda e: jnp.where(jnp.isnan(e), jnp.inf, e), trial.error)
        evidence = now.y, trial.y, error

    def advance(pace: Pace) -> tuple[Pace, Array, diffrax.RESULTS]:
        t1 = pace.t1
        accepted, t, next_t, controller_state, result = batched.control(
            pace.t, pace.next_t, evidence, pace.controller_state
        )
        accepted = accepted & before.active
        if trial.result is not None:
            has_failed = accepted & (trial.result != diffrax.RESULTS.successful)
            result = select(has_failed, trial.result, result)
        t = jnp.minimum(t, t1)
        next_t = jnp.where(next_t > snap, jnp.where(accepted, t1, t + 0.5 * (t1 - t)), next_t)
        t, result = select(before.active, (t, result), (pace.t, before.result))
        return Pace(t, next_t, t1, controller_state), accepted, result

    pace = Pace(before.t, before.next_t, batched.solve_times.t1, before.controller_state)
    (t, next_t, t1, controller_state), accepted, result = advance(pace)
    rates = before.rates and next_rates(lambda pace: advance(pace)[0], pace, before.rates)
    check = before.check
    if batched.check and check:
        found = batched.check(t, select(accepted, trial.y, now.y), check.values)
        check = select(before.active, found, check)
        result = _with_event(result, check)
    active = before.active & (t < t1) & (result == diffrax.RESULTS.successful)
    active &= before.attempts + 1 < batched.problem.max_steps
    return accepted, Status(
        t=t,
        next_t=jnp.where(active, next_t, t),
        controller_state=controller_state,
        result=result,
        attempts=before.attempts + before.active.astype(jnp.int32),
        accepted=before.accepted + accepted.astype(jnp.int32),
        active=active,
        check=check,
        rates=rates,
    )


def _broadcast_result(result: diffrax.RESULTS, solve_times: Array) -> diffrax.RESULTS:
    return jax.tree.map(lambda code: jnp.full(solve_times.shape, code, jnp.int32), result)


def _with_event(result: diffrax.RESULTS, check: Check) -> diffrax.RESULTS:
    happened = check.happened
    return select(happened, _broadcast_result(diffrax.RESULTS.event_occurred, happened), result)


def _attempt(
    stepper: Stepper, now: Position, snap: Time, window: PyTree, slot: Index
) -> tuple[Position, Array, PyTree]:
    """Try one step, and return the new position, which samples accepted it, and the window."""
    batched, t0, t1 = stepper.batched, now.status.t, now.status.next_t
    trial, window = stepper.step(t0, t1, now.y, now.carry, window, slot)
    accepted, status = _judge(batched, now, trial, snap)
    if window and (has_nonfinite_record := stepper.has_nonfinite_record(window, slot)) is not None:
        # Only the rejections count then, and the other samples take their step again.
        waits = accepted & has_nonfinite_record & (now.status.active & ~accepted).any()
        accepted, status = accepted & ~waits, select(waits, now.status, status)
    step = Step(t0, t1, now.y, trial.slopes)
    reached = Reached(status.t, status.accepted)
    saved = [
        outputs.save(so_far, accepted, batched.params, step, reached)
        for outputs, so_far in zip(batched.outputs, now.saved, strict=False)
    ]
    choose = select if batched.problem.adaptive else unless_idle
    y, carry = choose(accepted, (trial.y, trial.carry), (now.y, now.carry))
    batch_steps = now.batch_steps + any_in_batch(accepted).astype(jnp.int32)
    return Position(y, carry, status, saved, batch_steps), accepted, window


def _is_going(now: Position, left: int) -> Bool[Array, ""]:
    """Return whether more than `left` samples have yet to finish."""
    return any_in_batch(now.status.active.sum() > left if left else now.status.active)


def _snap(stepper: Stepper) -> Time:
    return snap_threshold(stepper.batched.solve_times.t1)


def start(stepper: Stepper) -> Position:
    """Return the position before the first step."""
    batched, solve_times = stepper.batched, stepper.batched.solve_times
    count = jnp.zeros(solve_times.t0.shape, jnp.int32)
    active = solve_times.t0 < solve_times.t1
    result = _broadcast_result(diffrax.RESULTS.successful, count)
    if check := batched.first_check:
        result, active = _with_event(result, check), active & ~check.happened
    status = Status(
        t=solve_times.t0,
        next_t=jnp.where(active, solve_times.first_end, solve_times.t0),
        controller_state=solve_times.controller_state,
        result=result,
        attempts=count,
        accepted=count,
        active=active,
        check=check,
        rates=first_rates(solve_times, batched.varies.solve_times) if batched.moves_steps else None,
    )
    like = Step(solve_times.t0, solve_times.t0, batched.y0, stepper.zero_slopes())
    saved = [outputs.blank(batched.params, like) for outputs in batched.outputs]
    return Position(batched.y0, stepper.first_carry(), status, saved, jnp.int32(0))


def solve(stepper: Stepper, first: Position, left: int) -> Position:
    """Take steps without recording them, until at most `left` samples have yet to finish."""
    snap = _snap(stepper)
    return jax.lax.while_loop(
        lambda now: _is_going(now, left),
        lambda now: _attempt(stepper, now, snap, None, jnp.int32(0))[0],
        first,
    )


def _with_attempt(tape: Tape, before: Status, accepted: Bool[Array, "*grids"]) -> Tape:
    """Return the tape with an attempt written after its last entry.

    A sample that rejects the attempt keeps the end time that it had.
    """
    i, _, ends, starts, rates = tape
    previous_end = before.t if starts is None else at(ends, i)
    ends = put(ends, i + 1, jnp.where(accepted, before.next_t, previous_end))
    if starts is not None:
        starts = put(starts, i, before.t)
    if rates is not None:
        rates = put(rates, i + 1, select(accepted, before.rates.next_t, before.rates.t))
    return tape._replace(ends=ends, starts=starts, rates=rates)


def _restarted(tape: Tape, now: Position) -> Tape:
    """Return the tape with no entries, and `now` as its origin."""
    zero = jnp.int32(0)
    origin = now.status.t, now.status.rates and now.status.rates.t
    ends, rates = put((tape.ends, tape.rates), zero, origin)
    return Tape(zero, zero, ends, tape.starts, rates)


def _run_to(
    stepper: Stepper, size: int, left: int, snap: Time, stop: Index | int, carry: PyTree
) -> tuple[Position, Tape, PyTree]:
    """Take steps until the tape has `stop` entries, with records unless the window is None."""

    def attempt(carry: tuple[Position, Tape, PyTree]) -> tuple[Position, Tape, PyTree]:
        now, tape, window = carry
        i = tape.length
        after, accepted, window = _attempt(stepper, now, snap, window, i % size)
        tape = _with_attempt(tape, now.status, accepted)
        # A step that all reject is overwritten by the next, unless there is no next.
        useful = jnp.where(any_in_batch(accepted), i + 1, i)
        length = jnp.where(_is_going(after, left), useful, i + 1)
        return after, tape._replace(length=length, useful=useful), window

    return jax.lax.while_loop(
        lambda carry: _is_going(carry[0], left) & (carry[1].length < stop), attempt, carry
    )


def forward(
    stepper: Stepper, layout: Layout, capacity: int, first: Position, left: int
) -> tuple[Position, Memory]:
    """Take the steps that `solve` would, and also return what the backward pass needs.

    The tape has room for `capacity` steps. If its length passes that, its entries are not valid.
    """
    problem = stepper.batched.problem
    zero = jnp.int32(0)
    status = first.status
    ends, rates = allocate(capacity + 1, (status.t, status.rates and status.rates.t))
    starts = allocate(capacity, status.t) if problem.jumps else None
    tape = _restarted(Tape(zero, zero, ends, starts, rates), first)
    carry = (first, tape, stepper.window(layout.window))
    run_to = functools.partial(_run_to, stepper, layout.window, left, _snap(stepper))
    if layout.window >= problem.max_steps:
        end, tape, window = run_to(NEVER, carry)
        return end, Memory(tape, window, None)

    def leg(outer: tuple[PyTree, Stack]) -> tuple[PyTree, Stack]:
        carry, stack = outer
        position = carry[1].length
        stack = stack.push(position, stepper.checkpoint(carry[0].y, carry[0].carry))
        return run_to(stack.next_stop(position, layout.expected_steps, layout.window), carry), stack

    stack = Stack(
        zero, *allocate(layout.checkpoints, (zero, stepper.checkpoint(first.y, first.carry)))
    )
    (end, tape, window), stack = jax.lax.while_loop(
        lambda outer: _is_going(outer[0][0], left), leg, (carry, stack)
    )
    return end, Memory(tape, window, stack)


def retape(stepper: Stepper, memory: Memory, most: Index) -> tuple[Index, Memory]:
    """Solve again from the start, to recover step times that no longer fitted on the tape.

    The tape is filled and restarted at most `most` times, and the number of fillings is returned.
    The memory then has the last filling, a checkpoint at its first step, and no valid record.
    """
    tape, window, stack = memory
    assert stack is not None
    run_to = functools.partial(_run_to, stepper, 1, 0, _snap(stepper))
    zero = jnp.int32(0)

    def fill(carry: tuple[Index, Position, Tape, Stack]) -> tuple[Index, Position, Tape, Stack]:
        count, now, tape, stack = carry
        stack = stack._replace(depth=zero).push(zero, stepper.checkpoint(now.y, now.carry))
        now, tape, _ = run_to(tape.capacity, (now, _restarted(tape, now), None))
        return count + 1, now, tape, stack

    count, _, tape, stack = jax.lax.while_loop(
        lambda carry: _is_going(carry[1], 0) & (carry[0] < most),
        fill,
        (zero, start(stepper)._replace(saved=[]), tape, stack),
    )
    return count, Memory(tape, window, stack)
