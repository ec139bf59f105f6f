"""The solver settings of an experiment, kept with its model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
from jaxtyping import PyTree

from .adjoints.mixed_precision import mixed_precision
from .adjoints.terms import with_fields_wrapped
from .checks import require_count
from .solve import solve

_LEAST_BFLOAT16_RTOL = 0.01


class Integrator(eqx.Module):
    """Solver settings that are stored with a model. It is what the `solver` config builds.

    Calling it is `nt.solve` with these settings and `throw=False`, so a failure shows in the
    solution's `result` instead of raising.

    Attributes:
        solver: Any diffrax solver. The default is Tsit5.
        dt: A fixed step size. Without it, steps adapt to `rtol` and `atol`.
        rtol: The relative tolerance of adaptive steps. The default is 1e-4.
        atol: The absolute tolerance of adaptive steps. The default is 1e-6.
        max_steps: The most steps that a solve may attempt, by default 4096. `nt.fit` can raise it,
            up to its `max_steps_ceiling`.
        bfloat16: Whether the field's products are computed in bfloat16, as by
            `nt.mixed_precision`. It needs fixed steps, or an `rtol` of 0.01 or more.
    """

    solver: diffrax.AbstractSolver = eqx.field(default_factory=diffrax.Tsit5)
    dt: float | None = None
    rtol: float = 1e-4
    atol: float = 1e-6
    max_steps: int = 4096
    bfloat16: bool | None = None

    def __check_init__(self) -> None:
        require_count("solver.max_steps", self.max_steps)
        for name in ("rtol", "atol", *["dt"] * (self.dt is not None)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value > 0:
                raise ValueError(f"solver.{name} must be a positive number, not {value!r}.")
        if self.dt is None and not isinstance(self.solver, diffrax.AbstractAdaptiveSolver):
            raise ValueError(f"{type(self.solver).__name__} has no error estimate. Set solver.dt.")
        if self.bfloat16 not in (None, True, False):
            raise ValueError(f"solver.bfloat16 must be true or false, not {self.bfloat16!r}.")
        if self.bfloat16 and self.dt is None and self.rtol < _LEAST_BFLOAT16_RTOL:
            raise ValueError(
                f"bfloat16 is too coarse for rtol={self.rtol}, and its rounding would look like "
                f"solver error. Set solver.dt, or a solver.rtol of {_LEAST_BFLOAT16_RTOL} or more."
            )

    def __call__(
        self,
        field: Callable | diffrax.AbstractTerm,
        y0: PyTree,
        ts: Any,
        args: PyTree = None,
        adjoint: diffrax.AbstractAdjoint | None = None,
        **options: Any,
    ) -> diffrax.Solution:
        """Solve from `y0` at `ts[0]`, saving the state at each of `ts`.

        Args:
            field: The vector field `(t, y, args)`, or any diffrax term.
            y0: The initial state, a pytree.
            ts: At least two times, in increasing or decreasing order.
            args: Passed to the field as its third argument.
            adjoint: A diffrax adjoint. Inside a planned step, the default is that of the plan.
            options: More arguments for `nt.solve`, which override the stored settings.
        """
        own = {"solver": self.solver, "dt": self.dt, "rtol": self.rtol, "atol": self.atol}
        own |= {"max_steps": self.max_steps, "throw": False}
        if self.bfloat16:
            terms = diffrax.ODETerm(field) if callable(field) else field
            field = with_fields_wrapped(terms, mixed_precision)
        return solve(field, y0, ts, args=args, adjoint=adjoint, **own | options)

    def end(
        self, field: Callable | diffrax.AbstractTerm, y0: PyTree, t0: Any, t1: Any, **options: Any
    ) -> diffrax.Solution:
        """Solve from `t0` to `t1` and save only the last state, which needs no interpolation.

        Args:
            field: The vector field `(t, y, args)`, or any diffrax term.
            y0: The state at `t0`.
            t0: The start time.
            t1: The end time.
            options: More arguments for `nt.solve`, such as `args` or `adjoint`.
        """
        return self(field, y0, [t0, t1], saveat=diffrax.SaveAt(t1=True), **options)


def with_integrators(model: PyTree, change: Callable[[Integrator], Integrator]) -> PyTree:
    """Return `model` with `change(integrator)` in place of each `Integrator` that it holds."""

    def is_integrator(node: Any) -> bool:
        return isinstance(node, Integrator)

    return jax.tree.map(
        lambda x: change(x) if is_integrator(x) else x, model, is_leaf=is_integrator
    )


def allowing_steps(model: PyTree, max_steps: int | None) -> PyTree:
    """Return `model` with every `Integrator` allowing `max_steps` at least."""

    def raised(own: Integrator) -> Integrator:
        return dataclasses.replace(own, max_steps=max(own.max_steps, max_steps or 0))

    return with_integrators(model, raised) if max_steps else model
