"""What `nt.jit` costs where it could fall behind stock diffrax, and what it adds to each call."""

import functools
import os
import tempfile

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

import node_train as nt
from node_train.backend.compile_options import CompileOptions
from node_train.backend.default_adjoint import with_adjoint
from node_train.planning.comparison import compare_with

from .measure import MIB, print_table, side_by_side

SETTINGS = {"budget": "1GiB", "steps": 10_000, "progress": False}
FIELD = nt.zoo.mlp_field(2, key=jax.random.key(0), width=32)
ADAPTIVE = {"solver": diffrax.Tsit5(), "stepsize_controller": diffrax.PIDController(1e-4, 1e-6)}


def ends(field, batch, t1, dt0, **options):
    def end(y0):
        term = diffrax.ODETerm(field)
        return diffrax.diffeqsolve(term, t0=0, t1=t1, dt0=dt0, y0=y0, **options).ys[0]

    return jax.vmap(end)(batch)


@eqx.filter_grad
def generous_max_steps(field, batch):
    return jnp.mean(ends(field, batch, 10.0, 0.1, max_steps=10**6, **ADAPTIVE) ** 2)


@eqx.filter_grad
def scan_of_short_solves(field, batch):
    def frame(y, _):
        return jnp.tanh(ends(field, y, 0.2, 0.1, max_steps=100_000, **ADAPTIVE)), None

    return jnp.mean(jax.lax.scan(frame, batch, length=20)[0] ** 2)


@eqx.filter_grad
def growing(field, batch, t1):
    return jnp.mean(ends(field, batch, t1, 0.01, solver=diffrax.Heun()) ** 2)


@jax.grad
def growing_grid(rates, u0, t1):
    def field(t, u, _):
        neighbours = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return neighbours - 4 * u - rates * u**3

    return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Heun(), 0, t1, 0.01, u0).ys.var()


def against_stock():
    batch, grid = (jax.random.normal(jax.random.key(1), x) for x in ((16, 2), (64, 64)))
    short, long = jnp.array(0.1), jnp.array(10.0)
    # Each has the arguments of its first call, and what takes the place of the last one later.
    cases = {
        "max_steps of a million": (generous_max_steps, (FIELD, batch), batch),
        "20 short solves in a scan, max_steps 100,000": (
            scan_of_short_solves,
            (FIELD, batch),
            batch,
        ),
        "An MLP, grown from 10 steps to 1,000": (growing, (FIELD, batch, short), long),
        "A grid, grown from 10 steps to 1,000": (growing_grid, (grid**2, grid, short), long),
    }
    for name, (step, first, last) in cases.items():
        jitted, args = nt.jit(step, **SETTINGS), (*first[:-1], last)
        for each in (first, args, args):
            jax.block_until_ready(jitted(*each))
        found = compare_with(jitted.plan, step, args, diffrax.RecursiveCheckpointAdjoint())
        times = [f"{1e3 * x:.3g}" for x in (found.planned_s, found.stock_s)]
        sizes = [f"{x / MIB:.2f}" for x in (found.planned_bytes, found.stock_bytes)]
        ratio = found.planned_s / found.stock_s
        yield [name, *times, f"{ratio:.2f}", *sizes, f"{found.difference:.0e}"]


def call_overhead(samples):
    """Times one compiled program under `nt.jit`, as `plan.step`, and under `eqx.filter_jit`."""

    @eqx.filter_grad
    def step(field, batch):
        return jnp.mean(ends(field, batch, 1, 0.125, solver=diffrax.Midpoint(), throw=False) ** 2)

    args = FIELD, jnp.ones((samples, 2))
    settings = SETTINGS | {"strategy": "stages", "steps": 1}
    plan = nt.plan(step, *args, **settings)
    same = eqx.filter_jit(with_adjoint(step, plan.adjoint), compiler_options=plan.executable.flags)
    steps = [nt.jit(step, **settings), plan.step, plan.executable]
    # Its loops would not be lowered as one kernel, so it would be another program.
    steps += [same] * (CompileOptions.ONE_KERNEL not in plan.candidate.options)
    calls = {n: functools.partial(each, *args) for n, each in enumerate(steps)}
    for call in calls.values():
        call()  # A first call that compiles would be taken for a long one, and timed singly.
    ours_s, *others_s = side_by_side(calls, seconds=6).values()
    ratios = [f"{ours_s / other_s:.3f}" for other_s in others_s]
    return [samples, f"{ours_s * 1e3:.3f}", *ratios, "-"][:5]


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}\n")
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        header = ["", "ms", "Stock, ms", "Ratio", "MiB", "Stock, MiB", "Difference"]
        print_table(header, against_stock())
        header = ["Samples", "nt.jit, ms", "Against plan.step", "Its bare program", "filter_jit"]
        print_table(header, map(call_overhead, (96, 1024)))
