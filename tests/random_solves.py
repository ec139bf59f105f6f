"""Draws solves from all that the strategies claim to handle.

A *program* is what has to be compiled: solver, controller, SaveAt, batching, dtypes and adjoint,
and for a *wider* program also terms, an event, and whether times are differentiated.
A *case* is a program with drawn arrays, which set the direction, the lengths and who fails.
"""

import dataclasses
import functools

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix

from node_train.adjoints import CheckpointAdjoint, ReplayAdjoint

MAX_STEPS = 48
SOLVERS = ["Euler", "Heun", "Midpoint", "Ralston", "Bosh3", "Tsit5", "Dopri5", "Dopri8"]
# These are replayed through their own `step`, the first ones only on fixed steps.
FIXED_SOLVERS = ["SemiImplicitEuler", "LeapfrogMidpoint", "ShARK", "EulerHeun"]
OTHER_SOLVERS = ["Kvaerno3", "HalfSolver", "ReversibleHeun", "Subclass", "ImplicitEuler"]
CONTROLLERS = ["constant", "step_to", "pid", "pid", "pi", "jumps", "dtmin"]
SAVES = ["t1", "ts", "ts_and_t1", "all", "fn", "subs"]
BATCHINGS = ["none", "states", "times", "everything", "nested"]
# Of the state and the times, and of the weights.
DTYPES = [("float64", "float64")] * 3 + [("float32", "float32"), ("float64", "float32")]
TERMS = ["ode", "sde", "diagonal_sde", "cde", "ode_and_cde", "cde_to_ode"]
EVENTS = [None, "boolean", "crossing", "root", "roots"]
STEP_SAVES = ["steps", "third_steps", "step_subs"]
# A wider program is drawn around one of these, and has each of the others by chance.
FEATURES = ["terms", "event", "steps", "times"]
KNOTS = np.linspace(-5, 5, 12)
DRAWS = ["plain", "backwards", "empty", "drains", "too_long", "mixed"]


class ConstantLengths(diffrax.PIDController):
    """Beside jumps, diffrax's derivative of a step's length is unbounded, and ours is zero."""

    def adapt_step_size(self, *args):
        accepted, start, end, *rest = super().adapt_step_size(*args)
        moves = start - jax.lax.stop_gradient(start)
        return accepted, start, jax.lax.stop_gradient(end) + moves, *rest


class Subclass(diffrax.Heun):
    def step(self, *args):
        y, *rest = super().step(*args)
        return jax.tree.map(lambda x: 0.999 * x, y), *rest


@dataclasses.dataclass(frozen=True)
class Program:
    solver: str
    controller: str
    save: str
    batching: str
    dtypes: tuple
    adjoints: tuple
    # Whether the state and the arguments are tuples of copies, on the first one's steps.
    has_copies: bool = False
    terms: str = "ode"
    event: str | None = None
    # Whether t0, t1, dt0 and the save times are differentiated, and the loss reads the times.
    is_timed: bool = False
    is_complex: bool = False

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng(seed)
        solver, controller, save, batching, dtypes = (
            options[rng.integers(len(options))]
            for options in (SOLVERS, CONTROLLERS, SAVES, BATCHINGS, DTYPES)
        )
        if solver == "Euler" and controller != "step_to":
            controller = "constant"
        window = int(rng.choice([1, 2, 5, MAX_STEPS]))
        count, guess = rng.integers(1, [4, 30]).tolist()
        keep, deferred = ("stages", "activations")[seed % 2], 3 * (seed % 4 == 1)
        replay = ReplayAdjoint(keep, window, count, guess, deferred=deferred)
        checkpoint = CheckpointAdjoint(int(rng.choice([1, 3, MAX_STEPS])))
        adjoints = (replay, checkpoint) if seed % 3 == 0 else (replay,)
        return cls(solver, controller, save, batching, dtypes, adjoints)

    @classmethod
    def draw_wider(cls, seed):
        program, rng = cls.draw(1000 + seed), np.random.default_rng(seed)
        has = {name: name == FEATURES[seed % 4] or rng.random() < 0.35 for name in FEATURES}
        terms = str(rng.choice(TERMS[1:])) if has["terms"] else "ode"
        # diffrax has no derivative of a Brownian path in time.
        is_timed = has["times"] and "sde" not in terms
        # Rounding alone changes the adaptive steps on a rough path.
        is_fixed = "sde" in terms and program.is_adaptive
        is_listed = is_timed and program.controller == "step_to"
        # These outputs follow the steps, whose sizes show the rounding of float32 or Dopri8.
        if program.is_adaptive and (has["steps"] or has["event"]):
            solver = program.solver.replace("Dopri8", "Dopri5")
            program = dataclasses.replace(program, solver=solver, dtypes=DTYPES[0])
        # Alternating by fours, so that each feature meets both.
        keep = ("stages", "activations")[(seed // 4 + seed) % 2]
        deferred = 2 * (keep == "activations" and seed % 3 > 0)
        return dataclasses.replace(
            program,
            controller="constant" if is_fixed or is_listed else program.controller,
            save=str(rng.choice(STEP_SAVES)) if has["steps"] else program.save,
            adjoints=(dataclasses.replace(program.adjoints[0], keep=keep, deferred=deferred),),
            terms=terms,
            event=str(rng.choice(EVENTS[1:])) if has["event"] else None,
            is_timed=is_timed,
        )

    @classmethod
    def draw_other_solver(cls, seed):
        program, rng = cls.draw(2000 + seed), np.random.default_rng(seed)
        solvers = [*OTHER_SOLVERS, *FIXED_SOLVERS, "Tsit5", "Euler"]
        solver = solvers[seed % len(solvers)]
        controller = program.controller.replace("jumps", "pid")
        if solver in (*FIXED_SOLVERS, "Euler") and program.is_adaptive:
            controller = "constant"
        is_explicit = solver in ("Tsit5", "Euler")
        return dataclasses.replace(
            program,
            solver=solver,
            controller=controller,
            save="dense" if is_explicit else str(rng.choice([program.save, "dense", "steps"])),
            dtypes=DTYPES[0],
            adjoints=program.adjoints[:1],
            terms="additive_sde" if solver in ("ShARK", "EulerHeun") else "ode",
            event=rng.choice([None, None, "boolean"]),
            is_complex=solver in ("Tsit5", "HalfSolver"),
        )

    @classmethod
    def draw_uneven(cls, seed):
        """Its three samples narrow to two, and then to one."""
        program = [cls.draw, cls.draw_wider, cls.draw_other_solver][seed % 3](seed // 3)
        windows = np.random.default_rng(seed).choice([1, 3, MAX_STEPS], 3).tolist()
        phases = tuple(zip((1, 2, 3), windows, strict=True))
        return dataclasses.replace(
            program,
            batching=("everything", "times")[seed // 3 % 2],
            controller=program.controller.replace("jumps", "pi"),
            adjoints=(dataclasses.replace(program.adjoints[0], phases=phases),),
        )

    def _solver(self):
        finder = {"root_finder": diffrax.VeryChord(1e-9, 1e-9), "root_find_max_steps": 30}
        if self.solver in ("Kvaerno3", "ImplicitEuler"):
            return getattr(diffrax, self.solver)(**{} if self.is_adaptive else finder)
        own = {"Subclass": Subclass, "HalfSolver": lambda: diffrax.HalfSolver(diffrax.Heun())}
        return (own.get(self.solver) or getattr(diffrax, self.solver))()

    @property
    def is_adaptive(self):
        return self.controller not in ("constant", "step_to")

    def _on_copies(self, fn):
        def on_each(t, ys, args):
            return tuple(fn(t, *copy) for copy in zip(ys, args, strict=True))

        return on_each if self.has_copies else fn

    def _controller(self, t0, t1, is_stock):
        def norm(error):
            return optimistix.rms_norm(error[0] if self.has_copies else error)

        pid = functools.partial(diffrax.PIDController, 1e-3, 1e-3, norm=norm)
        return {
            "constant": diffrax.ConstantStepSize,
            "step_to": lambda: diffrax.StepTo(jnp.linspace(t0, t1, 14)),
            "pid": pid,
            "pi": lambda: pid(pcoeff=0.3, icoeff=0.4, dtmax=0.9),
            "jumps": lambda: diffrax.ClipStepSizeController(
                ConstantLengths(1e-3, 1e-3, norm=norm) if is_stock else pid(),
                jump_ts=jnp.array([0.7], t0.dtype),
            ),
            "dtmin": lambda: pid(dtmin=0.05, force_dtmin=False),
        }[self.controller]()

    def _terms(self, args, dtype):
        ode = diffrax.ODETerm(self._on_copies(field))
        if self.solver == "SemiImplicitEuler":
            return ode, ode
        if self.terms == "ode":
            return ode
        if "sde" in self.terms:
            # Samples with their own arguments have their own noise.
            seed = jnp.round(100 * args["w"][0, 0]).astype(jnp.int32)
            key, shape = jax.random.key(seed), jax.ShapeDtypeStruct((2,), dtype)
            span = jnp.array([-16, 16], dtype)
            path = diffrax.VirtualBrownianTree(*span, 1e-2, {"x": shape, "level": shape}, key)
            if self.terms == "additive_sde":
                shapes = {"x": shape, "level": jax.ShapeDtypeStruct((), dtype)}
                path = diffrax.VirtualBrownianTree(
                    *span, 1e-2, shapes, key, diffrax.SpaceTimeLevyArea
                )
                return diffrax.MultiTerm(ode, diffrax.ControlTerm(additive_field, path))
            if self.terms == "diagonal_sde":
                shapes = {"x": shape, "level": jax.ShapeDtypeStruct((), dtype)}
                path = diffrax.VirtualBrownianTree(*span, 1e-2, shapes, key)
                return diffrax.MultiTerm(ode, diffrax.ControlTerm(diagonal_field, path))
            return diffrax.MultiTerm(ode, diffrax.ControlTerm(matrix_field, path))

        knots, data = jnp.asarray(KNOTS, dtype), args["data"].astype(dtype)
        spline = diffrax.CubicInterpolation(
            knots, diffrax.backward_hermite_coefficients(knots, data)
        )

        def bounded(t):
            return spline.evaluate(4 * jnp.sin(t / 2))

        class Path(diffrax.AbstractPath):
            t0, t1 = -np.inf, np.inf

            def evaluate(self, t0, t1=None, left=True):
                value = bounded(t0) if t1 is None else bounded(t1) - bounded(t0)
                return {"x": value, "level": value}

        term = diffrax.ControlTerm(matrix_field, Path())
        both = diffrax.MultiTerm(ode, diffrax.MultiTerm(term))
        return {"cde": term, "ode_and_cde": both, "cde_to_ode": term.to_ode()}[self.terms]

    def _event(self):
        def crossing(t, y, args, **_):
            return y["x"][0] + 0.1 * jnp.sin(t) * args["drain"].astype(t.dtype)

        def is_high(t, y, args, **_):
            return jax.tree.leaves(y)[1][1].real > 0.8

        finder = optimistix.Newton(1e-5, 1e-5)
        both = {"a": is_high, "b": crossing}
        return {
            None: None,
            "boolean": diffrax.Event(is_high),
            "crossing": diffrax.Event([crossing, crossing], direction=[False, None]),
            "root": diffrax.Event(crossing, finder),
            "roots": diffrax.Event(both, finder, {"a": None, "b": True}),
        }[self.event]

    def _saveat(self, ts):
        def fn(t, y, args):
            x = jax.tree.leaves(y)[1].real
            return jnp.sin(t + x) * args["drain"].astype(t.dtype)

        observed = diffrax.SubSaveAt(ts=ts, fn=self._on_copies(fn))
        return {
            "t1": lambda: diffrax.SaveAt(t1=True),
            "ts": lambda: diffrax.SaveAt(ts=ts),
            "ts_and_t1": lambda: diffrax.SaveAt(ts=ts, t1=True),
            "all": lambda: diffrax.SaveAt(t0=True, ts=ts, t1=True),
            "fn": lambda: diffrax.SaveAt(subs=observed),
            "subs": lambda: diffrax.SaveAt(
                subs=[observed, diffrax.SubSaveAt(ts=ts[1::2], t1=True)]
            ),
            "dense": lambda: diffrax.SaveAt(dense=True, t1=True),
            "steps": lambda: diffrax.SaveAt(t0=True, steps=True),
            "third_steps": lambda: diffrax.SaveAt(steps=3, t1=True, fn=self._on_copies(fn)),
            "step_subs": lambda: diffrax.SaveAt(
                subs=[diffrax.SubSaveAt(steps=5, t1=True), observed, diffrax.SubSaveAt(t0=True)]
            ),
        }[self.save]()

    def _solve(self, y0, args, clock, adjoint):
        t0, t1, dt0, ts = clock
        if self.solver == "SemiImplicitEuler":
            y0 = y0, y0
        if self.is_complex:
            y0 = jax.tree.map(lambda y: jax.lax.complex(y, 0.1 * y), y0)
        solution = diffrax.diffeqsolve(
            self._terms(args, t0.dtype),
            self._solver(),
            t0,
            t1,
            None if self.controller == "step_to" else dt0,
            y0,
            args,
            saveat=self._saveat(ts),
            stepsize_controller=self._controller(
                t0, t1, type(adjoint).__module__.startswith("diffrax")
            ),
            event=self._event(),
            max_steps=MAX_STEPS,
            throw=False,
            adjoint=adjoint,
        )
        counts = [solution.stats[f"num_{kind}steps"] for kind in ("", "accepted_", "rejected_")]
        outcome = (solution.result, solution.event_mask)
        ys = solution.ys
        if self.save == "dense":
            reached = t0 + (solution.ts[-1] - t0) * jnp.array([0.0, 0.3, 0.8])
            inside = jax.vmap(solution.evaluate)(jax.lax.stop_gradient(reached))
            ys = ys, inside
        return {"ys": ys, "ts": solution.ts, "result": outcome, "counts": counts}

    def solve(self, inputs, clock, adjoint):
        solve = functools.partial(self._solve, adjoint=adjoint)
        levels = {
            "none": [],
            "states": [(0, None, None)],
            "times": [(None, None, 0)],
            "everything": [(0, 0, 0)],
            "nested": [(0, None, None), (None, None, 0)],
        }
        for axes in levels[self.batching]:
            solve = jax.vmap(solve, axes)
        return solve(*inputs, clock)

    def loss(self, inputs, clock, adjoint):
        """If times are differentiated, they are the third of the inputs."""
        y0, args, *times = inputs
        found = self.solve((y0, args), times[0] if times else clock, adjoint)
        return score((found["ys"], found["ts"] if times or self.event else None)), found

    def arrays(self, kind, rng):
        """The differentiated inputs and the times of one case."""
        state, weights = self.dtypes
        mapped = {
            "y0": self.batching in ("states", "everything", "nested"),
            "args": self.batching == "everything",
            "clock": self.batching in ("times", "everything", "nested"),
        }
        y0_batch, args_batch, clock_batch = ((3,) if has else () for has in mapped.values())
        # A tank that drains fast has trial steps below zero, where its square root is NaN.
        # In an implicit solver, stock diffrax raises an error for that.
        is_implicit = self.solver in ("Kvaerno3", "ImplicitEuler")
        drains = kind in ("drains", "mixed") and self.is_adaptive and not is_implicit
        y0 = {"x": rng.normal(size=(*y0_batch, 2)), "level": rng.uniform(1, 6, y0_batch)}
        args = {
            "w": rng.normal(size=(*args_batch, 2, 2)),
            "drain": rng.uniform(0.8, 1.2, args_batch) * (2 if drains else 0.1),
        }
        length = rng.uniform(0.8, 1.6, clock_batch) * (3 if drains else 1)
        dt0 = np.full(clock_batch, 2.0 if drains else rng.uniform(0.08, 0.2))
        is_chosen = np.array([False, True, False]) if clock_batch else True
        if kind == "too_long" and self.controller != "step_to":
            length = np.where(is_chosen, 150.0 if self.is_adaptive else 12.0, length)
        if kind in ("empty", "mixed") and self.controller != "step_to":
            length = np.where(is_chosen, 0.0, length)
        if kind == "backwards":
            length, dt0 = -length, -dt0
        t0 = rng.uniform(-0.3, 0.3, clock_batch) + 1.2 * (kind == "backwards")
        shares = np.sort([0, *rng.uniform(0, 0.5, 3) ** 2, rng.choice([0.9, 1])])
        ts = t0[..., None] + length[..., None] * shares
        y0, clock = jax.tree.map(lambda x: jnp.asarray(x, state), (y0, (t0, t0 + length, dt0, ts)))
        if "cde" in self.terms:
            args["data"] = 0.5 * rng.normal(size=(*args_batch, len(KNOTS), 2))
        args = jax.tree.map(lambda x: jnp.asarray(x, weights), args)
        return (y0, args, *[clock] * self.is_timed), clock


def score(ys):
    """Each slot has its own weight, so an output in the wrong slot changes the gradient."""
    values = jnp.concatenate(
        [jnp.where(jnp.isfinite(y), y.real + y.imag, 0).ravel() for y in jax.tree.leaves(ys)]
    )
    return jnp.sin(values) @ jnp.cos(jnp.arange(len(values), dtype=values.dtype))


def matrix_field(t, y, args):
    x = jnp.tanh(args["w"].astype(t.dtype) @ y["x"] + t)
    return {"x": 0.5 * jnp.stack([x, jnp.cos(y["x"])]), "level": 0.05 * x}


def diagonal_field(t, y, args):
    x = jnp.tanh(args["w"].astype(t.dtype) @ y["x"] + t)
    return lineax.DiagonalLinearOperator({"x": 0.5 * x, "level": 0.05 * y["level"]})


def additive_field(t, y, args):
    w = args["w"].astype(t.dtype)
    return lineax.DiagonalLinearOperator({"x": 0.3 * w[0], "level": 0.01 * w[1, 1]})


def field(t, y, args):
    w, drain = args["w"].astype(y["x"].dtype), args["drain"].astype(y["x"].dtype)
    inflow = jnp.where(t < 0.7, 0.3, 0.2).astype(y["x"].dtype)
    x, level = y["x"], y["level"]
    turn = 2 * jnp.stack([-x[1], x[0]])
    return {
        "x": turn + jnp.tanh(w @ x + level) - 0.3 * x,
        "level": inflow - drain * jnp.sqrt(level),
    }
