import importlib.util
import json

import numpy as np
import pandas as pd
import pytest
from helpers import MEASURES_MEMORY, QUICK, ROOT, command, lines, losses

import node_train as nt
from node_train.cli import main

EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml"))
_WIDE = ("classify", "flow", "grid", "lynx_hare", "mnist1d", "spring", "stiff_grid")
MARKS = dict.fromkeys([*_WIDE, "image_flow", "classify_series", "trajectories"], pytest.mark.wide)
MARKS |= dict.fromkeys(["cifar_flow", "large_potential"], pytest.mark.release)
PICTURES = {"mnist": "mistakes.png", "image_flow": "samples.png", "classify_series": "paths.png"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_data(experiment):
    """The overrides that give an experiment a small file like its real one."""
    rng, t = np.random.default_rng(0), np.arange(60)
    wave = {"yEst": 5 + np.sin(t / 5), "uEst": 3 + np.cos(t / 5)}
    wave |= {
        "yVal": wave["yEst"],
        "uVal": wave["uEst"],
        "Year": t,
        "Hare": 20 + t % 9,
        "Lynx": 20 + t % 7,
    }
    pd.DataFrame(wave).to_csv("data.csv", index=False)
    np.savez("data.npz", x=rng.normal(size=(60, 40)), y=t % 3)
    np.savez("images.npz", x=rng.integers(256, size=(60, 8, 8), dtype=np.uint8), y=t % 3)
    gaps = np.where(rng.random((60, 9, 2)) < 0.2, np.nan, 0)
    np.savez("series.npz", x=rng.normal(size=gaps.shape) + gaps, y=t % 3)
    np.savez("runs.npz", x=rng.normal(size=(5, 3, 1, 6, 6)).cumsum(1))
    images = ["data.path=images.npz", "model.width=4", "batch_size=4", "strategy=stages"]
    keys = dict.fromkeys(["mnist", "image_flow", "cifar_flow", "large_potential"], images) | {
        "classify_series": ["data.path=series.npz", "task.drop=0.3", "strategy=stages"],
        "trajectories": ["data.path=runs.npz", *images[1:], "task.horizon=1"],
        "classify": ["data.path=data.npz"],
        "mnist1d": ["data.path=data.npz"],
        "lynx_hare": ["data.path=data.csv"],
        "tanks": ["data.path=data.csv", "task.warmup=10"],
        "series": ["data.path=data.csv", "data.dt=4", "data.observed=[yEst]", "data.inputs=[uEst]"],
    }
    return [f"experiment={experiment}", *keys.get(experiment, [])]


@pytest.mark.parametrize(
    "experiment", [pytest.param(name, marks=MARKS.get(name, ())) for name in EXPERIMENTS]
)
def test_every_experiment_trains(experiment, tmp_path):
    small = ["task.side=8"] * ("grid" in experiment)
    main(["train", *with_data(experiment), *small, "steps=2", "run_dir=run"])
    assert [record["skipped"] for record in lines("run/steps.jsonl")] == [False, False]
    metrics = json.loads((tmp_path / "run/summary.json").read_text())["metrics"]
    scored = {"test_accuracy", "test_rmse", "test_nrmse", "test_nll", "test_bits_per_dim"} & {
        k for k, v in metrics.items() if v is not None
    }
    assert len(scored) == (experiment != "lynx_hare")
    assert nt.load("run") is not None
    assert (tmp_path / "run" / PICTURES.get(experiment, "plan.json")).exists()
    if experiment == "series":
        main(["predict", "run_dir=run", "data.path=data.csv", "output=out.csv"])
        assert pd.read_csv("out.csv").shape == (60, 2) and (tmp_path / "run/fit.png").exists()


@pytest.mark.wide
@pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the targets extra"
)
@pytest.mark.parametrize(
    "experiment",
    [pytest.param(x, marks=() if x == "digits" else pytest.mark.newest) for x in EXPERIMENTS],
)
def test_every_experiment_compiles_for_an_h100_within_its_budget(experiment, tmp_path):
    main(
        [
            "plan",
            *with_data(experiment),
            "budget=1GiB",
            "target=h100",
            "run_dir=plan",
            "largest_batch=false",
        ]
    )
    plan = json.loads((tmp_path / "plan/plan.json").read_text())
    assert "H100" in plan["device"] and plan["estimated_without_device"]
    assert 0 < plan["predicted_bytes"] <= plan["budget_bytes"] == 2**30


@pytest.mark.wide
def test_a_users_own_model_and_experiment_run_in_float64(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import equinox as eqx, jax\n"
        "class Linear(eqx.Module):\n"
        "    matrix: jax.Array\n"
        "    def __call__(self, t, y, args): return self.matrix @ y\n"
        "def linear(size, *, key, scale):\n"
        "    return Linear(scale * jax.random.normal(key, (size, size)))\n"
    )
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/linear.yaml").write_text("_target_: mine.linear\nscale: 0.1\n")
    keys = ["experiment=oscillator", "solver=euler", "model=linear", "float64=true", "steps=2"]
    output = command(
        "train", "--config-dir", "conf", *keys, "matmul_precision=highest", cwd=tmp_path
    )
    (run,) = tmp_path.glob("runs/*")
    assert b'"F64"' in (run / "model.safetensors").read_bytes()
    assert "\r" not in output and "step 2/2" in output


@pytest.mark.release
def test_multirun_jobs_have_their_own_folders_and_peaks(tmp_path):
    keys = [*QUICK, "model.width=512", "batch_size=1024,4", "steps=5", "strategy=stages"]
    command("train", "--multirun", *keys, "run_dir=many", cwd=tmp_path)
    large, small = (
        json.loads((tmp_path / f"many/{job}/summary.json").read_text()) for job in (0, 1)
    )
    assert small["predicted_bytes"] < large["predicted_bytes"] / 10
    if MEASURES_MEMORY:
        assert 0 < small["peak_bytes"] < large["peak_bytes"] / 2


@pytest.mark.release
def test_a_dry_run_can_time_the_step_and_writes_only_when_asked(tmp_path, capsys):
    main(["plan", *QUICK, "time=true", "strategy=stages"])
    printed = capsys.readouterr().out
    assert "A step takes" in printed and "The largest batch_size that fits" in printed
    assert not list(tmp_path.glob("runs"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fly"], "no verb 'fly'"),
        (["train", "budget=8G"], "Cannot read the budget '8G'"),
        (["train", "budgt=1GiB"], "no key budgt. Did you mean budget?"),
        (["train", "learning_rate=1"], "Did you mean optimizer.learning_rate?"),
        (["train", "experiment=flow", "task.kinetik=1"], "Did you mean task.kinetic?"),
        (["train", "experimnt=flow"], "Did you mean experiment?"),
        (["train", *QUICK, "freeze=[head]"], "the model has only net.layers.0.weight"),
        (["train", *QUICK, "init_from=nowhere"], "does not exist"),
        (["train", "experiment=nope"], "Available options"),
        (["train", "steps=-1"], "steps must be a whole number"),
        (["train", *QUICK, "+model.heads=2"], "unexpected keyword argument 'heads'"),
        (["train", *QUICK, "model.width=0"], "width"),
        (["train", *QUICK, "model._target_=no.such"], "no.such"),
        (["train", *QUICK, "solver.dt=null"], "Set solver.dt"),
        (["train", *QUICK, "optimizer.learning_rate=fast"], "learning_rate must be a number"),
        (["train", "model=mlp_field"], "conv_field"),
        (["train", "experiment=oscillator", "model=conv_field"], "shape"),
        (["train", "experiment=series"], "data.path=FILE"),
        (["train", "experiment=tanks", "data.path=absent.csv"], "absent.csv"),
        (["sweep", "budgets=[1GiB,big]"], "Cannot read the budget 'big'"),
        (["report", "run_dir=nowhere"], "no plan.json"),
        (["predict", "run_dir=nowhere", "data.path=a.csv", "output=b.csv"], "does not exist"),
    ],
    ids=lambda value: " ".join(value[:1] + value[-1:]) if isinstance(value, list) else "",
)
def test_bad_input_gets_a_short_error_and_leaves_nothing(arguments, message, tmp_path):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert message in str(stopped.value) and "Traceback" not in str(stopped.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_lynx_hare_file_gives_the_published_rates(data_dir, tmp_path):
    path = ROOT / data_dir / "hudson_bay_lynx_hare.csv"
    main(["train", "experiment=lynx_hare", f"data.path={path}", "run_dir=run"])
    published = {"prey_birth": 0.55, "predation": 0.028, "predator_death": 0.8}
    found = json.loads((tmp_path / "run/constants.json").read_text())["constants"]
    assert found == pytest.approx(published | {"predator_growth": 0.024}, rel=0.15)


@pytest.mark.release
def test_a_repeated_command_loads_its_step_and_trains_the_same(tmp_path):
    def last_uses(name):
        command("train", *QUICK, "steps=3", f"run_dir={tmp_path / name}", **own_cache)
        stamps = (tmp_path / "cache/compiled").glob("jit_step-*-atime")
        return {stamp.name: stamp.read_bytes() for stamp in stamps}

    own_cache = {"JAX_COMPILATION_CACHE_DIR": "", "NODE_TRAIN_CACHE": str(tmp_path / "cache")}
    first, again = last_uses("first"), last_uses("again")
    assert first.keys() == again.keys()
    # The counter of solver steps, the update, the loss alone and the validation.
    assert sum(again[name] != first[name] for name in first) >= 4
    assert losses(tmp_path / "again") == losses(tmp_path / "first")
