"""The solver settings of an experiment, kept with its model."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
from jaxtyping import PyTree

from .checks import require_count
from .solve import solve


class Integrator(eqx.Module):
    """`nt.solve` with these settings. A failure shows in the result instead of raising."""

    solver: diffrax.AbstractSolver = eqx.field(default_factory=diffrax.Tsit5)
    dt: float | None = None
    rtol: float = 1e-4
    atol: float = 1e-6
    max_steps: int = 4096

    def __check_init__(self) -> None:
        require_count("solver.max_steps", self.max_steps)
        for name in ("rtol", "atol", *["dt"] * (self.dt is not None)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value > 0:
                raise ValueError(f"solver.{name} must be a positive number, not {value!r}.")
        if self.dt is None and not isinstance(self.solver, diffrax.AbstractAdaptiveSolver):
            raise ValueError(f"{type(self.solver).__name__} has no error estimate. Set solver.dt.")

    def __call__(
        self,
        field: Callable | diffrax.AbstractTerm,
        y0: PyTree,
        ts: Any,
        args: PyTree = None,
        adjoint: diffrax.AbstractAdjoint | None = None,
        **options: Any,
    ) -> diffrax.Solution:
        own = {"solver": self.solver, "dt": self.dt, "rtol": self.rtol, "atol": self.atol}
        own |= {"max_steps": self.max_steps, "throw": False}
        return solve(field, y0, ts, args=args, adjoint=adjoint, **own | options)

    def end(
        self, field: Callable | diffrax.AbstractTerm, y0: PyTree, t0: Any, t1: Any, **options: Any
    ) -> diffrax.Solution:
        """Save only the last state, which needs no interpolation."""
        return self(field, y0, [t0, t1], saveat=diffrax.SaveAt(t1=True), **options)
