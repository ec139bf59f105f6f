import dataclasses
import json
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import decay_batch, decay_loss, decay_model, events, flat, lines, losses, train

import node_train as nt
from node_train.training import run_planner


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, train(folder, 30, tensorboard=True, profile_steps=[10, 11])


def test_the_loss_falls_and_the_model_loads(plain):
    folder, result = plain
    assert losses(folder)[-1] < 0.2 * losses(folder)[0]
    np.testing.assert_array_equal(flat(nt.load(folder)), flat(result.model))


def test_the_cost_log_has_every_figure_and_medians_leave_out_the_warm_up(plain):
    folder, result = plain
    records = lines(folder / "steps.jsonl")
    assert [r["step"] for r in records] == list(range(1, 31))
    assert [r["step"] for r in records if r["warmup"]] == [1, 2, 3, 10, 11]
    last = records[-1]
    assert (last["solver_steps_max"], last["accepted_steps_mean"], last["rejected_steps_mean"]) == (
        10,
        10,
        0,
    )
    assert (last["recomputation_derived"], last["field_evaluations_derived"]) == (0, 40)
    assert (
        last["predicted_bytes"] == json.loads((folder / "plan.json").read_text())["predicted_bytes"]
    )
    steady = [r["step_s"] for r in records if not r["warmup"]]
    assert result.summary["median_step_s"] == np.median(steady)
    assert result.summary["forward_s"] > 0 and result.summary["compile_s"] > 0
    assert list(folder.glob("profile/**/*.xplane.pb")) and list(folder.glob("tensorboard/*"))


@pytest.mark.wide_cases("{'checkpoints': 2, 'strategy': '")
@pytest.mark.parametrize(
    "options",
    [{"splits": 4}, {"updates_per_call": 4}, {"checkpoints": 2, "strategy": "auto"}],
    ids=str,
)
def test_how_a_step_is_run_does_not_change_the_update(plain, tmp_path, options):
    train(tmp_path, 10, **options)
    np.testing.assert_allclose(losses(tmp_path), losses(plain[0])[:10], rtol=1e-4)
    calls = [r["updates_in_call"] for r in lines(tmp_path / "steps.jsonl")]
    assert calls == ([4] * 8 + [2] * 2 if "updates_per_call" in options else [1] * 10)


@pytest.mark.parametrize(("bound_s", "updates"), [(np.inf, 25), (0, 1)])
def test_a_long_run_shares_calls_if_its_steps_are_short(
    plain, tmp_path, monkeypatch, bound_s, updates
):
    module = run_planner
    monkeypatch.setattr(module, "_LONG_RUN_STEPS", 25)
    monkeypatch.setattr(module, "DISPATCH_BOUND_S", bound_s)
    train(tmp_path, 25)
    np.testing.assert_allclose(losses(tmp_path), losses(plain[0])[:25], rtol=1e-4)
    assert {r["updates_in_call"] for r in lines(tmp_path / "steps.jsonl")} == {updates}


@pytest.mark.wide
def test_splitting_says_when_it_changes_the_update():
    def pairwise(model, y0, *, adjoint):
        solution = decay_loss(model, y0, adjoint=adjoint)[1]
        return solution.ys[:, -1].std(), solution

    def shared_steps(model, y0, *, adjoint):
        def field(t, y, args):
            return jax.vmap(model, (None, 0))(t, y)

        solution = nt.solve(field, y0, [0, 1], adjoint=adjoint, solver=diffrax.Heun(), throw=False)
        return jnp.mean(solution.ys**2), solution

    assert "Warning: that changes the loss" in str(train(steps=1, loss=pairwise, splits=4).plan)
    assert "share a step size controller" in str(train(steps=1, loss=shared_steps, splits=2).plan)


def test_a_short_last_batch_is_planned_once_and_new_epochs_compile_nothing(tmp_path, caplog):
    class Loader:
        def __iter__(self):
            for size in (8, 8, 3):
                seen.append(size)
                time.sleep(0.02)
                yield decay_batch(size)[:size]

    def after_one_epoch(row, model):
        if row["step"] == 3:
            caplog.clear()

    seen = []
    jax.config.update("jax_log_compiles", True)
    try:
        result = train(tmp_path, 24, batches=Loader(), on_step=after_one_epoch)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert len(seen) == 24 and "Compiling" not in caplog.text
    assert len(events(tmp_path, "new_shape")) == 1
    assert result.summary["median_data_s"] > 0.005


def test_early_stopping_returns_the_best_model(tmp_path):
    # The field that training moves away from is the one that this validation likes.
    start = decay_model()

    def distance(model, y):
        return {"loss": jax.vmap(lambda y: jnp.sum((model(0.0, y) - start(0.0, y)) ** 2))(y)}

    check = nt.Evaluation(distance, np.random.default_rng(0).normal(size=(19, 2)))
    result = train(tmp_path, 50, validation=check, validate_every=2, patience=3)
    assert (result.summary["status"], result.summary["steps"]) == ("stopped_early", 8)
    expected = float(distance(result.model, jnp.asarray(check.data))["loss"].mean())
    assert events(tmp_path, "validation")[0]["metrics"]["loss"] == pytest.approx(expected, rel=1e-4)
    np.testing.assert_array_equal(flat(nt.load(tmp_path)), flat(result.model))


@pytest.mark.wide
def test_evaluation_counts_against_the_budget(tmp_path):
    huge = nt.Evaluation(
        lambda _, y: {"loss": jnp.sort(jnp.sin(y * jnp.arange(2.0**22)[None]))[:, 9]},
        np.ones((2, 1)),
    )
    with pytest.raises(nt.BudgetError) as refused:
        train(tmp_path / "run", budget="8MiB", test=huge)
    assert refused.value.minimum_bytes > 2**24
    assert not (tmp_path / "run").exists()


def test_an_existing_run_is_never_overwritten(plain):
    before = (plain[0] / "steps.jsonl").read_bytes()
    with pytest.raises(FileExistsError, match="resume=true"):
        train(plain[0])
    assert (plain[0] / "steps.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps": 0}, "steps must be a whole number"),
        ({"batches": []}, "no batches"),
        ({"batches": np.ones((8, 2))}, r"pass \[batch\]"),
        ({"batches": [np.ones((8, 3))]}, "shape"),
        ({"loss": lambda *a, adjoint: decay_loss(*a, adjoint=adjoint)[0]}, r"\(value, solution\)"),
        ({"splits": 3}, "must divide"),
        ({"devices": 99}, "JAX sees only"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(ValueError, match=message):
        train(**keys)


def test_every_option_is_a_config_key_with_the_same_default():
    from helpers import ROOT
    from omegaconf import OmegaConf

    config, defaults = (
        OmegaConf.load(ROOT / "conf/config.yaml"),
        dataclasses.asdict(nt.FitOptions()),
    )
    del defaults["config"]
    assert {name: config[name] for name in defaults} == defaults


@pytest.mark.wide
def test_a_batch_with_an_empty_array_can_be_split():
    def loss(model, batch, *, adjoint):
        return decay_loss(model, batch[0], adjoint=adjoint)

    result = train(steps=1, loss=loss, batches=[(decay_batch(1), np.zeros((8, 0)))], splits=2)
    assert result.summary["skipped_steps"] == 0
