"""One gradient on the stiff grid: python -m benchmarks.stiff {dense,explicit,memory}.

dense     against stock Kvaerno3 at 32x32, from a smooth state, in float64
explicit  against Tsit5 at 256x256, from noise, tightening the tolerance to match its error
memory    the compiler's figure from 64x64 to 256x256
"""

import argparse
import statistics
import time

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from node_train.solvers import KrylovKvaerno, SplitKenCarp
from node_train.zoo.grid import reaction_diffusion


def problem(side):
    field = reaction_diffusion(2, key=jax.random.key(0), diffusion=2000.0)
    return field, jax.random.normal(jax.random.key(1), (side, side, 2))


def compile_gradient(inputs, solver, t1, *, rtol=1e-4, max_steps=512, hide_resolvent=False):
    def loss(field, y0):
        term = diffrax.ODETerm((lambda t, y, args: field(t, y, args)) if hide_resolvent else field)
        controller = diffrax.PIDController(rtol, rtol / 100)
        options = {"stepsize_controller": controller, "max_steps": max_steps, "throw": False}
        sol = diffrax.diffeqsolve(term, solver, 0, t1, 0.01, y0, **options)
        ys = jnp.where(sol.result == diffrax.RESULTS.successful, sol.ys, jnp.nan)
        return jnp.mean(ys**2), (ys, sol.stats["num_steps"])

    return eqx.filter_jit(eqx.filter_grad(loss, has_aux=True)).lower(*inputs).compile()


def need_mib(gradient):
    memory = gradient.compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return (held + memory.temp_size_in_bytes) / 2**20


def reference(inputs, t1):
    """Solution and gradient at a tight tolerance. The stock solver's row cross-checks them."""
    with jax.enable_x64():
        inputs = jax.tree.map(lambda x: x.astype(jnp.float64), inputs)
        gradient, (ys, _) = compile_gradient(inputs, SplitKenCarp(), t1, rtol=1e-7)(*inputs)
        return np.asarray(ys), np.asarray(ravel_pytree(gradient)[0])


def measure(name, inputs, t1, truth, solver, baseline_s=None, **options):
    """Print one row, and return its time and its errors in the solution and the gradient."""
    compiled = compile_gradient(inputs, solver, t1, **options)
    times = []
    # The first run is a warm-up, unless it is so long that warming up makes no difference.
    while len(times) < 4 and sum(times) < 10:
        start = time.perf_counter()
        gradient, (ys, steps) = jax.block_until_ready(compiled(*inputs))
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times[1:] or times)
    found = np.asarray(ys), np.asarray(ravel_pytree(gradient)[0])
    errors = np.array(
        [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, truth, strict=True)]
    )
    print(
        f"{name:34} {seconds:8.3f} s {(baseline_s or seconds) / seconds:7.1f}x {int(steps):5} steps"
        f" {need_mib(compiled):6.1f} MiB  error: solution {errors[0]:.1e} gradient {errors[1]:.1e}",
        flush=True,
    )
    return seconds, errors


def dense(t1):
    # In float32 stock Kvaerno3 rejects most of its steps, which would flatter the others.
    jax.config.update("jax_enable_x64", True)
    # From noise, stock Kvaerno3 takes minutes. A smooth start needs far fewer steps.
    wave = 0.1 * jnp.sin(2 * jnp.pi * jnp.arange(32) / 32)
    inputs = problem(32)[0], jnp.stack(jnp.meshgrid(wave + 0.5, wave - 0.3), axis=-1)
    truth = reference(inputs, t1)
    stock_s, _ = measure("Kvaerno3", inputs, t1, truth, diffrax.Kvaerno3())
    krylov = KrylovKvaerno()
    measure(
        "KrylovKvaerno, no preconditioner", inputs, t1, truth, krylov, stock_s, hide_resolvent=True
    )
    measure("KrylovKvaerno", inputs, t1, truth, krylov, stock_s)
    measure("SplitKenCarp", inputs, t1, truth, SplitKenCarp(), stock_s)


def explicit(t1):
    inputs = problem(256)
    truth = reference(inputs, t1)
    stock_s, allowed = measure(
        "Tsit5, rtol 1e-04", inputs, t1, truth, diffrax.Tsit5(), max_steps=8192
    )
    for solver in (SplitKenCarp(), KrylovKvaerno()):
        for rtol in (1e-4, 1e-5):
            name = f"{type(solver).__name__}, rtol {rtol:.0e}"
            _, errors = measure(name, inputs, t1, truth, solver, stock_s, rtol=rtol)
            if np.all(errors <= allowed):
                break
        else:
            print(f"{type(solver).__name__} did not reach the accuracy of Tsit5")


def memory(t1):
    for solver in (SplitKenCarp(), KrylovKvaerno()):
        for side in (64, 128, 256):
            need = need_mib(compile_gradient(problem(side), solver, t1))
            print(f"{type(solver).__name__:14} {side}x{side}x2 {need:6.1f} MiB", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dense, explicit, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--t1", type=float, default=1.0, help="end of the time interval")
    chosen = parser.parse_args()
    print(f"device: {jax.devices()[0].device_kind}, jax {jax.__version__}")
    parts[chosen.part](chosen.t1)
