"""Descriptions of GPUs, so that a step can be compiled for a GPU that this machine lacks."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from ..diffrax_internals import without_run_time_errors
from .memory import CONTEXT_BYTES, has_cuda_plugin, visible_gpus

# JAX's allocator takes this share of a GPU unless told otherwise.
_POOL_SHARE = 0.75

# Without a driver and a runtime of 12.3 or later, XLA keeps every loop out of command buffers.
_DESCRIPTION = """\
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared_per_core}
  threads_per_core_limit: 2048 core_count: {cores} fpus_per_core: {fpus}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: {bandwidth} l2_cache_size: {l2} clock_rate_ghz: {ghz}
  device_memory_size: {memory}
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  driver_version: "13.0.0" runtime_version: "13.0.0"
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 patch: 0 }}
device_description_str: "{name}"
"""
_H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "memory": 84_942_979_072,
    "bandwidth": 3_352_320_000_000,
    "major": 9,
    "minor": 0,
    "cores": 132,
    "fpus": 128,
    "shared": 232_448,
    "l2": 52_428_800,
    "ghz": 1.98,
}
_GPUS = {
    "h100": _H100,
    "h200": _H100 | {"name": "NVIDIA H200", "memory": 140 * 2**30, "bandwidth": 4800 * 10**9},
    "a100": _H100
    | {
        "name": "NVIDIA A100 80GB",
        "memory": 80 * 10**9,
        "bandwidth": 2039 * 10**9,
        "major": 8,
        "cores": 108,
        "fpus": 64,
        "shared": 166_912,
        "l2": 41_943_040,
        "ghz": 1.41,
    },
}


def _describe(figures: dict[str, Any]) -> str:
    return _DESCRIPTION.format(shared_per_core=figures["shared"] + 1024, **figures)


def capture(device: Any) -> str:
    """Return XLA's description of a real GPU, as text that `load` can read from a file.

    Figures that JAX does not report are those of the nearest built-in GPU.
    """
    major, minor = map(int, device.compute_capability.split("."))
    if gpus := visible_gpus():
        memory = gpus[0].total_bytes
    else:
        memory = int((device.memory_stats() or {}).get("bytes_limit", 0) / _POOL_SHARE)
    nearest = _GPUS["h100" if major >= 9 else "a100"]
    return _describe(
        nearest
        | {
            "name": device.device_kind,
            "memory": memory or nearest["memory"],
            "major": major,
            "minor": minor,
            "cores": device.core_count,
            "shared": device.shared_memory_per_block_optin,
        }
    )


@dataclasses.dataclass(frozen=True)
class TargetGpu:
    """A GPU for which a step can be compiled, but on which it cannot be run."""

    name: str
    memory_bytes: int
    device: Any

    @property
    def pool_bytes(self) -> int:
        """Return the size of JAX's default pool, to which a budget of a share or "auto" refers."""
        return int(_POOL_SHARE * self.memory_bytes)

    @property
    def free_bytes(self) -> int:
        """Return the most bytes that `nt.reserve` could set aside on this GPU."""
        return max(self.memory_bytes - CONTEXT_BYTES, self.pool_bytes)

    def place(self, arrays: list[Any]) -> list[jax.ShapeDtypeStruct]:
        """Return abstract arrays like `arrays` that lie on this GPU."""
        sharding = jax.sharding.make_single_device_sharding(self.device)
        return [
            jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype, sharding=sharding) for x in arrays
        ]


def use_cpu_if_no_driver() -> None:
    """Restrict JAX to the CPU if it has a CUDA plugin but no driver, and no other accelerator.

    Otherwise JAX prints a traceback and unloads the compiler. Call this before JAX starts.
    """
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    is_only_cuda = all("cuda" in x for x in plugins) and not importlib.util.find_spec("libtpu")
    if has_cuda_plugin() and is_only_cuda and not jax.config.jax_platforms:  # pyright: ignore
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            jax.config.update("jax_platforms", "cpu")


@functools.cache
def load(target: str) -> TargetGpu:
    """Return the GPU that `target` names, or that the file at that path describes."""
    if target.lower() in _GPUS:
        text = _describe(_GPUS[target.lower()])
    else:
        text = Path(target).read_text(encoding="utf-8-sig") if Path(target).is_file() else ""
    name = re.search(r'device_description_str:\s*"(.*)"', text)
    memory = re.search(r"device_memory_size:\s*(\d+)", text)
    if not (name and memory):
        raise ValueError(
            f"Unknown target {target!r}. Give {', '.join(_GPUS)}, or the path of a target.txt "
            "that `node-train plan` wrote on your own GPU."
        )
    if not has_cuda_plugin():
        raise ValueError(
            "Planning for another GPU needs the CUDA compiler. Install the `targets` extra: "
            'pip install ".[targets]"'
        )
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=text, topology="1x1x1"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise ValueError(
            f"The CUDA compiler did not start for target {target!r} ({error}). On a machine with "
            "no GPU, set JAX_PLATFORMS=cpu in the environment."
        ) from None
    return TargetGpu(name[1], int(memory[1]), topology.devices[0])


@contextlib.contextmanager
def compiling_for(target: str | None) -> Iterator[None]:
    """Set JAX up for an absent GPU, if there is a `target`.

    Enter this once, around all the tracing and compiling.
    """
    with contextlib.ExitStack() as stack:
        if target:
            # The callbacks of run-time checks cannot be lowered for an absent GPU.
            stack.enter_context(without_run_time_errors())
            # JAX would write such a program to its cache, and fail to read it back.
            setting = "jax_persistent_cache_min_compile_time_secs"
            stack.callback(jax.config.update, setting, getattr(jax.config, setting))
            jax.config.update(setting, float("inf"))
        yield
