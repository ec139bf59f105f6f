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
import lineax
import optimistix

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
    t1: object  # A number, or one for each sample.
    options: dict
    batched: bool = False
    # For an SDE or a CDE, `y0` is a pair of the state and what drives it, from which this makes
    # the terms. `field` is then all that a stage evaluates besides the control.
    terms: Callable | None = None

    def solve(self, model, y0, adjoint):
        def one(y0, t1):
            terms = diffrax.ODETerm(lambda t, y, model: self.field(model, t, y))
            if self.terms is not None:
                y0, driver = y0
                terms = self.terms(driver)
            return diffrax.diffeqsolve(
                terms, t0=0.0, t1=t1, y0=y0, args=model, adjoint=adjoint, **self.options
            )

        each = jax.vmap(one, (0, 0 if jnp.ndim(self.t1) else None))
        return (each if self.batched else one)(y0, self.t1)

    def outputs(self, solution):
        return solution.ys

    def loss(self, model, y0, *, adjoint):
        outputs = jax.tree.leaves(self.outputs(self.solve(model, y0, adjoint)))
        return sum(jnp.mean(y.real**2) for y in outputs)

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


def sde(samples=64, size=16):
    """A neural SDE with diagonal noise, by 100 steps of Heun. Each sample has its own path."""
    keys = jr.split(jr.key(0))
    model = tuple(eqx.nn.MLP(size, size, 64, 2, activation=jnp.tanh, key=key) for key in keys)

    def drift(t, y, model):
        return model[0](y) - y

    def diffusion(t, y, model):
        return lineax.DiagonalLinearOperator(jax.nn.sigmoid(model[1](y)))

    def terms(seed):
        motion = diffrax.VirtualBrownianTree(0.0, 1.0, 1e-3, (size,), jr.key(seed))
        return diffrax.MultiTerm(diffrax.ODETerm(drift), diffrax.ControlTerm(diffusion, motion))

    def field(model, t, y):
        return drift(t, y, model) + diffusion(t, y, model).diagonal

    options = {"solver": diffrax.Heun(), "dt0": 0.01, "max_steps": 128}
    y0 = (jr.normal(jr.key(1), (samples, size)), jnp.arange(samples))
    return Workload(model, y0, field, 1.0, options, batched=True, terms=terms)


def cde(samples=64, hidden=16, channels=4):
    """A neural CDE on cubic splines through 50 observations, by 98 steps of Midpoint."""
    mlp = eqx.nn.MLP(hidden, hidden * channels, 64, 2, jax.nn.softplus, jnp.tanh, key=jr.key(0))
    ts = jnp.linspace(0, 49, 50)

    def matrix(t, y, mlp):
        return mlp(y).reshape(hidden, channels)

    def terms(coefficients):
        return diffrax.ControlTerm(matrix, diffrax.CubicInterpolation(ts, coefficients))

    def field(mlp, t, y):
        return matrix(t, y, mlp).sum(axis=1)

    walks = 0.3 * jr.normal(jr.key(2), (samples, len(ts), channels)).cumsum(axis=1)
    coefficients = jax.vmap(diffrax.backward_hermite_coefficients, (None, 0))(ts, walks)
    options = {"solver": diffrax.Midpoint(), "dt0": 0.5, "max_steps": 128}
    y0 = (jr.normal(jr.key(1), (samples, hidden)), coefficients)
    return Workload(mlp, y0, field, 49.0, options, batched=True, terms=terms)


def event(samples=64):
    """Swinging loads sink under a learned force. The output is each one's state as it lands."""
    mlp = eqx.nn.MLP(4, 2, 64, 2, activation=jnp.tanh, key=jr.key(0))

    def field(mlp, t, y):
        position, velocity = y[:2], y[2:]
        known = jnp.array([-9 * position[0], -1 - velocity[1]])
        return jnp.concatenate([velocity, known + mlp(y)])

    landing = diffrax.Event(lambda t, y, args, **_: y[1], optimistix.Newton(1e-5, 1e-5))
    heights = jr.uniform(jr.key(2), (samples,), minval=4, maxval=8)
    y0 = jr.normal(jr.key(1), (samples, 4)).at[:, 1].set(heights)
    return Workload(mlp, y0, field, 30.0, ADAPTIVE | {"event": landing}, batched=True)


WORKLOADS = {"tiny": tiny, "series": series, "potential": potential, "grid": grid}
BEYOND_ODES = {"sde": sde, "cde": cde, "event": event}
