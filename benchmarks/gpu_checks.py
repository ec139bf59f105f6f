"""What `gpu_check` runs.

A check takes whether to use toy sizes, and a folder that all share. It returns its result, or
yields it in parts. The checks that compare times are in `gpu_speed_checks`.
"""

import dataclasses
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
from node_train.backend.gpu import memory as gpu_memory
from node_train.backend.gpu import targets as gpu_targets
from node_train.cli import main
from node_train.tasks import Integrator, simulated
from node_train.training.backup import HostBackup
from node_train.training.dry_run import dry_run

from . import surrogates, workloads
from .gpu_speed_checks import (
    FULL_SHARE,
    SPEEDS,
    command_buffers,
    deferred_products,
    real_peak_bytes,
    segmented,
    tight_budget,
)
from .measure import MIB, relative_error

BUDGET = 1024 * MIB
OPTIONS = nt.FitOptions(progress=False, strategy="stages")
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
    result = nt.fit(*problem, budget=budget, **{"steps": 8, "options": OPTIONS} | keys)
    return held_budget(result.summary, result.plan.parts)


def held_budget(summary, parts):
    peak = summary["peak_bytes"]
    keys = "budget_bytes predicted_bytes peak_bytes planning_peak_bytes plans"
    # A second plan would be the fallback after running out of memory.
    passed = summary["plans"] == 1 and peak is not None and peak <= summary["budget_bytes"]
    # Beside the plan's parts, this tells the allocator's padding from a wrong prediction.
    sizes = {"parts": parts, "largest_allocation_bytes": statistic("largest_alloc_size")}
    return {"passed": passed} | {key: summary[key] for key in keys.split()} | sizes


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


def full_pool(small, scratch):
    """A plan that fills its pool trains for 200 steps, without running out by fragmentation."""
    budget = nt.reserve(8 * MIB if small else 2 * BUDGET)
    shape = (256, 16) if small else (16384, 64)
    model = nt.zoo.mlp_field(shape[1], key=jax.random.key(0), width=4 if small else 64)
    result = trained(decay_problem(model, shape, steps=100), budget, steps=4 if small else 200)
    is_full = result["predicted_bytes"] > FULL_SHARE * budget
    return result | {"passed": result["passed"] and is_full}


def largest_batch(small, scratch):
    """The batch that `nt.largest_batch` finds in a pool of the budget's size really runs in it."""
    budget = nt.reserve(8 * MIB if small else BUDGET // 2)
    model = nt.zoo.mlp_field(16, key=jax.random.key(0), width=4 if small else 64)
    loss = decay_problem(model, (8, 16), steps=4)[1]
    gradient = eqx.filter_grad(lambda model, y0: loss(model, y0, adjoint=None)[0])
    settings = {"budget": budget, "strategy": "stages"}
    samples = nt.largest_batch(gradient, model, jnp.ones((8, 16)), split=False, **settings)
    yield {"samples": samples, "budget_bytes": budget}
    step, args = nt.jit(gradient, **settings), (model, jnp.ones((samples, 16)))
    jax.block_until_ready(step(*args))
    peak = real_peak_bytes(lambda: step(*args), args)
    predicted = step.plan.predicted_bytes
    passed = peak <= budget and predicted > FULL_SHARE * budget
    yield {"passed": passed, "predicted_bytes": predicted, "peak_bytes": peak}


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
    is_small = small or pool_bytes < 5 * budget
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


def updates_of(experiment, budget):
    """Return a check of a few updates of a config at its full size, on random pixels."""

    def check(small, scratch):
        toy = ["data.random_shape=[3,4,4]", "model.width=2", "model.depth=1", "batch_size=2"]
        keys = [f"experiment={experiment}", f"budget={budget}", "steps=6", *toy * small]
        main(["train", *keys, "+scored=false", f"run_dir={scratch / experiment}.run"])
        summary = json.loads((scratch / f"{experiment}.run/summary.json").read_text())
        plan = json.loads((scratch / f"{experiment}.run/plan.json").read_text())
        found = held_budget(summary, plan["parts"])
        passed = found["passed"] and not summary["skipped_steps"]
        return found | {"passed": passed, "plan": plan["adjoint"]}

    check.__name__ = experiment
    return check


def long_rollouts(small, scratch):
    """A 256x256 field trains on 200 frames in a fifth of the memory of stock diffrax."""
    folder = scratch / "rollouts"
    folder.mkdir()
    sizes, toy = (8, 6) if small else (), ["model.width=2", "model.depth=1"] * small
    keys = [*surrogates.rollout_keys(folder, *sizes), "solver=bosh3", "steps=5", *toy]
    runs = {}
    for name, run in surrogates.against_diffrax(folder, keys):
        runs[name] = held_budget(run, run["parts"]) | {x: run[x] for x in ("step_s", "loss")}
        yield runs
    stock, own = runs.values()
    is_alike = abs(own["loss"] / stock["loss"] - 1) < 1e-2
    is_small = small or surrogates.SHARE * own["peak_bytes"] <= stock["peak_bytes"]
    yield {"passed": own["passed"] and is_alike and is_small}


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
    keys = {"steps": 8, "last_step": 8, "budget": BUDGET, "options": OPTIONS}
    dry = dry_run(*grid_problem(small), **keys, target=target)
    return {
        "device": dry.run_plan.plan.device,
        "estimated_bytes": dry.run_plan.plan.predicted_bytes,
    }


def precision(small, scratch):
    """Solver steps with TF32, and with our default."""
    work = workloads.series(2 if small else 64)

    def steps(name):
        with jax.default_matmul_precision(name):
            adjoint = nt.adjoints.CheckpointAdjoint()
            solution = eqx.filter_jit(work.solve)(work.model, work.y0, adjoint)
        return int(solution.stats["num_steps"].max())

    return {"tensorfloat32": steps("tensorfloat32"), "default": steps(None)}


def environment(check, small, scratch):
    """Return the variables of a check's process. The allocator's are ours, and not the user's."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(ALLOCATOR)}
    variables["NODE_TRAIN_CACHE"] = str(scratch / "cache")
    if check in SIDE_BY_SIDE and check not in SIZE_THEIR_POOL:
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if platforms := variables.get("JAX_PLATFORMS"):
        # Some checks build their model on the host.
        variables["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*platforms.split(","), "cpu"]))
    if small or check is estimate_without_gpu:
        variables["JAX_PLATFORMS"] = "cpu"
    if small:
        # A rehearsal spends its time compiling, and its speeds mean nothing.
        variables.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    return variables


# These take most of the GPU, ask the driver about all of it, or take times. They run in this order.
ALONE = (
    device,
    tight_budget,
    full_pool,
    uncapped_grid,
    uncapped_unet,
    reserved,
    full_card,
    long_rollouts,
    host_copies,
    command_buffers,
    deferred_products,
    *SPEEDS,
    segmented,
)
SIZE_THEIR_POOL = (
    updates_of("cifar_flow", "1GiB"),
    updates_of("large_potential", "4GiB"),
    largest_batch,
    small_pool,
    least_squares,
)
SIDE_BY_SIDE = (
    *SIZE_THEIR_POOL,
    gradients,
    resume,
    card_order,
    large_weights,
    precision,
    estimate_without_gpu,
)
