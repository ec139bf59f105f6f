import json
import subprocess
import sys

from helpers import ROOT


def test_the_cpu_mode_runs_every_check_and_says_that_no_gpu_was_used(tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--cpu", "--output", output]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads(output.read_text())
    assert results["on_gpu"] is False and results["gradients"]["passed"]
    assert (
        results["estimate_without_gpu"]["estimated_bytes"]
        == results["capped_training"]["predicted_bytes"]
    )
    assert results["full_card"]["gradient_error"] < 1e-3
    assert results["precision"]["series"]["highest"] > 10
