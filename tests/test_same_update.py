"""At any budget and on any devices, `nt.fit` makes the update of stock diffrax on the whole batch.

A seed draws a *program*: a batch layout and size, a solver, a device count and a budget. Compiling
is what takes time, so each program then makes several updates, each with a drawn loss and batch.
"""

import dataclasses
import os

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, flat

import node_train as nt

# NODE_TRAIN_PROGRAMS=N runs the first N programs in place of this sample.
SAMPLE = [
    pytest.param(0, marks=pytest.mark.wide),
    *(pytest.param(seed, marks=pytest.mark.release) for seed in (1, 2)),
]
PROGRAMS = int(os.environ.get("NODE_TRAIN_PROGRAMS", 0))
UPDATES = int(os.environ.get("NODE_TRAIN_UPDATES", 15))
QUICK_BUDGET = "4MiB"
RATE, MAX_STEPS = 0.01, 32
LOSSES = ["mean", "sum", "masked", "coupled", "with state"]
LAYOUTS = ["batched", "nested", "own times", "shared grid"]
SOLVERS = {
    "adaptive Bosh3": {"solver": diffrax.Bosh3(), "rtol": 1e-3, "atol": 1e-4},
    "Euler": {"solver": diffrax.Euler(), "dt": 0.13},
    "the defaults": {},
    "Midpoint": {"solver": diffrax.Midpoint(), "dt": 0.13},
    # Only checkpoints can take this one.
    "wrapped Euler": {"solver": diffrax.HalfSolver(diffrax.Euler()), "dt": 0.27},
}


@dataclasses.dataclass(frozen=True)
class Program:
    layout: str
    solver: str
    devices: int
    samples: int
    # Above the least budget.
    spare_bytes: int

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng(seed)
        # Twenty seeds meet each pair of a layout and a solver.
        layout, solver = LAYOUTS[seed % 4], list(SOLVERS)[seed % 5]
        devices, samples = int(rng.choice([1, 2])), 3 * int(rng.integers(80, 140))
        return cls(layout, solver, devices, samples, int(rng.choice([0, 2**16, 2**18, 2**23])))

    def batch(self, rng):
        count = self.samples
        return {
            "y0": rng.normal(size=(count, 2)).astype(np.float32),
            "ends": rng.uniform(0.3, 1, count).astype(np.float32),
            "seen": rng.random(count) < np.linspace(0.1, 1, count),
            # As long as the batch, but it belongs to no sample.
            "grid": np.linspace(0, 1, count, dtype=np.float32),
            "loss": np.int32(rng.integers(len(LOSSES))),
        }

    def solve(self, field, y0, batch, adjoint):
        options = SOLVERS[self.solver] | {
            "max_steps": MAX_STEPS,
            "throw": False,
            "adjoint": adjoint,
        }
        if self.layout == "nested":
            each = jax.vmap(jax.vmap(lambda y: nt.solve(field, y, [0, 1], **options)))
            return each(y0.reshape(3, -1, 2))
        ts = {
            "batched": [0, 1],
            "own times": batch["ends"][:, None] * jnp.array([[0, 0.5, 1]]),
            "shared grid": batch["grid"][:: self.samples // 3],
        }[self.layout]
        return nt.solve(field, y0, ts, batched=True, **options)

    def loss(self, model, batch, *, adjoint):
        """The batch says which loss it is for."""
        key, next_key = jax.random.split(model["key"])
        y0, mean = batch["y0"], batch["y0"].mean(0, keepdims=True)
        normalised = eqx.nn.Dropout(0.3)((y0 - mean) / y0.std(0, keepdims=True), key=key)
        y0 = jnp.where(batch["loss"] == LOSSES.index("with state"), normalised, y0)
        solution = self.solve(model["field"], y0, batch, adjoint)
        ends = solution.ys[..., -1, :].reshape(-1, 2)
        errors = jnp.sum((ends - 1) ** 2, axis=1)
        values = [
            errors.mean(),
            errors.sum() / 100,
            jnp.sum(errors * batch["seen"]) / batch["seen"].sum(),
            jnp.sum(jnp.cov(ends.T) ** 2) + jax.nn.logsumexp(errors) / 10,
            errors.mean() + jnp.sum(ends.mean(0) * model["mean"]),
        ]
        state = {"key": next_key, "mean": 0.5 * (model["mean"] + mean[0])}
        return nt.Output(jnp.stack(values)[batch["loss"]], solution, model=model | state)


@pytest.mark.parametrize("seed", range(PROGRAMS) if PROGRAMS else SAMPLE)
def test_a_drawn_run_makes_stock_diffraxs_updates(seed, record_property):
    program, rng = Program.draw(seed), np.random.default_rng([seed, 1])
    field = nt.zoo.mlp_field(2, key=KEY, width=512, depth=1)
    models = [{"field": field, "key": KEY, "mean": jnp.zeros(2)}]
    batches, rows = [program.batch(rng) for _ in range(UPDATES)], []

    def fit(budget):
        return nt.fit(
            *(models[0], program.loss, optax.sgd(RATE), batches),
            steps=UPDATES,
            budget=budget,
            trainable={"field": eqx.is_inexact_array, "key": False, "mean": False},
            on_step=lambda row, model: (rows.append(row), models.append(model)),
            options=nt.FitOptions(devices=program.devices, progress=False),
        )

    def least_bytes():
        with pytest.raises(nt.BudgetError) as refused:
            fit(1)
        return refused.value.minimum_bytes

    # Finding the least budget takes most of the time, so the quick draws have one that is near it.
    is_quick = seed == 0 and not PROGRAMS
    plan = fit(QUICK_BUDGET if is_quick else least_bytes() + program.spare_bytes).plan
    print(program, plan)
    assert (program.spare_bytes > 0 and not is_quick) or "samples at a time" in str(plan)

    @eqx.filter_jit
    def stock(model, batch):
        def loss(field):
            adjoint = diffrax.RecursiveCheckpointAdjoint(MAX_STEPS)
            output = program.loss(model | {"field": field}, batch, adjoint=adjoint)
            return output.value, output.model["mean"]

        return eqx.filter_value_and_grad(loss, has_aux=True)(model["field"])

    errors, loss_errors = [], []
    for before, after, batch, row in zip(models[:-1], models[1:], batches, rows, strict=True):
        (value, mean), gradient = stock(before, batch)
        weights, change = flat(before["field"]), -RATE * flat(gradient)
        gap = np.linalg.norm(flat(after["field"]) - weights - change)
        # The update is read off float32 weights, whose rounding is no error in it.
        rounding = np.linalg.norm(np.spacing(weights)) / 2
        errors.append(max(gap - rounding, 0) / np.linalg.norm(change))
        loss_errors.append(abs(row["loss"] / float(value) - 1))
        np.testing.assert_allclose(after["mean"], mean, atol=1e-6)
    print("errors", np.sort(errors)[::-1][:5], "of the loss", max(loss_errors))
    # Two float32 programs take adaptive steps that differ a little.
    assert max(*errors, *loss_errors) < (1e-4 if "dt" in SOLVERS[program.solver] else 2e-3)
    record_property("largest error", float(max(errors)))
    record_property("plan", str(plan.candidate))
