"""Drawn training steps give the same update under `nt.jit` as under `eqx.filter_jit`."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT
from random_steps import CONVOLUTIONS, SINGULAR, Step

# NODE_TRAIN_PROGRAMS=N runs the first N steps in place of this sample.
SAMPLE = [0, 16, 26, 6, 31, 38, 13, 39, 40, 23, 52, 56, 2001, 2005, 2007]
SEEDS = list(range(int(os.environ.get("NODE_TRAIN_PROGRAMS", 0)))) or SAMPLE
# Each process takes a few, since starting one costs a third as much as a step.
GROUPS = [SEEDS[start : start + 3] for start in range(0, len(SEEDS), 3)]


def test_most_draws_are_adaptive_in_float32_and_the_sample_has_the_hard_kinds():
    steps = [Step.draw(seed) for seed in range(200)]
    assert sum(step.is_adaptive and step.dtype == "float32" for step in steps) > 100
    sample = [Step.draw(seed) for seed in SAMPLE]
    fields = {step.field for step in sample}
    assert fields >= set(SINGULAR) and len(fields & set(CONVOLUTIONS)) >= 3
    assert any(step.room for step in sample) and any(step.save == "log" for step in sample)


@pytest.mark.wide
@pytest.mark.parametrize("seeds", GROUPS, ids=str)
def test_drawn_steps_are_right_under_the_compilers_default_flags(seeds, record_property):
    usual = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, ROOT / "tests/random_steps.py", *map(str, seeds)]
    output = subprocess.check_output(command, env=usual | {"JAX_PLATFORMS": "cpu"})
    results = [json.loads(line) for line in output.splitlines()]
    record_property("results", results)
    assert [result["step"]["seed"] for result in results if result["passed"]] == seeds, results
    if 2001 in seeds:
        assert any("deferred" in result["plan"] for result in results)
