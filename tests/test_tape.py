"""A generous `max_steps` costs no memory, and a solve that outgrows its tape is still right."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from helpers import relative_error

import node_train as nt
from node_train.adjoints import ReplayAdjoint
from node_train.adjoints.replay import memory

ENDS = jnp.array([0.4, 6.0, 1.5, 0.0])


def test_a_budget_below_a_whole_tape_never_shortens_a_solve():
    def step(rate, end):
        def loss(rate):
            term, options = diffrax.ODETerm(lambda t, y, _: -rate * y), {"throw": False}
            solver, dt = diffrax.Euler(), 1 / 256
            return diffrax.diffeqsolve(
                term, solver, 0, end, dt, 1.0, max_steps=2**24, **options
            ).ys[0]

        return jax.value_and_grad(loss)(rate)

    rate = jnp.array(1 / 64)
    plan = nt.plan(step, rate, jnp.array(0.25), budget="6MiB", steps=1, progress=False)
    factor = 1 - 2.0**-14
    for steps in (64, 1024, 1025, 20_000):
        exact = factor**steps, -steps / 256 * factor ** (steps - 1)
        np.testing.assert_allclose(plan.step(rate, jnp.array(steps / 256)), exact, rtol=1e-3)


def swung(rate, end, adjoint, solver, feature):
    controller = diffrax.PIDController(
        1e-5, 1e-7, jump_ts=[0.3, 2.0] if feature == "jumps" else None
    )
    event = diffrax.Event(lambda t, y, *_, **__: y[0] + 0.5, optimistix.Newton(1e-9, 1e-9))
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: jnp.array([y[1], -rate * jnp.sin(y[0])])),
        solver,
        0.0,
        end * (rate if feature == "times" else 1),
        0.7,
        jnp.array([1.0, 0.0]),
        saveat=diffrax.SaveAt(ts=end * jnp.array([0, 0.3, 0.9]), t1=True),
        stepsize_controller=controller,
        event=event if feature == "event" else None,
        max_steps=512,
        adjoint=adjoint,
    )
    return jnp.sin(jnp.where(jnp.isfinite(solution.ys), solution.ys, 0)).sum()


@pytest.mark.wide
@pytest.mark.parametrize("feature", ["phases", "jumps", "times", "event", "solver"])
def test_a_solve_of_many_tapes_has_the_gradient_of_one_long_tape(feature, float64, monkeypatch):
    solver = diffrax.HalfSolver(diffrax.Heun()) if feature == "solver" else diffrax.Bosh3()
    phases = ((1, 2), (2, 2)) if feature == "phases" else ()
    adjoint = ReplayAdjoint("activations" if feature == "event" else "stages", 2, 2, 2, phases)

    def gradient():
        jax.clear_caches()
        each = jax.vmap(lambda rate, end: swung(rate, end, adjoint, solver, feature), (None, 0))
        return jax.jit(jax.grad(lambda rate: each(rate, ENDS.astype(float)).sum()))(1.1)

    whole = gradient()
    monkeypatch.setattr(memory, "_LONGEST_WHOLE_TAPE", 0)
    monkeypatch.setattr(memory, "_SHORTEST_TAPE", 1)
    assert adjoint.tape_steps(512) == 8
    assert relative_error(gradient(), whole) < 1e-9
    jax.clear_caches()
