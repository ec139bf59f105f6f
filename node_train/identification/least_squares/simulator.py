"""Simulates a system over a grid, and sums up the normal equations, a piece at a time."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...planning.executable import Executable
from ...planning.program import Program
from .grid import Grid, Steps
from .system import System

STEPS_AT_ONCE = 1024
Weights = Float[np.ndarray, " weights"]


class WindowStates(NamedTuple):
    """Windows that are each simulated from a state of their own."""

    starts: Int[np.ndarray, " windows"]
    states: Float[np.ndarray, "windows state"]


class Products(NamedTuple):
    """Of Z, the Jacobian in the weights beside the residuals, and X, that in a window's state."""

    zz: Float[np.ndarray, "weights+1 weights+1"]
    xz: Float[np.ndarray, "windows state weights+1"]
    xx: Float[np.ndarray, "windows state state"]
    squares: Float[np.ndarray, " windows"]


class _Piece(NamedTuple):
    steps: Steps
    is_start: Any
    states: Any  # of each step's window


class Simulator:
    """Compiled for one structure of system. Its trained arrays are passed as one vector."""

    def __init__(self, like: System, grid: Grid, steps_at_once: int = STEPS_AT_ONCE) -> None:
        weights = weights_of(like)
        self.like, self.steps_at_once, self.weight_count = like, steps_at_once, len(weights)
        self.estimated = like.estimated
        window_states = WindowStates(np.zeros(1, int), np.zeros((1, like.size)))
        self._example = weights, window_states.states[0], next(self._pieces(grid, window_states))[2]

    def system(self, weights: Any) -> System:
        return with_weights(self.like, weights)

    @functools.cached_property
    def forward(self) -> Executable:
        return _compiled(self._forward, *self._example)

    @functools.cached_property
    def tangent(self) -> Executable:
        weights, state, piece = self._example
        return _compiled(self._tangent, weights, (state, self._no_sensitivity()), piece)

    def warm_up(self) -> float:
        """Compiles both programs and runs each once. Returns the seconds that it took."""
        started, (weights, state, piece) = time.perf_counter(), self._example
        jax.block_until_ready(self.forward(weights, state, piece))
        jax.block_until_ready(self.tangent(weights, (state, self._no_sensitivity()), piece))
        return time.perf_counter() - started

    def simulate(
        self, weights: Weights, grid: Grid, window_states: WindowStates
    ) -> tuple[np.ndarray, np.ndarray]:
        """The state and the scaled output at each row."""
        state, found = window_states.states[0], []
        for first, _, piece in self._pieces(grid, window_states):
            states, outputs = map(np.asarray, self.forward(weights, state, piece))
            low, high = np.searchsorted(grid.rows, [first, first + self.steps_at_once])
            rows = grid.rows[low:high] - first
            found.append((states[rows], outputs[rows]))
            state = states[-1]
        states, outputs = map(np.concatenate, zip(*found, strict=True))
        return states, outputs

    def products(self, weights: Weights, grid: Grid, window_states: WindowStates) -> Products:
        """The Jacobian is never whole, so memory does not grow with the length of a window."""
        (windows, size), count = window_states.states.shape, self.weight_count
        zz, squares = np.zeros((count + 1, count + 1)), np.zeros(windows)
        by_window = np.zeros((windows, size, count + 1 + size))
        carry = window_states.states[0], self._no_sensitivity()
        for first, window, piece in self._pieces(grid, window_states):
            carry, rows = self.tangent(weights, carry, piece)
            seen = ~np.isnan(piece.steps.observed[: len(grid.steps.time) - first])
            step, column = np.nonzero(seen)
            rows = np.asarray(rows)[step, column]
            z, x = rows[:, : count + 1], rows[:, count + 1 :]
            zz += z.T @ z
            owners, begins, lengths = np.unique(window[step], return_index=True, return_counts=True)
            for owner, begin, end in zip(owners, begins, begins + lengths, strict=True):
                by_window[owner] += x[begin:end].T @ rows[begin:end]
            squares[owners] += np.add.reduceat(z[:, -1] ** 2, begins) if len(z) else 0
        return Products(zz, by_window[..., : count + 1], by_window[..., count + 1 :], squares)

    def _no_sensitivity(self) -> np.ndarray:
        return np.zeros((self.like.size, self.weight_count + self.like.size))

    def _pieces(
        self, grid: Grid, window_states: WindowStates
    ) -> Iterator[tuple[int, np.ndarray, _Piece]]:
        """Each piece's first step, the window of each of its steps, and the piece."""
        total, starts = len(grid.steps.time), grid.rows[window_states.starts]
        for first in range(0, total, self.steps_at_once):
            index = np.minimum(np.arange(first, first + self.steps_at_once), total - 1)
            window = np.searchsorted(starts, index, side="right") - 1
            steps = Steps(*(x[index] for x in grid.steps))
            yield (
                first,
                window,
                _Piece(steps, starts[window] == index, window_states.states[window]),
            )

    def _states(self, weights: Array, state: Array, piece: _Piece) -> tuple[Array, Array]:
        """What each step starts from and ends at."""
        system = self.system(weights)

        def advance(state: Array, one: _Piece) -> tuple[Array, Array]:
            after = system.advance(jnp.where(one.is_start, one.states, state), *one[:2])
            return after, after

        after = jax.lax.scan(advance, state, piece)[1]
        before = jnp.concatenate([state[None], after[:-1]])
        return jnp.where(piece.is_start[:, None], piece.states, before), after

    def _forward(self, weights: Array, state: Array, piece: _Piece) -> tuple[Array, Array]:
        states = self._states(weights, state, piece)[1]
        return states, jax.vmap(self.system(weights).output)(states, piece.steps)

    def _tangent(self, weights: Array, carry: tuple[Array, Array], piece: _Piece) -> tuple:
        """For each output, its derivatives in the weights, its residual, and those in the start.

        Each step's own derivatives are found for all steps at once, in reverse mode. That leaves
        only a linear recurrence to run in order, which is far cheaper than a tangent per weight.
        """
        size, count = self.like.size, self.weight_count
        before, after = self._states(weights, carry[0], piece)

        def derivatives(method: Callable, *arguments: Any) -> tuple[Array, Array]:
            def one(weights: Array, *arguments: Any) -> Array:
                return method(self.system(weights), *arguments)

            found = jax.vmap(functools.partial(jax.jacrev(one, (0, 1)), weights))(*arguments)
            # A square root of an empty tank has no slope, and must not spoil the other steps.
            by_weights, by_state = (jnp.where(jnp.isfinite(x), x, 0) for x in found)
            return jnp.pad(by_weights, ((0, 0), (0, 0), (0, size))), by_state

        def propagate(sensitivity: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            by_weights, by_state, is_start = step
            fresh = jnp.eye(size, count + size, count)
            sensitivity = by_state @ jnp.where(is_start, fresh, sensitivity) + by_weights
            return sensitivity, sensitivity

        local = derivatives(System.advance, before, piece.steps, piece.is_start)
        last, sensitivities = jax.lax.scan(propagate, carry[1], (*local, piece.is_start))
        by_weights, by_state = derivatives(System.output, after, piece.steps)
        jacobian = by_weights + by_state @ sensitivities
        residuals = jax.vmap(self.system(weights).output)(after, piece.steps) - piece.steps.observed
        columns = [jacobian[..., :count], residuals[..., None], jacobian[..., count:]]
        return (after[-1], last), jnp.concatenate(columns, axis=-1)


def weights_of(system: System) -> Weights:
    arrays = jax.tree.leaves(eqx.filter(system, eqx.is_inexact_array))
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])


def with_weights(system: System, weights: Any) -> System:
    arrays, rest = eqx.partition(system, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(arrays)
    ends = np.cumsum([x.size for x in leaves])
    filled = [
        weights[end - x.size : end].reshape(x.shape) for x, end in zip(leaves, ends, strict=True)
    ]
    return eqx.combine(structure.unflatten(filled), rest)


def _compiled(function: Callable, *arguments: Any) -> Executable:
    program = Program(function, arguments)
    return program.compile(program.trace())
