"""Where a simulation starts, given the opening rows of a series."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...zoo.mlp import Mlp
from ..scaling import State
from .windows import Window

Simulate = Callable[[State], Float[Array, "rows observed"]]


def filled(opening: Window) -> Float[Array, "rows observed"]:
    """The observations, with each gap taken from the last value before it, or else the first."""
    rows = jnp.arange(len(opening.times))[:, None]
    latest = jax.lax.cummax(jnp.where(opening.seen, rows, -1))
    index = jnp.where(latest < 0, opening.seen.argmax(axis=0, keepdims=True), latest)
    return jnp.take_along_axis(opening.observed, index, axis=0)


class Inferred(eqx.Module):
    """A network reads the opening rows, corrects the first one, and adds the hidden states."""

    encoder: Mlp | None
    hidden: int

    def __init__(
        self, observed: int, hidden: int, inputs: int, warmup: int, *, key: PRNGKeyArray
    ) -> None:
        self.hidden = hidden
        size = warmup * (1 + observed + inputs)
        needed = hidden > 0 or warmup > 1
        self.encoder = Mlp(size, observed + hidden, 64, 1, key=key) if needed else None

    def __call__(self, opening: Window, simulate: Simulate) -> State:
        observed = filled(opening)
        state = jnp.pad(observed[0], (0, self.hidden))
        if self.encoder is None:
            return state
        rows = jnp.column_stack([jnp.tanh(opening.times), observed, opening.inputs])
        # The first row is nearly right already, so an untrained correction should be small.
        gain = jnp.pad(jnp.full_like(observed[0], 0.1), (0, self.hidden), constant_values=1)
        return state + gain * self.encoder(rows.ravel())


class Learned(eqx.Module):
    """Each training window has a state of its own. Other series get theirs by least squares."""

    states: Float[Array, "windows state"]

    def __call__(self, opening: Window, simulate: Simulate) -> State:
        first = filled(opening)[0]
        guess = self.states.mean(axis=0).at[: len(first)].set(first)
        if len(opening.times) == 1:
            return guess

        def residuals(state: State) -> Float[Array, " residuals"]:
            misfit = jnp.where(opening.seen, simulate(state) - opening.observed, 0)
            # A weak pull keeps what the opening rows do not determine near its usual value.
            return jnp.append(misfit, 0.01 * (state - guess))

        return _least_squares(residuals, guess)


def _least_squares(residuals: Callable[[State], Array], guess: State) -> State:
    """Gauss-Newton with backtracking.

    It traces the solve once. optimistix's solvers trace it several times, which takes longer to
    compile than a small model takes to train.
    """

    def iterate(_: int, carry: tuple[State, Array, State]) -> tuple[State, Array, State]:
        best, lowest, step = carry
        trial = best + step
        jacobian, misfit = jax.jacfwd(lambda x: (residuals(x),) * 2, has_aux=True)(trial)
        cost = jnp.sum(misfit**2)
        onward = jnp.linalg.lstsq(jacobian, -misfit)[0]
        # A failed solve costs NaN, and so counts as worse.
        better = (cost < lowest) & jnp.isfinite(onward).all()
        accepted, halved = (trial, cost, onward), (best, lowest, step / 2)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), accepted, halved)

    start = (guess, jnp.array(jnp.inf, guess.dtype), jnp.zeros_like(guess))
    return jax.lax.fori_loop(0, 20, iterate, start)[0]
