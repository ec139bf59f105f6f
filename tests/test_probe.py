"""Each solve is found once, wherever it stands, with the steps that it really took."""

import diffrax
import jax
import jax.numpy as jnp
import pytest
from helpers import decay_loss, train

from node_train import plan, solve
from node_train.planning.program import Program
from node_train.planning.tracing import TracedStep
from node_train.strategies.allowed import AllowedStrategies


def stacked(block, y):
    return block(block(block(y, 1.0), 1.0), 0.5)


def scanned(block, y):
    return jax.lax.scan(lambda y, end: (block(y, end), y), y, jnp.array([0.5, 1.5, 1.0]))[0]


def mapped(block, y):
    return jax.vmap(jax.vmap(block, (0, None)), (None, 0))(y * jnp.ones(3), jnp.array([0.5, 1]))


def branched(block, y):
    return jax.lax.cond(y > 0, lambda: block(y, 0.5), lambda: block(-y, 1.0))


def looped(block, y):
    def again(carry):
        return carry[0] + 1, block(carry[1], carry[0] / 2)

    _, found = jax.lax.while_loop(lambda carry: carry[0] < 4, again, (1.0, y))
    return found


# Samples, repeats and attempted steps of each solve.
SHAPES = {
    stacked: [(1, 1, 4), (1, 1, 4), (1, 1, 2)],
    scanned: [(1, 3, 6)],
    mapped: [(6, 1, 4)],
    branched: [(1, 1, None), (1, 1, 2)],
    looped: [(1, 1, 6)],
}


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)
def test_solves_are_read_from_the_program(shape):
    def step(rate, y, *, adjoint):
        def loss(rate):
            def block(y, end):
                options = {"dt": 0.25, "solver": diffrax.Euler(), "max_steps": 8}
                ts = jnp.array([0, end])
                return solve(lambda t, y, _: -rate * y, y, ts, adjoint=adjoint, **options).ys[-1]

            return shape(block, y).sum()

        return loss(rate) if shape is looped else jax.grad(loss)(rate)

    traced = TracedStep.of(
        Program(step, (jnp.array(0.5), jnp.array(1.0))), AllowedStrategies.of("stages")
    )
    found = [(s.samples, s.repeats, s.attempts) for s in traced.counted(2**30).solves]
    assert found == SHAPES[shape]


@pytest.mark.release
def test_solves_are_counted_under_a_checkpoint_that_jax_keeps_closed():
    def step(y, *, adjoint):
        def loss(y):
            options = {"dt": 0.25, "solver": diffrax.Euler(), "throw": False, "adjoint": adjoint}
            return solve(lambda t, y, _: -y, y, [0, 1], **options).ys.sum()

        return jax.checkpoint(jax.grad(loss))(y)

    jax.config.update("jax_remat3", True)
    try:
        assert plan(step, jnp.ones(2), strategy="stages", progress=False).solver_steps == 4
    finally:
        jax.config.update("jax_remat3", False)


@pytest.mark.wide
def test_splits_and_devices_add_no_solves():
    def loss(model, y0, *, adjoint):
        return decay_loss(lambda t, y, args: model(t, y), y0, adjoint=adjoint)

    found = train(steps=1, loss=loss, splits=2, devices=2).plan
    assert [(s.samples, s.repeats, s.attempts) for s in found.solves] == [(2, 1, 10)]
    assert "Warning" not in str(found)
