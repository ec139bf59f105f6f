"""Least-squares fits of series, against closed forms, finite differences and SciPy."""

import functools
import json
import os
import signal
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.signal
from helpers import KEY, lines
from scipy.integrate import solve_ivp

import node_train as nt
from node_train.cautions import Caution
from node_train.cli import main
from node_train.identification.least_squares.fitted import precisely
from node_train.identification.least_squares.grid import Grid
from node_train.identification.least_squares.history import History
from node_train.identification.least_squares.simulator import Simulator, WindowStates, weights_of
from node_train.identification.least_squares.system import System
from node_train.identification.readers import SeriesData
from node_train.identification.scaling import Scaling
from node_train.integrator import Integrator
from node_train.tasks import series
from node_train.zoo import known


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(table, *keys, run_dir="run"):
    pd.DataFrame(table).to_csv("data.csv", index=False)
    own = ["experiment=series", "data.path=data.csv", "data.time=t", "data.observed=[y]"]
    main(["train", *own, "progress=false", *keys, f"run_dir={run_dir}"])
    return stored("scores", run_dir)


def stored(name, run_dir="run"):
    with open(f"{run_dir}/{name}.json") as file:
        return json.load(file)


def predict(table):
    pd.DataFrame(table).to_csv("new.csv", index=False)
    main(["predict", "run_dir=run", "data.path=new.csv", "output=out.csv"])
    return pd.read_csv("out.csv").y.to_numpy()


def fit_known(table, equations, constants, data=(), settings=(), **model):
    pd.DataFrame(table).to_csv("data.csv", index=False)
    fit = series.build(
        field=functools.partial(
            nt.zoo.known_field, equations=equations, constants=constants, **model
        ),
        integrator=Integrator(),
        batch_size=1,
        seed=0,
        data={"path": "data.csv", "time": "t", "observed": ["y"]} | dict(data),
        **{"method": "auto", "validation": 0, "test": 0} | dict(settings),
    )
    run_dir = Path("run")
    fit(steps=1000, budget="auto", run_dir=run_dir, options=nt.FitOptions(progress=False)).present(
        run_dir
    )
    return stored("constants")


def test_the_normal_equations_match_finite_differences_across_pieces_and_windows():
    rng = np.random.default_rng(0)
    observed = np.where(rng.random((40, 1)) < 0.2, np.nan, rng.normal(size=(40, 1)))
    times, doses = rng.uniform(0.1, 0.5, 40).cumsum(), rng.random((40, 2, 1))
    records = SeriesData(
        ("a", "b"),
        np.array([0, 25, 40]),
        times,
        observed,
        rng.normal(size=(40, 1)),
        ("y",),
        ("u",),
        doses=doses,
    )
    scaling = Scaling.fit(records, log=False)
    with precisely():
        field = nt.zoo.corrected_linear_field(2, key=KEY, inputs=1, width=2)
        system = System(field, scaling, 2, ("y",), ("u",), np.ones((1, 1)), np.ones((2, 1)))
        grid = Grid.of(records, scaling, "cubic", 0.2)
        simulator, starts = Simulator(system, grid, steps_at_once=16), grid.starts(10)
        count = len(weights_of(system))
        point = 0.3 * rng.normal(size=count + 2 * len(starts))

        def residuals(point):
            shots = WindowStates(starts, point[count:].reshape(-1, 2))
            misfit = simulator.simulate(point[:count], grid, shots)[1] - grid.observed
            return misfit[np.isfinite(misfit)]

        jacobian = scipy.optimize.approx_fprime(point, residuals, 1e-7)
        found = simulator.products(
            point[:count], grid, WindowStates(starts, point[count:].reshape(-1, 2))
        )
        z = np.column_stack([jacobian[:, :count], residuals(point)])
    np.testing.assert_allclose(found.zz, z.T @ z, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(np.vstack(found.xz), jacobian[:, count:].T @ z, rtol=1e-4, atol=1e-4)


def duffing(rows):
    """A hardening spring under a smooth force, coarsely sampled."""
    rng = np.random.default_rng(0)
    rates, phases = np.linspace(0.2, 1.8, 15), rng.uniform(0, 7, 15)
    t = 0.5 * np.arange(rows)

    def force(t):
        return 0.15 * np.sin(np.multiply.outer(t, rates) + phases).sum(axis=-1)

    def rate(t, y):
        return y[1], force(t) - 0.4 * y[1] - y[0] - 0.5 * y[0] ** 3

    y = solve_ivp(rate, t[[0, -1]], [0, 0], t_eval=t, rtol=1e-7, atol=1e-9).y[0]
    return pd.DataFrame({"t": t, "u": force(t), "y": y + 1e-3 * rng.normal(size=rows)})


@pytest.mark.release
def test_the_defaults_beat_the_linear_model_and_predict_gives_the_printed_score(capsys):
    table = duffing(600)
    found = train(
        table, "data.inputs=[u]", "data.test.rows=[480,600]", "task.hidden=1", "model.width=4"
    )
    test, warmup = found["scores"][-1], found["chosen"]["warmup"]
    assert test["rmse"] < 1.5e-3  # The noise alone gives 1e-3.
    assert test["rmse"] < 0.1 * test["linear_rmse"] and found["warnings"] == []

    new = table[480:].assign(y=table.y[480 : 480 + warmup])
    capsys.readouterr()
    error = (predict(new) - table.y[480:])[warmup:]
    assert np.sqrt(np.mean(error**2)) == pytest.approx(test["rmse"], rel=1e-6)
    assert "Warning" not in capsys.readouterr().err
    predict(new.assign(y=new.y[:1], u=3 * new.u))
    said = capsys.readouterr().err
    for warning in ("are blank", "do not determine the state", "outside the training"):
        assert warning in said


@pytest.mark.wide
def test_noise_ends_with_a_warning_that_the_report_repeats(capsys):
    noise = {"t": np.arange(200), "y": np.random.default_rng(0).normal(size=200)}
    found = train(noise, "task.hidden=0", "model.width=2")
    validation = found["scores"][1]
    assert validation["rmse"] <= validation["linear_rmse"]
    assert "better than the mean" in capsys.readouterr().err.splitlines()[-1]
    main(["report", "run_dir=run"])
    assert "Doubtful fit: The fit of y" in capsys.readouterr().out


LINEAR = ("data.inputs=[u]", "model.width=0", "task.hidden=1", "task.interpolation=cubic")


def test_an_interrupted_fit_resumes_to_the_same_model_and_refuses_other_data(monkeypatch):
    table, iteration = duffing(300), History.iteration
    whole = train(table, *LINEAR, run_dir="whole")

    def interrupted(self, *arguments):
        if self.step == len(lines("whole/steps.jsonl")) - 3:
            os.kill(os.getpid(), signal.SIGINT)
        iteration(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(History, "iteration", interrupted)
        train(table, *LINEAR)
    assert stored("summary")["status"] == "interrupted" and nt.load("run").warmup
    before = lines("run/steps.jsonl")
    with pytest.raises(SystemExit, match="the checksum of the data"):
        train(table.assign(y=-table.y), *LINEAR, "resume=true")
    assert train(table, *LINEAR, "resume=true") == whole
    after = lines("run/steps.jsonl")
    assert after[0] == before[0]
    assert [x["loss"] for x in after] == [x["loss"] for x in lines("whole/steps.jsonl")]


def test_a_budget_that_is_too_small_is_refused_before_anything_is_written():
    with pytest.raises(SystemExit, match="Least squares needs"):
        train(duffing(100), *LINEAR, "budget=1MiB")
    assert not os.path.exists("run")


def plasma(t, dose, absorption=1.2, elimination=0.1, volume=0.6):
    t = np.maximum(t, 0)
    shape = np.exp(-elimination * t) - np.exp(-absorption * t)
    return dose / volume * absorption / (absorption - elimination) * shape


TIMES = np.array([0, 0.5, 1, 2, 4, 8, 12, 24])


def test_constants_and_their_errors_are_scipys_and_new_subjects_need_only_a_dose():
    t, dose = np.tile(TIMES, 3), np.repeat([2, 4, 5], len(TIMES))
    y = plasma(t, dose) + 0.1 * np.random.default_rng(0).normal(size=len(t))
    keys = [
        "model=oral_dose",
        "data.id=id",
        "data.inputs=[Dose]",
        "task.validation=0",
        "task.test=0",
    ]
    train({"id": dose, "t": t, "Dose": dose, "y": y}, *keys)
    best, covariance = scipy.optimize.curve_fit(
        lambda t, *p: plasma(t, dose, *p), t, y, [1, 0.2, 1]
    )
    found = stored("constants")
    np.testing.assert_allclose(list(found["constants"].values()), best, rtol=2e-3)
    errors = list(found["standard_errors"].values())
    np.testing.assert_allclose(errors, np.sqrt(np.diag(covariance)), rtol=1e-2)
    assert found["undetermined"] == []
    new = predict({"id": 1, "t": TIMES, "Dose": 3, "y": np.nan})
    np.testing.assert_allclose(new, plasma(TIMES, 3, *best), atol=5e-3)


def absorbed(t, y, u, *, share, volume):
    return share * y[1] / volume


@pytest.mark.release
def test_repeated_doses_add_up_and_a_ratio_is_flagged_as_undetermined():
    t, amounts = np.arange(25.0), np.where(np.arange(25) % 8 == 0, 3.0, np.nan)
    y = sum(plasma(t - start, 3) for start in (0, 8, 16, 24))
    found = fit_known(
        {"t": t, "amount": amounts, "y": np.where(t % 8 == 0, np.nan, y)},
        known.oral_dose,
        {"absorption": 2, "elimination": 0.2, "volume": 1, "share": 0.9},
        {"doses": ["amount"]},
        states=2,
        dosed=[0],
        initial=known.empty_body,
        output=absorbed,
    )
    constants = found["constants"]
    assert constants["absorption"] == pytest.approx(1.2, rel=1e-3)
    assert constants["volume"] / constants["share"] == pytest.approx(0.6, rel=1e-3)
    assert found["undetermined"] == ["share", "volume"]


def spring(t, y, u, *, stiffness, mass, force):
    return jnp.stack([y[1], (force - stiffness * y[0]) / mass])


def released(row):
    return [row["y"], None]


@pytest.mark.wide
def test_constants_can_be_fixed_or_change_sign_and_a_part_of_the_start_is_estimated():
    t = np.arange(0, 20, 0.25)
    found = fit_known(
        {"t": t, "y": np.cos(1.5 * t) + 0.5 * np.sin(1.5 * t) - 0.4},
        spring,
        {"stiffness": 1.5, "mass": 2, "force": 1},
        settings={"hidden": 1},
        fixed=["mass"],
        signed=["force"],
        initial=released,
    )
    assert found["constants"] == pytest.approx(
        {"stiffness": 4.5, "mass": 2, "force": -1.8}, rel=1e-3
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model=oral_dose"], "reads the column 'Dose'"),
        (["model=oral_doses"], "data.doses names 0 column"),
        (["model=oral_dose", "task.method=gradient"], "model.initial works only"),
        (["task.method=least_squares", "strategy=stages"], "strategy applies only"),
        (["model=oral_dose", "model.fixed=[mass]"], "mass is fixed or signed"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(SystemExit, match=message):
        train({"t": np.arange(50), "y": np.arange(50)}, *keys)


def test_second_order_takes_inputs():
    field = nt.zoo.second_order_field(2, key=jax.random.key(0), inputs=1, width=4)
    rates = [field(0.0, jnp.array([1.0, 2.0]), jnp.array([u])) for u in (0.0, 1.0)]
    assert rates[0][0] == rates[1][0] == 2 and rates[0][1] != rates[1][1]


@pytest.mark.release
def test_a_position_that_integrates_is_predicted_alike_anywhere_on_its_track():
    rng, t = np.random.default_rng(0), 0.25 * np.arange(400)
    force = np.repeat(rng.uniform(-1, 1, 50), 8)

    def rate(now, y):
        return y[1], force[int(now / 0.25)] - y[1] - 2 * y[1] ** 3

    y = solve_ivp(rate, t[[0, -1]], [0, 0], t_eval=t, max_step=0.02).y[0]
    table = pd.DataFrame({"t": t, "u": force, "y": y + 1e-3 * rng.normal(size=len(t))})
    keys = ["task.hidden=1", "model.width=4", "task.interpolation=hold"]
    chosen = train(table, "data.inputs=[u]", "data.test.rows=[300,400]", *keys)["chosen"]
    assert chosen["integrates"]
    far_away = table[300:].assign(y=100 + table.y[300 : 300 + chosen["warmup"]])
    np.testing.assert_allclose(predict(far_away) - 100, y[300:], atol=0.05)


def test_a_linear_fit_is_quiet_until_a_new_file_is_unlike_its_training():
    rng, row = np.random.default_rng(0), np.arange(300)
    u = np.repeat(rng.uniform(0, 1, 30), 10)
    y = scipy.signal.lfilter([0, 0.2], [1, -0.8], u) + rng.normal(0, 0.03, 300)
    table = pd.DataFrame({"t": row, "u": u, "y": y})
    found = train(table, "data.inputs=[u]", "model.width=0", "task.hidden=0")
    assert max(score["r2"] for score in found["scores"]) < 0.99
    assert found["warnings"] == []

    model = nt.load("run")

    def said(**columns):
        table.assign(**columns)[:250].to_csv("new.csv", index=False)
        with warnings.catch_warnings(record=True, action="always", category=Caution) as cautions:
            model.predict({"path": "new.csv"})
        return "\n".join(str(each.message) for each in cautions)

    assert said(u=table.u.mask(row % 50 == 7)) == ""
    assert "input u is blank in 150 of 250 rows" in said(u=table.u.mask(row >= 100))
    assert "input u reaches 4," in said(u=np.where(row % 50 == 5, 4, u))
    assert "another unit" in said(t=row / 60)
    assert "another unit" in said(t=row * 7)


@pytest.mark.release
def test_two_states_are_found_where_one_does_not_help():
    rng = np.random.default_rng(0)
    u = np.repeat(rng.choice([-1, 1], 120) * rng.uniform(0.3, 1.5, 120), 5)
    top, bottom, _ = scipy.signal.cont2discrete(([200], [1, 20, 200]), 0.02)
    size = abs(scipy.signal.lfilter(top.ravel(), bottom, u)) + rng.normal(0, 0.005, 600)
    found = train({"t": 0.02 * np.arange(600), "u": u, "y": size}, "data.inputs=[u]")
    assert found["scores"][-1]["r2"] > 0.99
