import functools

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, flat
from scipy.ndimage import correlate

import node_train as nt
from node_train import zoo
from node_train.runs import snapshots
from node_train.zoo.conv import TimedConv

RATES = dict.fromkeys(["prey_birth", "predation", "predator_death", "predator_growth"], 0.5)
TIMES = np.array([0.0, 0.4, 1.0], np.float32)
SERIES = np.array([[0.3, -1.0], [np.nan, 0.5], [0.7, 0.2]], np.float32)
# Builder: its size and options, a state's shape, and args.
MODELS = {
    "mlp_field": (2, {}, (2,), None),
    "mlp_potential": (2, {}, (2,), None),
    "ot_potential": (2, {}, (2,), None),
    "conv_field": (2, {"dims": 1}, (2, 5), None),
    "conv_potential": (2, {}, (2, 4, 5), None),
    "unet_field": (2, {"depth": 1}, (2, 4, 6), None),
    "reaction_diffusion": (2, {"diffusion": 0.1}, (4, 5, 2), None),
    "hamiltonian_field": (4, {"damped": True}, (4,), None),
    "second_order_field": (4, {}, (4,), None),
    "augmented_field": (2, {"extra": 1}, (3,), None),
    "driven_field": (2, {"inputs": 1}, (2,), np.ones(1, np.float32)),
    "corrected_linear_field": (2, {"inputs": 1}, (2,), np.ones(1, np.float32)),
    "known_field": (2, {"equations": zoo.lotka_volterra, "constants": RATES}, (2,), None),
    "latent_ode": (2, {"latent": 3}, (3,), None),
    "neural_cde": (
        2,
        {"hidden": 3},
        (3,),
        diffrax.LinearInterpolation(TIMES, np.cos(np.arange(9.0)).reshape(3, 3)),
    ),
    "neural_sde": (2, {}, (2,), None),
}
# These are more than a field. Each gives an array that depends on all of its parts.
WHOLE = {
    "latent_ode": lambda model, **options: model.decode(
        sum(model.encode(TIMES, SERIES)), TIMES, **options
    )[0],
    "neural_cde": lambda model, **options: model.solve(TIMES, SERIES, **options)[0],
    "neural_sde": lambda model, dt, solver, adjoint: (
        model.sample(np.ones(2), TIMES, dt=dt, key=KEY).ys
    ),
}


def make(name):
    size, options, shape, args = MODELS[name]
    return (
        getattr(zoo, name)(size, key=KEY, width=4, **options),
        jax.random.normal(KEY, shape),
        args,
    )


def test_the_table_covers_the_zoo():
    assert set(zoo.__all__) - set(MODELS) == {
        "AbstractPotential",
        "lotka_volterra",
        "cascaded_tanks",
    }


@pytest.mark.parametrize("name", MODELS)
def test_every_model_keeps_the_contract(name, tmp_path):
    model, y, args = make(name)
    if name == "corrected_linear_field":
        # Its network starts silent, and then the first layer has no gradient.
        np.testing.assert_allclose(model(0.3, y, args), model.linear(jnp.append(y, args)), 1e-5)
        model = jax.tree.map(lambda x: x + 0.1, model)
    rate = eqx.filter_jit(lambda model: model(0.3, y, args))
    assert (rate(model).shape, rate(model).dtype) == (y.shape, y.dtype)

    def loss(model):
        adjoint = nt.adjoints.ReplayAdjoint("stages", 3, 1, 3)
        options = {"dt": 0.25, "solver": diffrax.Euler(), "adjoint": adjoint}
        if name in WHOLE:
            return jnp.sum(WHOLE[name](model, **options) ** 2)
        return jnp.sum(nt.solve(model, y, [0, 1], args=args, **options).ys ** 2)

    gradient = flat(eqx.filter_jit(eqx.filter_grad(loss))(model))
    # Only the constant that a scalar's gradient drops may go untrained.
    assert np.isfinite(gradient).all() and (gradient == 0).sum() <= 1

    snapshots.write_model(tmp_path, model, 0)
    np.testing.assert_array_equal(rate(nt.load(tmp_path)), rate(model))
    with pytest.raises(ValueError, match=r"shape|unpack"):
        model(0.3, jnp.zeros(7), args)


@pytest.mark.parametrize("name", ["mlp_potential", "conv_potential", "ot_potential"])
def test_a_potentials_derivatives_match_finite_differences(name, float64):
    model, y, _ = make(name)
    way, h, value = jnp.cos(y), 1e-6, eqx.filter_jit(model.value)
    along_y = (value(0.3, y + h * way) - value(0.3, y - h * way)) / (2 * h)
    along_t = (value(0.3 + h, y) - value(0.3 - h, y)) / (2 * h)
    assert jnp.vdot(eqx.filter_jit(model)(0.3, y), way) == pytest.approx(float(along_y), rel=1e-6)
    assert eqx.filter_jit(model.time_derivative)(0.3, y) == pytest.approx(float(along_t), rel=1e-6)


@pytest.mark.parametrize(
    ("space", "channels", "out"), [((6,), 2, 3), ((4, 5), 2, 3), ((4, 5), 3, 2)]
)
def test_the_convolution_matches_scipys(space, channels, out):
    layer = TimedConv(len(space), channels, out, key=KEY)
    y = jax.random.normal(KEY, (channels, *space))
    one = functools.partial(correlate, mode="constant")
    expected = [sum(map(one, np.asarray(y), kernels)) for kernels in np.asarray(layer.conv.weight)]
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(layer(0.0, y) - layer.conv.bias, expected, atol=1e-5)


@pytest.mark.parametrize("damped", [False, True])
def test_hamiltonian_energy_is_kept_or_falls(damped):
    model, y = zoo.hamiltonian_field(4, key=KEY, damped=damped), jax.random.normal(KEY, (4,))
    change = jax.grad(model.energy)(y) @ model(0.0, y)
    assert change < -1e-6 if damped else abs(change) < 1e-8


class Well(zoo.AbstractPotential):
    def value(self, t, y, args):
        return -0.5 * jnp.sum((y - t * args) ** 2)


def test_a_potential_that_takes_args_is_given_the_solves():
    end = nt.solve(Well(), jnp.zeros(1), [0, 1], args=jnp.array(5.0)).ys[-1, 0]
    assert end == pytest.approx(5 / np.e, rel=1e-3)
    assert Well().time_derivative(1.0, jnp.array([3.0]), 2.0) == pytest.approx(2.0)
