"""What `gpu_check` runs. Each takes whether to use toy sizes, and a folder that all share."""

import dataclasses
import functools
import importlib.util
import json
import os
import sys
import time

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import node_train as nt
from node_train.backend import gpu_memory, gpu_targets
from node_train.backend.compile_options import PLAIN, CompileOptions
from node_train.cli import main
from node_train.strategies.candidate import Candidate
from node_train.strategies.replay import Stages
from node_train.tasks import Integrator, simulated
from node_train.training.backup import HostBackup
from node_train.training.dry_run import dry_run

from . import floor, gpu_turns, harder_workloads, workloads
from .measure import MIB, compiled, relative_error, side_by_side

BUDGET = 1024 * MIB
OPTIONS = nt.FitOptions(progress=False, strategy="stages")
IN_TORCH = ("series", "potential", "ode_net")
ALLOCATOR = ("XLA_CLIENT_MEM", "XLA_PYTHON_CLIENT_")


def grid_problem(small):
    task = simulated.grid(
        field=nt.zoo.reaction_diffusion,
        integrator=Integrator(diffrax.Euler(), dt=0.01) if small else Integrator(max_steps=1000),
        batch_size=1,
        seed=0,
        side=8 if small else 768,
        samples=1,
    )
    return task.model, task.loss, optax.adam(1e-2), task.batches


def decay_problem(model, shape, steps):
    """Teaches a field to halve a batch of states."""

    def loss(model, y0, *, adjoint):
        keys = {"dt": 1 / steps, "saveat": diffrax.SaveAt(t1=True), "throw": False}
        solution = nt.solve(model, y0, [0, 1], batched=True, adjoint=adjoint, **keys)
        return jnp.mean((solution.ys[:, 0] - y0 / 2) ** 2), solution

    return model, loss, optax.adam(1e-3), [np.random.default_rng(0).normal(size=shape)]


def unet_problem(small):
    width, depth, shape = (2, 0, (2, 3, 4, 4)) if small else (32, 2, (8, 3, 128, 128))
    model = nt.zoo.unet_field(3, key=jax.random.key(0), width=width, depth=depth)
    return decay_problem(model, shape, steps=2 if small else 32)


def trained(problem, budget, **keys):
    keys = {"steps": 8, "options": OPTIONS} | keys
    return held_budget(nt.fit(*problem, budget=budget, **keys).summary)


def held_budget(summary):
    peak = summary["peak_bytes"]
    keys = "budget_bytes predicted_bytes peak_bytes planning_peak_bytes median_step_s plans"
    # A second plan would be the fallback after running out of memory.
    passed = summary["plans"] == 1 and peak is not None and peak <= summary["budget_bytes"]
    return {"passed": passed} | {key: summary[key] for key in keys.split()}


def statistic(name):
    return (jax.devices()[0].memory_stats() or {}).get(name)


def device(small, scratch):
    card = jax.devices()[0]
    if not small:
        if card.platform != "gpu":
            sys.exit(
                "JAX sees no GPU. Install the `cuda` extra, or pass --cpu to test this script."
            )
        (scratch / "target.txt").write_text(gpu_targets.capture(card))
    return {"name": card.device_kind, "jax": jax.__version__}


def uncapped_grid(small, scratch):
    """JAX has its usual 75% of the card, so nothing but the plan keeps the peak in the budget."""
    return trained(grid_problem(small), BUDGET)


def uncapped_unet(small, scratch):
    """The same with convolutions, whose workspaces are what the margin has to cover."""
    return trained(unet_problem(small), BUDGET)


def gradients(small, scratch):
    """Each adjoint, small enough to recompute, against diffrax's with nothing recomputed."""
    work = workloads.series(2 if small else 64)
    adjoints = {"stages": nt.adjoints.ReplayAdjoint("stages", 3, 2, 20)}
    if not small:
        adjoints["activations"] = nt.adjoints.ReplayAdjoint("activations", 3, 2, 20)
        adjoints["checkpoint"] = nt.adjoints.CheckpointAdjoint(4)

    def gradient(adjoint):
        return eqx.filter_jit(work.gradient)(work.model, work.y0, adjoint=adjoint)

    with jax.default_matmul_precision("highest"):
        reference = gradient(diffrax.RecursiveCheckpointAdjoint(256))
    errors = {name: relative_error(gradient(x), reference) for name, x in adjoints.items()}
    return {"passed": max(errors.values()) < 1e-2, "errors": errors}


def reserved(small, scratch):
    """What the driver says that a run takes after `nt.reserve`, the CUDA context included."""
    before = gpu_memory.visible_gpus()
    budget = nt.reserve(BUDGET // 4)
    result = trained(grid_problem(small), budget)
    if small:
        return result
    # In a container the driver may not know our process number, so the card's total is used too.
    listed = gpu_memory.ask_driver("compute-apps=pid,used_memory")
    own = [int(used) * MIB for pid, used in listed if pid == str(os.getpid()) and used.isdigit()]
    size = own[0] if own else before[0].free_bytes - gpu_memory.visible_gpus()[0].free_bytes
    pool_bytes = statistic("bytes_limit")
    passed = (
        result["passed"]
        and pool_bytes < 2 * budget
        and size <= pool_bytes + gpu_memory.CONTEXT_BYTES
    )
    return result | {"passed": passed, "pool_bytes": pool_bytes, "process_bytes": size}


def segmented(small, scratch):
    """A deep field at its minimum budget, against the smallest plan that leaves it whole."""
    args = (
        (floor.Deep(3, jax.random.key(0)), jnp.ones((3, 4, 4)))
        if small
        else floor.problem("deep", 128)
    )
    plan, found = floor.compare(args)
    return {"passed": found["gradient_error"] < 1e-3, "adjoint": plan.to_json()["adjoint"], **found}


def wide_field_on_host(width):
    """The field, and the bytes of its weights."""
    with jax.default_device(jax.devices("cpu")[0]):
        model = nt.zoo.mlp_field(2, key=jax.random.key(0), width=width, depth=3)
    arrays, rest = eqx.partition(model, eqx.is_array)
    return eqx.combine(jax.device_get(arrays), rest), sum(x.nbytes for x in jax.tree.leaves(arrays))


def large_weights(small, scratch):
    """The state is donated, so training takes about six times the parameters and not thirteen."""
    model, size = wide_field_on_host(8 if small else 4096)
    return trained(decay_problem(model, (4, 2), steps=4), BUDGET) | {"parameter_bytes": size}


def small_pool(small, scratch):
    """The autotuner finds room in the pool of a small budget, which a second call has sized."""
    nt.reserve(BUDGET)
    budget = nt.reserve(32 * MIB)
    model = nt.zoo.mlp_field(16, key=jax.random.key(0), width=4 if small else 64)
    result = trained(decay_problem(model, (32, 16), steps=4), budget)
    pool_bytes = statistic("bytes_limit")
    is_small = small or pool_bytes < 4 * budget
    return result | {"passed": result["passed"] and is_small, "pool_bytes": pool_bytes}


def card_order(small, scratch):
    """The card whose memory sizes the pool is the one that JAX uses, or else none is named."""
    named, used = [card.name for card in gpu_memory.visible_gpus()], jax.devices()[0].device_kind
    return {"passed": small or named[:1] in ([], [used]), "driver": named, "jax": used}


def resume(small, scratch):
    """Restoring the weights, Adam's state and the best model takes no more than training did."""
    model, size = wide_field_on_host(8 if small else 4096)
    problem = decay_problem(model, (4, 2), steps=4)

    def measure(model, y0):
        return {"loss": problem[1](model, y0, adjoint=None)[0] * jnp.ones(len(y0))}

    keys = {"run_dir": scratch / "resumed", "validation": nt.Evaluation(measure, problem[3][0])}
    keys["options"] = dataclasses.replace(OPTIONS, resume=True)
    trained(problem, BUDGET, steps=2, **keys)
    before = statistic("peak_bytes_in_use") or 0
    result = trained(problem, BUDGET, steps=4, **keys)
    rise = (statistic("peak_bytes_in_use") or 0) - before
    passed = result["passed"] and rise < size / 2
    return result | {"passed": passed, "peak_rise_bytes": rise, "parameter_bytes": size}


def host_copies(small, scratch):
    """The share of a run's time that goes on copying a donated state to the host."""
    before_call, starts, spent = HostBackup.before_call, [], []

    def timed(self, state):
        starts.append(time.perf_counter())
        before_call(self, state)
        spent.append(time.perf_counter() - starts[-1])

    HostBackup.before_call = timed
    model, _ = wide_field_on_host(8 if small else 1024)
    result = trained(decay_problem(model, (64, 2), steps=4), BUDGET, steps=8 if small else 2000)
    # The first copy is always made. A CPU makes none.
    share = None if small else sum(spent[1:]) / (starts[-1] - starts[0])
    return {"passed": result["passed"] and (share or 0) < 0.05, "share_of_time": share}


def least_squares(small, scratch):
    """A series that `task.method=auto` fits on the CPU takes no pool from the card."""
    rows = "".join(f"{t},{np.exp(-t / 20)}\n" for t in range(60))
    (scratch / "series.csv").write_text(f"t,y\n{rows}")
    keys = [f"data.path={scratch / 'series.csv'}", "data.time=t", "data.observed=[y]"]
    keys += ["model.width=0", "task.hidden=0", f"run_dir={scratch / 'series'}"]
    main(["train", "experiment=series", *keys])
    plan = json.loads((scratch / "series/plan.json").read_text())
    pool_bytes = statistic("pool_bytes")
    return {"passed": plan["device"] == "cpu" and not pool_bytes, "pool_bytes": pool_bytes}


def timed(calls):
    jax.block_until_ready([call() for call in calls.values()])
    with gpu_turns.alone():
        return side_by_side(calls, seconds=1)


def speed_of(name, make, toy_size):
    """A check of the plan that a long run would get, against diffrax and torchdiffeq."""

    def check(small, scratch):
        work = make(*toy_size) if small else make()
        args = (work.model, work.y0)

        def stock(count):
            adjoint = diffrax.RecursiveCheckpointAdjoint(count)
            return compiled(functools.partial(work.gradient, adjoint=adjoint), *args)[0]

        plan = nt.plan(work.gradient, *args, steps=1 if small else 10**4, progress=False)
        calls = {"node_train": functools.partial(plan.step, *args)}
        is_adaptive = "stepsize_controller" in work.options
        every_step = plan.solver_steps + 8 if is_adaptive else work.options["max_steps"]
        # At the same precision as ours, as TF32 would make diffrax take more steps.
        with jax.default_matmul_precision("highest" if is_adaptive else None):
            calls |= {"diffrax_default": stock(None), "diffrax_every_step": stock(every_step)}
        error = relative_error(calls["node_train"](), calls["diffrax_every_step"]())
        if name in IN_TORCH and all(map(importlib.util.find_spec, ("torch", "torchdiffeq"))):
            from . import torch_workloads

            if device := torch_workloads.device_like(jax.default_backend()):
                calls["torchdiffeq"] = torch_workloads.gradient(name, work, device)
        seconds = timed(calls)
        ratios = {peer: round(s / seconds["node_train"], 2) for peer, s in seconds.items()}
        del ratios["node_train"]
        found = {"seconds": seconds["node_train"], "times_faster_than": ratios, "error": error}
        return {"passed": error < 1e-2, "plan": plan.to_json()["adjoint"], **found}

    check.__name__ = f"speed_on_{name}"
    return check


def updates_of(experiment):
    """A check of a few updates of a config at the size that GPU users run, on random pixels."""

    def check(small, scratch):
        toy = ["data.random_shape=[3,4,4]", "model.width=2", "model.depth=1", "batch_size=2"]
        keys = [f"experiment={experiment}", "budget=4GiB", "steps=6", *toy * small]
        main(["train", *keys, "+scored=false", f"run_dir={scratch / experiment}.run"])
        summary = json.loads((scratch / f"{experiment}.run/summary.json").read_text())
        plan = json.loads((scratch / f"{experiment}.run/plan.json").read_text())
        found = held_budget(summary)
        passed = found["passed"] and not summary["skipped_steps"]
        return found | {"passed": passed, "plan": plan["adjoint"]}

    check.__name__ = experiment
    return check


def command_buffers(small, scratch):
    """Loops in command buffers give the same gradient. They are taken if they are faster."""
    works = {
        "mlp": workloads.series(2 if small else 64),
        "convolution": workloads.potential(1 if small else 2, 8 if small else 56),
    }
    errors, calls = {}, {}
    for kind, work in works.items():
        args = (work.model, work.y0)
        for name, form in {"plain": PLAIN, "buffered": CompileOptions.COMMAND_BUFFERS}.items():
            strategy = Candidate(Stages(128, 2, 384), form)
            plan = nt.plan(work.gradient, *args, strategy=strategy, progress=False)
            calls[f"{kind}_{name}"] = functools.partial(plan.step, *args)
        errors[kind] = relative_error(calls[f"{kind}_buffered"](), calls[f"{kind}_plain"]())
    return {"passed": max(errors.values()) < 1e-3, "errors": errors, "seconds": timed(calls)}


def full_card(small, scratch):
    """A budget above JAX's usual 75% of the card can really be filled."""
    budget = nt.reserve("95%")
    size = MIB if small else int(0.95 * budget)
    pieces = [jnp.ones(size // 64, jnp.uint8).block_until_ready() for _ in range(64)]
    total = size if small else gpu_memory.visible_gpus()[0].total_bytes
    filled = sum(piece.nbytes for piece in pieces)
    return {"passed": filled > 0.8 * total, "filled_bytes": filled, "card_bytes": total}


def estimate_without_gpu(small, scratch):
    """To be compared with what `uncapped_grid` predicted on the card."""
    target = None if small else str(scratch / "target.txt")
    dry = dry_run(*grid_problem(small), steps=8, budget=BUDGET, options=OPTIONS, target=target)
    return {
        "device": dry.run_plan.plan.device,
        "estimated_bytes": dry.run_plan.plan.predicted_bytes,
    }


def precision(small, scratch):
    """Solver steps with TF32, and with our default."""
    work = workloads.series()

    def steps(name):
        with jax.default_matmul_precision(name):
            adjoint = nt.adjoints.CheckpointAdjoint()
            solution = eqx.filter_jit(work.solve)(work.model, work.y0, adjoint)
        return int(solution.stats["num_steps"].max())

    return {"tensorfloat32": steps("tensorfloat32"), "default": steps(None)}


# These take most of the GPU, ask the driver about all of it, or take times throughout.
ALONE = (device, uncapped_grid, reserved, host_copies, full_card)
SIZE_THEIR_POOL = (small_pool, least_squares, *map(updates_of, ("cifar_flow", "large_potential")))
SIDE_BY_SIDE = (
    *(speed_of(name, make, [2]) for name, make in harder_workloads.ALL.items()),
    speed_of("series", workloads.series, [2]),
    speed_of("potential", lambda *size: workloads.potential(*size or (32, 56)), [1, 4]),
    uncapped_unet,
    gradients,
    resume,
    card_order,
    command_buffers,
    segmented,
    large_weights,
    precision,
    estimate_without_gpu,
    *SIZE_THEIR_POOL,
)
