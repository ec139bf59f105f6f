"""The least memory for a deep convolutional field, with and without recomputing inside it."""

import argparse
import functools

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import node_train as nt

from .measure import MIB, peak_growth_bytes, print_table, relative_error, side_by_side

LEAST = nt.adjoints.ReplayAdjoint("stages", 1, 1, 1)


class Deep(eqx.Module):
    """Residual convolutions of 32 channels, with no `jax.checkpoint`."""

    layers: list

    def __init__(self, depth, key):
        sizes = [3, *[32] * (depth - 1), 3]
        self.layers = [
            eqx.nn.Conv2d(*sizes[i : i + 2], 3, padding=1, key=k)
            for i, k in enumerate(jr.split(key, depth))
        ]

    def __call__(self, t, y, args):
        first, *middle, last = self.layers
        h = first(y)
        for layer in middle:
            h = h + layer(jax.nn.silu(h))
        return last(jax.nn.silu(h))


FIELDS = {
    "deep": functools.partial(Deep, 18),
    "unet": lambda key: nt.zoo.unet_field(3, key=key, width=32),
}


def gradient(model, y0, *, adjoint):
    def loss(model):
        saveat = diffrax.SaveAt(t1=True)
        solution = nt.solve(model, y0, [0, 1], dt=1.0, saveat=saveat, adjoint=adjoint)
        return jnp.mean(solution.ys**2)

    return eqx.filter_grad(loss)(model)


def minimum_bytes(*args, **keywords):
    try:
        nt.plan(gradient, *args, budget=1, progress=False, **keywords)
    except nt.BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("One byte was enough.")


def problem(name, side):
    return FIELDS[name](jr.key(0)), jr.normal(jr.key(1), (3, side, side))


def compare(args):
    """The plan at the minimum budget, against the smallest that leaves the field whole."""
    budget = minimum_bytes(*args)
    whole = nt.plan(gradient, *args, strategy=LEAST, progress=False)
    frugal = nt.plan(gradient, *args, budget=budget, progress=False)
    plans = {"whole": whole, "frugal": frugal}
    calls = {name: functools.partial(plan.step, *args) for name, plan in plans.items()}
    seconds = side_by_side(calls, seconds=1, rounds=2)
    return frugal, {
        "whole_bytes": whole.predicted_bytes + whole.margin_bytes,
        "minimum_bytes": budget,
        "time_ratio": seconds["frugal"] / seconds["whole"],
        "gradient_error": relative_error(calls["frugal"](), calls["whole"]()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FIELDS), help=", ".join(FIELDS))
    parser.add_argument("--target", help="only compile, for a card such as h100")
    options, rows = parser.parse_args(), []
    for name in options.names:
        args = problem(name, 128)
        if options.target:
            whole = minimum_bytes(*args, strategy=LEAST, target=options.target)
            least, measured = minimum_bytes(*args, target=options.target), [""] * 3
        else:
            plan, found = compare(args)
            whole, least = found["whole_bytes"], found["minimum_bytes"]
            peak = peak_growth_bytes(functools.partial(plan.step, *args))
            peak += plan.parts["model"] + plan.parts["y0"]
            ratio, error = found["time_ratio"], found["gradient_error"]
            measured = [f"{peak / MIB:.1f}", f"{ratio:.2f}", f"{error:.0e}"]
        sizes = [f"{whole / MIB:.1f}", f"{least / MIB:.1f}", f"{least / whole:.2f}"]
        rows.append([name, *sizes, *measured])
    header = ["Whole field, MiB", "Minimum, MiB", "Ratio", "Real peak, MiB", "Time ratio"]
    print_table(["", *header, "Gradient error"], rows)


if __name__ == "__main__":
    main()
