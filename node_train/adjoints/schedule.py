"""Where to put checkpoints when the number of steps is known (Griewank and Walther's Revolve)."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int


def next_checkpoint(length: Int[ArrayLike, ""], slots: Int[ArrayLike, ""]) -> Int[Array, ""]:
    """Return how far past a checkpoint to put the next one, or `length` if there is to be none.

    `length` units are to be reversed with `slots` checkpoints, counting the one just left.
    """
    # Floats cannot overflow, and are exact wherever an error of one would cost anything.
    units, s = jnp.float32(length), jnp.float32(slots)

    def widen(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sweeps, _, reach = carry
        return sweeps + 1, reach, jnp.round(reach * (s + sweeps + 1) / (sweeps + 1))

    # `reach` = C(s + sweeps, s) is the most units that so many sweeps can reverse.
    start = (jnp.float32(0), jnp.float32(1), jnp.float32(1))
    sweeps, short, _ = jax.lax.while_loop(lambda carry: carry[2] < units, widen, start)
    with_one_slot_fewer = jnp.round(short * s / jnp.maximum(s + sweeps - 1, 1))
    distance = jnp.maximum(jnp.minimum(short, units - with_one_slot_fewer), 1)
    return jnp.where(s > 1, distance, units).astype(jnp.int32)


@functools.cache
def revolve_advances(length: int, slots: int) -> int:
    """Return how many units Revolve advances to reverse `length` with `slots` checkpoints.

    The one advance that records each unit is not counted.
    """
    sweeps = 0
    while math.comb(slots + sweeps, slots) < length:
        sweeps += 1
    return sweeps * length - math.comb(slots + sweeps, slots + 1)


@functools.cache
def online_recomputed_steps(steps: int, checkpoints: int) -> int:
    """Return how many steps diffrax's backward pass evaluates beyond one for each step."""
    # Equinox places checkpoints online (Stumm and Walther, then Wang and Moin) and bisects on
    # the way back. This follows it step by step, as no closed form is known.
    if checkpoints >= steps:
        return 0
    stack = sorted(_online_positions(steps, checkpoints))
    evaluated = 0
    end = steps
    while end > 0:
        position = stack[-1]
        evaluated += end - position
        while len(stack) < checkpoints and end - position > 2:
            all_fit = end - position - 2 <= checkpoints - len(stack)
            position += 1 if all_fit else (end - position) // 2
            stack.append(position)
        end -= 1
        if stack[-1] == end:
            stack.pop()
    return evaluated - steps


def _online_positions(steps: int, checkpoints: int) -> list[int]:
    """Return the steps at which Equinox's forward pass leaves its checkpoints."""
    positions = [0] * checkpoints
    second_order_limit = (checkpoints + 1) * (checkpoints + 2) // 2 - 1
    slot, top, pause, saving = 0, checkpoints, checkpoints, True
    for step in range(min(steps, second_order_limit)):
        if saving:
            positions[min(slot, checkpoints - 1)] = step
            slot = 1 if slot + 1 > top else slot + 1
        saving = saving and step + 1 != pause
        if step == pause:
            pause, top = pause + top, top - 1
            slot, saving = top, top > 0
    levels = [math.inf] + [0] * (checkpoints - 1)
    spare = set()
    for step in range(second_order_limit, steps if checkpoints > 1 else 0):
        slot = max(spare or range(checkpoints), key=positions.__getitem__)
        if spare:
            spare.remove(slot)
            levels[slot] = 0
        else:
            spare = {i for i, level in enumerate(levels) if level < levels[slot]}
            levels[slot] += 1
        positions[slot] = step
    return positions
