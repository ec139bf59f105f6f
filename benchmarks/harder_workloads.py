"""Problems beyond explicit Runge-Kutta on an even batch, written as in `workloads`."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import lineax

from .workloads import ADAPTIVE, Workload, series


def perceptron(inputs, outputs, width=64, seed=0):
    return eqx.nn.MLP(inputs, outputs, width, 2, activation=jnp.tanh, key=jr.key(seed))


def symplectic(samples=64, size=8):
    """Springs with a learned extra force, by 200 steps of SemiImplicitEuler."""

    def force(mlp, t, q):
        return mlp(q) - q

    def terms(_):
        pull = diffrax.ODETerm(lambda t, q, mlp: force(mlp, t, q))
        return diffrax.ODETerm(lambda t, p, mlp: p), pull

    options = {"solver": diffrax.SemiImplicitEuler(), "dt0": 0.05, "max_steps": 256}
    y0 = (tuple(jr.normal(jr.key(1), (2, samples, size))), None)
    return Workload(perceptron(size, size), y0, force, 10.0, options, batched=True, terms=terms)


def stiff(samples=32, size=8):
    """Decay rates from 1 to 1,000 and a learned coupling, by Kvaerno3 at rtol=1e-3."""

    def field(mlp, t, y):
        return 3 * mlp(y) - jnp.logspace(0, 3, size) * y

    options = ADAPTIVE | {
        "solver": diffrax.Kvaerno3(),
        "stepsize_controller": diffrax.PIDController(1e-3, 1e-5),
        "saveat": diffrax.SaveAt(ts=jnp.linspace(0, 2, 10)),
    }
    y0 = jr.normal(jr.key(1), (samples, size))
    return Workload(perceptron(size, size), y0, field, 2.0, options, batched=True)


def complex_state(samples=64, size=16):
    """Schrödinger's equation with a learned Hamiltonian and a learned pulse."""
    model = (jr.normal(jr.key(2), (2, size, size)) / size**0.5, perceptron(1, size, width=32))

    def field(model, t, y):
        (real, imaginary), pulse = model
        matrix = real + real.T + 1j * (imaginary - imaginary.T)
        return -1j * (matrix @ y + pulse(t[None]) * y)

    y0 = jr.normal(jr.key(1), (samples, size), jnp.complex64)
    return Workload(model, y0, field, 5.0, ADAPTIVE, batched=True)


def stochastic(samples=64, size=16):
    """A neural SDE with learned additive noise, by 100 steps of the Runge-Kutta method ShARK."""
    model = (perceptron(size, size), jnp.zeros(size))

    def drift(model, t, y):
        return model[0](y) - y

    def diffusion(t, y, model):
        return lineax.DiagonalLinearOperator(jax.nn.sigmoid(model[1]))

    def terms(seed):
        area = diffrax.SpaceTimeLevyArea
        motion = diffrax.VirtualBrownianTree(0.0, 1.0, 1e-3, (size,), jr.key(seed), area)
        flow = diffrax.ODETerm(lambda t, y, model: drift(model, t, y))
        return diffrax.MultiTerm(flow, diffrax.ControlTerm(diffusion, motion))

    options = {"solver": diffrax.ShARK(), "dt0": 0.01, "max_steps": 128}
    y0 = (jr.normal(jr.key(1), (samples, size)), jnp.arange(samples))
    return Workload(model, y0, drift, 1.0, options, batched=True, terms=terms)


class _Dense(Workload):
    def outputs(self, solution):
        times = jnp.linspace(0, self.t1, 100)
        return jax.vmap(lambda one: jax.vmap(one.evaluate)(times))(solution)


def dense(samples=64):
    """`series`, with its 100 outputs read from the dense solution afterwards."""
    work = series(samples)
    options = work.options | {"saveat": diffrax.SaveAt(dense=True), "max_steps": 256}
    return _Dense(**vars(work) | {"options": options})


def uneven(samples=256, size=8):
    """Rotations with a learned correction. One sample in sixteen turns 20 times as fast."""

    def field(mlp, t, y):
        return y[-1] * jnp.append(mlp(y[:-1]) + jnp.roll(y[:-1], 1) - jnp.roll(y[:-1], -1), 0)

    speeds = jr.permutation(jr.key(2), jnp.where(jnp.arange(samples) % 16, 1.0, 20.0))
    y0 = jnp.column_stack([jr.normal(jr.key(1), (samples, size)), speeds])
    return Workload(perceptron(size, size), y0, field, 2.0, ADAPTIVE, batched=True)


def ragged(samples=256, size=8):
    """Series whose lengths are log-normal with a median of 20 steps, and at most 200."""

    def field(mlp, t, y):
        return mlp(y) - 0.1 * y

    lengths = jnp.minimum(jnp.exp(jr.normal(jr.key(2), (samples,))), 10.0)
    options = {"solver": diffrax.Tsit5(), "dt0": 0.05, "max_steps": 256}
    y0 = jr.normal(jr.key(1), (samples, size))
    return Workload(perceptron(size, size), y0, field, lengths, options, batched=True)


def ode_net(samples=64, channels=64):
    """The block of Chen et al. (2018) on 6x6, by four steps of Dopri5: 25 evaluations."""
    convs = [eqx.nn.Conv2d(channels + 1, channels, 3, padding=1, key=jr.key(i)) for i in range(2)]
    norms = [eqx.nn.GroupNorm(min(32, channels), channels) for _ in range(3)]

    def field(model, t, y):
        convs, norms = model
        for conv, norm in zip(convs, norms, strict=False):
            y = jax.nn.relu(norm(y))
            y = conv(jnp.concatenate([jnp.full_like(y[:1], t), y]))
        return norms[-1](y)

    options = {"solver": diffrax.Dopri5(), "dt0": 0.25, "max_steps": 4}
    y0 = jr.normal(jr.key(1), (samples, channels, 6, 6))
    return Workload((convs, norms), y0, field, 1.0, options, batched=True)


def strided(samples=16, channels=8):
    """A signal of 256 points is halved by a strided convolution, and restored by its transpose."""
    keys = jr.split(jr.key(0))
    down = eqx.nn.Conv1d(channels, 12, 4, stride=2, padding=1, key=keys[0])
    up = eqx.nn.ConvTranspose1d(12, channels, 4, stride=2, padding=1, key=keys[1])

    def field(model, t, y):
        return model[1](jnp.tanh(model[0](y)))

    return _on_signals((down, up), field, samples, channels)


def dilated(samples=16, channels=6):
    """Three convolutions of a signal of 256 points, with dilations of 1, 2 and 4."""
    model = [
        eqx.nn.Conv1d(channels, channels, 3, padding=n, dilation=n, key=jr.key(n))
        for n in (1, 2, 4)
    ]

    def field(model, t, y):
        for conv in model:
            y = jnp.tanh(conv(y))
        return y

    return _on_signals(model, field, samples, channels)


def _on_signals(model, field, samples, channels):
    options = {"solver": diffrax.Midpoint(), "dt0": 0.05, "max_steps": 20}
    y0 = jr.normal(jr.key(1), (samples, channels, 256))
    return Workload(model, y0, field, 1.0, options, batched=True)


SOLVERS = {f.__name__: f for f in (symplectic, stiff, complex_state, stochastic, dense)}
UNEVEN = {"uneven": uneven, "ragged": ragged}
ALL = SOLVERS | UNEVEN | {f.__name__: f for f in (ode_net, strided, dilated)}
