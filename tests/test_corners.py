"""Corners of a solve that have a closed form or an exact reference."""

import dataclasses
import re

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

import node_train as nt
from node_train.adjoints import CheckpointAdjoint, ReplayAdjoint, Reversible, ReversibleAdjoint
from node_train.adjoints.call import Call

OURS = {
    "stages": ReplayAdjoint("stages", 64, 1, 64),
    "activations": ReplayAdjoint("activations", 3, 2, 9),
    "checkpoint": CheckpointAdjoint(4),
}


@pytest.mark.wide_cases("checkpoint", "reversible")
@pytest.mark.parametrize("name", [*OURS, "reversible"])
def test_a_sample_of_length_zero_keeps_its_state_and_its_gradient(name):
    adjoint = OURS.get(name, ReversibleAdjoint())
    solver = diffrax.Heun() if name in OURS else Reversible(diffrax.Heun())

    def saved(y0):
        def one(ts):
            term, saveat = diffrax.ODETerm(lambda t, y, _: -y), diffrax.SaveAt(ts=ts, t1=True)
            options = {"saveat": saveat, "max_steps": 64, "adjoint": adjoint}
            return diffrax.diffeqsolve(term, solver, ts[0], ts[-1], 0.02, y0, **options).ys

        ys = jax.vmap(one)(jnp.array([[0.0, 0.5], [0.3, 0.3]]))
        return ys.sum(), ys

    slope, ys = jax.jit(jax.grad(saved, has_aux=True))(2.0)
    np.testing.assert_array_equal(ys[1], 2.0)
    assert slope == pytest.approx(4 + 2 * np.exp(-0.5), rel=1e-3)


@pytest.mark.wide_cases("activations", "checkpoint")
@pytest.mark.parametrize("name", OURS)
def test_a_rejected_trial_with_a_finite_value_and_no_derivative_stays_out(name, float64):
    def loss(rates, adjoint):
        def field(t, y, _):
            return rates[0] - rates[1] * jnp.sqrt(y * (y > 0))

        options = {"rtol": 1e-3, "dt0": 3.0, "max_steps": 128, "adjoint": adjoint}
        return nt.solve(field, jnp.linspace(1, 30, 4), [0, 5], batched=True, **options).ys.sum()

    rates = jnp.array([0.1, 1.0])
    exact = jax.jit(jax.jacfwd(lambda rates: loss(rates, diffrax.ForwardMode())))(rates)
    assert relative_error(jax.jit(jax.grad(lambda r: loss(r, OURS[name])))(rates), exact) < 1e-8


@pytest.mark.wide_cases("checkpoint", "reversible")
@pytest.mark.parametrize("name", ["stages", "checkpoint", "reversible"])
def test_the_gradient_of_bfloat16_weights_is_off_by_about_one_rounding(name):
    adjoint = OURS.get(name, ReversibleAdjoint())
    solver = diffrax.Midpoint() if name in OURS else Reversible(diffrax.Midpoint())
    weights = jax.random.normal(jax.random.key(0), (3, 3)).astype(jnp.bfloat16)

    @jax.jit
    @jax.grad
    def gradient(w):
        options = {"dt": 0.002, "solver": solver, "adjoint": adjoint}
        return nt.solve(lambda t, y, _: jnp.tanh(w @ y), jnp.ones(3), [0, 1], **options).ys.sum()

    found = gradient(weights)
    assert found.dtype == jnp.bfloat16
    assert relative_error(found.astype(jnp.float32), gradient(weights.astype(jnp.float32))) < 6e-3


def test_gradients_in_times_survive_rejected_steps(float64):
    def loss(times, adjoint):
        controller = diffrax.PIDController(1e-3, 1e-3)
        term = diffrax.ODETerm(lambda t, y, _: jnp.sin(3 * y + t) - y)
        options = {"stepsize_controller": controller, "max_steps": 32, "adjoint": adjoint}
        solution = diffrax.diffeqsolve(term, diffrax.Bosh3(), *times, 9.0, 1.0, **options)
        return solution.ys[0], solution.stats["num_rejected_steps"]

    (expected, rejected), (found, _) = (
        jax.jit(jax.grad(lambda times, a=a: loss(times, a), has_aux=True))((0.1, 3.0))
        for a in (diffrax.RecursiveCheckpointAdjoint(32), CheckpointAdjoint(3))
    )
    assert rejected > 1 and relative_error(found, expected) < 1e-9


def test_diffeqsolve_hands_over_what_call_reads():
    seen = {}

    class Reader(diffrax.RecursiveCheckpointAdjoint):
        def loop(self, **keywords):
            assert set(keywords) == {field.name for field in dataclasses.fields(Call)}
            call = Call(**keywords)
            state, stats = super().loop(**call.keywords())
            seen.update(subs=len(call.subs), timed=len(call.timed_subs), steps=call.saves_steps)
            read = (call.t0, call.first_end, call.direction, call.constant_step_count, call.y0)
            return state, stats | {"read": read}

    saveat = diffrax.SaveAt(subs=[diffrax.SubSaveAt(ts=[1.5]), diffrax.SubSaveAt(steps=True)])
    options = {"dt": 0.25, "saveat": saveat, "adjoint": Reader(), "solver": diffrax.Euler()}
    solution = nt.solve(lambda t, y, _: y, 7.0, [2, 1], **options)
    assert solution.stats["read"] == (-2, -1.75, -1, 4, 7)
    assert seen == {"subs": 2, "timed": 1, "steps": True}


@pytest.mark.parametrize("dt", [0.1, pytest.param(None, marks=pytest.mark.wide)])
def test_a_solver_step_does_not_copy_the_tape(dt):
    def loss(y0):
        options = {"dt": dt, "solver": diffrax.Heun(), "max_steps": 77_777, "throw": False}
        return nt.solve(lambda t, y, _: -y, y0, [0, 1, 2], batched=True, **options).ys.sum()

    text = jax.jit(jax.value_and_grad(loss)).lower(jnp.ones((2, 2))).compile().as_text()
    assert "77777,3]" in text and not re.search(r"77777,3\]\S* copy\(", text)
