"""Rollouts that are written with `lax.scan`, and losses that take derivatives of their own.

Each function returns a step and its arguments. The simulators are other people's packages, which
are used unchanged and imported only when they are asked for.
"""

import itertools

import diffrax
import jax
import jax.numpy as jnp


def network(*sizes):
    keys = jax.random.split(jax.random.key(0), len(sizes) - 1)
    shapes = itertools.pairwise(sizes)
    return [jax.random.normal(k, x) / x[0] ** 0.5 for k, x in zip(keys, shapes, strict=True)]


def apply(net, y):
    for weights in net[:-1]:
        y = jnp.tanh(y @ weights)
    return y @ net[-1]


def starts(*shape):
    return jax.random.normal(jax.random.key(1), shape)


def runge_kutta():
    """500 steps of the classical method, written by hand, on 128 samples."""

    def loss(net, y0, dt=0.004):
        def step(y, _):
            k1 = apply(net, y)
            k2 = apply(net, y + dt / 2 * k1)
            k3 = apply(net, y + dt / 2 * k2)
            k4 = apply(net, y + dt * k3)
            return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

        return jnp.mean(jax.lax.scan(step, y0, length=500)[0] ** 2)

    return jax.grad(loss), (network(16, 128, 128, 16), starts(128, 16))


def frames():
    """200 short solves of 128 samples, with a network that corrects the state after each."""

    def loss(nets, y0):
        term = diffrax.ODETerm(lambda t, y, _: apply(nets[0], y))

        def frame(y, _):
            y = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 0.02, 0.005, y, max_steps=16).ys[0]
            y += 0.01 * apply(nets[1], y)
            return y, jnp.mean(y**2)

        return jnp.mean(jax.lax.scan(frame, y0, length=200)[1])

    return jax.grad(loss), ((network(16, 64, 16), network(16, 256, 256, 16)), starts(128, 16))


def exponax():
    """300 steps of Burgers' equation on a grid of 128 by 128, differentiated in its first state."""
    import exponax as ex

    stepper = ex.stepper.Burgers(2, domain_extent=1.0, num_points=128, dt=1e-3)
    first = ex.ic.RandomTruncatedFourierSeries(2, cutoff=4, max_one=True)
    u0 = jnp.concatenate([first(128, key=jax.random.key(n)) for n in range(2)])
    return jax.grad(lambda u0: jnp.mean(ex.repeat(stepper, 300)(u0) ** 2)), (u0,)


def jax_cfd():
    """200 steps of a two-dimensional flow on a grid of 128 by 128, by a spectral method."""
    from jax_cfd import base, spectral

    grid = base.grids.Grid((128, 128), domain=((0, 2 * jnp.pi),) * 2)
    equation = spectral.equations.NavierStokes2D(1e-3, grid, smooth=True)
    run = base.funcutils.repeated(spectral.time_stepping.crank_nicolson_rk4(equation, 2e-3), 200)

    def loss(vorticity):
        return jnp.mean(jnp.fft.irfftn(run(jnp.fft.rfftn(vorticity))) ** 4)

    return jax.grad(loss), (starts(128, 128),)


ROLLOUTS = {each.__name__: each for each in (runge_kutta, frames, exponax, jax_cfd)}

FIXED = {"solver": diffrax.Midpoint()}
ADAPTIVE = {"solver": diffrax.Tsit5(), "stepsize_controller": diffrax.PIDController(1e-5, 1e-6)}


def end(net, y0, adjoint, settings=FIXED):
    term = diffrax.ODETerm(lambda t, y, _: apply(net, y))
    options = settings | {"adjoint": adjoint}
    return diffrax.diffeqsolve(term, t0=0.0, t1=2.0, dt0=0.02, y0=y0, **options).ys[0]


def gradient_penalty(net, y0, *, adjoint):
    """The square of each sample's gradient in its start, over 100 fixed steps."""
    slopes = jax.vmap(jax.grad(lambda net, y: jnp.sum(end(net, y, adjoint) ** 2), 1), (None, 0))
    return jax.grad(lambda net: jnp.mean(slopes(net, y0) ** 2))(net)


def meta_learning(net, y0, *, adjoint):
    """The loss after one update of the weights, over 100 fixed steps."""

    def loss(net, y0):
        return jnp.mean(jax.vmap(lambda y: end(net, y, adjoint))(y0) ** 2)

    def after_update(net):
        return loss([w - 0.1 * g for w, g in zip(net, jax.grad(loss)(net, y0), strict=True)], -y0)

    return jax.grad(after_update)(net)


def physics_informed(net, y0, *, adjoint):
    """The square of a second derivative in the start, by `jvp` of `jvp`, on adaptive steps."""

    def along(fn):
        return lambda y: jax.jvp(fn, (y,), (jnp.ones_like(y),))[1]

    def loss(net):
        return jnp.mean(jax.vmap(along(along(lambda y: end(net, y, adjoint, ADAPTIVE))))(y0) ** 2)

    return jax.grad(loss)(net)


def sensitivities(net, y0, *, adjoint):
    """The Jacobian of the ends in a scale for each layer, in forward mode alone."""

    def ends(scales):
        scaled = [scale * weights for scale, weights in zip(scales, net, strict=True)]
        return jax.vmap(lambda y: end(scaled, y, adjoint))(y0)

    return jax.jacfwd(ends)(jnp.ones(len(net)))


SECOND_DERIVATIVES = (gradient_penalty, meta_learning, physics_informed)
