"""Stored activations are few, and still give JAX's own pullback."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

from node_train.adjoints import ReplayAdjoint
from node_train.adjoints.replay.residuals import Activations

RNG = np.random.default_rng(0)
WEIGHTS = [RNG.normal(size=shape).astype(np.float32) / 4 for shape in [(32, 4), (4, 32)]]
Y = RNG.normal(size=4).astype(np.float32)


def activations_of(layer):
    def linearise(y):
        return jax.vjp(lambda w, y: w[1] @ layer(w[0] @ y), WEIGHTS, y)

    return Activations(linearise, Y), linearise


@pytest.mark.parametrize(
    "layer", [jnp.tanh, jax.nn.relu, jax.nn.silu, jax.nn.gelu, jax.nn.softplus, jax.nn.standardize]
)
def test_a_layer_stores_one_array_of_its_width_and_gives_the_pullback_of_jax(layer):
    activations, linearise = activations_of(layer)
    assert sorted(x.size for x in activations.like if x.size > 1) == [4, 32]
    value, stored = jax.jit(activations.record)(2 * Y)
    found = jax.jit(lambda stored: activations.pullback(stored)(Y))(stored)
    expected, pull = linearise(2 * Y)
    assert relative_error((value, found), (expected, pull(Y))) < 1e-5


def test_a_pullback_makes_no_product_of_the_forward_pass_again():
    activations, linearise = activations_of(jax.nn.silu)
    ours = jax.make_jaxpr(lambda stored: activations.pullback(stored)(Y))(activations.like)
    assert str(ours).count("dot_general") == str(jax.make_jaxpr(linearise(Y)[1])(Y)).count(
        "dot_general"
    )


@pytest.mark.parametrize(
    ("layer", "size", "expected"),
    [
        (jnp.tanh, 1e3, False),
        (jnp.tanh, np.nan, True),
        # Only the argument of `exp` is stored, and that is finite.
        (lambda x: jnp.tanh(jnp.exp(x)), 1e3, True),
        (lambda x: jnp.tanh(jnp.exp(x)), 1.0, False),
    ],
)
def test_a_residual_that_is_not_finite_is_noticed_although_it_is_not_stored(layer, size, expected):
    activations, _ = activations_of(layer)
    records = jax.vmap(activations.record)(np.stack([Y, size * Y]))[1]
    assert bool(activations.has_nonfinite(records)) == expected


def test_a_rejected_step_whose_recomputed_residuals_overflow_leaves_the_gradient_right():
    def loss(rate, adjoint, dt0):
        def end(y0):
            term = diffrax.ODETerm(lambda t, y, _: -40 * y + jnp.tanh(jnp.exp(rate * y)))
            controller = diffrax.PIDController(1e-6, 1e-7)
            return diffrax.diffeqsolve(
                *(term, diffrax.Bosh3(), 0, 0.4, dt0, y0),
                stepsize_controller=controller,
                adjoint=adjoint,
            ).ys

        return jax.vmap(end)(jnp.array([0.0193, 9.0])).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=(1, 2))
    found = gradient(1.0, ReplayAdjoint("activations", 256, 2, 256), 0.4)
    expected = gradient(1.0, diffrax.RecursiveCheckpointAdjoint(), 1e-3)
    assert found == pytest.approx(float(expected), rel=1e-2)
