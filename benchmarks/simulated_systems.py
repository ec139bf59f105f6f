"""Logs of two simulated systems, of kinds that the measured data sets do not cover."""

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

STAGE_ROWS, PENDULUM_ROWS = 24_000, 800


def stage(seed=0):
    """A motor pushes a load against viscous and dry friction, so its position integrates the force.

    A controller makes it follow strokes at three speeds, and it is logged at 1 kHz. In the second
    of the two records, pulses of force disturb it.
    """
    rng, dt = np.random.default_rng(seed), 1e-3
    strokes = [(0.04, 500), (0.0, 150), (0.08, 700), (0.0, 150), (0.125, 1350), (0.0, 150)]
    outwards = np.concatenate([np.full(rows, speed) for speed, rows in strokes])
    speeds = np.resize(np.append(outwards, -outwards), 2 * STAGE_ROWS)
    targets = dt * np.convolve(speeds, np.full(100, 0.01))[: len(speeds)].cumsum()
    row = np.arange(len(targets))
    pulses = 150.0 * ((row >= STAGE_ROWS) & (row % 1000 < 500))

    position, velocity, log = 0.0, 0.0, []
    for target, pulse in zip(targets, pulses, strict=True):
        force = np.clip(8500 * (160 * (target - position) - velocity) + pulse, -350, 350)
        log.append((force + rng.normal(0, 0.5), position + rng.normal(0, 1e-7)))
        for _ in range(5):
            friction = 200 * velocity + 20 * np.tanh(velocity / 1e-3) - 3
            velocity += dt / 5 * (force - friction) / 95
            position += dt / 5 * velocity
    return pd.DataFrame(log, columns=["force", "position"])


def pendulum(seed=0):
    """It is let go at 2.5 radians, and swings freely against viscous and air drag.

    Only the angle is logged, with noise of 0.01 radians, about 30 times a second.
    """
    rng = np.random.default_rng(seed)
    times = np.arange(PENDULUM_ROWS) / 30 + rng.uniform(0, 0.005, PENDULUM_ROWS)

    def rate(t, state):
        angle, speed = state
        return speed, -20 * np.sin(angle) - 0.05 * speed - 0.01 * speed * abs(speed)

    solution = solve_ivp(rate, (0, times[-1]), (2.5, 0), t_eval=times, rtol=1e-9, atol=1e-9)
    return pd.DataFrame({"time": times, "angle": solution.y[0] + rng.normal(0, 0.01, len(times))})
