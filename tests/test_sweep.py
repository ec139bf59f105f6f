import csv
import json

import pytest
from helpers import QUICK

from node_train.cli import jobs, main
from node_train.report.sweep import Row, recommendations, write_csv


def rows_of(folder):
    with open(folder / "sweep.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.wide
def test_a_sweep_measures_each_plan_once_explains_failures_and_continues(
    tmp_path, monkeypatch, capsys
):
    started, fresh = [], jobs.in_fresh_process

    def watched(verb, config, **options):
        started.append(verb)
        if config["strategy"] == "diffrax" and len(started) < 6:
            config = config | {"task": {"_target_": "os.abort"}}
        return fresh(verb, config, **options)

    monkeypatch.setattr(jobs, "in_fresh_process", watched)
    keys = [*QUICK, "batch_size=1", "strategy=stages", "steps=6", f"run_dir={tmp_path}/sweep"]
    sweep = ["sweep", *keys, "budgets=[64MiB,32MiB,1KiB]"]
    main(sweep)
    ample, same, refused, crashed = rows_of(tmp_path / "sweep")
    assert started == ["plan", "train", "plan", "plan", "plan"]
    assert (ample["fits"], same["same_plan_as"], same["loss"]) == ("true", "64MiB", ample["loss"])
    assert (refused["fits"], refused["budget_bytes"], refused["peak_bytes"]) == (
        "false",
        "1024",
        "",
    )
    assert "needs at least" in refused["reason"] and crashed["reason"] and crashed["fits"] == ""
    assert "budget=32MiB" in capsys.readouterr().out

    main([*sweep, "budgets=[64MiB]"])
    again, baseline = rows_of(tmp_path / "sweep")
    assert again == ample and started[5:] == ["plan", "train"]
    assert baseline["strategy"] == "diffrax"
    assert float(baseline["loss"]) == pytest.approx(float(ample["loss"]), rel=1e-2)
    assert (tmp_path / "sweep/plots/time-against-memory.png").exists()
    with pytest.raises(SystemExit, match=r"config\.seed was 0 and is now 1"):
        main([*sweep, "seed=1"])


def test_only_ample_budgets_share_the_timing_of_one_plan(tmp_path, monkeypatch):
    plan = {"version": 1, "adjoint": "stages", "strategy": "stages", "checkpoints": 2, "splits": 1}
    plan |= {"predicted_bytes": 2**20, "margin_bytes": 2**20, "recomputation": 0}
    timed = []

    def job(verb, config, **_):
        (folder := tmp_path / config["run_dir"]).mkdir(parents=True, exist_ok=True)
        if verb == "plan":
            size = int(config["budget"].removesuffix("MiB")) * 2**20
            (folder / "plan.json").write_text(json.dumps(plan | {"budget_bytes": size}))
            return jobs.Outcome()
        timed.append(config["budget"] // 2**20)
        (folder / "config.json").write_text(json.dumps({"version": 1} | config))
        return jobs.Outcome("stopped")

    monkeypatch.setattr(jobs, "in_fresh_process", job)
    runs = []
    for budgets in ("[900MiB,500MiB]", "[900MiB,500MiB,4MiB,3MiB]"):
        with pytest.raises(SystemExit, match="stopped"):
            main(["sweep", *QUICK, f"budgets={budgets}", "baseline=false", f"run_dir={tmp_path}/s"])
        runs.append(len(list(tmp_path.glob("s/runs/*"))))
    assert runs == [1, 3] and timed[-2:] == [4, 3]


def test_with_no_budgets_each_model_gets_a_range_from_its_minimum(tmp_path, monkeypatch):
    def planner(verb, config, **_):
        least = 2**20 * (8 if "potential" in config["model"]["_target_"] else 4)
        if config["budget"] != "auto":
            return jobs.Outcome("too small", least)
        folder = tmp_path / config["run_dir"]
        folder.mkdir(parents=True)
        (folder / "plan.json").write_text(
            json.dumps({"version": 1, "predicted_bytes": 15 * least, "margin_bytes": least})
        )
        return jobs.Outcome()

    monkeypatch.setattr(jobs, "in_fresh_process", planner)
    main(
        [
            "sweep",
            *QUICK,
            "models=[mlp_field,mlp_potential]",
            "baseline=false",
            f"run_dir={tmp_path}/s",
        ]
    )
    sizes = [(row["model"], int(row["budget_bytes"]) // 2**20) for row in rows_of(tmp_path / "s")]
    assert sizes == [("mlp_field", 4 * 2**n) for n in range(5)] + [
        ("mlp_potential", 8 * 2**n) for n in range(5)
    ]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([3.0, 1.04, 1.0], "budget=2, the smallest"),
        ([1.02, 1.0, 1.1], "More memory buys nothing"),
        ([None], "nothing to recommend"),
    ],
)
def test_the_recommendation_is_the_smallest_budget_near_the_best(times, expected):
    rows = [
        Row(label=str(n), model="m", kind="budget", budget_bytes=n, median_step_s=s)
        for n, s in enumerate(times, 1)
    ]
    assert expected in recommendations(rows[::-1])[0]


def test_a_sweep_names_the_least_budget_the_hosts_memory_and_the_fastest_batch():
    sizes = {"needed_bytes": 9 * 2**20 + 1, "host_peak_bytes": 3 * 2**30, "model": "m"}
    rows = [Row(label="1GiB", kind="budget", budget_bytes=2**30, median_step_s=1, **sizes)]
    rows += [
        Row(label=f"batch_size={n}", kind="batch", median_step_s=s, samples_per_s=n / s, **sizes)
        for n, s in [(8, 1), (64, 2), (128, 8)]
    ]
    on_budgets, on_batches = recommendations(rows)
    assert "holds its plan is 10MiB" in on_budgets and "cluster for 4 GiB" in on_budgets
    assert on_batches.startswith("batch_size=64 is the fastest, at 32 samples per second")


def test_names_stay_text_in_the_csv(tmp_path):
    write_csv(
        tmp_path / "sweep.csv", [Row(label="a,\nb", model="=SUM(A1)", kind="budget", loss=-1.5)]
    )
    (row,) = rows_of(tmp_path)
    assert (row["label"], row["model"], row["loss"]) == ("a,\nb", "'=SUM(A1)", "-1.5")
