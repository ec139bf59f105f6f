"""`nt.solve`: `diffrax.diffeqsolve` with good defaults and a memory budget."""

import math
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from .adjoints import CheckpointAdjoint
from .adjoints.precision import full_precision
from .adjoints.unchecked import UncheckedAdjoint
from .backend.constants import known_value
from .backend.default_adjoint import planned_adjoint
from .planning.budget import Budget
from .planning.solve_budget import solve_within

_MAX_STEPS = 4096


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def _is_in_order(ts: Any) -> bool:
    """Return whether the times are sorted, or False if that is unknown until the solve runs."""
    if np.shape(ts)[-1] == 2:
        return True
    if (known := known_value(ts)) is None:
        return False
    gaps = np.diff(known.astype(np.float64))
    return bool(((gaps >= 0).all(-1) | (gaps <= 0).all(-1)).all())


def solve(
    field: Callable | diffrax.AbstractTerm,
    y0: PyTree[ArrayLike],
    ts: Any,
    *,
    args: PyTree = None,
    dt: float | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-6,
    batched: bool = False,
    budget: Budget | None = None,
    adjoint: diffrax.AbstractAdjoint | None = None,
    **options: Any,
) -> diffrax.Solution:
    """Solve dy/dt = field(t, y, args) from `y0` at `ts[0]`, saving the state at each of `ts`.

    This is `diffrax.diffeqsolve` with defaults filled in. Inside `nt.jit`, `nt.plan` or `nt.fit`,
    give neither `budget` nor `adjoint`, and the solve follows the step's plan.

    Args:
        field: The vector field `(t, y, args)`, or any diffrax term.
        y0: The initial state, a pytree.
        ts: At least two times, in increasing or decreasing order.
        args: Passed to the field as its third argument.
        dt: A fixed step size. Without it, steps adapt to `rtol` and `atol`.
        rtol: The relative tolerance of adaptive steps.
        atol: The absolute tolerance of adaptive steps.
        batched: Whether `y0`, and `ts` if it has two axes, start with a batch axis.
        budget: The memory for this solve and its gradient alone, such as `"64MiB"`. The adjoint is
            chosen to fit, and the solution's `stats["checkpoints"]` is its checkpoint count for a
            call outside any `vmap`.
        adjoint: A diffrax adjoint to use as it is, in place of a budget.
        options: Any other argument of `diffeqsolve`, such as `solver` (Tsit5 by default), `saveat`,
            `max_steps` or `throw`.

    Returns:
        A `diffrax.Solution`, whose `ys` has a row for each time, after the batch axis if there is
        one.
    """
    if budget is not None and adjoint is not None:
        raise ValueError("Give budget= or adjoint=, not both: an adjoint is already sized.")
    if dt is not None and isinstance(dt, int | float) and not dt > 0:
        raise ValueError(f"dt must be positive, not {dt}. The order of ts gives the direction.")
    if not eqx.is_array(ts):
        ts = jnp.asarray(ts) if _is_traced(ts) else np.asarray(ts)
    if np.ndim(ts) not in ((1, 2) if batched else (1,)) or np.shape(ts)[-1] < 2:
        raise ValueError(f"ts must list at least two times, but has shape {np.shape(ts)}.")
    first_axes = {np.shape(x)[:1] for x in jax.tree.leaves(y0)}
    if batched and (len(first_axes) != 1 or () in first_axes):
        raise ValueError("With batched=True, all arrays in y0 must start with the same batch axis.")

    defaults: dict[str, Any] = {"solver": diffrax.Tsit5(), "max_steps": _MAX_STEPS}
    if dt is None:
        defaults["stepsize_controller"] = diffrax.PIDController(rtol, atol)
    controller = (defaults | options).get("stepsize_controller", diffrax.ConstantStepSize())
    is_adaptive = isinstance(controller, diffrax.AbstractAdaptiveStepSizeController)
    has_own_times = options.keys().isdisjoint({"t0", "t1", "dt0", "controller_state"})
    # To any other controller, `dt` is only the first step.
    has_known_steps = type(controller) is diffrax.ConstantStepSize and has_own_times
    if dt is not None and has_known_steps and not _is_traced((ts, dt)):
        defaults["max_steps"] = math.ceil(float(np.ptp(np.asarray(ts), axis=-1).max() / dt)) + 1
    terms = diffrax.ODETerm(field) if callable(field) else field
    y0 = jax.tree.map(jnp.asarray, y0)
    needs_no_checks = options.get("throw") is False and has_own_times
    has_sound_ts = needs_no_checks and "saveat" not in options and _is_in_order(ts)
    # Below, a number that is known to be positive gets the sign that the times call for.
    has_sound_dt0 = needs_no_checks and isinstance(dt, int | float)
    ts = jnp.asarray(ts)
    ts = ts if jnp.issubdtype(ts.dtype, jnp.floating) else ts.astype(float)

    def run(adjoint: diffrax.AbstractAdjoint) -> diffrax.Solution:
        def one(y0: PyTree, ts: Any) -> diffrax.Solution:
            dt0 = None if dt is None else jnp.where(ts[-1] < ts[0], -dt, dt).astype(ts.dtype)
            times = {"t0": ts[0], "t1": ts[-1], "dt0": dt0, "saveat": diffrax.SaveAt(ts=ts)}
            used = adjoint
            if has_sound_ts or has_sound_dt0:
                sound = (ts if has_sound_ts else None, dt0 if has_sound_dt0 else None)
                used = UncheckedAdjoint(adjoint, ts[0] < ts[-1], *sound)
            with full_precision((defaults | options)["solver"], is_adaptive):
                return diffrax.diffeqsolve(
                    terms, y0=y0, args=args, adjoint=used, **defaults | times | options
                )

        if batched:
            return eqx.filter_vmap(one, in_axes=(0, 0 if ts.ndim == 2 else None))(y0, ts)
        return one(y0, ts)

    if budget is not None:
        return solve_within(run, budget)
    return run(adjoint or planned_adjoint() or CheckpointAdjoint())
