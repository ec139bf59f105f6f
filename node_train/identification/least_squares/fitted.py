"""A fitted system, and its free runs from the opening rows."""

import contextlib
from collections.abc import Iterator, Sequence

import equinox as eqx
import jax
import numpy as np
import threadpoolctl
from jaxtyping import Float

from ..prediction import FreeRun
from ..readers import SeriesData
from .grid import Grid
from .marquardt import settled
from .simulator import Simulator, WindowStates, weights_of
from .system import System


@contextlib.contextmanager
def precisely() -> Iterator[None]:
    """Normal equations need float64, and a long chain of tiny steps is fastest on one CPU core.

    Trial weights may well blow up. That shows as a cost that is not finite.
    """
    with (
        jax.enable_x64(True),
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        threadpoolctl.threadpool_limits(1),
        np.errstate(all="ignore"),
    ):
        yield


class Fitted(eqx.Module):
    system: System
    interpolation: str
    step: float  # the longest, in the user's units
    # Of the states in training, and the scaled error there. They weigh a guess against the rows.
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    noise: float

    def grid(self, records: SeriesData) -> Grid:
        return Grid.of(records, self.system.scaling, self.interpolation, self.step)

    @property
    def pull(self) -> Float[np.ndarray, " state"]:
        return (self.noise / np.array(self.spread)) ** 2

    def window_states(
        self, simulator: Simulator, grid: Grid, starts: np.ndarray, rows: int
    ) -> tuple[WindowStates, np.ndarray]:
        """The states that suit the first `rows` rows of each window, and the doubt left in them."""
        opening, firsts = grid.openings(starts, max(rows, 1))
        shown = self.system.read_off(opening.observed[firsts])
        guess = WindowStates(firsts, np.where(np.isnan(shown), np.array([self.centre]), shown))
        found, doubt = settled(simulator, weights_of(self.system), opening, guess, self.pull)
        return WindowStates(starts, found.states), doubt

    def run(self, simulator: Simulator, grid: Grid, warmup: int) -> FreeRun:
        """Scaled. Nothing that is observed after a series' first `warmup` rows has any effect."""
        records, weights = grid.records, weights_of(self.system)
        starts = records.bounds[:-1]
        window_states = WindowStates(starts, np.tile(self.centre, (len(starts), 1)))
        if not (estimated := simulator.estimated).any():
            return FreeRun(
                simulator.simulate(weights, grid, window_states)[1], np.ones(len(starts), bool)
            )
        window_states, doubt = self.window_states(simulator, grid, starts, warmup)
        outputs = simulator.simulate(weights, grid, window_states)[1]
        shares, directions = np.linalg.eigh(np.nan_to_num(doubt) * np.outer(estimated, estimated))
        is_determined = shares[:, -1] < 0.5
        if not is_determined.all():
            # A state that is soon forgotten may well be unknown.
            other = window_states._replace(
                states=window_states.states + directions[..., -1] * self.spread
            )
            change = np.abs(simulator.simulate(weights, grid, other)[1] - outputs).max(axis=1)
            change = np.where(records.offsets >= warmup, change, 0)
            is_determined |= np.maximum.reduceat(change, starts) < max(3 * self.noise, 0.01)
        return FreeRun(outputs, is_determined)


def mean_run(runs: Sequence[FreeRun]) -> FreeRun:
    outputs, is_determined = zip(*runs, strict=True)
    return FreeRun(np.mean(outputs, axis=0), np.mean(is_determined, axis=0) > 0.5)
