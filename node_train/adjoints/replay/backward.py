"""The backward loop, which transposes the steps on the tape from last to first."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ..idle import unless_idle
from ..interpolation import Step
from ..outputs import Place, Saved
from ..trees import Time, accumulate, add, at, cast_like, widened, zeros_like
from .forward import Position, retape
from .memory import NEVER, Layout, Memory, Stack, Tape
from .rates import Rate, pull_time, solve_times_bar
from .runge_kutta import RungeKutta
from .stepper import Cotangents, Factors, Index, Stepper


class Results(NamedTuple):
    """The differentiable results of a solve, or their cotangents."""

    t: Time
    y: PyTree[Array]
    # These two have an entry for each set of outputs.
    times: list[Any]
    values: list[PyTree[Array]]

    @classmethod
    def of(cls, end: Position) -> "Results":
        times, values = [each.times for each in end.saved], [each.values for each in end.saved]
        return cls(end.status.t, end.y, times, values)


class ForwardEnd(NamedTuple):
    """What the backward pass needs of a solve's end."""

    # The cursors and times of the outputs, without their values.
    saved: list[Saved]
    # The derivative of the last time, if times are differentiated.
    rate: Rate | None

    @classmethod
    def of(cls, end: Position) -> "ForwardEnd":
        rates = end.status.rates
        return cls([each._replace(values=None) for each in end.saved], rates and rates.t)


def _refill(stepper: Stepper, memory: Memory, size: int, end: Index, needed: Array) -> Memory:
    """Recompute from the last checkpoint before `end`, so that the window ends there."""
    tape, window, stack = memory
    assert stack is not None
    behind = (jnp.arange(len(stack.positions), dtype=jnp.int32) < stack.depth) & (
        stack.positions < end
    )
    top = jnp.sum(behind, dtype=jnp.int32) - 1
    position, checkpoint = at((stack.positions, stack.states), top)

    def step(i: Index, reached: PyTree) -> PyTree:
        y, carry, window = reached
        t0, t1 = tape.step(i)
        trial, window = stepper.step(t0, t1, y, carry, window, i % size)
        return *unless_idle(t1 > t0, (trial.y, trial.carry), (y, carry)), window

    def leg(outer: tuple[Index, PyTree, Stack]) -> tuple[Index, PyTree, Stack]:
        position, carry, stack = outer
        stack = stack.push(position, stepper.checkpoint(*carry[:2]))
        stop = jnp.minimum(stack.next_stop(position, end, size), end)
        return stop, jax.lax.fori_loop(position, stop, step, carry), stack

    carry = (*stepper.restored(tape.step(position)[0], checkpoint), window)
    # The first leg pushes the top checkpoint again, so it comes off the stack if there is a leg.
    _, (_, _, window), stack = jax.lax.while_loop(
        lambda outer: needed & (outer[0] < end),
        leg,
        (position, carry, stack._replace(depth=jnp.where(needed, top, top + 1))),
    )
    return Memory(tape, window, stack)


class BackwardCarry(NamedTuple):
    """What the backward pass carries from step to step."""

    bars: Cotangents
    places: list[Place]
    solve_times_bar: Rate | None


def _outputs(stepper: Stepper, forward_end: ForwardEnd) -> list[Any]:
    """Return each set of outputs, with the times at which the forward pass saved it."""
    return [
        each if saved.times is None else dataclasses.replace(each, times=saved.times)
        for each, saved in zip(stepper.batched.outputs, forward_end.saved, strict=True)
    ]


def at_end(stepper: Stepper, forward_end: ForwardEnd, given: Results) -> BackwardCarry:
    """Return the carry with which the backward pass begins, from the cotangents `given`."""

    def place(each: Any, saved: Saved, times_bar: Any) -> Place:
        if not stepper.batched.is_timed:
            return Place(saved.cursor)
        return Place(saved.cursor, zeros_like(each.times) if times_bar is None else times_bar)

    return BackwardCarry(
        Cotangents(given.y, stepper.last_carry_bar(), zeros_like(widened(stepper.batched.params))),
        list(map(place, _outputs(stepper, forward_end), forward_end.saved, given.times)),
        None if forward_end.rate is None else pull_time(forward_end.rate, given.t),
    )


def reverse(
    stepper: Stepper,
    layout: Layout,
    memory: Memory,
    forward_end: ForwardEnd,
    given: Results,
    reached: BackwardCarry,
    is_outgrown: Bool[Array, ""] | None = None,
) -> BackwardCarry:
    """Go back over the steps in `memory`, or over the whole solve if that outgrew its tape.

    In that case every tape comes from one compiled loop, so they agree on where each step ends.
    """
    over_tape = functools.partial(_over_tape, stepper, layout, forward_end, given)
    if is_outgrown is None:
        return over_tape(memory, reached, lacks_records=False)[1]

    def last_tape(carry: tuple) -> tuple:
        _, most, memory, reached = carry
        count, memory = retape(stepper, memory, most)
        return count > 1, count - 1, *over_tape(memory, reached, lacks_records=is_outgrown)

    first = (jnp.array(True), jnp.where(is_outgrown, NEVER, jnp.int32(0)), memory, reached)
    return jax.lax.while_loop(lambda carry: carry[0], last_tape, first)[-1]


@dataclasses.dataclass(frozen=True, eq=False)
class _Groups:
    """Transposes a window's steps `length` at a time, and then makes their deferred products."""

    stepper: RungeKutta
    tape: Tape
    window: Any
    slots: int
    length: int

    def reverse(
        self, over_steps: Callable, start: Index, stop: Index, reached: BackwardCarry
    ) -> BackwardCarry:
        """Return `over_steps(start, stop, window, reached)`, with its products deferred."""
        count = (stop - start + self.length - 1) // self.length

        def group(done: Index, carry: tuple[BackwardCarry, list[Array]]) -> tuple:
            reached, rows = carry
            # Only the first group can be short, and the rows that it leaves are still blank.
            first = start + (count - 1 - done) * self.length
            last = jnp.minimum(first + self.length, stop)
            bars = reached.bars._replace(factors=Factors(last - first - 1, rows))
            reached = over_steps(first, last, self.window, reached._replace(bars=bars))
            assert reached.bars.factors
            bars, rows = reached.bars, reached.bars.factors.rows
            params = accumulate(bars.params, self._products(first, last, rows))
            return reached._replace(bars=bars._replace(params=params, factors=None)), rows

        carry = reached, self.stepper.blank_rows(self.length)
        return jax.lax.fori_loop(jnp.int32(0), count, group, carry)[0]

    def _products(self, first: Index, last: Index, rows: list[Array]) -> PyTree:
        steps = first + jnp.arange(self.length, dtype=jnp.int32)
        t0, t1 = jax.vmap(self.tape.step)(steps)
        moved = (steps < last) & (t1 > t0).any(tuple(range(1, t0.ndim)))
        return self.stepper.products(self.window, steps % self.slots, moved, rows)


def _over_tape(
    stepper: Stepper,
    layout: Layout,
    forward_end: ForwardEnd,
    given: Results,
    memory: Memory,
    reached: BackwardCarry,
    *,
    lacks_records: Bool[Array, ""] | bool,
) -> tuple[Memory, BackwardCarry]:
    """Transpose the steps on one tape, last first, and refill the window as needed."""
    batched, tape, size = stepper.batched, memory.tape, layout.window
    steps = tape.length
    outputs = _outputs(stepper, forward_end)

    def transpose(window: PyTree, i: Index, reached: BackwardCarry) -> BackwardCarry:
        bars = reached.bars
        places = list(reached.places)
        directions_bar = reached.solve_times_bar
        step = stepper.recorded(window, i % size, *tape.step(i))
        seen = None
        if outputs:
            # Outputs at t0 belong to a sample's first step, however long it has sat out.
            previous_end = at(tape.ends, i)
            after = jnp.where(previous_end > batched.solve_times.t0, previous_end, -jnp.inf)
            time = step.t0 if batched.is_timed else None
            sums = zeros_like(Step(time, time, bars.y, stepper.zero_slopes())), bars.params
            for n, each in enumerate(outputs):
                places[n], sums = each.transpose(
                    places[n], given.values[n], after, batched.params, step, sums
                )
            seen = sums[0]
            bars = bars._replace(params=sums[1])
        bars, time_bars = stepper.transpose(window, i % size, step, seen, bars)
        for entry, bar in enumerate(time_bars or ()):
            directions_bar = add(directions_bar, pull_time(at(tape.rates, i + entry), bar))
        return BackwardCarry(bars, places, directions_bar)

    def over_steps(
        start: Index, stop: Index, window: PyTree, reached: BackwardCarry
    ) -> BackwardCarry:
        return jax.lax.fori_loop(
            jnp.int32(0),
            stop - start,
            lambda done, reached: transpose(window, stop - 1 - done, reached),
            reached,
        )

    def over_window(
        start: Index, stop: Index, window: PyTree, reached: BackwardCarry
    ) -> BackwardCarry:
        stop, length = jnp.minimum(stop, tape.useful), min(layout.deferred, size)
        if length and isinstance(stepper, RungeKutta):
            groups = _Groups(stepper, tape, window, size, length)
            return groups.reverse(over_steps, start, stop, reached)
        return over_steps(start, stop, window, reached)

    if memory.stack is None:
        reached = over_window(jnp.int32(0), steps, memory.window, reached)
    else:
        # Far past the expected count, the forward pass's checkpoints would leave a long stretch
        # with none to spare. Placing them afresh costs one more solve at most.
        excess = jnp.maximum(steps - layout.expected_steps, 0).astype(jnp.float32)
        depth = jnp.where(excess**2 > 2 * size * steps.astype(jnp.float32), 1, memory.stack.depth)
        memory = memory._replace(stack=memory.stack._replace(depth=depth))

        def block(carry: tuple[Index, Index, Memory, BackwardCarry]) -> PyTree:
            start, stop, memory, reached = carry
            memory = _refill(stepper, memory, size, stop, needed=(stop < steps) | lacks_records)
            reached = over_window(start, stop, memory.window, reached)
            return jnp.maximum(start - 1, 0) // size * size, start, memory, reached

        first = (jnp.maximum(steps - size, 0), steps, memory, reached)
        *_, memory, reached = jax.lax.while_loop(lambda carry: carry[1] > 0, block, first)
    return memory, reached


def at_start(
    stepper: Stepper, first_tape: Tape, has_moved: Array, reached: BackwardCarry
) -> tuple[PyTree, PyTree, Any, PyTree]:
    """Return the cotangents of y0, the parameters, the times and the solver's first state."""
    batched = stepper.batched
    (y_bar, carry_bar, params_bar, _), places, directions_bar = reached
    # With no step, the field was never used, and may have no derivative at y0.
    start = jax.tree.map(lambda x: jnp.where(has_moved, x, 0), stepper.pull_first_carry(carry_bar))
    y_bar = add(y_bar, start.y)
    if start.params is not None:
        params_bar = accumulate(params_bar, start.params)
    if start.t is not None:
        directions_bar = add(directions_bar, pull_time(at(first_tape.rates, jnp.int32(0)), start.t))
    times_bar = None
    if batched.varies.solve_times:
        pairs = zip(batched.solve_times.save_times, places, strict=False)
        save_time_bars = [None if times is None else place.times_bar for times, place in pairs]
        times_bar = solve_times_bar(
            batched.solve_times, batched.varies.solve_times, directions_bar, save_time_bars
        )
    return y_bar, cast_like(params_bar, batched.params), times_bar, start.solver_state
