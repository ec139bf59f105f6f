"""Two virtual CPU devices, two processes on 127.0.0.1, and submitit's local executor."""

import json
import socket
import time

import diffrax
import jax
import numpy as np
import pytest
from helpers import QUICK, command, decay_model, finish, losses, start, train

import node_train as nt

CPU = {"JAX_PLATFORMS": "cpu"}
RUN = ("train", *QUICK, "batch_size=256", "strategy=stages")


@pytest.mark.wide
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_two_devices_give_the_same_losses_in_less_memory_and_resume_on_one(tmp_path):
    batches = list(np.random.default_rng(0).normal(size=(4, 256, 2)))
    keys = {"model": decay_model(64), "batches": batches}
    one = train(tmp_path / "one", 8, **keys)
    two = train(tmp_path / "two", 5, devices=2, **keys)
    train(tmp_path / "two", 8, resume=True, budget="20MiB", **keys)
    np.testing.assert_allclose(losses(tmp_path / "two"), losses(tmp_path / "one"), rtol=1e-4)
    assert two.plan.predicted_bytes < 0.7 * one.plan.predicted_bytes


def start_hosts(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    keys = [f"hosts.coordinator={address}", "hosts.count=2", "hosts.timeout_s=10"]
    return [start(*RUN, *arguments, *keys, f"hosts.index={index}", **CPU) for index in (0, 1)]


@pytest.mark.wide
def test_two_processes_match_one_and_neither_outlives_the_other(tmp_path):
    command(*RUN, "steps=8", f"run_dir={tmp_path}/one", **CPU)
    for host in start_hosts("steps=5", f"run_dir={tmp_path}/two"):
        finish(host)
    one, two = (json.loads((tmp_path / name / "plan.json").read_text()) for name in ("one", "two"))
    assert two["devices"] == 2 and two["predicted_bytes"] < 0.7 * one["predicted_bytes"]

    writer, other = start_hosts("steps=10000000", "resume=true", f"run_dir={tmp_path}/two")
    try:
        deadline = time.monotonic() + 200
        while (tmp_path / "two/steps.jsonl").read_text().count("\n") < 9:
            assert writer.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        other.kill()
        writer.communicate(timeout=90)
    finally:
        for host in (writer, other):
            host.kill()
            host.communicate()
    assert writer.returncode > 0 or writer.returncode == -6  # JAX aborts when a peer is lost.
    logged = (tmp_path / "two/steps.jsonl").read_text().splitlines()[:8]
    found = [json.loads(line)["loss"] for line in logged]
    np.testing.assert_allclose(found, losses(tmp_path / "one"), rtol=1e-4)


@pytest.mark.release
def test_a_submitit_job_that_is_requeued_continues(tmp_path):
    def submit(steps, **requeued):
        keys = ["hydra/launcher=submitit_local", f"steps={steps}"]
        command(
            *RUN, "--multirun", *keys, f"run_dir={tmp_path}/run", cwd=tmp_path, **CPU | requeued
        )
        return (tmp_path / "run/0/steps.jsonl").read_text().splitlines()

    first, second = submit(2), submit(4, SLURM_RESTART_COUNT="1")
    assert len(second) == 4 and second[:2] == first


@pytest.mark.wide
def test_the_slurm_launcher_requeues():
    shown = command("train", "hydra/launcher=slurm", "--cfg", "all")
    assert "SlurmLauncher" in shown and "max_num_timeout: 100" in shown


@pytest.mark.wide
def test_cpu_devices_do_without_the_kernels_whose_memory_goes_uncounted():
    def step(x, *, adjoint):
        def field(t, y, _):
            return jax.numpy.tanh(y @ y[:64])

        return nt.solve(field, x, [0, 1], dt=0.5, solver=diffrax.Euler(), adjoint=adjoint).ys

    def has_them(x):
        plan = nt.plan(step, x, strategy="diffrax", progress=False)
        return "ynn_fusion" in plan.step.compiled.as_text()

    x = jax.numpy.ones((1024, 64))
    by_row = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("rows",)), jax.P("rows"))
    assert has_them(x) and not has_them(jax.device_put(x, by_row))
