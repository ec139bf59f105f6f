"""Solves that take their batch in parts or on several devices, against closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import node_train as nt
from node_train.adjoints import CheckpointAdjoint, ReplayAdjoint, SplitAdjoint
from node_train.adjoints.checkpoint import DirectAdjoint
from node_train.adjoints.closure import equations
from node_train.adjoints.shared import SharedAdjoint

REPLAY, CHECKPOINT = ReplayAdjoint("stages", 2, 1, 4), CheckpointAdjoint(2)
MESH = jax.sharding.Mesh(jax.devices()[:2], ("samples",))
RATES, STARTS = jnp.array([0.3, 0.5, 0.9]), jnp.linspace(0.5, 2, 7)


def solved(rate, y0, adjoint):
    options = {"dt": 0.25, "solver": diffrax.Euler(), "throw": False, "adjoint": adjoint}
    return nt.solve(lambda t, y, _: -rate * y, y0, [0, 1], **options)


def end(rate, y0, adjoint):
    """Four Euler steps, or with no adjoint their closed form."""
    return y0 * (1 - rate / 4) ** 4 if adjoint is None else solved(rate, y0, adjoint).ys[-1]


def coupled(rates, starts, adjoint):
    """An ensemble of three on seven samples, with a loss that compares all with all."""
    each = jax.vmap(jax.vmap(end, (None, 0, None)), (0, None, None))
    ends = each(rates, starts, adjoint)
    return jnp.sum(jnp.sin(ends[:, None] * ends.T[:3, :, None]) * jnp.arange(7.0)[None, None])


@pytest.mark.wide_cases("checkpoint")
@pytest.mark.parametrize(
    "adjoint",
    [
        SplitAdjoint(REPLAY, 3),
        SplitAdjoint(REPLAY, 15),
        SplitAdjoint(CHECKPOINT, 3),
        SharedAdjoint(CHECKPOINT, MESH),
        SharedAdjoint(SplitAdjoint(REPLAY, 2), MESH),
    ],
    ids=["inner", "outer", "checkpoint", "devices", "devices and parts"],
)
def test_nested_and_uneven_batches_give_the_whole_gradient(adjoint):
    found = jax.jit(jax.value_and_grad(lambda *x: coupled(*x, adjoint), (0, 1)))(RATES, STARTS)
    expected = jax.value_and_grad(lambda *x: coupled(*x, None), (0, 1))(RATES, STARTS)
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("derivative", "adjoint"),
    [(jax.grad, REPLAY), (jax.jacfwd, DirectAdjoint())],
    ids=["reverse", "forward"],
)
def test_a_vmap_outside_the_derivative_is_split_too(derivative, adjoint):
    def slopes(adjoint):
        return jax.vmap(derivative(lambda rate, y0: end(rate, y0, adjoint)), (None, 0))

    traced = jax.jit(slopes(SplitAdjoint(adjoint, 2))).trace(0.5, STARTS)
    assert "tensor<4x2xf32>" in traced.lower().as_text()
    np.testing.assert_allclose(
        traced.lower().compile()(0.5, STARTS), slopes(None)(0.5, STARTS), rtol=1e-5
    )


@pytest.mark.wide
def test_a_gradient_penalty_for_each_sample_is_split():
    def penalty(rate, adjoint):
        slope = jax.grad(lambda y0: end(rate, y0, adjoint) ** 2)
        return jnp.sum(jax.vmap(slope)(STARTS) ** 2)

    found = jax.jit(jax.grad(lambda rate: penalty(rate, SplitAdjoint(DirectAdjoint(), 3))))(0.5)
    assert found == pytest.approx(float(jax.grad(penalty)(0.5, None)), rel=1e-5)


def test_times_that_the_samples_share_stay_shared_and_constant():
    def loss(rate):
        def one(y0):
            solution = solved(rate, y0, SplitAdjoint(CHECKPOINT, 2))
            # This refuses to be differentiated, as a Brownian path's times do.
            return solution.ys[-1], refusing(solution.ts)

        ys, ts = jax.vmap(one, out_axes=(0, None))(STARTS)
        return ys.sum() + ts.sum()

    refusing = jax.custom_jvp(lambda x: x)
    refusing.defjvp(lambda *_: pytest.fail("The times were differentiated."))
    assert jax.eval_shape(jax.grad(loss), 0.5).shape == ()


def test_the_first_step_is_chosen_in_parts_too():
    def loss(weight, y0):
        def field(t, y, _):
            return jnp.tanh(y * weight).mean()

        options = {"batched": True, "throw": False, "adjoint": SplitAdjoint(REPLAY, 4)}
        return nt.solve(field, y0, [0, 1], solver=diffrax.Heun(), max_steps=8, **options).ys.sum()

    text = jax.jit(jax.grad(loss)).lower(jnp.ones(13), jnp.ones(20)).as_text()
    assert "4x13xf32" in text and "20x13xf32" not in text


def test_each_device_runs_its_own_loop():
    traced = jax.make_jaxpr(jax.grad(lambda *x: coupled(*x, SharedAdjoint(REPLAY, MESH))))
    jaxpr = traced(RATES, STARTS).jaxpr
    shared = [e.params["jaxpr"] for e in equations(jaxpr) if e.primitive.name == "shard_map"]

    def loops(jaxpr):
        return sum(e.primitive.name == "while" for e in equations(jaxpr))

    assert loops(jaxpr) == sum(map(loops, shared)) > 0


def wide_loss(weight, y0, *, adjoint, outside=False, batched=True):
    def field(t, y, _):
        return jnp.tanh(y[..., None] * weight[(None,) * y.ndim]).mean(-1)

    options = {"dt": 0.5, "solver": diffrax.Euler(), "throw": False, "adjoint": adjoint}
    solution = nt.solve(field, y0, [0, 1], batched=batched, **options)
    ends = solution.ys[:, -1] if batched else solution.ys[-1]
    pairs = jnp.tanh(ends[:, None] * jnp.arange(2048.0)[None]) @ jnp.ones((2048, 2))
    return (jnp.sum(pairs**2, 1) if outside else ends**2), solution


@pytest.mark.wide
@pytest.mark.parametrize(
    ("keys", "width", "remedy"),
    [
        (
            {"outside": True},
            4,
            r"outside the solve, in arrays such as float32\[2048, 2048\].*splits",
        ),
        ({"batched": False}, 2048, r"one state, which cannot be cut.*batched=True"),
    ],
    ids=["outside", "one state"],
)
def test_what_parts_cannot_shrink_is_refused_with_the_remedy(keys, width, remedy):
    def step(weight, y0, *, adjoint):
        return jax.grad(lambda w: wide_loss(w, y0, adjoint=adjoint, **keys)[0].sum())(weight)

    with pytest.raises(nt.BudgetError, match=remedy):
        nt.plan(step, jnp.ones(width), jnp.ones(2048), budget="6MiB", checkpoints=1, progress=False)
