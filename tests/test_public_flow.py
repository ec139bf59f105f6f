"""`nt.Flow`, against densities and penalties that are known in closed form."""

import shutil

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ROOT, command, lines, train
from scipy.stats import norm

import node_train as nt

HEUN = nt.Integrator(diffrax.Heun(), dt=0.02)


class Stretch(eqx.Module):
    """Its density is a normal with a standard deviation of exp(-rate * (1 + condition))."""

    rate: jax.Array

    def __call__(self, t, y, condition):
        return self.rate * (1 if condition is None else 1 + condition) * y


@pytest.mark.parametrize(("shape", "probes"), [((2, 3), None), ((300,), None), ((300,), 0)])
def test_log_prob_takes_any_shape_and_a_condition_for_each_sample(shape, probes):
    flow, labels = nt.Flow(Stretch(jnp.array(0.3)), shape, HEUN), np.array([0, 1, 2])
    x = np.random.default_rng(0).normal(size=(3, *shape))
    expected = [norm.logpdf(x[i], 0, np.exp(-0.3 * (1 + i))).sum() for i in labels]
    np.testing.assert_allclose(flow.log_prob(x, labels, probes=probes), expected, rtol=1e-3)
    assert jax.eval_shape(flow.log_prob, x[0], 1).shape == ()
    with pytest.raises(ValueError, match="takes samples of shape"):
        flow.log_prob(x[..., :1])
    with pytest.raises(ValueError, match="a condition for each sample"):
        flow.log_prob(x, labels[:2])


def test_samples_follow_the_density():
    flow = nt.Flow(Stretch(jnp.array(0.5)), (4, 5), HEUN)
    assert flow.sample(2000, key=KEY, condition=1).std() == pytest.approx(np.exp(-1), rel=0.02)
    assert jax.eval_shape(lambda: flow.sample(key=KEY)).shape == (4, 5)


@pytest.mark.wide_cases("exact")
@pytest.mark.parametrize("trace", ["exact", "hutchinson"])
def test_fit_logs_the_penalties_apart_from_the_likelihood(trace, tmp_path):
    flow = nt.Flow(Stretch(jnp.array(0.5)), (2, 3), HEUN, trace, kinetic=0.1, jacobian=0.2)
    x = np.random.default_rng(0).normal(size=(4, 2, 3))
    train(tmp_path, 1, model=flow, loss=nt.Flow.loss, batches=[x], strategy="stages")
    (row,) = lines(tmp_path / "steps.jsonl")
    expected = {
        "nll": -norm.logpdf(x, 0, np.exp(-0.5)).sum() / 4,
        "kinetic": (x**2).sum() / 4 * (np.e - 1) / 8,
        "jacobian": 6 * 0.25,
    }
    assert row["metrics"] == pytest.approx(expected, rel=1e-3)
    assert row["loss"] == pytest.approx(np.dot([*expected.values()], [1, 0.1, 0.2]), rel=1e-3)


@pytest.mark.wide
def test_estimates_repeat_and_their_errors_cancel():
    field = jax.tree.map(lambda x: 2 * x, nt.zoo.mlp_field(6, key=KEY, width=8))
    flow, x = nt.Flow(field, (6,), HEUN), jax.random.normal(KEY, (1000, 6))
    errors = flow.log_prob(x, probes=1) - flow.log_prob(x)
    assert errors.std() > 0.01 and abs(errors.mean()) < 4 * errors.std() / 1000**0.5
    np.testing.assert_allclose(flow.log_prob(x[3], probes=1), flow.log_prob(x, probes=1)[3], 1e-5)


@pytest.mark.wide
def test_the_manuals_own_task_runs_from_its_folder(tmp_path):
    folder = shutil.copytree(ROOT / "examples/own_task", tmp_path / "own")
    keys = ["experiment=rings", "steps=2", "strategy=stages", "solver=euler", "run_dir=run"]
    assert "Ring 1 has" in command("train", "--config-dir", "conf", *keys, cwd=folder)
    assert np.isfinite(nt.load(folder / "run").log_prob(np.ones(2), 1))


@pytest.mark.parametrize("count", [3, 5])
def test_one_vector_is_the_condition_of_every_sample(count):
    key, observed = jax.random.key(0), np.array([0.1, 0.2, 0.3], np.float32)
    field = nt.zoo.mlp_field(2, key=key, width=4, depth=1, conditions=3)
    flow = nt.Flow(field, (2,), nt.Integrator(diffrax.Euler(), dt=0.5))
    each = np.tile(observed, (count, 1))
    x = flow.sample(count, key=key, condition=each)
    np.testing.assert_allclose(flow.sample(count, key=key, condition=observed), x, rtol=1e-6)
    np.testing.assert_allclose(flow.log_prob(x, observed), flow.log_prob(x, each), rtol=1e-6)
    with pytest.raises(ValueError, match="one condition of 3"):
        flow.log_prob(x, each[:2])


class Laplace(eqx.Module):
    centre: jax.Array

    def sample(self, key):
        return self.centre + jax.random.laplace(key, self.centre.shape)

    def log_prob(self, z):
        return jnp.sum(-jnp.abs(z - self.centre) - jnp.log(2))


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_flow_takes_a_base_distribution(shape):
    # It moves every sample by 1, so the data are Laplace around 2.
    integrator, base = nt.Integrator(diffrax.Euler(), dt=0.5), Laplace(jnp.full(shape, 3.0))
    flow = nt.Flow(lambda t, y, _: jnp.ones(2), (2,), integrator, base=base)
    x = flow.sample(4000, key=jax.random.key(0))
    np.testing.assert_allclose([x.mean(0), x.var(0)], 2, rtol=0.1)
    expected = -np.abs(x[:5] - 2).sum(1) - np.log(4)
    np.testing.assert_allclose(flow.log_prob(x[:5]), expected, rtol=1e-5)
    exported = jax.export.export(jax.jit(lambda x: flow.log_prob(x)))(x[:5])
    np.testing.assert_allclose(exported.call(x[:5]), expected, rtol=1e-5)
