import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from node_train.solvers import KrylovKvaerno, SplitKenCarp
from node_train.zoo.grid import reaction_diffusion


def solve(field, solver, y0, ts, *, args=None, rtol=1e-6, atol=1e-8, **options):
    options = {"stepsize_controller": diffrax.PIDController(rtol, atol), "dt0": None} | options
    saveat = diffrax.SaveAt(ts=ts)
    term = diffrax.ODETerm(field)
    return diffrax.diffeqsolve(
        term, solver, ts[0], ts[-1], y0=y0, args=args, saveat=saveat, throw=False, **options
    )


def relative_error(tree, truth):
    flat, truth = ravel_pytree(tree)[0], ravel_pytree(truth)[0]
    return np.linalg.norm(flat - truth) / np.linalg.norm(truth)


@pytest.mark.release
def test_solution_and_gradient_on_a_stiff_grid_match_dense_kvaerno(float64):
    field = reaction_diffusion(2, key=jax.random.key(0), diffusion=2000.0)
    # A smooth start spares the dense solver a hundred steps of initial transient.
    wave = np.sin(2 * np.pi * np.arange(16) / 16)
    y0 = jnp.asarray(np.stack(np.meshgrid(0.5 + 0.1 * wave, 0.1 * wave - 0.3), axis=-1))
    ts = jnp.array([0.0, 0.3, 1.0])
    # Rough weights make the backward linear solves as hard as they get.
    weights = jax.random.normal(jax.random.key(1), (2, *y0.shape)) + 1

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def gradient(inputs, solver):
        ys = solve(inputs[0], solver, inputs[1], ts, rtol=1e-5, atol=1e-7, dt0=1e-4).ys
        return jnp.mean(weights * ys[1:] ** 2), ys

    (dense_field, dense_y0), dense_ys = gradient((field, y0), diffrax.Kvaerno3())
    for solver in (KrylovKvaerno(), SplitKenCarp()):
        (d_field, d_y0), ys = gradient((field, y0), solver)
        assert relative_error(ys, dense_ys) < 1e-5
        assert relative_error(d_field, dense_field) < 1e-5
        assert relative_error(d_y0, dense_y0) < 1e-5


def robertson(t, y, rates):
    a, b, c = y
    slow, fast, medium = rates[0] * a, rates[1] * b**2, rates[2] * b * c
    return medium - slow, slow - medium - fast, fast


@pytest.mark.wide
def test_a_batch_of_robertson_kinetics_and_their_sensitivities_match_radau(float64):
    # The members need different numbers of steps.
    batch = np.array([[0.04, 3e7, 1e4], [0.004, 3e6, 1e4]])
    ts = np.array([0, 1e-3, 1, 1e2, 1e5])

    def radau(rates):
        options = {"method": "Radau", "rtol": 1e-8, "atol": 1e-14, "t_eval": ts, "args": (rates,)}
        return solve_ivp(robertson, (0, ts[-1]), [1, 0, 0], **options).y

    def remaining(rates):
        y0 = (1.0, 0.0, 0.0)
        ys = solve(
            robertson, KrylovKvaerno(), y0, ts, args=rates, rtol=1e-7, atol=1e-13, dt0=1e-6
        ).ys
        return ys[0][-1], jnp.stack(ys)

    d_batch, ys = jax.jit(jax.vmap(jax.grad(remaining, has_aux=True)))(batch)
    np.testing.assert_allclose(ys, [radau(rates) for rates in batch], rtol=3e-6, atol=1e-12)
    nudge = batch[0] * np.array([1e-3, -1e-3, 2e-3])
    difference = (radau(batch[0] + nudge) - radau(batch[0] - nudge))[0, -1] / 2
    np.testing.assert_allclose(d_batch[0] @ nudge, difference, rtol=1e-4)


SIZE = 32
HEAT = 1e3 * (np.eye(SIZE, k=1) + np.eye(SIZE, k=-1) - 2 * np.eye(SIZE))
ROUGH = np.random.default_rng(0).normal(size=SIZE)


def heat(t, y, args):
    return jnp.asarray(HEAT, y.dtype) @ y


def test_a_linear_solve_that_does_not_converge_rejects_the_step(float64):
    starved = KrylovKvaerno(restart=2, max_restarts=1)
    # Backwards in time, with the sign of the field turned, which is the same problem.
    sol = solve(lambda t, y, args: -HEAT @ y, starved, ROUGH, np.array([0.1, 0.0]), dt0=-0.1)
    assert sol.result == diffrax.RESULTS.successful
    assert sol.stats["num_rejected_steps"] > 0
    assert relative_error(sol.ys[-1], expm(0.1 * HEAT) @ ROUGH) < 1e-4


@pytest.mark.wide
def test_an_unconverged_derivative_is_nan_and_a_converged_one_is_right():
    fixed = {"stepsize_controller": diffrax.ConstantStepSize(), "dt0": 2.0**-7}

    @jax.jit
    def run(y0, cotangent, restarts):
        # Traced limits let all three cases share one compilation.
        solver = eqx.tree_at(
            lambda s: (s.root_finder.max_restarts, s.root_finder.max_backward_restarts),
            KrylovKvaerno(rtol=1e-4, atol=1e-6, restart=4),
            (restarts, restarts),
        )

        def final(y0):
            sol = solve(heat, solver, y0, jnp.array([0.0, 0.25]), **fixed)
            return sol.ys[-1], sol.result == diffrax.RESULTS.successful

        _, pull_back, ok = jax.vjp(final, y0, has_aux=True)
        return ok, pull_back(cotangent)[0]

    # From rest the forward solves are trivial. The cotangent's square underflows in float32.
    rest, cotangent = np.zeros(SIZE), 1e-25 * ROUGH
    ok, gradient = run(rest, cotangent, 500)
    assert ok and relative_error(1e25 * gradient, expm(0.25 * HEAT) @ ROUGH) < 1e-3
    ok, gradient = run(rest, cotangent, 1)
    assert ok and np.isnan(gradient).all()
    # With a fixed step size a forward failure cannot be retried, so it ends the solve.
    ok, _ = run(ROUGH, cotangent, 1)
    assert not ok


class Tracking(eqx.Module):
    """y' = rate (y - sin t) + cos t, which y = sin t solves at any rate."""

    rate: jax.Array

    def __call__(self, t, y, args):
        return {"u": self.rate * y["u"] + self.nonstiff(t, y, args)["u"]}

    def nonstiff(self, t, y, args):
        return {"u": jnp.cos(t) - self.rate * jnp.sin(t)}

    def resolvent(self, h, y):
        return {"u": y["u"] / (1 - h * self.rate)}


@pytest.mark.wide
def test_the_split_solves_a_batch_of_pytrees_backwards_in_time(float64):
    ts = jnp.array([2.0, 1.9, 1.0])

    def total(rate):
        ys = solve(Tracking(rate), SplitKenCarp(), {"u": np.sin(2.0) + 1}, ts, dt0=-0.01).ys["u"]
        return ys.sum(), ys

    # The members need different numbers of steps.
    rates = np.array([0.5, 30.0])
    d_rates, ys = jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(rates)
    elapsed = np.asarray(ts) - 2
    transient = np.exp(np.outer(rates, elapsed))
    np.testing.assert_allclose(ys, np.sin(np.asarray(ts)) + transient, atol=3e-5)
    np.testing.assert_allclose(d_rates, transient @ elapsed, atol=3e-5)


def test_the_resolvent_inverts_the_diffusion_on_an_odd_grid(float64):
    field = reaction_diffusion(3, key=jax.random.key(0))
    y = np.random.default_rng(0).normal(size=(4, 5, 3))

    @jax.jit
    def round_trip(y):
        z = field.resolvent(0.1, y)
        return z - 0.1 * (field(0.0, z, None) - field.nonstiff(0.0, z, None))

    np.testing.assert_allclose(round_trip(y), y, atol=1e-12)


def test_bad_input_names_the_remedy():
    ts = jnp.array([0.0, 1.0])
    with pytest.raises(TypeError, match="use KrylovKvaerno"):
        solve(heat, SplitKenCarp(), ROUGH, ts, dt0=0.1)
    with pytest.raises(ValueError, match="Give both"):
        KrylovKvaerno(rtol=1e-3)
    with pytest.raises(ValueError, match="restart must be a positive integer"):
        KrylovKvaerno(restart=0)
    with pytest.raises(ValueError, match="channels last"):
        reaction_diffusion(2, key=jax.random.key(0))(0.0, jnp.ones((2, 4, 4)), None)
