import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT

from benchmarks import gpu_speed_checks, workloads
from benchmarks.gpu_checks import ALONE, SIDE_BY_SIDE


def check(output, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *arguments, "--output", output]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def stubs(tmp_path, monkeypatch):
    """Gives a function that runs the stub checks, and returns the process and the results."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)

    def run(*arguments):
        done = check(output := tmp_path / "results.json", "--suite", "stub_checks", *arguments)
        return done, json.loads(output.read_text()) if output.exists() else None

    return run


@pytest.mark.wide
def test_a_check_that_hangs_or_crashes_costs_only_itself(stubs, tmp_path):
    done, results = stubs("--cpu", "--limit-s", "12")
    assert done.returncode == 1 and "These failed: hanging, crashing." in done.stderr
    assert results["quick"]["passed"] and "| a table |" in done.stdout
    assert results["crashing"]["error"] == "It ended with status 3."
    hung = results["hanging"]
    assert (hung["passed"], hung["error"]) == (False, "It took over 12 s.")
    assert hung["gradient_error"] == 1e-7
    assert "compiling the rest" in hung["output"] and "in hanging" in hung["output"]
    assert (tmp_path / "results.logs/hanging.txt").read_text().endswith(hung["output"])

    _, resumed = stubs("--cpu", "--resume", "quick")
    assert (resumed["quick"], resumed["hanging"]) == (results["quick"], hung)


@pytest.mark.wide
def test_without_a_device_no_other_check_starts(stubs, tmp_path):
    done, results = stubs()
    assert done.returncode == 1 and "JAX sees no GPU" in done.stdout and results is None
    assert [log.name for log in (tmp_path / "results.logs").iterdir()] == ["device.txt"]


@pytest.mark.parametrize(("budget", "expected"), [(10**6, 60), (1500, 39), (1109, None)])
def test_diffrax_gets_the_most_checkpoints_that_fit(budget, expected, monkeypatch):
    def compiled(gradient, *args):
        count = gradient.keywords["adjoint"].checkpoints
        return count, 1000 + 10 * count + 105 * (count < 60), 0.0

    monkeypatch.setattr(gpu_speed_checks, "compiled", compiled)
    assert gpu_speed_checks.most_that_fit(workloads.grid(2), 60, budget) == (expected, expected)


@pytest.mark.release
def test_the_cpu_mode_runs_every_check_and_says_that_no_gpu_was_used(tmp_path):
    done = check(tmp_path / "results.json", "--cpu")
    assert done.returncode == 0, done.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["on_gpu"] is False and len(results) == 2 + len(ALONE + SIDE_BY_SIDE)
    estimate = results["estimate_without_gpu"]["estimated_bytes"]
    assert estimate == results["uncapped_grid"]["predicted_bytes"]
    assert "| diffrax, " in results["tight_budget"]["table"]
    assert results["precision"]["default"] > 10


@pytest.mark.release
def test_without_a_gpu_it_fails_and_writes_no_results(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = check(tmp_path / "results.json")
    assert done.returncode == 1 and "JAX sees no GPU" in done.stdout
    assert not (tmp_path / "results.json").exists()
