"""The weights' gradient is the same when its products are taken out of the backward loop."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

import node_train as nt
from node_train.adjoints import ReplayAdjoint
from node_train.adjoints.replay.deferred import DeferredPullback
from node_train.adjoints.replay.transposed_weights import with_transposed_weights
from node_train.strategies.allowed import pinned_from_json

RNG = np.random.default_rng(0)


def normal(*shape):
    return (RNG.normal(size=shape) / 4).astype(np.float32)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, bar: (jnp.clip(bar, -0.01, 0.01),))


def mlp(weights, y):
    first, bias, second = weights
    return second @ jnp.tanh(first @ y + bias)


def convolved(weights, y, **options):
    x = jax.lax.conv_general_dilated(y.reshape(1, 8, 2), weights[0], (1,), "SAME", **options)
    return jnp.sin(x).ravel()


DENSE = [normal(16, 16), normal(16), normal(16, 16)]
# Each field, its weights, and which of those are deferred.
FIELDS = {
    "mlp": (mlp, DENSE, [True] * 3),
    "potential": (jax.grad(lambda w, y: jnp.sum(mlp(w, y) ** 2), 1), DENSE, [True] * 3),
    "tied": (lambda w, y: w[0].T @ jnp.tanh(w[0] @ y), DENSE[:1], [True]),
    "scaled": (lambda w, y: jnp.tanh((3 * w[0][:, ::-1]) @ y), DENSE[:1], [True]),
    "complex": (lambda w, y: jnp.sin(w[0] @ y).imag, [DENSE[0] + 1j * DENSE[2]], [True]),
    "convolution": (convolved, [normal(8, 8, 3)], [True]),
    "grouped": (functools.partial(convolved, feature_group_count=2), [normal(8, 4, 3)], None),
    "clipped": (lambda w, y: jnp.tanh(clipped(w[0]) @ y), DENSE[:1], [False]),
    "unused": (lambda w, y: jnp.tanh(w[0] @ y), DENSE[::2], [True, False]),
}


@pytest.mark.parametrize("name", FIELDS)
def test_the_two_parts_of_a_pullback_add_up_to_the_sum_over_its_stages(name):
    field, weights, expected = FIELDS[name]
    ys, bars = normal(5, 2, 16), normal(5, 2, 16)

    def pull(y, bar):
        return jax.vjp(jax.vmap(field, (None, 0)), weights, y)[1](bar)

    @jax.jit
    def in_two_parts(ys, bars):
        split = DeferredPullback(pull, ys[0], bars[0])
        now, y_bars, factors = jax.vmap(split.at_stage)(ys, bars)
        rows = [jnp.concatenate(x) for x in zip(factors, split.blank(2), strict=True)]
        records = jnp.concatenate([ys, jnp.nan * ys[:2]])
        return now, split.summed(records, rows, jnp.arange(7) < 5), y_bars

    now, later, y_bars = in_two_parts(ys, bars)
    assert expected in (None, [x is None for x in now])
    found = [y if x is None else x.sum(0) for x, y in zip(now, later, strict=True)], y_bars
    parts, y_bars = jax.jit(jax.vmap(pull))(ys, bars)
    assert relative_error(found, ([x.sum(0) for x in parts], y_bars)) < 1e-5


@pytest.mark.parametrize("layout", ["oi,bi->bo", "io,bi->bo", "bi,io->bo", "bi,oi->bo"])
def test_transposed_weights_change_no_first_or_second_derivative(layout):
    def field(weights, y):
        operands = (y, 2 * weights) if layout.startswith("b") else (2 * weights, y)
        return jnp.sin(jnp.einsum(layout, *operands))

    def transposed(weights, y):
        rewritten = with_transposed_weights(field, weights, y)
        assert rewritten is not field
        return rewritten(weights, y)

    def derivatives(fn):
        first = jax.value_and_grad(lambda *args: jnp.sum(fn(*args) ** 2), (0, 1))
        return jax.jit(lambda *args: jax.jvp(first, args, args))

    args = normal(96, 96) / 9, normal(3, 96)
    assert relative_error(derivatives(transposed)(*args), derivatives(field)(*args)) < 1e-5


def gradient(weights, starts, adjoint=None, **options):
    def end(weights, y0):
        term = diffrax.ODETerm(lambda t, y, _: mlp(weights, y))
        return diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 1, 0.1, y0, adjoint=adjoint, **options
        ).ys

    return jax.grad(lambda weights: jnp.sum(jax.vmap(end, (None, 0))(weights, starts) ** 2))(
        weights
    )


@pytest.mark.parametrize(
    ("window", "deferred"), [(16, 4), pytest.param(3, 2, marks=pytest.mark.wide)]
)
def test_groups_of_steps_that_do_not_divide_the_solve_give_the_gradient_of_diffrax(
    window, deferred
):
    adjoints = (
        ReplayAdjoint("activations", window, 2, 10, deferred=deferred),
        diffrax.RecursiveCheckpointAdjoint(),
    )
    steps = (jax.jit(functools.partial(gradient, adjoint=x, max_steps=16)) for x in adjoints)
    starts = normal(2, 16)
    assert relative_error(*(step(DENSE, starts) for step in steps)) < 1e-5


@pytest.mark.wide
def test_the_planner_defers_where_the_weights_outweigh_the_activations():
    weights = [normal(512, 64), normal(512), normal(64, 512) / 9]

    def plan(samples, budget="64MiB"):
        return nt.plan(
            gradient, weights, normal(samples, 64), budget=budget, steps=1, progress=False
        )

    small, large = plan(2), plan(256)
    assert small.adjoint.deferred and not large.adjoint.deferred
    assert pinned_from_json(small.to_json()["adjoint"]) == small.candidate
    stock = jax.jit(functools.partial(gradient, adjoint=diffrax.RecursiveCheckpointAdjoint()))
    starts = normal(2, 64)
    assert relative_error(small.step(weights, starts), stock(weights, starts)) < 1e-5


def test_only_stored_activations_can_be_deferred():
    with pytest.raises(ValueError, match='needs keep="activations"'):
        ReplayAdjoint("stages", 4, 2, 10, deferred=2)
