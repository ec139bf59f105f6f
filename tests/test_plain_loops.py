"""Training loops in the shape of diffrax's own examples, in which only the decorator differs."""

import functools

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from helpers import KEY, flat

import node_train as nt

TS = jnp.linspace(0, 2, 6)
YS = jnp.sin(TS[None, :, None] + jr.uniform(KEY, (8, 1, 2)))


def mlp(inputs, outputs, **options):
    return eqx.nn.MLP(inputs, outputs, 8, 1, activation=jax.nn.softplus, key=KEY, **options)


def adaptive(term, ts, y0, **options):
    options |= {"stepsize_controller": diffrax.PIDController(rtol=1e-3, atol=1e-6)}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), ts[0], ts[-1], None, y0, **options).ys


def neural_ode():
    def loss(net, ys, key):
        term = diffrax.ODETerm(lambda t, y, args: net(y))
        ts = TS[: ys.shape[1]]
        predicted = jax.vmap(lambda y0: adaptive(term, ts, y0, saveat=diffrax.SaveAt(ts=ts)))
        return jnp.mean((predicted(ys[:, 0]) - ys) ** 2)

    # It trains on the start of each series first.
    return mlp(2, 2), loss, [YS[:, :3], YS]


def neural_cde():
    def logit(model, coefficients):
        path = diffrax.CubicInterpolation(TS, coefficients)
        term = diffrax.ControlTerm(lambda t, y, args: model[1](y).reshape(3, 2), path).to_ode()
        return model[2](adaptive(term, TS, model[0](path.evaluate(TS[0])))[-1])

    def loss(model, ys, key):
        coefficients = jax.vmap(diffrax.backward_hermite_coefficients, (None, 0))(TS, ys)
        logits = jax.vmap(logit, (None, 0))(model, coefficients)
        return optax.sigmoid_binary_cross_entropy(logits, ys[:, 0, 0] > 0.4).mean()

    return (mlp(2, 3), mlp(3, 6, final_activation=jnp.tanh), mlp(3, "scalar")), loss, [YS]


def latent_ode():
    def one(model, ys, key):
        cell, to_latent, net = model
        hidden = jax.lax.scan(lambda h, y: (cell(y, h), None), jnp.zeros(4), ys[::-1])[0]
        mean, log_std = jnp.split(to_latent(hidden), 2)
        start = mean + jnp.exp(log_std) * jr.normal(key, (2,))
        term, saveat = diffrax.ODETerm(lambda t, y, args: net(y)), diffrax.SaveAt(ts=TS)
        found = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.4, start, saveat=saveat).ys
        return jnp.sum((found - ys) ** 2) + jnp.sum(mean**2 + jnp.exp(2 * log_std) - 2 * log_std)

    def loss(model, ys, key):
        return jax.vmap(one, (None, 0, 0))(model, ys, jr.split(key, len(ys))).mean() / 20

    return (eqx.nn.GRUCell(2, 4, key=KEY), mlp(4, 4), mlp(2, 2)), loss, [YS]


def normalising_flow():
    def with_divergence(t, state, net):
        rate, pull = jax.vjp(lambda y: net(jnp.append(y, t)), state[0])
        return rate, jnp.trace(jax.vmap(pull)(jnp.eye(2))[0])

    def log_likelihood(nets, y):
        state, term = (y, 0.0), diffrax.ODETerm(with_divergence)
        for net in nets:
            ys = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.5, 0, -0.1, state, net).ys
            state = jax.tree.map(lambda x: x[0], ys)
        return state[1] - 0.5 * jnp.sum(state[0] ** 2)

    def loss(nets, ys, key):
        return -jax.vmap(log_likelihood, (None, 0))(nets, ys[:, 0]).mean()

    return [mlp(3, 2), mlp(3, 2)], loss, [YS]


def neural_sde():
    def path(model, y0, key):
        noise = diffrax.VirtualBrownianTree(0, 2, 0.1, (2,), key)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, y, args: model[0](y)),
            diffrax.ControlTerm(lambda t, y, args: model[1](y).reshape(2, 2), noise),
        )
        solver, saveat = diffrax.ReversibleHeun(), diffrax.SaveAt(ts=TS)
        return diffrax.diffeqsolve(terms, solver, 0, 2, 0.25, y0, saveat=saveat).ys

    def loss(model, ys, key):
        made = jax.vmap(path, (None, 0, 0))(model, ys[:, 0], jr.split(key, len(ys)))
        return jnp.mean((made.mean(0) - ys.mean(0)) ** 2)

    return (mlp(2, 2), mlp(2, 4, final_activation=jnp.tanh)), loss, [YS]


def trained(decorator, model, loss, batches):
    optimiser = optax.sgd(0.02, momentum=0.5)

    @decorator
    def make_step(model, opt_state, ys, *, key):
        value, grads = eqx.filter_value_and_grad(loss)(model, ys, key)
        updates, opt_state = optimiser.update(grads, opt_state)
        return value, eqx.apply_updates(model, updates), opt_state

    opt_state = optimiser.init(eqx.filter(model, eqx.is_inexact_array))
    for step, ys in enumerate(batch for batch in batches for _ in range(3)):
        _, model, opt_state = make_step(model, opt_state, ys, key=jr.key(step))
    return flat(model)


OTHERS = neural_cde, latent_ode, normalising_flow, neural_sde


@pytest.mark.wide
@pytest.mark.parametrize(
    "example", [neural_ode, *(pytest.param(x, marks=pytest.mark.release) for x in OTHERS)]
)
def test_a_loop_trains_as_it_does_under_filter_jit(example):
    model, *problem = example()
    ours = trained(functools.partial(nt.jit, budget="64MiB", steps=3), model, *problem)
    stock = trained(eqx.filter_jit, model, *problem)
    assert np.linalg.norm(ours - stock) < 0.01 * np.linalg.norm(stock - flat(model))


def moved(field, y0):
    term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(field(y)))
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, y0, max_steps=4).ys[0]


@pytest.mark.wide
def test_a_linen_loop_trains_as_under_jit_and_is_planned_twice():
    net, traces = linen.Dense(2), []
    first = TrainState.create(apply_fn=net.apply, params=net.init(KEY, YS), tx=optax.adam(0.1))

    def step(state, y0):
        traces.append(0)
        loss = lambda params: moved(functools.partial(state.apply_fn, params), y0).var()  # noqa: E731
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    def train(step):
        state = step(step(first, YS), YS)
        traces.clear()
        state = step(step(state, YS), YS)
        assert state.step == 4 and not traces
        return flat(state.params)

    ours = train(nt.jit(step, steps=4, progress=False))
    np.testing.assert_allclose(ours, train(jax.jit(step)), atol=1e-5)


@pytest.mark.wide
def test_an_nnx_loop_trains_as_under_its_own_jit():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.layer = nnx.BatchNorm(2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
            self.dropout, self.tied = nnx.Dropout(0.3, rngs=rngs), self.layer

        def __call__(self, x):
            graph, weights = nnx.split(self.layer)
            x = self.tied(self.dropout(self.norm(x)))
            return moved(lambda y: nnx.merge(graph, weights)(y), x)

    def step(model, y0, *, optimiser):
        value, grads = nnx.value_and_grad(lambda model: model(y0).var())(model)
        optimiser.update(model, grads)
        return value, model

    def train(step):
        model = Model(nnx.Rngs(0))
        optimiser = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.5), wrt=nnx.Param)
        values, models = zip(*(step(model, YS, optimiser=optimiser) for _ in range(3)), strict=True)
        assert models[-1] is model and model.tied is model.layer and optimiser.step[...] == 3
        return flat((values, nnx.state(model, (nnx.Param, nnx.BatchStat))))

    ours = train(nt.jit(step, steps=3, progress=False))
    np.testing.assert_allclose(ours, train(nnx.jit(step)), atol=1e-5)
