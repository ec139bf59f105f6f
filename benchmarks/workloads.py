"""The benchmark problems, written as a user would: plain Equinox and diffrax.

The loss is the mean square of the output. Unless a workload says otherwise it uses float32,
Tsit5, PIDController(1e-4, 1e-6), dt0=0.01 and max_steps=4096.
"""

import dataclasses
from collections.abc import Callable

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

ADAPTIVE = {
    "solver": diffrax.Tsit5(),
    "stepsize_controller": diffrax.PIDController(1e-4, 1e-6),
    "dt0": 0.01,
    "max_steps": 4096,
}


@dataclasses.dataclass
class Workload:
    model: object
    y0: object
    field: Callable  # (model, t, y) -> dy/dt
    t1: float
    options: dict
    batched: bool = False

    def solve(self, model, y0, adjoint):
        def one(y0):
            term = diffrax.ODETerm(lambda t, y, model: self.field(model, t, y))
            return diffrax.diffeqsolve(
                term, t0=0.0, t1=self.t1, y0=y0, args=model, adjoint=adjoint, **self.options
            )

        return jax.vmap(one)(y0) if self.batched else one(y0)

    def loss(self, model, y0, *, adjoint):
        outputs = jax.tree.leaves(self.solve(model, y0, adjoint).ys)
        return sum(jnp.mean(y**2) for y in outputs)

    def gradient(self, model, y0, *, adjoint):
        return eqx.filter_grad(self.loss)(model, y0, adjoint=adjoint)


def tiny(rows=None):
    """With `rows`, the state is that many copies, of which the first 4 are saved."""
    mlp = eqx.nn.MLP(3, 2, 10, 1, activation=jnp.tanh, key=jr.key(0))
    ts = jnp.linspace(0, 5, 1001)

    def field(mlp, t, y):
        return mlp(jnp.append(t, y))

    options = {"solver": diffrax.Midpoint(), "dt0": 0.005, "max_steps": 1024}
    if rows is None:
        return Workload(
            mlp, jnp.array([1.0, 0.0]), field, 5.0, options | {"saveat": diffrax.SaveAt(ts=ts)}
        )
    saveat = diffrax.SaveAt(ts=ts, fn=lambda t, y, args: y[:4])
    y0 = jr.normal(jr.key(1), (rows, 2))
    return Workload(mlp, y0, jax.vmap(field, (None, None, 0)), 5.0, options | {"saveat": saveat})


def series(samples=64):
    mlp = eqx.nn.MLP(2, 2, 64, 2, activation=jnp.tanh, key=jr.key(0))

    def field(mlp, t, y):
        return 3 * mlp(y) + 3 * jnp.array([-y[1], y[0]])

    options = ADAPTIVE | {"saveat": diffrax.SaveAt(ts=jnp.linspace(0, 10, 100))}
    return Workload(mlp, jr.normal(jr.key(1), (samples, 2)), field, 10.0, options, batched=True)


def potential(images=2, side=56):
    # Most seeds give a flow so sensitive that rounding alone changes its gradient.
    keys = jr.split(jr.key(5), 3)
    conv = eqx.nn.Conv2d(3, 16, 3, padding=1, key=keys[0])
    mlp = eqx.nn.MLP(16, "scalar", 32, 2, activation=jax.nn.softplus, key=keys[1])

    def field(model, t, y):
        conv, mlp = model

        def value(image):
            return 300 * mlp(jax.nn.logsumexp(conv(image) * (1 + t), axis=(1, 2)))

        return jax.vmap(jax.grad(value))(y)

    y0 = jr.normal(jr.key(1), (images, 3, side, side))
    return Workload((conv, mlp), y0, field, 6.0, ADAPTIVE)


def grid(side=256):
    mlp = eqx.nn.MLP(2, 2, 8, 1, activation=jnp.tanh, key=jr.key(0))

    def field(mlp, t, y):
        neighbours = sum(jnp.roll(y, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return 20 * (neighbours - 4 * y) + jax.vmap(jax.vmap(mlp))(y)

    y0 = jr.normal(jr.key(1), (side, side, 2))
    return Workload(mlp, y0, field, 1.0, ADAPTIVE | {"max_steps": 1000})


def flow(samples=256):
    """A potential flow: points and their log-density, with the exact divergence."""
    mlp = eqx.nn.MLP(3, "scalar", 64, 2, activation=jax.nn.softplus, key=jr.key(0))

    def field(mlp, t, state):
        def value(y):
            return 100 * mlp(jnp.append(t, y))

        return jax.grad(value)(state[0]), -jnp.trace(jax.hessian(value)(state[0]))

    y0 = (jr.normal(jr.key(1), (samples, 2)), jnp.zeros(samples))
    return Workload(mlp, y0, field, 4.0, ADAPTIVE, batched=True)


WORKLOADS = {"tiny": tiny, "series": series, "potential": potential, "grid": grid}
