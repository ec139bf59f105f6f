"""Trains both convolutional networks on 8 images, in a quarter of diffrax's default memory."""

import functools
import multiprocessing

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import node_train as nt

from .measure import MIB, compiled, print_table


def loss(model, images, *, adjoint):
    options = {"saveat": diffrax.SaveAt(t1=True), "throw": False}
    solution = nt.solve(model, images, [0, 1], batched=True, adjoint=adjoint, **options)
    return jnp.mean(solution.ys**2), solution


def row(name, side):
    builder = getattr(nt.zoo, name)
    model = builder(3, key=jax.random.key(0))
    images = np.random.default_rng(0).normal(size=(8, 3, side, side)).astype(np.float32)
    stock = functools.partial(loss, adjoint=diffrax.RecursiveCheckpointAdjoint())
    _, default, _ = compiled(eqx.filter_grad(lambda *args: stock(*args)[0]), model, images)
    # The loss is timed alone at every fourth step.
    options = nt.FitOptions(progress=False)
    result = nt.fit(
        model, loss, optax.adam(1e-2), [images], steps=8, budget=default // 4, options=options
    )
    summary, forward = result.summary, eqx.filter_jit(stock)
    return [
        f"{builder.__name__}, {side}x{side}",
        *(f"{size / MIB:.0f}" for size in (default, default // 4, summary["peak_bytes"] or np.nan)),
        f"{summary['median_step_s']:.2f}",
        f"{summary['gradient_to_forward']:.1f}",
        " to ".join(f"{forward(m, images)[0]:.2f}" for m in (model, result.model)),
    ]


if __name__ == "__main__":
    # What ran before in a process can move its peak by several MiB.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        names = ("conv_potential", "conv_field")
        rows = [fresh.apply(row, (name, side)) for name in names for side in (56, 224)]
    print_table(
        ["", "diffrax default MiB", "Budget", "Measured peak", "Step s", "Forward solves", "Loss"],
        rows,
    )
