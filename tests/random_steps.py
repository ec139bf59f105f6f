"""Draws whole training steps as users write them, and holds `nt.jit` against `eqx.filter_jit`.

Run it with seeds as arguments, in a process that has XLA's default flags. It prints one line of
JSON for each step. Where the two gradients differ, finite differences in float64 decide.
"""

import dataclasses
import functools
import gc
import json
import sys

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import node_train as nt

SINGULAR = ["tank", "drag"]
CONVOLUTIONS = ["same", "strided", "dilated", "grouped", "causal", "cropping", "overpadded"]
FIELDS = ["mlp", "mlp", "potential", *SINGULAR * 2, *CONVOLUTIONS]
SOLVERS = ["Tsit5", "Tsit5", "Dopri5", "Bosh3", "Heun", "Midpoint", "Ralston", "Half", "Implicit"]
CONTROLLERS = ["pid"] * 4 + ["pi", "jumps", "constant", "step_to"]
SAVES = ["t1", "ts", "own_ts", "log", "decoded", "last_step", "dense"]
LAYOUTS = ["single", "in_state", "vmap", "vmap", "ragged", "ensemble", "per_sample"]
# Seeds from this one also draw a scan, a second derivative or both.
FIRST_WITH_LOOPS = 1000
# Seeds from this one have neither, but weights that outweigh the batch's activations.
FIRST_WIDE = 2000
LOOPS = ["stepper", "stepper", "frames", "layers"]
SAMPLES = 4
# How far the gradients may differ before finite differences are asked, and then from those.
ALIKE = {("float32", True): 3e-3, ("float32", False): 2e-4, "float64": 1e-6}
TRUE_TO = {True: 2e-2, False: 1e-3}


@dataclasses.dataclass(frozen=True)
class Step:
    seed: int
    field: str
    solver: str
    controller: str
    first_step: float | None
    max_steps: int
    save: str
    layout: str
    dtype: str
    # The room for arrays, in batches of states. None is ample.
    room: int | None
    strategy: str
    # With many, the planner times more candidates.
    calls: int
    channels: int
    dims: int
    has_channels_last: bool
    loop: str | None = None
    length: int = 0
    is_reversed: bool = False
    # How the loss takes a derivative of its own, if it does.
    derivative: str | None = None
    # Stock diffrax has to be told of that.
    is_direct: bool = False
    width: int = 8
    depth: int = 1

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng(seed)

        def one_of(options):
            return options[rng.integers(len(options))]

        field, solver, controller, save = map(one_of, (FIELDS, SOLVERS, CONTROLLERS, SAVES))
        is_fixed = controller in ("constant", "step_to")
        if solver == "Implicit" and field != "mlp":
            # A dense Jacobian of an image is too slow, and diffrax refuses a singular one.
            solver = "Euler" if is_fixed else "Bosh3"
        step = cls(
            seed=seed,
            field=field,
            solver=solver,
            controller=controller,
            first_step=0.13 if is_fixed else one_of([None, 0.01, 0.3]),
            max_steps=256 if save in ("last_step", "dense") else one_of([4096, 4096, 100_000]),
            save=save,
            layout=one_of(LAYOUTS),
            dtype=one_of(["float32"] * 6 + ["float64"]),
            room=one_of([None, None, None, None, 100, 1000]),
            strategy=one_of(["auto"] * 6 + ["activations", "checkpoint"]),
            calls=one_of([1] * 7 + [10**6]),
            channels=one_of([2, 6, 8]),
            dims=one_of([1, 2, 2]),
            has_channels_last=one_of([False, False, True]),
        )
        if seed < FIRST_WITH_LOOPS:
            return step
        if seed >= FIRST_WIDE:
            # Only explicit Runge-Kutta methods defer their products.
            return dataclasses.replace(
                step,
                solver="Bosh3" if solver in ("Half", "Implicit") else solver,
                strategy=one_of(["auto", "activations"]),
                room=one_of([None, None, 10**5]),
                width=one_of([128, 192]),
                depth=2,
                channels=96,
                dims=1,
            )
        derivative = one_of([None, None, None, "reverse", "reverse", "forward"])
        loop = one_of([*LOOPS, *[None] * 8] if derivative else LOOPS)
        # Residuals have to be large enough to be worth recomputing.
        scale = 1 if field in CONVOLUTIONS else 20
        return dataclasses.replace(
            step,
            loop=loop,
            length=(1 if loop == "frames" else scale) * one_of([24, 36, 60]) + one_of([0, 1]),
            is_reversed=one_of([False, True]),
            derivative=derivative,
            room=one_of([None, None, None, 100] if derivative else [None, 10, 100, 1000]),
            # diffrax's own `DirectAdjoint` is slow with many steps, and fails on a wrapped solver.
            max_steps=256 if derivative else step.max_steps,
            solver="Bosh3"
            if derivative and solver in ("Half", "Heun", "Midpoint", "Ralston")
            else solver,
            strategy="auto" if derivative else step.strategy,
        )

    @property
    def is_adaptive(self):
        return self.controller not in ("constant", "step_to")

    @property
    def shape(self):
        return (self.channels, *[6] * self.dims) if self.field in CONVOLUTIONS else (3,)

    def arrays(self):
        """The model and the batch. They are made with NumPy, which compiles nothing."""
        rng, size = np.random.default_rng(self.seed), self.shape[0]
        members = (2,) if self.layout == "ensemble" else ()
        net = eqx.filter_eval_shape(
            eqx.nn.MLP, size, size, self.width, self.depth, jnp.tanh, key=jax.random.key(0)
        )
        taps = (size, size // (2 if self.field == "grouped" else 1), *[3] * self.dims)

        def drawn(x):
            most = 0.5 * (8 / self.width) ** 0.5
            return rng.uniform(-most, most, (*members, *x.shape)) if hasattr(x, "shape") else x

        model = {
            "net": jax.tree.map(drawn, net),
            "kernel": rng.normal(size=(*members, *taps)) / size,
            "rate": np.asarray(rng.uniform(0.5, 0.6, members)),
        }
        starts = rng.normal(size=(SAMPLES, *self.shape))
        if self.field in SINGULAR:
            # From a singular start, neither JAX's own scan nor forward mode has a derivative.
            starts = np.full_like(starts, 0.5 if self.derivative or self.loop else 0)
        # The samples differ in pace, and so in their numbers of steps.
        paces = np.geomspace(0.5, 3, SAMPLES)
        shares = np.sort(rng.uniform(0.1, 0.95, (SAMPLES, 3)))
        return cast((model, (starts, paces, shares)), self.dtype)

    def _convolve(self, kernel, y):
        shift, axis, others = 1 + self.seed % 2, self.seed // 2 % self.dims, self.dims
        padding = {
            "causal": [(2, 0)] * others,
            "cropping": [(-shift, shift) if n == axis else (0, 0) for n in range(others)],
            "overpadded": [(2 + shift, 2 - shift) if n == axis else (2, 2) for n in range(others)],
        }.get(self.field, "SAME")
        space = "HW"[: self.dims]
        layout = f"N{space}C" if self.has_channels_last else f"NC{space}"
        numbers, x = (layout, f"OI{space}", layout), jnp.moveaxis(y, 0, layout.index("C") - 1)[None]
        strides = (2 if self.field == "strided" else 1,) * self.dims
        x = jax.lax.conv_general_dilated(
            *(x, kernel, strides, padding),
            rhs_dilation=(2 if self.field == "dilated" else 1,) * self.dims,
            dimension_numbers=numbers,
            feature_group_count=len(y) // kernel.shape[1],
        )
        if self.field == "strided":
            x = jax.lax.conv_transpose(jnp.sin(x), kernel, strides, "SAME", None, numbers)
        x = jnp.moveaxis(x[0], layout.index("C") - 1, 0)[tuple(map(slice, y.shape))]
        return jnp.pad(x, [(0, whole - part) for whole, part in zip(y.shape, x.shape, strict=True)])

    def _slope(self, model, pace, t, y):
        net, rate = model["net"], model["rate"]
        if self.field in CONVOLUTIONS:
            return pace * (jnp.tanh(self._convolve(model["kernel"], y)) - rate * y)
        if self.field == "tank":
            return pace * (2 + jnp.tanh(net(y))) - rate * jnp.sqrt(y)
        if self.field == "drag":
            return pace * (2 + jnp.tanh(net(y))) - rate * jnp.linalg.norm(y) * y
        if self.field == "potential":
            return -pace * jax.grad(lambda y: jnp.sum(net(y) ** 2) + rate * jnp.sum(y**2))(y)
        return pace * (3 * net(y + jnp.sin(t)) - rate * y)

    def _scanned(self, step, y):
        """`y` after a scan of `step(y, share)`, and the mean of the states on the way."""

        def body(y, share):
            y = step(y, share)
            return y, jnp.mean(y)

        shares = jnp.linspace(0, 1, self.length, dtype=y.dtype)
        y, means = jax.lax.scan(body, y, shares, reverse=self.is_reversed)
        return y, jnp.mean(means * shares)

    def _field(self, model, pace, t, y):
        slope = self._slope(model, pace, t, y)
        if self.loop != "layers":
            return slope

        def layer(x, share):
            return x + jnp.sin(model["rate"] * x + share) * jnp.tanh(x) / self.length

        return self._scanned(layer, slope)[0]

    def _solver(self):
        if self.solver == "Implicit":
            return diffrax.Kvaerno3(
                root_finder=diffrax.VeryChord(1e-4, 1e-5), root_find_max_steps=30
            )
        if self.solver == "Half":
            return diffrax.HalfSolver(diffrax.Midpoint())
        return getattr(diffrax, self.solver)()

    def _outputs(self, model, y0, pace, shares, is_exact):
        """Of one solve. An exact one has so tight a tolerance that its steps do not matter."""
        end = pace / 2 if self.layout == "ragged" else 1.0
        ts = end * (
            shares if self.save in ("own_ts", "log", "decoded") else np.array([0.3, 0.6, 1])
        )
        is_refined = is_exact and self.is_adaptive
        pid = functools.partial(
            diffrax.PIDController, *((1e-10, 1e-12) if is_exact else (1e-4, 1e-5))
        )
        controller = {
            "pid": pid,
            "pi": lambda: pid(pcoeff=0.3, icoeff=0.4),
            "jumps": lambda: pid(jump_ts=[0.21]),
            "constant": diffrax.ConstantStepSize,
            "step_to": lambda: diffrax.StepTo(end * jnp.linspace(0, 1, 12, dtype=y0.dtype) ** 1.5),
        }[self.controller]()

        def decoded(t, y, _):
            return model["rate"] * jnp.log(jnp.sum((y - y0) ** 2))

        saveat = {
            "t1": {"t1": True},
            "log": {"ts": ts, "fn": lambda t, y, _: jnp.log(jnp.sum((y - y0) ** 2))},
            "decoded": {"ts": ts, "fn": decoded},
            "last_step": {"t1": True} if is_refined else {"steps": True},
            "dense": {"ts": ts} if is_refined else {"dense": True},
        }.get(self.save, {"ts": ts})
        slope = functools.partial(self._field, model, pace)
        slope = jax.vmap(slope, (None, 0)) if self.layout == "in_state" else slope
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: slope(t, y)),
            diffrax.Tsit5() if is_refined else self._solver(),
            0.0,
            end,
            None if self.controller == "step_to" else self.first_step,
            y0,
            saveat=diffrax.SaveAt(**saveat),
            stepsize_controller=controller,
            max_steps=4096 if is_refined else self.max_steps,
            adjoint=diffrax.DirectAdjoint()
            if self.is_direct
            else diffrax.RecursiveCheckpointAdjoint(),
        )
        if "dense" in saveat:
            return jax.vmap(solution.evaluate)(jnp.asarray(ts, y0.dtype))
        if "steps" in saveat:
            return solution.ys[solution.stats["num_accepted_steps"] - 1][None]
        return solution.ys

    def _error(self, model, y0, pace, shares, is_exact):
        outputs = self._outputs(model, y0, pace, shares, is_exact).ravel()
        targets = jnp.cos(jnp.arange(len(outputs), dtype=outputs.dtype))
        return jnp.mean((outputs - targets) ** 2)

    def _rolled_out(self, model, y0, pace, shares, is_exact):
        """The error of one solve, or of a scan before it or around it."""
        error = functools.partial(self._error, model, pace=pace, shares=shares, is_exact=is_exact)
        slope = functools.partial(self._slope, model, pace)
        slope = jax.vmap(slope, (None, 0)) if self.layout == "in_state" else slope

        def midpoint(y, t):
            dt = 0.3 / self.length
            return y + dt * slope(t, y + dt / 2 * slope(t, y))

        if self.loop == "stepper":
            y, mean = self._scanned(midpoint, y0)
            return error(y) + mean
        if self.loop == "frames":
            y, mean = self._scanned(lambda y, _: y + jnp.log1p(error(y)) / self.length, y0)
            return jnp.mean(y) + mean
        return error(y0)

    def _sample_loss(self, model, y0, pace, shares, is_exact=False):
        def loss(pace):
            return self._rolled_out(model, y0, pace, shares, is_exact)

        if self.derivative is None:
            return loss(pace)
        if self.derivative == "reverse":
            value, slope = jax.value_and_grad(loss)(pace)
        else:
            value, slope = jax.jvp(loss, (pace,), (jnp.ones_like(pace),))
        return value + slope**2

    def loss(self, model, batch, is_exact=False):
        one = functools.partial(self._sample_loss, is_exact=is_exact)
        starts, paces, shares = batch
        if self.layout in ("single", "in_state"):
            return one(
                model, starts if self.layout == "in_state" else starts[0], paces[2], shares[0]
            )
        each = eqx.filter_vmap(one, in_axes=(None, 0, 0, 0))
        if self.layout == "ensemble":
            return eqx.filter_vmap(lambda member: each(member, *batch))(model).mean()
        return each(model, *batch).mean()

    def update(self, model, optimiser_state, batch):
        if self.layout == "per_sample":
            both = eqx.filter_value_and_grad(self._sample_loss)
            each = eqx.filter_vmap(both, in_axes=(None, 0, 0, 0))(model, *batch)
            value, grads = jax.tree.map(lambda x: x.mean(0), each)
        else:
            value, grads = eqx.filter_value_and_grad(self.loss)(model, batch)
        changes, optimiser_state = OPTIMISER.update(grads, optimiser_state)
        return eqx.apply_updates(model, changes), optimiser_state, value


# After one update, its momentum is the gradient.
OPTIMISER = optax.sgd(0.01, momentum=0.9)


def cast(tree, dtype):
    def one(x):
        return jax.device_put(np.asarray(x, dtype)) if eqx.is_inexact_array(x) else x

    return jax.tree.map(one, tree)


def value_and_gradient(update, args):
    _, optimiser_state, value = update(*args)
    return float(value), np.concatenate(
        [np.ravel(x) for x in jax.tree.leaves(jax.device_get(optimiser_state))]
    ).astype(float)


def planned(step, args):
    """The value and the gradient under `nt.jit`, and its plan."""
    budget = 2**30 if step.room is None else 3 * 2**20 + step.room * args[2][0].nbytes
    settings = {"strategy": step.strategy, "steps": step.calls, "progress": False}
    if step.strategy == "activations" and step.controller == "jumps":
        settings["strategy"] = "auto"  # Replay takes jumps only with Runge-Kutta's own solvers.
    try:
        update = nt.jit(step.update, budget=budget, **settings)
        return value_and_gradient(update, args), update.plan
    except nt.BudgetError as error:
        update = nt.jit(step.update, budget=error.minimum_bytes, **settings)
        return value_and_gradient(update, args), update.plan


def differences(step, model, batch, directions):
    """The exact loss, and its slope along each direction."""
    with jax.enable_x64():
        model, batch = cast((model, batch), "float64")
        weights, rest = eqx.partition(model, eqx.is_inexact_array)
        start, unravel = ravel_pytree(weights)
        loss = jax.jit(lambda x: step.loss(eqx.combine(unravel(x), rest), batch, is_exact=True))
        slopes = [(loss(start + 1e-4 * x) - loss(start - 1e-4 * x)) / 2e-4 for x in directions]
        return float(loss(start)), np.array(slopes)


TOO_MANY_STEPS = "maximum number of solver steps"
# The reference then shares no fault of LLVM's optimiser with the planned step, and compiles sooner.
UNOPTIMISED = {"xla_backend_optimization_level": 0}


def check(step):
    """Return what the step was held against, and raise `AssertionError` if it is wrong."""
    model, batch = step.arrays()
    args = model, OPTIMISER.init(eqx.filter(model, eqx.is_inexact_array)), batch
    plain = dataclasses.replace(step, is_direct=bool(step.derivative))
    reference = eqx.filter_jit(plain.update, compiler_options=UNOPTIMISED)
    try:
        stock_value, stock = value_and_gradient(reference, args)
    except eqx.EquinoxRuntimeError as error:
        # A solver of low order may need more than `max_steps`, and then nt.jit has to say so too.
        assert TOO_MANY_STEPS in str(error), error
        with pytest.raises(RuntimeError, match=TOO_MANY_STEPS):
            planned(step, args)
        return {"against": "stock diffrax's error"}
    (value, ours), plan = planned(step, args)
    found, size = {"plan": str(plan.candidate)}, np.linalg.norm(ours)
    has_stock = bool(np.isfinite(stock).all())
    assert np.isfinite(size) or not has_stock, f"The gradient is not finite with {plan.candidate}."
    if not np.isfinite(size):
        return found | {"against": "nothing, as stock diffrax has no gradient either"}
    alike = ALIKE.get(step.dtype) or ALIKE[step.dtype, step.is_adaptive]
    gap = float(np.linalg.norm(ours - stock) / size)
    if gap <= alike and abs(value - stock_value) <= alike * abs(stock_value):
        return found | {"against": "stock diffrax", "gap": gap}

    directions = [x / np.linalg.norm(x) for x in (ours, ours - stock)[: 1 + has_stock]]
    exact_value, slopes = differences(plain, model, batch, directions)

    def error(value, gradient):
        worst = np.abs(np.array(directions) @ gradient - slopes).max() / size
        return float(max(worst, abs(value / exact_value - 1)))

    own, stocks = error(value, ours), error(stock_value, stock) if has_stock else None
    # The solver's own error is in both, so it is enough to be about as close as stock diffrax is.
    is_right = own <= max(TRUE_TO[step.is_adaptive], 1.5 * (stocks or 0))
    assert is_right, f"It is {own:.1e} off with {plan.candidate}, and stock diffrax {stocks}."
    return found | {"against": "finite differences", "error": own, "stock_error": stocks}


def main(seeds):
    gc.set_threshold(100_000)  # Speeds up tracing.
    for seed in seeds:
        step = Step.draw(seed)
        with jax.enable_x64(step.dtype == "float64"):
            try:
                result = {"passed": True} | check(step)
            except (AssertionError, RuntimeError, TypeError, ValueError) as error:
                result = {"passed": False, "error": f"{type(error).__name__}: {error}"[:600]}
        print(json.dumps(result | {"step": dataclasses.asdict(step)}), flush=True)
        if seed % 10 == 0:
            jax.clear_caches()


if __name__ == "__main__":
    main(map(int, sys.argv[1:]))
