"""Samples that sit a step or an output out, where the function has no derivative."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import node_train as nt
from node_train.adjoints import CheckpointAdjoint, ReplayAdjoint
from node_train.adjoints.checkpoint import DirectAdjoint

ADJOINTS = {
    "stages": ReplayAdjoint("stages", 3, 2, 12),
    "activations": ReplayAdjoint("activations", 3, 2, 12),
    "deferred": ReplayAdjoint("activations", 3, 2, 12, deferred=2),
    "checkpoint": CheckpointAdjoint(3),
    "direct": DirectAdjoint(),
}
SOLVERS = {
    "heun": diffrax.Heun(),
    "bosh3": diffrax.Bosh3(),
    "half": diffrax.HalfSolver(diffrax.Midpoint()),
    "implicit": diffrax.ImplicitEuler(),
}
DRAG, MASSES = jnp.array(0.3), jnp.array([0.1, 1.0, 10.0])


def speed(drag, mass, solver, adjoint):
    """Of a body that falls from rest. The first step is too long for the lightest."""
    term = diffrax.ODETerm(lambda t, v, _: 9.81 - drag / mass * jnp.linalg.norm(v) * v)
    options = {"stepsize_controller": diffrax.PIDController(1e-3, 1e-4), "max_steps": 128}
    return diffrax.diffeqsolve(term, solver, 0, 1, 0.5, jnp.zeros(1), adjoint=adjoint, **options).ys


def exact_speed(drag, mass):
    return jnp.sqrt(9.81 * mass / drag) * jnp.tanh(jnp.sqrt(9.81 * drag / mass))


@pytest.mark.wide_cases("implicit", "half-a", "half-c", "bosh3-c", "bosh3-s", "bosh3-d", "heun-a")
@pytest.mark.parametrize(
    ("solver", "adjoint"),
    [
        *[(x, y) for x in ("heun", "bosh3", "half") for y in ("stages", "activations")],
        *[(x, "checkpoint") for x in ("heun", "bosh3", "half", "implicit")],
        ("implicit", "stages"),
        ("bosh3", "deferred"),
    ],
)
def test_a_fall_from_rest_has_the_gradient_of_its_closed_form(solver, adjoint):
    solved = functools.partial(speed, solver=SOLVERS[solver], adjoint=ADJOINTS[adjoint])
    found, exact = (
        jax.jit(jax.grad(lambda drag, f=f: jax.vmap(f, (None, 0))(drag, MASSES).sum()))(DRAG)
        for f in (solved, exact_speed)
    )
    np.testing.assert_allclose(found, exact, rtol=2e-2)


@pytest.mark.wide_cases("half")
@pytest.mark.parametrize(("solver", "adjoint"), [("heun", "activations"), ("half", "stages")])
def test_nothing_is_read_before_it_is_written(solver, adjoint, monkeypatch):
    """On a GPU `lax.empty` holds whatever was there, and on a CPU zeros."""

    def spoilt(shape, dtype):
        return jnp.full(shape, np.nan if jnp.issubdtype(dtype, jnp.inexact) else 99, dtype)

    monkeypatch.setattr(jax.lax, "empty", spoilt)
    # No earlier trace has this layout.
    adjoint = ReplayAdjoint(adjoint, 5, 3, 11)
    solved = jax.vmap(lambda *xs: speed(*xs, SOLVERS[solver], adjoint)[0, 0], (None, 0))
    found = jax.jit(jax.grad(lambda drag: solved(drag, MASSES).sum()))(DRAG)
    exact = jax.grad(lambda drag: exact_speed(drag, MASSES).sum())(DRAG)
    np.testing.assert_allclose(found, exact, rtol=2e-2)


@pytest.mark.wide
@pytest.mark.parametrize("solver", ["heun", "half"])
def test_a_vmap_around_the_gradient_has_idle_samples_too(solver):
    solved = functools.partial(speed, solver=SOLVERS[solver], adjoint=ADJOINTS["stages"])
    found, exact = (
        jax.jit(jax.vmap(jax.grad(lambda *x, f=f: f(*x).sum()), (None, 0)))(DRAG, MASSES)
        for f in (solved, exact_speed)
    )
    np.testing.assert_allclose(found, exact, rtol=2e-2)


def test_a_finished_sample_takes_no_more_steps_under_a_vmap_around_the_gradient():
    def end(rate, t1, adjoint):
        term, solver = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.LeapfrogMidpoint()
        return diffrax.diffeqsolve(term, solver, 0, t1, 0.25, 1.0, adjoint=adjoint).ys[0]

    each = jax.vmap(jax.value_and_grad(end), (None, 0, None))
    found = jax.jit(lambda: each(0.5, jnp.array([0.5, 1.25]), ADJOINTS["stages"]))()
    # Two steps of the leapfrog give 1 - 2 h rate (1 - h rate).
    np.testing.assert_allclose([x[0] for x in found], [0.78125, -0.375], rtol=1e-5)


@pytest.mark.wide_cases("checkpoint-", "stages-outside", "stages-nested")
@pytest.mark.parametrize("layout", ["inside", "outside", "nested"])
@pytest.mark.parametrize("adjoint", ["stages", "checkpoint"])
def test_a_saved_function_is_differentiated_only_where_it_is_saved(adjoint, layout):
    """Each sample's logarithm has its own edge, at which that sample starts."""

    def logs(weights, edge, ts):
        rate, scale = weights
        saveat = diffrax.SaveAt(ts=ts, fn=lambda t, y, _: scale * jnp.log(y - edge))
        options = {"saveat": saveat, "adjoint": ADJOINTS[adjoint], "max_steps": 8}
        term = diffrax.ODETerm(lambda t, y, _: rate)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, ts[-1], 0.5, edge, **options).ys.sum()

    weights, edges = jnp.array([2.0, 3.0]), jnp.array([0.0, 5.0])
    ts = jnp.array([[0.25, 0.375, 1.0], [0.75, 1.25, 2.0]])

    def summed(fn):
        return lambda weights, *xs: jax.vmap(fn, (None, 0, 0))(weights, *xs).sum(0)

    gradient = {
        "inside": jax.grad(summed(logs)),
        "outside": summed(jax.grad(logs)),
        "nested": lambda w, edges, ts: jax.grad(summed(summed(logs)))(
            w, edges[:, None], ts[:, None]
        ),
    }[layout]
    exact = [6 * 3 / 2, np.log(2 * ts).sum()]
    np.testing.assert_allclose(jax.jit(gradient)(weights, edges, ts), exact, rtol=1e-4)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["direct", "reversible"])
def test_tanks_fill_from_empty_under_the_other_adjoints(name):
    solver, adjoint = diffrax.Midpoint(), ADJOINTS["direct"]
    if name == "reversible":
        solver, adjoint = nt.adjoints.Reversible(solver, 0.9), nt.adjoints.ReversibleAdjoint()

    def loss(drain):
        def level(end):
            term = diffrax.ODETerm(lambda t, h, _: 1 - drain * jnp.sqrt(h))
            options = {"adjoint": adjoint, "max_steps": 16}
            return diffrax.diffeqsolve(term, solver, 0, end, 0.125, 0.0, **options).ys

        return jax.vmap(level)(jnp.array([0.5, 1.0])).sum()

    both = jax.jit(jax.value_and_grad(loss))
    difference = (both(0.51)[0] - both(0.49)[0]) / 0.02
    np.testing.assert_allclose(both(0.5)[1], difference, rtol=1e-2)
