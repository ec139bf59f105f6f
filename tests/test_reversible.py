import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

import node_train as nt
from node_train.adjoints import Reversible, ReversibleAdjoint


def decay(rate, y0, *, adjoint, steps=50, coupling=0.999, solver=None):
    options = {"dt": 1 / steps, "solver": solver or Reversible(diffrax.Midpoint(), coupling)}
    solution = nt.solve(
        lambda t, y, a: -a * y, y0, [0, 0.33, 1], args=rate, adjoint=adjoint, **options
    )
    return solution.ys.sum()


def gradient(*inputs, **options):
    return jax.jit(jax.grad(functools.partial(decay, **options), (0, 1)))(*inputs)


def test_the_gradient_is_that_of_the_same_solver_with_checkpoints(float64):
    found = gradient(0.7, jnp.ones(3), adjoint=ReversibleAdjoint())
    stored = gradient(0.7, jnp.ones(3), adjoint=diffrax.RecursiveCheckpointAdjoint(51))
    assert relative_error(found, stored) < 1e-10
    assert found[0] == pytest.approx(-3 * (0.33 * np.exp(-0.231) + np.exp(-0.7)), rel=1e-3)


@pytest.mark.wide
def test_memory_does_not_grow_with_the_step_count():
    def planned(steps):
        step = lambda *a, adjoint: jax.grad(decay)(*a, adjoint=adjoint, steps=steps)  # noqa: E731
        return nt.plan(step, jnp.array(0.7), jnp.ones(4096), strategy="reversible", progress=False)

    assert planned(5000).predicted_bytes == planned(50).predicted_bytes


def test_a_reconstruction_that_drifts_is_an_error():
    with pytest.raises(Exception, match="did not lead back to y0"):
        jax.block_until_ready(gradient(0.7, jnp.ones(3), adjoint=ReversibleAdjoint(), coupling=0.5))


def test_another_solver_is_refused():
    with pytest.raises(ValueError, match=r"needs solver=nt\.adjoints\.Reversible"):
        gradient(0.7, jnp.ones(3), adjoint=ReversibleAdjoint(), solver=diffrax.Heun())


@pytest.mark.wide
def test_the_continuous_adjoint_can_be_pinned():
    def step(rate, y0, *, adjoint):
        return jax.grad(decay)(rate, y0, adjoint=adjoint, solver=diffrax.Tsit5())

    plan = nt.plan(step, jnp.array(0.7), jnp.ones(1), strategy="continuous", progress=False)
    exact = -(0.33 * np.exp(-0.231) + np.exp(-0.7))
    assert plan.step(jnp.array(0.7), jnp.ones(1)) == pytest.approx(exact, rel=1e-4)
