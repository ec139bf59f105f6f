import functools

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, flat, relative_error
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
    "residual_field": (
        2,
        {"depth": 1, "periodic": [True, False], "space": (4, 3)},
        (2, 4, 3),
        None,
    ),
    "fourier_field": (2, {"depth": 1, "modes": 2, "dims": 1}, (2, 6), None),
    "graph_field": (3, {"depth": 1, "positions": 2}, (4, 3), None),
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


def shaken(model):
    """The model with noise on its weights, so that no part of it is silent."""
    rng = np.random.default_rng(0)
    weights, rest = eqx.partition(model, eqx.is_inexact_array)
    noisy = jax.tree.map(lambda x: x + 0.2 * rng.normal(size=x.shape).astype(x.dtype), weights)
    return eqx.combine(noisy, rest)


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
    if name == "residual_field":
        assert not model(0.3, y).any()
        model = shaken(model)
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
    # A Fourier layer's weights for the mean have an imaginary part, which nothing reads.
    assert np.isfinite(gradient).all() and (gradient == 0).sum() <= 1 + 16 * (
        name == "fourier_field"
    )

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


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(
    ("space", "channels", "out"), [((6,), 2, 3), ((4, 5), 3, 2), ((3, 4, 5), 2, 3)]
)
def test_the_convolution_matches_scipys(space, channels, out, periodic):
    layer = TimedConv(len(space), channels, out, key=KEY, periodic=periodic)
    y = jax.random.normal(KEY, (channels, *space))
    one = functools.partial(correlate, mode="wrap" if periodic else "constant")
    expected = [sum(map(one, np.asarray(y), kernels)) for kernels in np.asarray(layer.conv.weight)]
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(layer(0.0, y) - layer.conv.bias, expected, atol=1e-5)


ON_GRIDS = {
    "conv_field": {},
    "conv_potential": {},
    "conv_potential, local": {"pooled": False},
    "unet_field": {},
    "residual_field": {"space": True},
    "fourier_field": {"modes": 3},
}


@pytest.mark.wide_cases("2-", "1-")
@pytest.mark.parametrize("name", ON_GRIDS)
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_field_on_a_grid_takes_its_activation_and_wraps_round_the_periodic_axes(name, dims):
    space, periodic = (6, 8, 4)[:dims], [True, False, True][:dims]
    options = {key: space if key == "space" else x for key, x in ON_GRIDS[name].items()}
    options |= {"key": KEY, "width": 2, "depth": 1, "dims": dims, "periodic": periodic}
    y = jax.random.normal(KEY, (2, *space))

    @eqx.filter_jit
    def rates(activation):
        model = shaken(getattr(zoo, name.split(",")[0])(2, activation=activation, **options))
        # A U-Net halves the grid, and so commutes only with even shifts.
        shifted = [jnp.roll(model(0.3, jnp.roll(y, 2, n + 1)), -2, n + 1) for n in range(dims)]
        return model(0.3, y), shifted

    rate, shifted = rates("softplus")
    assert [np.allclose(rate, each, atol=1e-4) for each in shifted] == periodic
    assert not np.allclose(rate, rates(jnp.sin)[0], atol=1e-3)


def test_a_fourier_layer_is_the_same_operator_at_any_resolution():
    layer = zoo.fourier_field(1, key=KEY, width=1, depth=1, modes=3).blocks[0][0]

    def on(side):
        x, y = np.meshgrid(*[np.arange(side) * 2 * np.pi / side] * 2, indexing="ij")
        found = eqx.filter_jit(layer)(jnp.asarray(np.cos(y - 2 * x) + np.sin(3 * y))[None])[0]
        gain = complex(*layer.weight[:, 0, 0, -2, 1])
        np.testing.assert_allclose(found, (gain * np.exp(1j * (y - 2 * x))).real, atol=1e-5)

    on(8), on(11)


def test_a_graph_field_ignores_the_order_of_nodes_their_common_shift_and_padding():
    edges = np.array([[0, 1], [1, 0], [1, 2]])
    model = zoo.graph_field(3, key=KEY, width=4, depth=1, positions=2, edges=edges)
    rate, y = eqx.filter_jit(model), jax.random.normal(KEY, (4, 3))
    order, expected = np.array([2, 0, 3, 1]), rate(0.0, y)
    padded = np.vstack([np.argsort(order)[edges], [[-1, -1]]])
    found = rate(0.0, y[order] + np.array([[5.0, -2.0, 0.0]]), padded)
    np.testing.assert_allclose(found, expected[order], atol=1e-5)
    # Node 2 sends nothing.
    np.testing.assert_allclose(rate(0.0, y.at[2].add(1))[:2], expected[:2], atol=1e-6)
    with pytest.raises(ValueError, match="names node 2"):
        model(0.0, y[:2])
    assert np.isnan(rate(0.0, y, edges + 2)).all()


def test_structured_fields_wrap_a_users_own_network(tmp_path):
    y = jnp.array([1.0, 2.0])
    spring = zoo.hamiltonian_field(2, net=lambda y: 1.5 * y[0] ** 2 + y[1] ** 2 / 2)
    np.testing.assert_allclose(spring(0.0, y), [2, -3])
    driven = zoo.second_order_field(2, net=lambda x: x[2] - 3 * x[0], inputs=1)
    np.testing.assert_allclose(driven(0.0, y, jnp.ones(1)), [2, -2])
    with pytest.raises(ValueError, match="to 1 number"):
        zoo.hamiltonian_field(2, net=jnp.sin)(0.0, y)
    learned = zoo.hamiltonian_field(2, net=eqx.nn.MLP(2, "scalar", 4, 1, jnp.tanh, key=KEY))
    snapshots.write_model(tmp_path, learned, 0)
    np.testing.assert_array_equal(nt.load(tmp_path)(0.0, y), learned(0.0, y))


@pytest.mark.parametrize("name", ["mlp_potential", "conv_field", "residual_field"])
def test_bfloat16_changes_only_the_products(name):
    model, y, _ = make(name)

    def gradient(bfloat16):
        integrator = nt.Integrator(diffrax.Euler(), dt=0.5, max_steps=2, bfloat16=bfloat16)
        loss = eqx.filter_value_and_grad(lambda x: jnp.sum(integrator(x, y, [0, 1]).ys ** 2))
        lowered = eqx.filter_jit(loss).lower(shaken(model))
        lines = lowered.as_text().splitlines()
        products = [x for x in lines if "stablehlo.convolution" in x or "dot_general" in x]
        return lowered.compile()(shaken(model)), {"bf16" in line for line in products}

    (found, are_narrow), (expected, _) = gradient(True), gradient(None)
    assert True in are_narrow and {x.dtype.name for x in jax.tree.leaves(found)} == {"float32"}
    assert 1e-6 < relative_error(found[1], expected[1]) < 0.05


def test_bfloat16_refuses_a_tolerance_that_it_cannot_meet():
    with pytest.raises(ValueError, match=r"Set solver\.dt"):
        nt.Integrator(bfloat16=True)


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
