import functools
import json
import shutil

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import node_train as nt
from node_train.backend.default_adjoint import with_adjoint
from node_train.cli import predict as cli
from node_train.identification import plot, prediction
from node_train.identification.parts import usable_parts, whole_parts
from node_train.integrator import Integrator
from node_train.tasks import series

SMALL = functools.partial(nt.zoo.driven_field, width=8, depth=1)
ALL_TRAINING = {"validation": 0, "test": 0}


def decay(t, y, u, *, rate):
    return -rate * y


def accumulate(t, y, u, *, gain):
    return gain * u


def spring(t, y, u, *, stiffness):
    return jnp.stack([y[1], -stiffness * y[0]])


def known(equations, **constants):
    return functools.partial(nt.zoo.known_field, equations=equations, constants=constants)


def score(evaluation, model):
    sums = eqx.filter_jit(evaluation.measure)(model, evaluation.data)
    return evaluation.summarise(jax.device_get(sums))


def decays(count, rng):
    """Series of 500 exp(-0.002 t) and the like, each with its own irregular times and length."""
    tables = []
    for index in range(count):
        t = 1e6 + rng.uniform(20, 80, rng.integers(6, 20)).cumsum()
        y = rng.uniform(300, 700) * np.exp(-0.002 * (t - t[0]))
        tables.append(pd.DataFrame({"id": index, "t": t, "y": y}))
    return pd.concat(tables, ignore_index=True)


@pytest.fixture
def save(tmp_path):
    def save(table, name="data.csv", **keys):
        pd.DataFrame(table).to_csv(tmp_path / name, index=False)
        named = {"id": "id"} if "id" in table else {}
        inputs = ["u"] if "u" in table else []
        path = str(tmp_path / name)
        return {"path": path, "time": "t", "observed": ["y"], "inputs": inputs} | named | keys

    return save


def build(data, field=SMALL, integrator=Integrator(max_steps=64), batch_size=4, **settings):
    settings = {"method": "gradient", "hidden": 0, "grow_steps": 0} | settings
    return series.build(
        field=field, integrator=integrator, batch_size=batch_size, seed=0, data=data, **settings
    )


@pytest.mark.parametrize("count", [1, 20])
def test_nothing_held_out_reaches_the_model_or_a_batch(save, count):
    rng = np.random.default_rng(0)
    rows = 200 // count
    table = pd.DataFrame({"id": np.arange(200) // rows, "t": np.arange(200.0)})
    table["y"], table["u"] = rng.normal(size=(2, 200))
    table.loc[table.t % 10 == 9, "u"] = np.nan
    data = save(table)
    parts = usable_parts(whole_parts(data, 0.15, 0.15, hold=False), data, from_first_row=False)
    assert [len(part.times) for part in parts.values()] == [140, 30, 30]
    assert sorted(np.concatenate([part.times for part in parts.values()])) == table.t.tolist()
    if count > 1:
        assert sum(len(part.ids) for part in parts.values()) == count
    else:
        assert parts["training"].times.max() < parts["validation"].times.min()

    before = build(save(table), interpolation="linear", hidden=1)
    table.loc[~table.t.isin(parts["training"].times), ["y", "u"]] *= 1000
    after = build(save(table), interpolation="linear", hidden=1)
    assert eqx.tree_equal(before.model, after.model)
    assert all(eqx.tree_equal(before.batches(n), after.batches(n)) for n in range(1, 100))


@pytest.mark.wide_cases("True")
@pytest.mark.parametrize("log", [False, True])
def test_the_test_error_is_a_free_run_in_the_users_units(save, log):
    t = np.arange(40.0)
    training = save({"t": t, "y": 900 * np.exp(-0.1 * t)})
    measured = 500 * np.exp(-0.05 * t)
    measured[[7, 8, 20]] = np.nan
    training["test"] = {"path": save({"t": t, "y": measured}, "test.csv")["path"]}
    task = build(training, known(decay, rate=0.1), window=8, log=log)
    truth = np.sqrt(np.nanmean((500 * np.exp(-0.1 * t) - measured)[1:] ** 2))
    assert score(task.test, task.model)["rmse"] == pytest.approx(truth, rel=1e-3)


def test_a_failed_solve_gives_no_metric_and_no_prediction(save):
    t = np.arange(40.0)
    data = save({"t": t, "y": np.cos(t)})
    task = build(data, known(decay, rate=1e6))
    assert np.isnan(score(task.test, task.model)["rmse"])
    with pytest.raises(ValueError, match="the simulation fails after time 0"):
        prediction.predict(task.model, data)


@pytest.mark.wide_cases("hold-integrator0-integral0", "linear-integrator2-integral2")
@pytest.mark.parametrize(
    ("interpolation", "integrator", "integral"),
    [
        ("hold", Integrator(), [0, 0, 0, 1, 1, 4, 10]),
        ("hold", Integrator(diffrax.Euler(), dt=0.1), [0, 0, 0, 1, 1, 4, 10]),
        ("linear", Integrator(), [0, 0, 0.5, 1, 29.2, 31.7, 33.7]),
    ],
)
def test_inputs_are_held_or_interpolated_and_no_pulse_is_missed(
    save, interpolation, integrator, integral
):
    t, u = [0, 41, 41.1, 41.2, 60, 61, 63], [0, 0, 10, 0, 3, np.nan, 0]
    data = save({"t": t, "u": u, "y": np.arange(7.0)})
    settings = {"interpolation": interpolation, **ALL_TRAINING}
    model = build(data, known(accumulate, gain=1), integrator, **settings).model
    np.testing.assert_allclose(prediction.predict(model, data).y, integral, atol=2e-3)


@pytest.mark.wide
def test_padding_and_gaps_reach_neither_loss_nor_gradient(save):
    table = decays(4, np.random.default_rng(1))
    table.loc[[3, 4], "y"] = np.nan
    task = build(save(table), known(decay, rate=0.001), warmup=1, window=64, **ALL_TRAINING)
    batch, scaling = task.batches(1), task.model.scaling
    assert len(set(batch.window.seen.sum(axis=(1, 2)))) > 1

    def exact(change):
        losses = []
        for origin in batch.window.origin:
            first = table.loc[
                (table.t - scaling.time_centre - origin * scaling.time_spread).abs().idxmin()
            ]
            rows = table[(table.id == first.id) & (table.t >= first.t)].dropna()
            y = first.y * np.exp(-0.001 * np.exp(change) * (rows.t - first.t))
            losses.append(np.mean((y - rows.y) ** 2) / table.y.var(ddof=0))
        return np.mean(losses)

    gradient = eqx.filter_jit(eqx.filter_value_and_grad(task.loss, has_aux=True))
    (value, _), grads = gradient(task.model, batch)
    assert value == pytest.approx(exact(0), rel=1e-3)
    assert grads.field.changes[0] == pytest.approx((exact(1e-4) - exact(-1e-4)) / 2e-4, rel=1e-3)


def test_the_horizon_grows_in_one_shape_and_the_first_batch_is_the_longest(save):
    t = np.arange(5000.0)
    task = build(save({"t": t, "y": np.sin(t / 9)}), window=80, grow_steps=100)
    batches = [task.batches(step) for step in (1, 2, 50, 100, 1000)]
    assert [batch.window.seen.sum(axis=1).max() for batch in batches] == [80, 11, 45, 80, 80]
    assert len({str(jax.tree.map(lambda x: (x.shape, x.dtype), b)) for b in batches}) == 1


@pytest.mark.wide
def test_multiple_shooting_recovers_a_constant_and_a_hidden_state(save):
    t = np.arange(0, 30, 0.25)
    data = save({"t": t, "y": np.cos(1.5 * t)})
    settings = {"hidden": 1, "initial": "learned", "window": 12, "warmup": 6, **ALL_TRAINING}
    integrator = Integrator(diffrax.Bosh3(), dt=0.125, max_steps=24)
    task = build(data, known(spring, stiffness=0.5), integrator, batch_size=11, **settings)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 300))
    options = nt.FitOptions(strategy="checkpoint", checkpoints=24, progress=False)
    model = nt.fit(task.model, task.loss, optimizer, task.batches, steps=300, options=options).model
    assert model.field.constants["stiffness"] == pytest.approx(2.25, rel=2e-3)

    # A new phase and amplitude, and nothing to read after the opening rows.
    truth = 2 * np.sin(1.5 * t)
    new = save({"t": t, "y": np.where(t < 1.5, truth, np.nan)}, "new.csv")
    np.testing.assert_allclose(prediction.predict(model, new).y, truth, atol=0.05)


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        ({}, {"validation": 0.6, "test": 0.5}, "add up to less than 1"),
        ({}, {"test": 0.01}, "no series with two observed rows for test"),
        ({}, {"log": True}, "'y' is -2 at time 0"),
        ({}, {"window": 4, "warmup": 4}, r"task\.window is 4"),
        ({}, {"initial": "guess"}, "inferred or learned"),
        ({}, {"hidden": -1}, r"task\.hidden"),
        ({}, {"integrator": Integrator(dt=0.01, max_steps=64)}, r"solver\.max_steps is 64"),
        ({"inputs": ["v"]}, {"field": nt.zoo.mlp_field}, "takes no measured inputs"),
        ({"test": {"observed": ["y"]}}, {}, "names the training record itself"),
        ({"test": {"observed": ["y", "v"]}}, {}, "do not match those of training"),
    ],
)
def test_bad_settings_are_refused_before_training(save, keys, settings, message):
    t = np.arange(40.0)
    with pytest.raises(ValueError, match=message):
        build(save({"t": t, "y": t - 2, "v": t}, **keys), **settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A network trained on ragged decays, with its folder, data keys and summary."""
    folder = tmp_path_factory.mktemp("series")
    decays(30, np.random.default_rng(0)).to_csv(folder / "data.csv", index=False)
    data = {"path": str(folder / "data.csv"), "time": "t", "observed": ["y"], "id": "id"}
    integrator = Integrator(diffrax.Midpoint(), dt=60, max_steps=32)
    task = build(data, SMALL, integrator, batch_size=16, grow_steps=50)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODE_TRAIN_CACHE", str(folder / "cache"))
        result = nt.fit(
            task.model,
            task.loss,
            optax.adam(optax.cosine_decay_schedule(0.03, 300)),
            task.batches,
            steps=300,
            run_dir=folder / "run",
            validation=task.validation,
            test=task.test,
            options=nt.FitOptions(strategy="checkpoint", checkpoints=32, progress=False),
        )
    return folder / "run", data, result


@pytest.mark.wide
def test_a_network_learns_ragged_series_with_one_plan(run):
    summary = json.loads((run[0] / "summary.json").read_text())
    assert summary["metrics"]["test_rmse"] < 5
    assert (summary["plans"], summary["skipped_steps"]) == (1, 0)


def test_predict_forecasts_a_new_file_from_the_saved_run_alone(run, tmp_path):
    (tmp_path / "new.csv").write_text(
        "ID;T;Y\n=1+1;100;\n=1+1;0;600\n=1+1;450,5;\n-2;-5;\n-2;0;400\n-2;300;999\nz;7;500\n"
    )
    shutil.copytree(run[0], tmp_path / "moved")
    cli.predict(tmp_path / "moved", {"path": tmp_path / "new.csv"}, tmp_path / "out" / "y.csv")
    table = pd.read_csv(tmp_path / "out" / "y.csv")
    assert table.id.tolist() == ["-2"] * 3 + ["'=1+1"] * 3 + ["z"]
    assert table.t.tolist() == [-5, 0, 300, 0, 100, 450.5, 7]
    starts, elapsed = [np.nan, 400, 400, 600, 600, 600, 500], [0, 0, 300, 0, 100, 450.5, 0]
    np.testing.assert_allclose(table.y, starts * np.exp(-0.002 * np.array(elapsed)), rtol=0.02)


@pytest.mark.parametrize(
    ("content", "output", "message"),
    [
        ("id,t,y\na,0,1\n", "new.csv", "is the data file itself"),
        ("id,t,y\na,0,1\nb,0,\n", "out.csv", "series 'b': there is no observation"),
        ("id,t,y\na,2024-01-01,1\n", "out.csv", "times of training were numbers"),
    ],
)
def test_predict_refuses_and_writes_nothing(run, tmp_path, content, output, message):
    (tmp_path / "new.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        cli.predict(run[0], {"path": tmp_path / "new.csv"}, tmp_path / output)
    assert [file.read_text() for file in tmp_path.glob("*.csv")] == [content]


@pytest.mark.wide
def test_the_plot_shows_each_part_on_its_dates_and_constants_are_saved(save, tmp_path, monkeypatch):
    days = pd.date_range("2024-01-01", periods=40)
    y = 50 * np.exp(-0.1 * np.arange(40))
    data = save({"t": days, "$y_$": y}, observed=["$y_$"])
    drawn, draw = [], plot.draw_fit
    monkeypatch.setattr(plot, "draw_fit", lambda p, *rest: (drawn.extend(p), draw(p, *rest)))
    task = build(data, known(decay, rate=0.1))
    task.present(task.model, tmp_path)
    assert [panel.title for panel in drawn] == ["training", "validation", "test"]
    np.testing.assert_array_equal(np.concatenate([panel.times for panel in drawn]), days)
    np.testing.assert_allclose(np.vstack([p.simulated for p in drawn])[:, 0], y, atol=0.01)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    stored = json.loads((tmp_path / "constants.json").read_text())
    assert stored["constants"] == {"rate": pytest.approx(0.1)}


def test_a_training_step_never_calls_the_host(save):
    task = build(save(decays(4, np.random.default_rng(0))), **ALL_TRAINING)
    loss = with_adjoint(task.loss, nt.strategies.replay.Stages(4, 2, 12).adjoint())
    gradient = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))
    lowered = gradient.lower(task.model, task.batches(1))
    assert "callback" not in lowered.as_text()
