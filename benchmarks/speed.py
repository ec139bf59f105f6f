"""Time and memory of one gradient: node_train against diffrax, odeint and PyTorch's peers."""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint

import node_train as nt
from node_train.backend.footprint import margin_bytes
from node_train.planning.program import Program

from . import speed_plot, workloads
from .measure import (
    MIB,
    compiled,
    peak_growth_bytes,
    print_table,
    relative_error,
    side_by_side,
    step_alone,
)

PROBLEMS = workloads.WORKLOADS | {
    "flow": workloads.flow,
    **workloads.BEYOND_ODES,
    "wide": functools.partial(workloads.tiny, rows=8192),
}
AMPLE = 256 * MIB
TIGHT = ("potential", "grid", "wide")
PEERS = ("odeint", "torchdiffeq", "torchode")
FIELD, HELPED = "field alone", "stock, compiled our way"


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


def with_options(options, fn, *args):
    """`fn(*args)`, compiled as the plan is."""
    program = Program(fn, args)
    executable = program.compile(program.trace(), options=options)
    return (
        functools.partial(executable, *args),
        executable.footprint.predicted_bytes,
        None,
        str(options),
    )


def field_alone(work, evaluations, model, y0):
    """The field and its vector-Jacobian product, as often as the solve evaluates the field."""
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)

    def field(arrays, y):
        one = functools.partial(work.field, eqx.combine(arrays, rest), jnp.float32(0.5))
        return (jax.vmap(one) if work.batched else one)(y)

    def again(_, carry):
        slope, pull = jax.vjp(field, arrays, carry[1])
        # Each pass has to depend on the last, or the compiler would make only one.
        return jax.tree.map(lambda x, bar: x + 1e-9 * bar, carry, pull(slope))

    return jax.lax.fori_loop(0, evaluations, again, (arrays, y0[0] if work.terms else y0))


def contenders(name, work):
    """Each as (call, bytes, seconds to get it ready, note), and the reference gradient."""
    args, found = (work.model, work.y0), {}

    def with_count(fn, count):
        return functools.partial(fn, adjoint=diffrax.RecursiveCheckpointAdjoint(count))

    def stock(fn, count):
        return *compiled(with_count(fn, count), *args), ""

    def ours(label, budget):
        started = time.perf_counter()
        plan = nt.plan(work.gradient, *args, budget=budget, progress=False)
        note = str(plan.candidate)
        call = functools.partial(step_alone, plan, *args)
        found[label] = call, plan.predicted_bytes, time.perf_counter() - started, note
        return plan

    # These two are timed from cold, with nothing left over from an earlier trace.
    jax.clear_caches()
    plan = ours("ours", AMPLE)
    jax.clear_caches()
    found["diffrax default"] = stock(work.gradient, None)

    steps, limit = plan.solver_steps, work.options["max_steps"]
    # A checkpoint for every step recomputes nothing.
    enough = limit if limit < 2 * steps else steps + 1
    found["forward"] = stock(work.loss, None)
    for count in (4, 16, enough):
        found[f"diffrax {count}"] = stock(work.gradient, count)
    reference = jax.device_get(found[f"diffrax {enough}"][0]())
    if found[f"diffrax {enough}"][1] > AMPLE:
        del found[f"diffrax {enough}"]
    if name in workloads.WORKLOADS:
        found[HELPED] = with_options(
            plan.candidate.options, with_count(work.gradient, enough), *args
        )
    each, _ = plan.solves[0].storage(plan.strategy).evaluations
    found[FIELD] = with_options(
        plan.candidate.options, functools.partial(field_alone, work, each * steps), *args
    )

    size = found["diffrax 4"][1]
    if name in TIGHT and plan.predicted_bytes > size:
        # A plan leaves its margin unused, so this one is no larger than stock's program.
        with contextlib.suppress(nt.BudgetError):  # A missing row shows it.
            ours("ours, memory of diffrax 4", size + margin_bytes(size, jax.default_backend()))
    return found, reference


def outsiders(name, work, wanted):
    """Timed apart, because they are slow and PyTorch's idle threads disturb what follows."""
    if name not in (*workloads.WORKLOADS, "flow"):
        return
    if "odeint" in wanted:
        gradient = functools.partial(odeint_gradient, work)
        yield "odeint", *compiled(gradient, work.model, work.y0), ""
    for library in ("torchdiffeq", "torchode"):
        # torchode has no fixed-step Midpoint.
        applies = (library, name) != ("torchode", "tiny")
        if applies and library in wanted and importlib.util.find_spec(library):
            from . import torch_workloads

            call = torch_workloads.gradient(name, work, library=library)
            yield library, call, peak_growth_bytes(call), None, "memory is resident growth"


def measure(name, work, peers):
    found, reference = contenders(name, work)
    times = side_by_side({label: row[0] for label, row in found.items()})
    for label, *row in outsiders(name, work, peers):
        found[label] = row
        times |= side_by_side({label: row[0]}, seconds=2, rounds=1)
    return {
        label: {
            "s": times[label],
            "bytes": size,
            "compile_s": compile_s,
            "error": None if label in ("forward", FIELD) else relative_error(call(), reference),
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
        found["field"] = ours["s"] / rows[FIELD]["s"]
        found["planning"] = ours["compile_s"] / rows["diffrax default"]["compile_s"]
        found |= {peer: rows[peer]["s"] / ours["s"] for peer in (HELPED, *PEERS) if peer in rows}
    return found


def summarise(results):
    titles = {
        "default": "Faster than the default count",
        "best": "Faster than the best count",
        HELPED: "Faster than diffrax compiled our way",
        **{peer: f"Faster than {peer}" for peer in PEERS},
        "forward": "Cost in forward solves",
        "field": "Cost against the field alone",
        "planning": "Planning against one compilation",
        "tight": "Faster in the memory of 4 checkpoints",
    }
    found, lines = {name: ratios(rows) for name, rows in results.items()}, []
    for key, title in titles.items():
        group = TIGHT if key == "tight" else workloads.WORKLOADS
        values = [found[name][key] for name in group if key in found.get(name, {})]
        mean = f"{statistics.geometric_mean(values):.2f}" if len(values) == len(group) else ""
        lines.append([title, *(f"{r[key]:.2f}" if key in r else "" for r in found.values()), mean])
    print_table(["", *found, "Geometric mean"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS), help=", ".join(PROBLEMS))
    parser.add_argument("--output", type=Path, default=Path("results"))
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--diffrax-only", action="store_const", const=(), dest="peers")
    options, results = parser.parse_args(), {}
    options.output.mkdir(parents=True, exist_ok=True)
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}\n")
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        for name in options.names:
            rows = results[name] = measure(name, PROBLEMS[name](), options.peers)
            print_table(
                [name, "ms", "MiB", "Ready in s", "Gradient error", ""],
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
