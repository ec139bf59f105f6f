"""Starts JAX for a command: its precision, its devices, its hosts and its share of each GPU."""

import contextlib
import os
from typing import Any

import jax

from ..backend.gpu.memory import may_use_cuda, visible_gpus
from ..cautions import caution
from ..checks import require_count
from ..planning import reserve
from ..planning.budget import Budget
from ..planning.cache import keep_compiled_programs
from .experiment import Config, usable_cores


def start_jax(config: Config, *, cpu_only: bool = False) -> Budget:
    """Call this before JAX has made any array. Returns the budget to plan for."""
    jax.config.update("jax_enable_x64", config["float64"])
    jax.config.update("jax_default_matmul_precision", config["matmul_precision"])
    has_hosts = config["hosts"]["coordinator"] is not None
    # Only host 0 writes the cache. Finding a program there, it would leave the others waiting for
    # its share of the autotuning.
    if not has_hosts:
        keep_compiled_programs()
    if cpu_only and may_use_cuda():
        jax.config.update("jax_platforms", "cpu")
    budget = config["budget"]
    # Which of its host's GPUs a process gets is settled only when the hosts have met.
    devices = max(len(visible_gpus()), 1) if has_hosts else config["devices"] or 1
    # A sweep asks for the least budget by planning for one byte, which is no size for a pool.
    if "reserved" in config:
        reserve(config["reserved"], devices=devices)
    elif not (config.get("target") or cpu_only):
        budget = reserve(budget, devices=devices)
    if has_hosts:
        _join_hosts(config["hosts"])
    # Without GPUs, `devices=N` runs on N virtual devices.
    elif (config["devices"] or 1) > max(1, jax.config.jax_num_cpu_devices):  # pyright: ignore
        jax.config.update("jax_num_cpu_devices", config["devices"])
    elif usable_cores(config) > max(1, jax.config.jax_num_cpu_devices):  # pyright: ignore
        # A program that calls the command after it has used JAX keeps the devices that it has.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", usable_cores(config))
    if jax.default_backend() != "cpu":
        return budget
    if not cpu_only and os.environ.get("JAX_PLATFORMS") != "cpu" and (gpus := visible_gpus()):
        caution(
            f"the {gpus[0].name} is left idle, because this JAX has no working GPU "
            'support. Run pip install ".[cuda]", or ".[cuda12]" for a driver before 580 or a V100.'
        )
    return config["budget"]


def keep_cpu_backend() -> None:
    """JAX runs host callbacks, such as diffrax's error checks, on it. A GPU stays the default."""
    platforms = jax.config.jax_platforms  # pyright: ignore[reportAttributeAccessIssue]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def _join_hosts(hosts: Config) -> None:
    timeout_s = hosts["timeout_s"]
    require_count("hosts.timeout_s", timeout_s)
    settings: dict[str, Any] = {
        "heartbeat_timeout_seconds": timeout_s,
        "shutdown_timeout_seconds": timeout_s,
    }
    if hosts["coordinator"] != "auto":
        require_count("hosts.count", hosts["count"])
        require_count("hosts.index", hosts["index"], least=0)
        if hosts["index"] >= hosts["count"]:
            raise ValueError("hosts.index counts from 0, so it must be below hosts.count.")
        settings |= {
            "coordinator_address": hosts["coordinator"],
            "coordinator_bind_address": hosts["coordinator"],
            "num_processes": hosts["count"],
            "process_id": hosts["index"],
            "cluster_detection_method": "deactivate",
        }
    jax.distributed.initialize(**settings)
