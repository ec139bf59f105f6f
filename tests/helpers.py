"""Small problems that several test files share."""

import contextlib
import importlib.util
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import node_train as nt
from node_train.runs.records import PlanRecord

ROOT = Path(__file__).parents[1]
MEASURES_MEMORY = sys.platform == "linux"
has_targets = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the targets extra"
)
KEY = jax.random.key(0)
SOME_PLAN = PlanRecord(
    strategy="stages",
    adjoint={"strategy": "stages"},
    device="cpu",
    budget_bytes=900,
    predicted_bytes=500,
    margin_bytes=50,
    parts={"working memory": 500},
    compile_s=1.0,
)


def flat(tree):
    return np.asarray(ravel_pytree(eqx.filter(tree, eqx.is_inexact_array))[0])


def relative_error(found, expected):
    expected = flat(expected)
    assert np.linalg.norm(expected) > 0
    return np.linalg.norm(flat(found) - expected) / np.linalg.norm(expected)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def losses(run_dir):
    return [record["loss"] for record in lines(Path(run_dir, "steps.jsonl"))]


def events(run_dir, kind):
    return [event for event in lines(Path(run_dir, "events.jsonl")) if event["kind"] == kind]


def decay_loss(model, y0, *, adjoint):
    """Learn y' = -y from where each sample is at t=1."""
    solution = nt.solve(
        model, y0, [0, 1], batched=True, adjoint=adjoint, solver=diffrax.Heun(), dt=0.1, throw=False
    )
    return jnp.mean((solution.ys[:, -1] - y0 / np.e) ** 2, axis=1), solution


def decay_batch(step):
    return np.random.default_rng(step).normal(size=(8, 2))


def decay_model(width=4):
    return nt.zoo.mlp_field(2, key=KEY, width=width, depth=1)


OWN_KEYS = ("budget", "validation", "test", "trainable", "on_step")


def train(run_dir=None, steps=6, *, model=None, loss=decay_loss, batches=decay_batch, **keys):
    """`nt.fit` on the decay problem. `keys` are its own arguments, or options."""
    own = {name: keys.pop(name) for name in OWN_KEYS if name in keys}
    optimizer = keys.pop("optimizer", optax.adam(0.02))
    options = nt.FitOptions(**{"progress": False} | keys)
    model = decay_model() if model is None else model
    return nt.fit(
        model, loss, optimizer, batches, steps=steps, run_dir=run_dir, options=options, **own
    )


def start(*arguments, cwd=None, **environment):
    """Start `node-train` in a process of its own."""
    return subprocess.Popen(
        [
            sys.executable,
            "-P",
            "-c",
            "from node_train.cli import main; main()",
            *map(str, arguments),
        ],
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def command(*arguments, status=0, **settings):
    return finish(start(*arguments, **settings), status)


# The cheapest experiment to compile.
QUICK = ("experiment=oscillator", "solver=euler", "model.width=4", "model.depth=1", "batch_size=4")


@contextlib.contextmanager
def disk():
    """Gives a function that lets no file grow past so many bytes, or with None as far as usual."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, usual if size is None else (size, usual[1]))

    try:
        yield limit
    finally:
        limit(None)


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def requeue(number, frame):
    raise SystemExit("requeued")
