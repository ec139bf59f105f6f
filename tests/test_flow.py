import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, flat
from scipy.stats import multivariate_normal, norm

import node_train as nt
from node_train.flows import traces
from node_train.tasks import Integrator, flow


class Quadratic(nt.zoo.AbstractPotential):
    """Every point moves in a straight line at constant speed, to twice its distance."""

    gain: jax.Array

    def value(self, t, y):
        return self.gain * jnp.sum(y**2) / (2 + 2 * t)


def build(field=lambda size, key: Quadratic(jnp.array(1.0)), data=None, **keys):
    data = data or {"toy": "mixture"}
    return flow.build(field=field, integrator=Integrator(), batch_size=8, seed=0, data=data, **keys)


def loss(task):
    batch = jax.tree.map(jnp.asarray, task.batches(1))
    return eqx.filter_jit(task.loss)(task.model, batch).value


@pytest.mark.wide
@pytest.mark.parametrize("divergence", ["exact", "hutchinson", "sparse"])
def test_the_likelihood_and_the_penalties_have_their_closed_forms(divergence):
    task = build(divergence=divergence, kinetic=0.3, hamilton_jacobi=5.0)
    x, mean, std = task.batches(1)[0], np.array(task.model.mean), np.array(task.model.std)
    kinetic = 0.5 * (((x - mean) / std) ** 2).sum(1)
    expected = -norm.logpdf(x, mean, std / 2).sum(1) + 0.3 * kinetic
    np.testing.assert_allclose(loss(task), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("size", "keys", "is_closed"),
    [
        (1, {}, True),
        (2, {"timed": False}, True),
        (5, {}, True),
        (2, {"depth": 1}, False),
        (2, {"depth": 3}, False),
        (2, {"width": 32}, False),
    ],
)
def test_a_trace_and_its_gradient_are_those_of_the_full_jacobian(size, keys, is_closed, float64):
    field = nt.zoo.mlp_field(size, key=KEY, **{"width": 7} | keys)
    assert isinstance(traces.fastest_exact(field, 8), traces.TwoLayerTrace) == is_closed

    def found(field, y):
        slope, trace, _ = traces.fastest_exact(field, 8)(field, 0.3, y, None, None)
        return slope @ y + trace

    def expected(field, y):
        return field(0.3, y) @ y + jnp.trace(jax.jacrev(field, 1)(0.3, y))

    y = jax.random.normal(KEY, (size,))
    results = (jax.jit(jax.value_and_grad(f, (0, 1)))(field, y) for f in (found, expected))
    np.testing.assert_allclose(*map(flat, results), atol=1e-12)


@pytest.mark.wide
def test_samples_from_a_table_come_in_its_units(tmp_path):
    rows = np.random.default_rng(0).normal([100, -3], [10, 0.1], (2000, 2))
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",", header="a,b", comments="")
    samples = build(data={"path": tmp_path / "rows.csv"}).model.sample(2000, key=KEY)
    np.testing.assert_allclose([samples.mean(0), samples.std(0)], [[100, -3], [5, 0.05]], rtol=0.05)


@pytest.mark.wide
def test_a_networks_density_integrates_to_one():
    model = build(functools.partial(nt.zoo.mlp_field, width=8)).model
    model = jax.tree.map(lambda x: 2.5 * x if eqx.is_array(x) else x, model)
    axis = np.linspace(-12, 12, 81, dtype=np.float32)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    assert np.exp(
        jax.jit(jax.vmap(lambda x: model.log_prob(x)))(points)
    ).sum() * 0.09 == pytest.approx(1, abs=0.01)


def table_of(rows, folder):
    np.savetxt(folder / "rows.csv", rows, "%.17g", ",", header="a,b", comments="")
    return {"path": folder / "rows.csv"}


def test_rows_far_from_zero_have_the_density_of_the_same_rows_near_it(tmp_path):
    rows, offset = np.random.default_rng(0).normal(0, 0.1, (60, 2)), np.array([4e6, -5e8])
    near, far = (build(data=table_of(x, tmp_path)) for x in (rows, rows + offset))
    expected = near.model.log_prob(rows[:3])
    np.testing.assert_allclose(far.model.log_prob(rows[:3] + offset), expected, atol=1e-3)
    drawn = far.model.sample(3, key=KEY) - offset
    np.testing.assert_allclose(drawn, near.model.sample(3, key=KEY), atol=1e-5)
    centred = [far.test.data.astype(np.float32) - far.model.mean, near.test.data - near.model.mean]
    np.testing.assert_allclose(*centred, atol=1e-5)


def test_a_constant_column_is_refused_whatever_its_mean_rounds_to(tmp_path):
    with pytest.raises(ValueError, match=r"\['b'\] never vary"):
        build(data=table_of(np.column_stack([np.arange(60), np.full(60, 0.1)]), tmp_path))


def test_the_hamilton_jacobi_penalty_needs_a_potential():
    with pytest.raises(ValueError, match="needs a potential"):
        build(nt.zoo.mlp_field, hamilton_jacobi=1.0)


def test_log_prob_takes_a_row_or_a_batch_and_refuses_other_columns():
    model, x = build().model, np.array([[0.5, 0.5], [-1.0, 2.0], [0.0, 0.1]])
    expected = norm.logpdf(x, model.mean, np.array(model.std) / 2).sum(1)
    np.testing.assert_allclose(model.log_prob(x), expected, rtol=1e-3)
    assert jax.eval_shape(model.log_prob, x[0]).shape == ()
    with pytest.raises(ValueError, match=r"must have 2 values, but the shape is \(3, 1\)"):
        model.log_prob(x[:, :1])


def test_the_gaussian_baseline_is_scipys():
    train, test = np.random.default_rng(0).normal(size=(2, 50, 3)) @ np.tri(3) * [1, 10, 100]
    fitted = multivariate_normal(train.mean(0), np.cov(train.T, ddof=0))
    assert flow._gaussian_nll(train, test) == pytest.approx(-fitted.logpdf(test).mean())
