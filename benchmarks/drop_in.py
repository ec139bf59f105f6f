"""What `nt.jit` costs: against a step that is handed its adjoint, and against `plan.step`."""

import functools

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

import node_train as nt

from .measure import print_table, side_by_side


def gradient(field, batch, **options):
    def end(field, y0):
        term, solver = diffrax.ODETerm(field), diffrax.Midpoint()
        return diffrax.diffeqsolve(term, solver, 0, 1, 0.125, y0, throw=False, **options).ys

    return eqx.filter_grad(lambda f: jnp.mean(jax.vmap(end, (None, 0))(f, batch) ** 2))(field)


def with_adjoint(field, batch, *, adjoint):
    return gradient(field, batch, adjoint=adjoint)


def row(samples):
    args = nt.zoo.mlp_field(2, key=jax.random.key(0), width=32), jnp.ones((samples, 2))
    settings = {"budget": "1GiB", "strategy": "stages", "progress": False}
    jitted, plan = nt.jit(gradient, **settings), nt.plan(with_adjoint, *args, **settings)
    jitted(*args)
    steps = {"jit": jitted, "its plan": jitted.plan.step, "adjoint": plan.step}
    times = side_by_side({name: functools.partial(x, *args) for name, x in steps.items()}, 6)
    ratios = (times["jit"] / times[name] for name in ("its plan", "adjoint"))
    return [samples, f"{times['jit'] * 1e3:.2f}", *(f"{ratio:.3f}" for ratio in ratios)]


if __name__ == "__main__":
    header = ["Samples", "nt.jit, ms", "Against its plan.step", "Against a step with adjoint="]
    print_table(header, [row(16), row(1024)])
