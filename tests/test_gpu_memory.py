"""The allocator's pool, against a made-up driver and made-up statistics. No card is used."""

import contextlib
import io
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from helpers import QUICK, decay_batch, decay_loss, decay_model, events, train

import node_train as nt
from node_train.backend.cpu import memory as cpu_memory
from node_train.backend.gpu import memory as gpu_memory
from node_train.cli import experiment, main, start
from node_train.cli.start import keep_cpu_backend
from node_train.planning import budget
from node_train.runs.records import Summary
from node_train.tasks.task import Finished

GIB = 2**30
FRACTION = "XLA_CLIENT_MEM_FRACTION"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    ours = ("XLA_CLIENT", "XLA_PYTHON_CLIENT", "CUDA_VISIBLE", "CUDA_DEVICE_ORDER")
    for name in [name for name in os.environ if name.startswith(ours)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"])  # So that it is put back.
    yield
    os.environ.pop(FRACTION, None)
    os.environ.pop(gpu_memory._OUR_FRACTION, None)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path, with an 80 GiB card for each amount of free memory."""

    def install(*free_mib, names=("H100", "H100")):
        rows = [f"{i}, GPU-{i}abc, Made-up {names[i]}, 81920, {x}" for i, x in enumerate(free_mib)]
        script = tmp_path / "bin/nvidia-smi"
        script.parent.mkdir(exist_ok=True)
        script.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")

    return install


@pytest.fixture
def before_jax_starts(monkeypatch):
    monkeypatch.setattr(gpu_memory, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(gpu_memory, "may_use_cuda", lambda: True)


def pool_bytes():
    return float(os.environ[FRACTION]) * 80 * GIB


@pytest.mark.parametrize(("asked", "size"), [("256MiB", GIB // 4), ("70GiB", 70 * GIB)])
def test_the_pool_follows_the_budget_up_and_down(asked, size, driver, before_jax_starts):
    driver(81000)
    assert nt.reserve(asked) == size
    # With less slack, the allocator would give all of it to a workspace as large as the budget.
    assert size + 2**27 < pool_bytes() < 1.05 * size + 193 * 2**20


def test_a_share_is_of_what_is_free_on_a_shared_card(driver, before_jax_starts, monkeypatch):
    driver(81000, 21 * 1024)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1")
    assert nt.reserve("50%") == 10 * GIB
    nt.reserve("70GiB")
    assert pool_bytes() == pytest.approx(20 * GIB)


def test_a_full_card_is_refused_with_the_remedy(driver, before_jax_starts):
    driver(500)
    with pytest.raises(MemoryError, match=r"Only 500\.0 MiB is free.*CUDA_VISIBLE_DEVICES"):
        nt.reserve("1GiB")


@pytest.mark.parametrize("name", ["MEM_FRACTION", "PREALLOCATE", "ALLOCATOR"])
def test_the_users_own_setting_is_left_alone(name, driver, before_jax_starts, monkeypatch):
    driver(81000)
    monkeypatch.setenv(f"XLA_PYTHON_CLIENT_{name}", "0.5")
    assert nt.reserve("1GiB") == "1GiB" and FRACTION not in os.environ


@pytest.mark.parametrize(("free", "visible"), [("[N/A]", "0"), (81000, "MIG-1"), (81000, "")])
def test_nothing_is_set_for_an_unknown_card(free, visible, driver, before_jax_starts, monkeypatch):
    driver(free)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_memory.visible_gpus() == []
    assert nt.reserve("50%") == "50%" and FRACTION not in os.environ


def test_reserving_too_late_is_warned_of(driver, monkeypatch):
    driver(81000)
    monkeypatch.setattr(gpu_memory, "may_use_cuda", lambda: True)
    jnp.zeros(1)
    with pytest.warns(UserWarning, match="JAX has started already"):
        assert nt.reserve("1GiB") == "1GiB"


def card(**stats):
    return types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats or None)


def test_a_shared_card_has_its_pool_and_not_its_limit(driver, monkeypatch):
    shared = card(bytes_limit=60 * GIB, pool_bytes=8 * GIB, bytes_in_use=GIB)
    assert budget.free_bytes(shared) == 7 * GIB
    # A pool that grows can have what the driver has left, too.
    driver(2048)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert budget.free_bytes(shared) == 9 * GIB


def test_without_statistics_only_an_explicit_budget_is_taken(monkeypatch):
    assert budget.free_bytes(card()) is None
    monkeypatch.setattr("node_train.planning.device.free_bytes", lambda device: None)
    for share in ("auto", "50%"):
        with pytest.raises(ValueError, match=r"no statistics.*explicit budget"):
            train(budget=share)
    assert train(steps=1, budget="64MiB").plan.budget_bytes == 64 * 2**20


def test_a_pool_far_larger_than_the_budget_is_warned_of(tmp_path, monkeypatch):
    stats = {"bytes_limit": 59 * GIB, "pool_bytes": 59 * GIB, "bytes_in_use": 0}
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: stats)
    with pytest.warns(UserWarning, match=r"JAX holds 59\.0 GiB.*nt\.reserve"):
        nt.plan(decay_loss, decay_model(), decay_batch(0), budget="256MiB", strategy="stages")
    train(tmp_path, 1, budget="256MiB")
    assert "nt.reserve" in events(tmp_path, "warning")[0]["message"]
    assert budget.oversized(jax.devices()[0], 50 * GIB) is None


def test_a_command_sizes_the_pool_and_says_when_the_card_is_idle(
    driver, before_jax_starts, monkeypatch
):
    driver(81000)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        main(["plan", *QUICK, "budget=8GiB", "strategy=stages", "largest_batch=false"])
    assert pool_bytes() == pytest.approx(8.4 * GIB + 192 * 2**20)
    assert "the Made-up H100 is left idle" in printed.getvalue()


def test_without_jaxs_support_a_card_does_not_set_the_budget(driver, monkeypatch):
    driver(500)
    monkeypatch.setattr(gpu_memory, "has_cuda_plugin", lambda: False)
    assert nt.reserve("auto") == "auto"


def test_commands_keep_a_cpu_backend_for_callbacks_under_jax_platforms_cuda():
    before = jax.config.jax_platforms
    try:
        jax.config.update("jax_platforms", "cuda")
        keep_cpu_backend()
        assert jax.config.jax_platforms == "cuda,cpu"
    finally:
        jax.config.update("jax_platforms", before)


def test_a_later_reservation_replaces_ours_but_not_the_users(driver, before_jax_starts):
    driver(81000)
    nt.reserve("1GiB")
    assert nt.reserve("8GiB") == 8 * GIB < pool_bytes()
    assert "nt.reserve" in budget.limit_advice()
    os.environ[FRACTION] = "0.5"
    assert nt.reserve("1GiB") == "1GiB" and pool_bytes() == 40 * GIB


def test_an_inherited_reservation_gives_way_to_the_users_setting(
    driver, before_jax_starts, monkeypatch
):
    driver(81000)
    nt.reserve("1GiB")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert nt.reserve("1GiB") == "1GiB" and FRACTION not in os.environ


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("--other=1", "--other=1 --xla_gpu_redzone_padding_bytes=65536"),
        ("--xla_gpu_redzone_padding_bytes=8", "--xla_gpu_redzone_padding_bytes=8"),
    ],
)
def test_the_autotuners_padding_suits_a_small_pool(before, after, driver, before_jax_starts):
    driver(81000)
    os.environ["XLA_FLAGS"] = before
    nt.reserve("32MiB")
    nt.reserve("64MiB")
    partitioning = " --xla_gpu_enable_allocator_spatial_partitioning=false"
    assert os.environ["XLA_FLAGS"] == after + partitioning * (jax.__version_info__ >= (0, 11, 2))


@pytest.mark.wide
def test_this_xla_knows_the_flags_that_come_with_a_pool():
    gpu_memory.size_pool(GIB, GIB, 80 * GIB)
    subprocess.run([sys.executable, "-c", "import jax; jax.numpy.ones(1)"], check=True)


@pytest.mark.parametrize(
    ("settings", "free_mib"),
    [
        ({}, []),
        ({"CUDA_VISIBLE_DEVICES": "1"}, []),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1"}, [2000]),
        ({"CUDA_VISIBLE_DEVICES": "1,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [2000, 1000]),
    ],
)
def test_different_cards_are_known_only_if_their_order_is(settings, free_mib, driver, monkeypatch):
    driver(1000, 2000, names=("T4", "H100"))
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert [card.free_bytes // 2**20 for card in gpu_memory.visible_gpus()] == free_mib


@pytest.mark.parametrize(("coordinator", "caches", "pool_gib"), [(None, 1, 40), ("auto", 0, 20)])
def test_hosts_keep_no_compiled_programs_and_size_for_any_of_their_cards(
    coordinator, caches, pool_gib, driver, before_jax_starts, monkeypatch
):
    driver(41 * 1024, 21 * 1024)
    turned_on = []
    monkeypatch.setattr(start, "keep_compiled_programs", lambda: turned_on.append(True))
    monkeypatch.setattr(start, "_join_hosts", lambda hosts: None)
    config = {"float64": False, "matmul_precision": None, "devices": None, "cores": 1}
    start.start_jax(config | {"budget": "70GiB", "hosts": {"coordinator": coordinator}})
    assert len(turned_on) == caches and pool_bytes() == pytest.approx(pool_gib * GIB)


@pytest.mark.parametrize(
    ("method", "free_mib", "platforms"),
    [("least_squares", 81000, "cpu"), ("auto", 81000, "cuda,cpu"), ("auto", 500, "cpu")],
)
def test_least_squares_takes_neither_a_card_nor_its_budget(
    method, free_mib, platforms, driver, before_jax_starts, monkeypatch, tmp_path
):
    seen, before = {}, jax.config.jax_platforms

    def fitter(*, budget, **_):
        seen["budget"] = budget
        return Finished(Summary(status="finished", steps=1), lambda _: None)

    def built(config):
        seen.update(device=jax.config.jax_default_device, platforms=jax.config.jax_platforms)
        return fitter

    cpu = jax.devices("cpu")[0]
    driver(free_mib)
    monkeypatch.setattr(experiment, "_built", built)
    monkeypatch.setattr(start, "may_use_cuda", lambda: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    try:
        jax.config.update("jax_platforms", "cuda,cpu")
        keys = ["experiment=series", f"task.method={method}", "budget=50%"]
        main(["train", *keys, f"run_dir={tmp_path / 'run'}"])
    finally:
        jax.config.update("jax_platforms", before)
    assert seen == {"budget": "50%", "device": cpu, "platforms": platforms}


V1_STAT = "cache 7\nhierarchical_memory_limit 1000\ntotal_rss 300\n"


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("5:cpu:/\n4:memory:/slurm/job_1\n", {"memory/slurm/job_1/memory.stat": V1_STAT}),
        ("4:hugetlb,memory:/docker/abc\n0::/\n", {"memory/memory.stat": V1_STAT}),
        ("0::/job/step\n", {"job/memory.max": "1000\n", "job/memory.stat": "anon 300\n"}),
    ],
)
def test_a_control_groups_limit_bounds_the_free_memory(groups, files, tmp_path):
    for name, content in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cpu_memory._container_room_bytes(tmp_path, tmp_path / "groups") == 700


def test_a_script_prints_nothing_about_cuda_on_a_machine_without_a_gpu():
    usual = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    script = "import jax, node_train; print(jax.default_backend())"
    done = subprocess.run([sys.executable, "-c", script], env=usual, capture_output=True, text=True)
    assert done.stdout and "Traceback" not in done.stderr
