"""The forward and backward loops of the replay adjoint.

A *tape* holds the times of every accepted step. A *window* holds records of the latest steps,
from which they can be transposed without recomputing the solve. Earlier steps are reached from a
stack of *checkpoints*, which Revolve places at multiples of the window's length.

A batch moves in lockstep: a tape entry is a step that some sample accepted, and the others are
entered with length zero.
"""

from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._private import any_in_batch, snap_threshold
from ..outputs import Cursor
from ..schedule import next_checkpoint
from ..trees import Time, accumulate, add, allocate, at, cast_like, put, select, widened
from .stepper import Cotangents, Index, Stepper, Trial

_NEVER = jnp.iinfo(jnp.int32).max


class Layout(NamedTuple):
    window: int
    checkpoints: int
    # The forward pass cannot know the step count, so it places checkpoints for this many.
    expected_steps: int


class Status(NamedTuple):
    """What the step size controller has decided so far, for each clock."""

    t: Time
    next_t: Time
    controller_state: PyTree[Array]
    result: diffrax.RESULTS
    attempts: Int[Array, "*clock"]
    accepted: Int[Array, "*clock"]
    active: Bool[Array, "*clock"]


class Position(NamedTuple):
    y: PyTree[Array]
    carry: PyTree[Array]
    status: Status
    saved: list[tuple[Cursor, PyTree]]


class Tape(NamedTuple):
    length: Index
    # Of those entries, all but a last one that nobody accepted.
    useful: Index
    # Entry i + 1 ends step i. Starts differ from the previous end only across a jump.
    ends: Float[Array, "steps+1 *clock"]
    starts: Float[Array, "steps *clock"] | None

    def step(self, i: Index) -> tuple[Time, Time]:
        return at(self.ends if self.starts is None else self.starts, i), at(self.ends, i + 1)


class Stack(NamedTuple):
    depth: Index
    positions: Int[Array, " checkpoints"]
    states: PyTree[Array]

    def push(self, position: Index, y: PyTree) -> "Stack":
        stored = put((self.positions, self.states), self.depth, (position, y))
        return Stack(self.depth + 1, *stored)

    def next_stop(self, position: Index, end: Index | int, window: int) -> Index:
        """Where the checkpoint after the top one belongs, on the way to reversing up to `end`."""
        blocks = -((position - end) // window)
        distance = next_checkpoint(blocks, len(self.positions) - self.depth + 1)
        # The last block goes straight into the window, so it needs no checkpoint.
        return jnp.where(distance < blocks - 1, position + distance * window, _NEVER)


class Memory(NamedTuple):
    tape: Tape
    window: PyTree[Array]
    stack: Stack | None


def _judge(stepper: Stepper, now: Position, trial: Trial, snap: Time) -> tuple[Array, Status]:
    """Who accepts the trial, and what comes next, as `diffeqsolve` would decide."""
    bound, before = stepper.bound, now.status
    t1, evidence = bound.clock.t1, None
    if trial.error is not None:
        error = jax.tree.map(lambda e: jnp.where(jnp.isnan(e), jnp.inf, e), trial.error)
        evidence = now.y, trial.y, error
    accepted, t, next_t, controller_state, result = bound.control(
        before.t, before.next_t, evidence, before.controller_state
    )
    accepted = accepted & before.active
    t = jnp.minimum(t, t1)
    next_t = jnp.where(next_t > snap, jnp.where(accepted, t1, t + 0.5 * (t1 - t)), next_t)
    t, result = select(before.active, (t, result), (before.t, before.result))
    active = before.active & (t < t1) & (result == diffrax.RESULTS.successful)
    active &= before.attempts + 1 < bound.problem.max_steps
    return accepted, Status(
        t=t,
        next_t=jnp.where(active, next_t, t),
        controller_state=controller_state,
        result=result,
        attempts=before.attempts + before.active.astype(jnp.int32),
        accepted=before.accepted + accepted.astype(jnp.int32),
        active=active,
    )


def _attempt(
    stepper: Stepper, now: Position, snap: Time, window: PyTree, slot: Index
) -> tuple[Position, Array, PyTree]:
    """Try one step. Also returns who took it, and the window."""
    bound, t0, t1 = stepper.bound, now.status.t, now.status.next_t
    trial, window = stepper.step(t0, t1, now.y, now.carry, window, slot)
    accepted, status = _judge(stepper, now, trial, snap)
    if window and (is_spoilt := stepper.is_spoilt(window, slot)) is not None:
        # Only the rejections count then, and the other samples take their step again.
        waits = accepted & is_spoilt & (now.status.active & ~accepted).any()
        accepted, status = accepted & ~waits, select(waits, now.status, status)
    saved = [
        outputs.save(so_far, accepted, bound.params, (t0, t1, now.y, trial.slopes))
        for outputs, so_far in zip(bound.outputs, now.saved, strict=True)
    ]
    y, carry = select(accepted, (trial.y, trial.carry), (now.y, now.carry))
    return Position(y, carry, status, saved), accepted, window


def _is_going(now: Position) -> Bool[Array, ""]:
    return any_in_batch(now.status.active)


def start(stepper: Stepper) -> Position:
    bound, clock = stepper.bound, stepper.bound.clock
    count, active = jnp.zeros(clock.t0.shape, jnp.int32), clock.t0 < clock.t1
    status = Status(
        t=clock.t0,
        next_t=jnp.where(active, clock.first_end, clock.t0),
        controller_state=clock.controller_state,
        result=jax.tree.map(
            lambda code: jnp.full(count.shape, code, jnp.int32), diffrax.RESULTS.successful
        ),
        attempts=count,
        accepted=count,
        active=active,
    )
    saved = [outputs.blank(bound.params, clock.t0, bound.y0) for outputs in bound.outputs]
    return Position(bound.y0, stepper.first_carry(clock.t0, bound.y0), status, saved)


def solve(stepper: Stepper) -> Position:
    """The solve alone, storing nothing."""
    snap = snap_threshold(stepper.bound.clock.t1)
    return jax.lax.while_loop(
        _is_going, lambda now: _attempt(stepper, now, snap, None, jnp.int32(0))[0], start(stepper)
    )


def forward(stepper: Stepper, layout: Layout) -> tuple[Position, Memory]:
    """The solve, leaving behind what `backward` needs."""
    problem, clock = stepper.bound.problem, stepper.bound.clock
    first, snap = start(stepper), snap_threshold(clock.t1)

    def attempt(carry: tuple[Position, Tape, PyTree]) -> tuple[Position, Tape, PyTree]:
        now, (i, _, ends, starts), window = carry
        after, accepted, window = _attempt(stepper, now, snap, window, i % layout.window)
        ends = put(ends, i + 1, jnp.where(accepted, now.status.next_t, now.status.t))
        starts = None if starts is None else put(starts, i, now.status.t)
        # A step that all reject is overwritten by the next, unless there is no next.
        useful = jnp.where(any_in_batch(accepted), i + 1, i)
        length = jnp.where(_is_going(after), useful, i + 1)
        return after, Tape(length, useful, ends, starts), window

    def run_to(stop: Index | int, carry: tuple[Position, Tape, PyTree]) -> PyTree:
        return jax.lax.while_loop(
            lambda carry: _is_going(carry[0]) & (carry[1].length < stop), attempt, carry
        )

    zero = jnp.int32(0)
    tape = Tape(
        length=zero,
        useful=zero,
        ends=put(allocate(problem.max_steps + 1, clock.t0), zero, clock.t0),
        starts=allocate(problem.max_steps, clock.t0) if problem.jumps else None,
    )
    carry = (first, tape, stepper.window(layout.window))
    if layout.window >= problem.max_steps:
        end, tape, window = run_to(_NEVER, carry)
        return end, Memory(tape, window, None)

    def leg(outer: tuple[PyTree, Stack]) -> tuple[PyTree, Stack]:
        carry, stack = outer
        position = carry[1].length
        stack = stack.push(position, carry[0].y)
        return run_to(stack.next_stop(position, layout.expected_steps, layout.window), carry), stack

    stack = Stack(zero, *allocate(layout.checkpoints, (zero, first.y)))
    (end, tape, window), stack = jax.lax.while_loop(
        lambda outer: _is_going(outer[0][0]), leg, (carry, stack)
    )
    return end, Memory(tape, window, stack)


def _refill(stepper: Stepper, memory: Memory, size: int, end: Index, needed: Array) -> Memory:
    """Recompute from the last checkpoint before `end`, so that the window ends there."""
    tape, window, stack = memory
    assert stack is not None
    behind = (jnp.arange(len(stack.positions), dtype=jnp.int32) < stack.depth) & (
        stack.positions < end
    )
    top = jnp.sum(behind, dtype=jnp.int32) - 1
    position, y = at((stack.positions, stack.states), top)

    def step(i: Index, reached: PyTree) -> PyTree:
        y, carry, window = reached
        t0, t1 = tape.step(i)
        trial, window = stepper.step(t0, t1, y, carry, window, i % size)
        if stepper.bound.may_idle:
            return *select(t1 > t0, (trial.y, trial.carry), (y, carry)), window
        return trial.y, trial.carry, window

    def leg(outer: tuple[Index, PyTree, Stack]) -> tuple[Index, PyTree, Stack]:
        position, carry, stack = outer
        stack = stack.push(position, carry[0])
        stop = jnp.minimum(stack.next_stop(position, end, size), end)
        return stop, jax.lax.fori_loop(position, stop, step, carry), stack

    carry = (y, stepper.first_carry(tape.step(position)[0], y), window)
    # The first leg pushes the top checkpoint again, so it comes off the stack if there is a leg.
    _, (_, _, window), stack = jax.lax.while_loop(
        lambda outer: needed & (outer[0] < end),
        leg,
        (position, carry, stack._replace(depth=jnp.where(needed, top, top + 1))),
    )
    return Memory(tape, window, stack)


def backward(
    stepper: Stepper,
    layout: Layout,
    memory: Memory,
    cursors: list[Cursor],
    y_bar: PyTree,
    output_bars: list[PyTree],
) -> tuple[PyTree, PyTree]:
    """The cotangents of y0 and the parameters, from those of the last state and the outputs."""
    tape, size = memory.tape, layout.window
    steps = tape.length

    def reverse(start: Index, end: Index, window: PyTree, bars: PyTree) -> PyTree:
        end = jnp.minimum(end, tape.useful)

        def step(done: Index, bars: PyTree) -> PyTree:
            i = end - 1 - done
            previous_end = jnp.where(i > 0, at(tape.ends, i), -jnp.inf)
            times = (previous_end, *tape.step(i))
            return stepper.transpose(window, i % size, times, output_bars, bars)

        return jax.lax.fori_loop(jnp.int32(0), end - start, step, bars)

    bound = stepper.bound
    first_carry = jax.eval_shape(stepper.first_carry, bound.clock.t0, bound.y0)
    carry_bar, params_bar = jax.tree.map(jnp.zeros_like, (first_carry, widened(bound.params)))
    bars = Cotangents(y_bar, carry_bar, params_bar, cursors)
    if memory.stack is None:
        bars = reverse(jnp.int32(0), steps, memory.window, bars)
    else:
        # Far past the expected count, the forward pass's checkpoints would leave a long stretch
        # with none to spare. Placing them afresh costs one more solve at most.
        excess = jnp.maximum(steps - layout.expected_steps, 0).astype(jnp.float32)
        depth = jnp.where(excess**2 > 2 * size * steps.astype(jnp.float32), 1, memory.stack.depth)
        memory = memory._replace(stack=memory.stack._replace(depth=depth))

        def block(carry: tuple[Index, Index, Memory, PyTree]) -> PyTree:
            start, end, memory, bars = carry
            memory = _refill(stepper, memory, size, end, needed=end < steps)
            bars = reverse(start, end, memory.window, bars)
            return jnp.maximum(start - 1, 0) // size * size, start, memory, bars

        first = (jnp.maximum(steps - size, 0), steps, memory, bars)
        *_, bars = jax.lax.while_loop(lambda carry: carry[1] > 0, block, first)

    y_bar, carry_bar, params_bar, _ = bars
    if carry_bar is not None:
        parts = stepper.pull_first_carry(carry_bar)
        # With no step, the field was never used, and may have no derivative at y0.
        params_part, y_part = jax.tree.map(lambda x: jnp.where(tape.useful > 0, x, 0), parts)
        y_bar, params_bar = add(y_bar, y_part), accumulate(params_bar, params_part)
    return y_bar, cast_like(params_bar, bound.params)
