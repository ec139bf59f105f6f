"""A second integrator, which repeats diffrax's steps and keeps what their transposes need.

The loops in `forward` and `backward` know a solver only as a `Stepper`: `any_solver`, or the
faster `runge_kutta`. docs/internals.md explains the method.
"""

from .adjoint import (
    BATCH_STEPS,
    ReplayAdjoint,
    evaluations,
    phase_layout,
    record_and_weight_bytes,
    tape_bytes,
    timed_bytes,
)
from .memory import Layout

__all__ = [
    "BATCH_STEPS",
    "Layout",
    "ReplayAdjoint",
    "evaluations",
    "phase_layout",
    "record_and_weight_bytes",
    "tape_bytes",
    "timed_bytes",
]
