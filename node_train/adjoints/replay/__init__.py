"""A second integrator, which repeats diffrax's steps and keeps what their transposes need.

The loops in `forward` and `backward` know a solver only as a `Stepper`, of which `runge_kutta`
is the one that exists. docs/internals.md explains the method.
"""

from .adjoint import BATCH_STEPS, ReplayAdjoint, evaluations, record_bytes, tape_bytes, timed_bytes

__all__ = [
    "BATCH_STEPS",
    "ReplayAdjoint",
    "evaluations",
    "record_bytes",
    "tape_bytes",
    "timed_bytes",
]
