"""Derivatives of a solve other than one gradient are planned, and equal stock diffrax's."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import lines, relative_error

import node_train as nt
from node_train.adjoints.checkpoint import DirectAdjoint
from node_train.adjoints.derivatives import with_any_derivative

pytestmark = pytest.mark.usefixtures("float64")
RNG = np.random.default_rng(0)
WEIGHTS, STARTS = RNG.normal(size=(3, 3)), RNG.normal(size=(4, 3))


def mix(weights, y):
    return jnp.sin(weights @ y) * y


def gradient_only(weights, y):
    """`mix`, in `while` loops that JAX can differentiate again only in forward mode."""

    def once(fn, *args):
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *args))
        return jax.lax.while_loop(lambda x: x[0], lambda _: (False, fn(*args)), (True, zeros))[1]

    call = jax.custom_vjp(functools.partial(once, mix))
    call.defvjp(
        lambda *args: (once(mix, *args), args),
        lambda args, bar: once(lambda: jax.vjp(mix, *args)[1](bar)),
    )
    return with_any_derivative(lambda inputs: [call(*inputs)], [weights, y])[0]


def drawn_derivative(rng, fn):
    """A function of the same two arguments, which takes one more derivative or `vmap` of `fn`."""
    kind, argument = rng.integers(5), int(rng.integers(2))

    def pulled(*args):
        out, pull = jax.vjp(fn, *args)
        return jnp.sin(pull(jnp.cos(out))[argument])

    def transposed_again(*args):
        out, pull = jax.vjp(fn, *args)
        return jax.linear_transpose(pull, out)(args)[0]

    return [
        pulled,
        transposed_again,
        lambda *args: jax.jvp(fn, args, tuple(map(jnp.cos, args)))[1],
        lambda *args: jax.jacfwd(fn, argument, holomorphic=jnp.iscomplexobj(args[0]))(*args).sum(
            -1
        ),
        lambda weights, y: jax.vmap(fn, (None, 1))(weights, jnp.stack([y, y**2], 1)).prod(0),
    ][kind]


@pytest.mark.parametrize("seed", range(12))
def test_any_tower_of_derivatives_follows_from_the_gradient(seed):
    def tower(fn):
        rng = np.random.default_rng(seed)
        for _ in range(2):
            fn = drawn_derivative(rng, fn)
        return jax.jit(jax.grad(lambda *args: jnp.sum(fn(*args) ** 2).real, (0, 1)))

    args = [x * (0.5 + 0.2j if seed % 4 == 3 else 1) for x in (WEIGHTS, STARTS[0])]
    assert relative_error(tower(gradient_only)(*args), tower(mix)(*args)) < 1e-10


ADAPTIVE = {"solver": diffrax.Tsit5(), "stepsize_controller": diffrax.PIDController(1e-7, 1e-9)}
SETTINGS = {
    "fixed": {"solver": diffrax.Heun()},
    "adaptive": ADAPTIVE,
    "saved": ADAPTIVE
    | {"saveat": diffrax.SaveAt(ts=[0.2, 0.4], t1=True, fn=lambda t, y, w: jnp.exp(w @ y))},
    "wrapped": {"solver": diffrax.HalfSolver(diffrax.Midpoint())},
}


def end(settings, adjoint, weights, y, t1=1.0):
    term = diffrax.ODETerm(lambda t, y, weights: jnp.tanh(weights @ y + t))
    options = settings | {"adjoint": adjoint, "max_steps": 256}
    return diffrax.diffeqsolve(term, t0=0, t1=t1, dt0=0.15, y0=y, args=weights, **options).ys.sum(0)


def penalty(end, weights, starts):
    slopes = jax.vmap(jax.grad(lambda w, y: jnp.sum(end(w, y) ** 2), 1), (None, 0))
    return jax.grad(lambda w: jnp.sum(slopes(w, starts) ** 2))(weights)


def meta_learning(end, weights, starts):
    def loss(w, starts):
        return jnp.mean(jax.vmap(end, (None, 0))(w, starts) ** 2)

    return jax.grad(lambda w: loss(w - 0.1 * jax.grad(loss)(w, starts[:2]), starts[2:]))(weights)


def hessian(end, weights, starts):
    return jax.hessian(lambda y: jnp.sum(end(weights, y) ** 2))(starts[0])


def second(fn, x):
    ones = jnp.ones_like(x)
    return jax.jvp(lambda x: jax.jvp(fn, (x,), (ones,))[1], (x,), (ones,))[1]


def curvature(end, weights, starts):
    def loss(w):
        return jnp.sum(jax.vmap(lambda y: second(functools.partial(end, w), y))(starts) ** 2)

    return jax.grad(loss)(weights)


def in_time(end, weights, starts):
    def loss(w):
        rate = jax.vmap(lambda y, t1: jax.grad(lambda t1: end(w, y, t1).sum())(t1))
        return jnp.sum(rate(starts, jnp.linspace(0.5, 1, len(starts))) ** 2)

    return jax.grad(loss)(weights)


def jacobian(end, weights, starts):
    return jax.jacfwd(lambda w: jax.vmap(end, (None, 0))(w, starts))(weights)


def planned_and_stock(loss, settings, **options):
    def step(weights, starts, adjoint=None):
        return loss(functools.partial(end, settings, adjoint), weights, starts)

    options = {"budget": "64MiB", "steps": 1, "progress": False} | options
    found = nt.plan(step, WEIGHTS, STARTS, **options)
    # diffrax's own fails on a wrapped solver.
    direct = DirectAdjoint() if settings is SETTINGS["wrapped"] else diffrax.DirectAdjoint()
    stock = jax.jit(functools.partial(step, adjoint=direct))
    return found, relative_error(found.step(WEIGHTS, STARTS), stock(WEIGHTS, STARTS))


IN_CI = [(penalty, "saved"), (curvature, "adaptive"), (hessian, "fixed")]
CASES = [
    pytest.param(
        loss, name, marks=pytest.mark.wide if (loss, name) in IN_CI else pytest.mark.release
    )
    for loss in (penalty, meta_learning, hessian, curvature, in_time)
    for name in SETTINGS
    # Only Runge-Kutta's own steps are replayed with a gradient in times.
    if (loss, name) != (in_time, "wrapped")
]


@pytest.mark.parametrize(("loss", "name"), CASES)
def test_second_derivatives_are_replayed_and_equal_those_of_stock_diffrax(loss, name):
    found, error = planned_and_stock(loss, SETTINGS[name])
    assert error < 1e-6
    assert found.candidate.higher_order and "higher derivatives" in str(found)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["saved", "wrapped"])
def test_forward_mode_alone_stores_nothing(name):
    found, error = planned_and_stock(jacobian, SETTINGS[name])
    assert error < 1e-6
    assert (found.strategy, found.checkpoints, found.compilations) == ("forward", 0, 1)


def decay_penalty(field, max_steps=4096):
    """Four Euler steps of y' = -rate * y, for which the gradient at 0.5 is -2 * 0.875**7."""

    def end(rate, y):
        term = diffrax.ODETerm(lambda t, y, _: field(rate, y))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, y, max_steps=max_steps).ys[0]

    slopes = jax.vmap(jax.grad(end, 1), (None, 0))
    return jax.grad(lambda rate, starts: jnp.mean(slopes(rate, starts) ** 2))


def test_the_memory_of_a_second_derivative_does_not_follow_max_steps():
    step = nt.jit(
        decay_penalty(lambda rate, y: -rate * y, 10**6), budget="4MiB", steps=1, progress=False
    )
    assert step(jnp.array(0.5), jnp.ones(8)) == pytest.approx(-2 * 0.875**7)
    assert step.plan.strategy != "DirectAdjoint" and step.plan.predicted_bytes < 2**19


@pytest.mark.wide
def test_second_derivatives_run_in_microbatches_at_the_least_budget():
    step, args = decay_penalty(lambda rate, y: -rate * y), (jnp.array(0.5), jnp.ones(2**15))
    with pytest.raises(nt.BudgetError) as refusal:
        nt.plan(step, *args, budget="1MiB", progress=False)
    found = nt.plan(step, *args, budget=refusal.value.minimum_bytes, steps=1, progress=False)
    assert found.candidate.samples_at_once and found.step(*args) == pytest.approx(-2 * 0.875**7)


@pytest.mark.wide
def test_a_field_without_a_forward_mode_falls_back_to_the_direct_adjoint():
    product = jax.custom_vjp(jnp.multiply)
    product.defvjp(lambda a, b: (a * b, (a, b)), lambda kept, bar: (bar * kept[1], bar * kept[0]))
    step, args = decay_penalty(lambda rate, y: -product(rate, y), 16), (jnp.array(0.5), jnp.ones(2))
    found = nt.plan(step, *args, budget="64MiB", steps=1, progress=False)
    assert found.strategy == "DirectAdjoint" and "has no forward mode" in str(found)
    assert found.step(*args) == pytest.approx(-2 * 0.875**7)


@pytest.mark.wide
def test_a_physics_informed_loss_is_trained_and_validated(tmp_path):
    def errors(rate, starts):
        def end(y):
            term = diffrax.ODETerm(lambda t, y, _: -rate * y)
            return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, y).ys[0]

        return {"loss": jax.vmap(jax.jacfwd(end))(starts) ** 2}

    def loss(rate, starts):
        return errors(rate, starts)["loss"].mean()

    problem = jnp.array(0.5), loss, optax.sgd(0.1), lambda _: np.ones(4)
    validation = nt.Evaluation(errors, np.ones(3))
    found = nt.fit(*problem, steps=1, budget="64MiB", run_dir=tmp_path, validation=validation)
    rate = 0.5 + 0.2 * 0.875**7
    assert found.model == pytest.approx(rate) and found.plan.candidate.higher_order
    scores = lines(tmp_path / "steps.jsonl")[-1]["validation"]
    assert scores["loss"] == pytest.approx((1 - rate / 4) ** 8)
