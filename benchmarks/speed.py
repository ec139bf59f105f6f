"""Time and memory of one gradient: node_train against diffrax, odeint and torchdiffeq."""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import statistics
import tempfile
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint

import node_train as nt
from node_train.planning.budget import margin_bytes

from . import speed_plot, workloads
from .measure import MIB, compiled, peak_growth_bytes, print_table, relative_error, side_by_side

PROBLEMS = workloads.WORKLOADS | {
    "flow": workloads.flow,
    "wide": functools.partial(workloads.tiny, rows=8192),
}
AMPLE = 256 * MIB


def odeint_gradient(work, model, y0):
    """Dopri5 with the continuous adjoint, which is all that odeint has."""
    saveat = work.options.get("saveat")
    ts = saveat.subs.ts if saveat else jnp.array([0.0, work.t1])

    def loss(model):
        def one(y0):
            ys = odeint(lambda y, t: work.field(model, t, y), y0, ts, rtol=1e-4, atol=1e-6)
            return ys if saveat else jax.tree.map(lambda y: y[-1], ys)

        return sum(
            jnp.mean(y**2) for y in jax.tree.leaves((jax.vmap(one) if work.batched else one)(y0))
        )

    return eqx.filter_grad(loss)(model)


def step_alone(plan, *args):
    """A full plan lowers malloc's thresholds for the process, which would slow the others too."""
    result = plan.step(*args)
    plan.step._allocator.close()
    return result


def contenders(name, work):
    """Each as (call, bytes, seconds to compile, note), and the reference gradient."""
    args, found = (work.model, work.y0), {}

    def stock(fn, count):
        adjoint = diffrax.RecursiveCheckpointAdjoint(count)
        return *compiled(functools.partial(fn, adjoint=adjoint), *args), ""

    def ours(budget):
        plan = nt.plan(work.gradient, *args, budget=budget, progress=False)
        note = str(plan).splitlines()[0].split(": ")[1]
        call = functools.partial(step_alone, plan, *args)
        return call, plan.predicted_bytes, plan.compile_s, note

    solve = eqx.filter_jit(work.solve)
    steps = int(solve(*args, diffrax.RecursiveCheckpointAdjoint()).stats["num_steps"].max())
    limit = work.options["max_steps"]
    # A checkpoint for every step recomputes nothing.
    enough = limit if limit < 2 * steps else steps + 1
    found["forward"] = stock(work.loss, None)
    counts = [4] if name == "wide" else [4, 16, None]
    for count in [*counts, enough]:
        found[f"diffrax {count or 'default'}"] = stock(work.gradient, count)
    reference = jax.device_get(found[f"diffrax {enough}"][0]())
    if found[f"diffrax {enough}"][1] > AMPLE:
        del found[f"diffrax {enough}"]

    if name != "wide":
        found["ours"] = ours(AMPLE)
    for label in ("diffrax 4", "diffrax default")[: len(counts)]:
        size = found[label][1]
        if "ours" not in found or found["ours"][1] > size:
            # A plan leaves its margin unused, so this one is no larger than stock's program.
            with contextlib.suppress(nt.BudgetError):  # A missing row shows it.
                budget = size + margin_bytes(size, jax.default_backend())
                found[f"ours, memory of {label}"] = ours(budget)
    return found, reference


def outsiders(name, work):
    """Timed apart, because they are slow and PyTorch's idle threads disturb what follows."""
    yield "odeint", *compiled(functools.partial(odeint_gradient, work), work.model, work.y0), ""
    if importlib.util.find_spec("torchdiffeq"):
        from .torch_workloads import gradient

        call = gradient(name, work)
        yield "torchdiffeq", call, peak_growth_bytes(call), None, "memory is resident growth"


def measure(name, work, with_outsiders):
    found, reference = contenders(name, work)
    times = side_by_side({label: row[0] for label, row in found.items()})
    for label, *row in outsiders(name, work) if with_outsiders else ():
        found[label] = row
        times |= side_by_side({label: row[0]}, seconds=2, rounds=1)
    return {
        label: {
            "s": times[label],
            "bytes": size,
            "compile_s": compile_s,
            "error": None if label == "forward" else relative_error(call(), reference),
            "note": note,
        }
        for label, (call, size, compile_s, note) in found.items()
    }


def ratios(rows):
    stock_s = {label: row["s"] for label, row in rows.items() if label.startswith("diffrax")}
    found = {}
    tight = rows.get("ours, memory of diffrax 4") or rows.get("ours")
    if tight and tight["bytes"] <= rows["diffrax 4"]["bytes"]:
        found["tight"] = stock_s["diffrax 4"] / tight["s"]
    if ours := rows.get("ours"):
        found["default"] = stock_s["diffrax default"] / ours["s"]
        found["best"] = min(stock_s.values()) / ours["s"]
        found["forward"] = ours["s"] / rows["forward"]["s"]
    return found


def summarise(results):
    titles = {
        "default": "Faster than the default count",
        "best": "Faster than the best count",
        "forward": "Cost in forward solves",
        "tight": "Faster in the memory of 4 checkpoints",
    }
    found, lines = {name: ratios(rows) for name, rows in results.items()}, []
    for key, title in titles.items():
        group = ("potential", "grid", "wide") if key == "tight" else workloads.WORKLOADS
        values = [found[name][key] for name in group if key in found.get(name, {})]
        mean = f"{statistics.geometric_mean(values):.2f}" if len(values) == len(group) else ""
        lines.append([title, *(f"{r[key]:.2f}" if key in r else "" for r in found.values()), mean])
    print_table(["", *found, "Geometric mean"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    parser.add_argument("--output", type=Path, default=Path("results"))
    parser.add_argument("--diffrax-only", action="store_true", help="no odeint or torchdiffeq")
    options, results = parser.parse_args(), {}
    options.output.mkdir(parents=True, exist_ok=True)
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}\n")
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        for name in options.names:
            rows = results[name] = measure(
                name, PROBLEMS[name](), name != "wide" and not options.diffrax_only
            )
            print_table(
                [name, "ms", "MiB", "Compile s", "Gradient error", ""],
                [
                    [
                        label,
                        f"{row['s'] * 1e3:.4g}",
                        f"{row['bytes'] / MIB:.2f}",
                        "" if row["compile_s"] is None else f"{row['compile_s']:.1f}",
                        "" if row["error"] is None else f"{row['error']:.0e}",
                        row["note"],
                    ]
                    for label, row in rows.items()
                ],
            )
            (options.output / "speed.json").write_text(json.dumps(results, indent=2))
    summarise(results)
    if shown := {name: rows for name, rows in results.items() if name in workloads.WORKLOADS}:
        speed_plot.draw(shown, options.output / "speed.png")


if __name__ == "__main__":
    main()
