import json
import subprocess
import sys

import pytest
from helpers import ROOT

from benchmarks.gpu_checks import ALONE, SIDE_BY_SIDE


def check(output, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *arguments, "--output", output]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.release
def test_the_cpu_mode_runs_every_check_and_says_that_no_gpu_was_used(tmp_path):
    done = check(tmp_path / "results.json", "--cpu")
    assert done.returncode == 0, done.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["on_gpu"] is False and len(results) == 2 + len(ALONE + SIDE_BY_SIDE)
    estimate = results["estimate_without_gpu"]["estimated_bytes"]
    assert estimate == results["uncapped_grid"]["predicted_bytes"]
    assert results["precision"]["default"] > 10


@pytest.mark.release
def test_without_a_gpu_it_fails_and_writes_no_results(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = check(tmp_path / "results.json")
    assert done.returncode == 1 and "JAX sees no GPU" in done.stdout
    assert not (tmp_path / "results.json").exists()
