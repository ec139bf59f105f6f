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

from ._private import any_in_batch, snap_threshold
from .outputs import Cursor
from .runge_kutta import Time
from .schedule import next_checkpoint
from .stepper import Stepper
from .trees import accumulate, add, allocate, at, cast_like, combine, put, scale, select, widened

Index = Int[Array, ""]
_NEVER = jnp.iinfo(jnp.int32).max


class Layout(NamedTuple):
    window: int
    checkpoints: int
    # The forward pass cannot know the step count, so it places checkpoints for this many.
    expected_steps: int


class Progress(NamedTuple):
    y: PyTree[Array]
    f: PyTree[Array]
    t: Time
    next_t: Time
    controller_state: PyTree[Array]
    result: diffrax.RESULTS
    attempts: Int[Array, "*clock"]
    accepted: Int[Array, "*clock"]
    active: Bool[Array, "*clock"]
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


def _attempt(
    stepper: Stepper, now: Progress, snap: Time, window: PyTree, slot: Index
) -> tuple[Progress, Array, PyTree]:
    """Try one step as `diffeqsolve` would. Also returns who accepted it, and the window."""
    problem, t1 = stepper.problem, stepper.clock.t1
    y, slopes, window = stepper.step(now.t, now.next_t, now.y, now.f, window, slot)
    evidence = None
    if problem.scheme.error is not None:
        error = scale(now.next_t - now.t, combine(problem.scheme.error, slopes))
        evidence = now.y, y, jax.tree.map(lambda e: jnp.where(jnp.isnan(e), jnp.inf, e), error)
    accepted, t, next_t, controller_state, result = stepper.control(
        now.t, now.next_t, evidence, now.controller_state
    )
    accepted = accepted & now.active
    # Activations cannot be mended afterwards. If a rejected trial left NaN among them, only the
    # rejections count, and the other samples take their step again.
    waits = accepted & stepper.spoils(window, slot, now.active & ~accepted) if window else False
    accepted = accepted & ~jnp.asarray(waits)
    t = jnp.minimum(t, t1)
    next_t = jnp.where(next_t > snap, jnp.where(accepted, t1, t + 0.5 * (t1 - t)), next_t)
    t, result = select(now.active, (t, result), (now.t, now.result))
    active = now.active & (t < t1) & (result == diffrax.RESULTS.successful)
    active &= now.attempts + 1 < problem.max_steps
    step = (now.t, now.next_t, now.y, slopes)
    y, f = select(accepted, (y, slopes[-1] if problem.scheme.fsal else None), (now.y, now.f))
    after = Progress(
        y=y,
        f=f,
        t=t,
        next_t=jnp.where(active, next_t, t),
        controller_state=controller_state,
        result=result,
        attempts=now.attempts + now.active.astype(jnp.int32),
        accepted=now.accepted + accepted.astype(jnp.int32),
        active=active,
        saved=[
            outputs.save(saved, accepted, stepper.params, step)
            for outputs, saved in zip(stepper.outputs, now.saved, strict=True)
        ],
    )
    if waits is not False:
        unmoved = {"y": None, "f": None, "saved": []}
        kept = select(waits, now._replace(**unmoved), after._replace(**unmoved))
        after = kept._replace(y=after.y, f=after.f, saved=after.saved)
    return after, accepted, window


def start(stepper: Stepper) -> Progress:
    clock, y0 = stepper.clock, stepper.y0
    count = jnp.zeros(clock.t0.shape, jnp.int32)
    return Progress(
        y=y0,
        f=stepper.first_slope(clock.t0, y0),
        t=clock.t0,
        next_t=jnp.where(clock.t0 < clock.t1, clock.first_end, clock.t0),
        controller_state=clock.controller_state,
        result=jax.tree.map(
            lambda code: jnp.full(count.shape, code, jnp.int32), diffrax.RESULTS.successful
        ),
        attempts=count,
        accepted=count,
        active=clock.t0 < clock.t1,
        saved=[outputs.blank(stepper.params, clock.t0, y0) for outputs in stepper.outputs],
    )


def solve(stepper: Stepper) -> Progress:
    """The solve alone, storing nothing."""
    snap = snap_threshold(stepper.clock.t1)
    return jax.lax.while_loop(
        lambda now: any_in_batch(now.active),
        lambda now: _attempt(stepper, now, snap, None, jnp.int32(0))[0],
        start(stepper),
    )


def forward(stepper: Stepper, layout: Layout) -> tuple[Progress, Memory]:
    """The solve, leaving behind what `backward` needs."""
    first, snap = start(stepper), snap_threshold(stepper.clock.t1)
    max_steps = stepper.problem.max_steps

    def attempt(carry: tuple[Progress, Tape, PyTree]) -> tuple[Progress, Tape, PyTree]:
        now, (i, _, ends, starts), window = carry
        after, accepted, window = _attempt(stepper, now, snap, window, i % layout.window)
        ends = put(ends, i + 1, jnp.where(accepted, now.next_t, now.t))
        starts = None if starts is None else put(starts, i, now.t)
        # A step that all reject is overwritten by the next, unless there is no next.
        useful = jnp.where(any_in_batch(accepted), i + 1, i)
        length = jnp.where(any_in_batch(after.active), useful, i + 1)
        return after, Tape(length, useful, ends, starts), window

    def run_to(stop: Index | int, carry: tuple[Progress, Tape, PyTree]) -> PyTree:
        return jax.lax.while_loop(
            lambda carry: any_in_batch(carry[0].active) & (carry[1].length < stop), attempt, carry
        )

    zero = jnp.int32(0)
    tape = Tape(
        zero,
        zero,
        put(allocate(max_steps + 1, first.t), zero, first.t),
        allocate(max_steps, first.t) if stepper.problem.jumps else None,
    )
    carry = (first, tape, stepper.window(layout.window))
    if layout.window >= max_steps:
        end, tape, window = run_to(_NEVER, carry)
        return end, Memory(tape, window, None)

    def leg(outer: tuple[PyTree, Stack]) -> tuple[PyTree, Stack]:
        carry, stack = outer
        position = carry[1].length
        stack = stack.push(position, carry[0].y)
        return run_to(stack.next_stop(position, layout.expected_steps, layout.window), carry), stack

    stack = Stack(zero, *allocate(layout.checkpoints, (zero, first.y)))
    (end, tape, window), stack = jax.lax.while_loop(
        lambda outer: any_in_batch(outer[0][0].active), leg, (carry, stack)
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

    def step(i: Index, carry: PyTree) -> PyTree:
        y, f, window = carry
        t0, t1 = tape.step(i)
        y1, slopes, window = stepper.step(t0, t1, y, f, window, i % size)
        after = (y1, slopes[-1] if stepper.scheme.fsal else None)
        return *(select(t1 > t0, after, (y, f)) if stepper.may_idle else after), window

    def leg(outer: tuple[Index, PyTree, Stack]) -> tuple[Index, PyTree, Stack]:
        position, carry, stack = outer
        stack = stack.push(position, carry[0])
        stop = jnp.minimum(stack.next_stop(position, end, size), end)
        return stop, jax.lax.fori_loop(position, stop, step, carry), stack

    carry = (y, stepper.first_slope(tape.step(position)[0], y), window)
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

    f_bar = y_bar if stepper.scheme.fsal else None
    bars = (y_bar, *jax.tree.map(jnp.zeros_like, (f_bar, widened(stepper.params))), cursors)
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

    y_bar, f_bar, params_bar, _ = bars
    if f_bar is not None:
        parts = stepper.pull(stepper.clock.t0, stepper.y0, f_bar)
        # With no step, the field was never used, and may have no derivative at y0.
        params_part, y_part = jax.tree.map(lambda x: jnp.where(tape.useful > 0, x, 0), parts)
        y_bar, params_bar = add(y_bar, y_part), accumulate(params_bar, params_part)
    return y_bar, cast_like(params_bar, stepper.params)
