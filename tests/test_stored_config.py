"""What a resume takes from the stored config. Nothing is trained."""

import json

import pytest

from node_train.cli import jobs, main

SERIES = ["experiment=series", "data.path=a.csv", "data.observed=[y]"]


@pytest.fixture
def config_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()

    def config_of(*words, stored=None):
        if stored:
            (tmp_path / "run/config.json").write_text(json.dumps({"version": 1} | stored))
        seen = []
        monkeypatch.setattr(jobs, "run", lambda verb, config: seen.append(config))
        main(["train", *words, "run_dir=run", f"resume={bool(stored)}"])
        return seen[0]

    return config_of


def test_the_folder_alone_gives_the_whole_config_back(config_of):
    first = config_of(*SERIES, "model=cascaded_tanks", "solver=euler", "+task.extra=1", "steps=7")
    again = config_of(stored=first)
    assert again == first | {"resume": True}


def test_typed_keys_and_groups_win_and_the_others_are_printed(config_of, capsys):
    first = config_of(*SERIES, "optimizer.learning_rate=0.5", "solver=euler", "task.window=9")
    again = config_of(*SERIES, "data.path=b.csv", "solver=bosh3", "task.window=5", stored=first)
    assert (again["optimizer"]["learning_rate"], again["task"]["window"]) == (0.5, 5)
    assert again["task"]["data"]["path"] == again["data"]["path"] == "b.csv"
    assert again["solver"] == config_of(*SERIES, "solver=bosh3")["solver"]
    assert (
        capsys.readouterr().err == "Keeping optimizer.learning_rate=0.5, with which run was made.\n"
    )


def test_another_experiment_is_not_mixed_with_the_stored_one(config_of):
    again = config_of("experiment=spring", stored=config_of("experiment=oscillator"))
    assert again["task"]["damping"] == 0


def test_a_series_without_a_method_was_trained_by_gradients(config_of):
    first = config_of(*SERIES)
    del first["task"]["method"]
    assert config_of(*SERIES, stored=first)["task"]["method"] == "gradient"


def test_a_series_that_devices_had_sent_to_gradients_stays_with_them(config_of):
    first = config_of(*SERIES, "devices=2")
    assert config_of(stored=first)["task"]["method"] == "auto"
    del first["revision"]
    assert config_of(stored=first)["task"]["method"] == "gradient"


@pytest.mark.parametrize(
    ("group", "value"),
    [
        ("model", {"_target_": "os.system", "command": "true"}),
        ("optimizer", {"_target_": "optax.adam", "b1": [{"_target_": "os.getpid"}]}),
        ("solver", {"solver": {"_target_": "hydra.utils.get_method", "path": "os.system"}}),
    ],
)
def test_the_file_chooses_no_code(group, value, config_of):
    with pytest.raises(SystemExit, match=f"under {group}.*may not choose what is run"):
        config_of(*SERIES, stored=config_of(*SERIES) | {group: value})


def test_the_file_chooses_no_host_or_folder_and_its_text_is_not_interpolated(config_of):
    first = config_of(*SERIES) | {"hosts": {"coordinator": "auto"}, "run_dir": "elsewhere"}
    again = config_of(*SERIES, stored=first | {"init_from": "${oc.env:HOME}"})
    assert (again["hosts"]["coordinator"], again["run_dir"]) == (None, "run")
    assert again["init_from"] == "${oc.env:HOME}"


def test_a_stored_name_need_not_be_a_valid_interpolation(config_of):
    first = config_of(*SERIES)
    first["data"]["time"] = "cost in ${"
    assert config_of(stored=first)["data"]["time"] == "cost in ${"


def test_a_pinned_strategy_loses_the_step_limit_of_an_earlier_release(config_of):
    pinned = {"strategy": "stages", "window": 4, "checkpoints": 2, "expected_steps": 12}
    first = config_of("experiment=oscillator") | {"strategy": pinned | {"step_limit": 9}}
    assert config_of(stored=first)["strategy"] == pinned
