"""The checks of `gpu_check` that compare times, and so have the GPU to themselves."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import math

import diffrax
import jax

import node_train as nt
from node_train.backend.compile_options import PLAIN, CompileOptions
from node_train.backend.polling import highest_during
from node_train.strategies.candidate import Candidate
from node_train.strategies.replay import Activations, Stages

from . import against_scan, floor, harder_workloads, workloads
from .measure import MIB, against_counts, compiled, peak_growth_bytes, relative_error, side_by_side

BUFFERED = CompileOptions.COMMAND_BUFFERS
IN_TORCH = ("series", "potential", "ode_net")
MOST_DIFFERENCE = 1e-2
# A plan fills its budget if a second workspace of its size would not fit.
FULL_SHARE = 0.5


def real_peak_bytes(call, args):
    """Return the most memory that is in use during `call()`, with its arguments.

    A GPU's own peak counter cannot be reset, and includes autotuning, so its use is polled.
    """
    device = jax.devices()[0]
    if device.platform == "cpu":
        arrays = [x for x in jax.tree.leaves(args) if isinstance(x, jax.Array)]
        return peak_growth_bytes(call) + sum(x.nbytes for x in arrays)

    def calls():
        for _ in range(3):
            jax.block_until_ready(call())

    return highest_during(calls, lambda: device.memory_stats()["bytes_in_use"])[1]


def same_precision(work):
    """Give stock diffrax the products that we take, as TF32 would cost it more solver steps."""
    is_adaptive = "stepsize_controller" in work.options
    return jax.default_matmul_precision("highest") if is_adaptive else contextlib.nullcontext()


def every_step(work, plan):
    """Return a checkpoint count with which diffrax recomputes nothing."""
    is_adaptive = "stepsize_controller" in work.options
    return plan.solver_steps + 8 if is_adaptive else work.options["max_steps"]


def most_that_fit(work, most, budget):
    """Return diffrax's largest checkpoint count up to `most` that fits, and its call, or Nones.

    Its memory is close to linear in the count, and each further checkpoint saves recomputation.
    """

    def with_count(count):
        adjoint = diffrax.RecursiveCheckpointAdjoint(count)
        return compiled(functools.partial(work.gradient, adjoint=adjoint), work.model, work.y0)[:2]

    count, (call, size) = most, with_count(most)
    if size > budget and (least_size := with_count(1)[1]) > budget:
        return None, None
    while size > budget:
        count = 1 + math.floor((count - 1) * (budget - least_size) / (size - least_size))
        call, size = with_count(count)
    return count, call


def table_of(budget, rows):
    header = [f"In {budget / MIB:.0f} MiB", "Compiler, MiB", "Real peak, MiB", "ms", "Difference"]
    lines = [header, ["---"] * len(header)]
    for name, size, peak, seconds, difference in rows:
        lines.append([name, f"{size / MIB:.1f}", f"{peak / MIB:.1f}", f"{1e3 * seconds:.1f}"])
        lines[-1].append("" if difference is None else f"{difference:.1e}")
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tight_budget(small, scratch):
    """`nt.jit` fills a tight budget in a pool of that size, beside diffrax's best count in it."""
    budget = nt.reserve(12 * MIB if small else 2048 * MIB)
    work = workloads.grid(96 if small else 1280)
    if small:
        cheap = {"solver": diffrax.Euler(), "dt0": 0.01, "max_steps": 100}
        work = dataclasses.replace(work, options=cheap)
    args = (work.model, work.y0)
    with same_precision(work):
        step = nt.jit(work.gradient, budget=budget, steps=1 if small else 10**4)
        jax.block_until_ready(step(*args))
        plan, peak = step.plan, real_peak_bytes(functools.partial(step, *args), args)
        passed = peak <= budget and plan.predicted_bytes > FULL_SHARE * budget
        yield {"passed": passed, "budget_bytes": budget, "peak_bytes": peak, **described(plan)}

        count, call = most_that_fit(work, every_step(work, plan), budget)
        # If no count fits, the least is still the one to compare with.
        found = against_counts(plan, work.gradient, args, [count or 1])[count or 1]
        stock_peak = real_peak_bytes(call, args) if call and found.stock_s else None
    rows = [
        (f"nt.jit, {plan.strategy}", found.planned_bytes, peak, found.planned_s, found.difference)
    ]
    if found.stock_s:
        name = f"diffrax, {count} checkpoints" if count else "diffrax, over the budget at 1"
        rows.append((name, found.stock_bytes, stock_peak or math.nan, found.stock_s, None))
    yield {
        "passed": passed and agrees(found),
        "diffrax": {"checkpoints": count, "peak_bytes": stock_peak, **figures(found)},
        "table": table_of(budget, rows),
    }


def described(plan):
    return {"plan": plan.to_json()["adjoint"], "parts": plan.parts, "notes": plan.notes}


def figures(comparison):
    fields = dataclasses.fields(comparison)
    found = {x.name: getattr(comparison, x.name) for x in fields if x.name != "plan"}
    stock_s = comparison.stock_s
    return found | {"times_faster": stock_s and round(stock_s / comparison.planned_s, 2)}


def agrees(comparison):
    return comparison.difference is not None and comparison.difference < MOST_DIFFERENCE


def speed_of(name, make, toy_size):
    """Return a check of the plan that a long run would get, against diffrax and torchdiffeq."""

    def check(small, scratch):
        work = make(*toy_size) if small else make()
        args = (work.model, work.y0)
        with same_precision(work):
            default = nt.compare(work.gradient, *args, steps=1 if small else 10**4)
            plan = default.plan
            yield {"passed": agrees(default), "default": figures(default), **described(plan)}
            if small and name != "series":
                return  # One rehearsal of the rest is enough.
            count = every_step(work, plan)
            stored = against_counts(plan, work.gradient, args, [count])[count]
            yield {"passed": agrees(default) and agrees(stored), "every_step": figures(stored)}
            if peer := torch_gradient(name, work):
                calls = {"ours": functools.partial(plan.step, *args), "peer": peer}
                seconds = side_by_side(calls, seconds=1)
                yield {"times_faster_than_torchdiffeq": round(seconds["peer"] / seconds["ours"], 2)}

    check.__name__ = f"speed_on_{name}"
    return check


def torch_gradient(name, work):
    """Return the same gradient in torchdiffeq, if that is installed for this device."""
    if name not in IN_TORCH or not all(map(importlib.util.find_spec, ("torch", "torchdiffeq"))):
        return None
    from . import torch_workloads

    device = torch_workloads.device_like(jax.default_backend())
    return device and torch_workloads.gradient(name, work, device)


def command_buffers(small, scratch):
    """Loops in command buffers give the same gradient. They are taken if they are faster."""
    works = {"mlp": workloads.series(2 if small else 64)}
    if not small:
        works["convolution"] = workloads.potential()
    passed = True
    for kind, work in works.items():
        args, calls, notes = (work.model, work.y0), {}, []
        for name, options in {"plain": PLAIN, "buffered": BUFFERED}.items():
            plan = nt.plan(work.gradient, *args, strategy=Candidate(Stages(128, 2, 384), options))
            calls[name] = functools.partial(plan.step, *args)
            notes += plan.notes
        error = relative_error(calls["buffered"](), calls["plain"]())
        # The planner drops an option that XLA refuses, and the two would then be one program.
        is_buffered = small or BUFFERED in plan.candidate.options
        passed = passed and is_buffered and error < 1e-3
        seconds = side_by_side(calls, seconds=1)
        yield {"passed": passed, kind: {"error": error, "seconds": seconds, "notes": notes}}


def deferred_products(small, scratch):
    """The plan for a wide MLP on a small batch, against products in the loop and against a scan."""
    steps, passed = 4 if small else 100, True
    for samples in [2] if small else [1, 8, 64]:
        args = against_scan.problem(samples, 64, 512)
        step, by_hand = (
            against_scan.gradient_of(functools.partial(end, steps))
            for end in (against_scan.solved, against_scan.scanned)
        )
        calls, figures = {"scan": compiled(by_hand, *args)[0]}, {}
        for deferred, options in itertools.product([steps, None], [PLAIN, BUFFERED][small:]):
            candidate = Candidate(Activations(steps, 2, 3 * steps, deferred=deferred), options)
            plan = nt.plan(step, *args, strategy=candidate)
            calls[str(plan.candidate)] = functools.partial(plan.step, *args)
        expected = calls["scan"]()
        for name, seconds in side_by_side(calls, seconds=1).items():
            error = relative_error(calls[name](), expected)
            figures[name], passed = (
                {"s": seconds, "error": error},
                passed and error < MOST_DIFFERENCE,
            )
        yield {"passed": passed, f"batch of {samples}": figures}


def segmented(small, scratch):
    """A deep field at its minimum budget, against the smallest plan that leaves it whole."""
    toy = floor.Deep(3, jax.random.key(0)), jax.numpy.ones((3, 4, 4))
    plan, found = floor.compare(toy if small else floor.problem("deep", 128))
    return {"passed": found["gradient_error"] < 1e-3, **described(plan), **found}


# With under 64 channels, the norms cancel the biases, whose gradient is then all rounding.
TOY_SIZES = {"ode_net": [1, 64]}
SPEEDS = (
    speed_of("series", workloads.series, [2]),
    speed_of("potential", lambda *size: workloads.potential(*size or (32, 56)), [1, 4]),
    *(
        speed_of(name, make, TOY_SIZES.get(name, [2]))
        for name, make in harder_workloads.ALL.items()
    ),
)
