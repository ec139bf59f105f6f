"""Known equations with trainable constants, alone or plus a learned term."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .mlp import Mlp


class KnownField(eqx.Module):
    """`equations(t, y, u, **constants)` plus, optionally, a network of (y, u)."""

    equations: Callable[..., Array]
    guesses: dict[str, float]
    # A constant is its guess times exp(change), so that one learning rate suits any units.
    changes: Float[Array, " constants"]
    term: Mlp | None
    # Typical values of (y, u) and of time, which put the learned term on the scale of the data.
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    time_unit: float
    fixed: tuple[str, ...] = ()
    # These are their guess plus a multiple of the change instead.
    signed: tuple[str, ...] = ()
    initial: Callable[..., Any] | None = None
    output: Callable[..., Any] | None = None
    dosed: tuple[int, ...] = ()

    @property
    def trained(self) -> list[str]:
        """The names of the constants that `changes` holds, in order."""
        return sorted(set(self.guesses) - set(self.fixed))

    @property
    def constants(self) -> dict[str, Float[Array, ""]]:
        values = {name: jnp.asarray(self.guesses[name]) for name in sorted(self.guesses)}
        for name, change in zip(self.trained, jnp.asarray(self.changes), strict=True):
            guess = self.guesses[name]
            is_signed = name in self.signed
            values[name] = (
                guess + (abs(guess) or 1) * change if is_signed else guess * jnp.exp(change)
            )
        return values

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of the user's functions, adding the constants that it names."""
        return function(*arguments, **_named_by(function, self.constants))

    def __call__(
        self, t: Float[ArrayLike, ""], y: Float[Array, " size"], args: Any = None
    ) -> Float[Array, " size"]:
        rate = jnp.asarray(self.call(self.equations, t, y, args))
        if self.term is None:
            return rate
        given = jnp.concatenate([y, args]) if len(self.centre) > len(y) else y
        spread = jnp.array(self.spread)
        # Small beside the equations, so that they explain what they can.
        gain = 0.1 * spread[: len(y)] / self.time_unit
        return rate + gain * self.term((given - jnp.array(self.centre)) / spread)


def known_field(
    size: int,
    *,
    key: PRNGKeyArray,
    equations: Callable[..., Any],
    constants: Mapping[str, int | float],
    inputs: int = 0,
    width: int = 0,
    depth: int = 1,
    fixed: Sequence[str] = (),
    signed: Sequence[str] = (),
    initial: Callable[..., Any] | None = None,
    output: Callable[..., Any] | None = None,
    states: int | None = None,
    dosed: Sequence[int] = (),
) -> KnownField:
    """Build a field from equations that you know, whose constants are trained.

    Each of your functions is given the constants that it names. The result's `constants` maps each
    name to its present value. `initial`, `output` and `dosed` are used by `experiment=series`.

    Args:
        size: The length of the state vector.
        key: The random key for the network's initial weights.
        equations: `equations(t, y, u, **constants)` returns dy/dt. `u` is the solve's `args`.
        constants: A first guess for each constant. Each is trained and keeps its sign, unless it is
            `fixed` or `signed`.
        inputs: The length of `u`.
        width: The number of units in each hidden layer of a network that is added to the equations,
            or 0 for no network.
        depth: The number of hidden layers of that network.
        fixed: The names of constants that keep their value.
        signed: The names of constants that may change sign, and may start at zero.
        initial: `initial(row, **constants)` lists the state at a series' first row, from a dict of
            that row's columns. An entry that is None is estimated from the opening rows.
        output: `output(t, y, u, **constants)` returns the observed columns. Without it they are the
            first states.
        states: The length of the state, in place of `size`.
        dosed: For each column of doses, the index of the state that it is added to.
    """
    size = states or size
    if unknown := sorted({*fixed, *signed} - set(constants)):
        raise ValueError(f"{unknown[0]} is fixed or signed, but is not among {list(constants)}.")
    if not all(isinstance(index, int) and 0 <= index < size for index in dosed):
        raise ValueError(f"dosed is {list(dosed)}, but the states count from 0 to {size - 1}.")
    for name, guess in constants.items():
        is_number = isinstance(guess, int | float) and math.isfinite(guess)
        if not is_number or (guess == 0 and name not in (*fixed, *signed)):
            raise ValueError(
                f"The constant {name} starts at {guess!r}. Give a number other than zero, of the "
                "right sign and about the right size, or list the constant as signed."
            )
    guesses = {name: float(guess) for name, guess in constants.items()}
    functions = [function for function in (equations, initial, output) if function]
    if unused := set(guesses).difference(*(_named_by(f, guesses) for f in functions)):
        raise ValueError(f"None of the model's functions takes the constant {min(unused)}.")
    _check_equations(equations, _named_by(equations, guesses), size, inputs)
    given = size + inputs
    return KnownField(
        equations=equations,
        guesses=guesses,
        changes=jnp.zeros(len(set(guesses) - set(fixed))),
        term=Mlp(given, size, width, depth, key=key) if width else None,
        centre=(0.0,) * given,
        spread=(1.0,) * given,
        time_unit=1.0,
        fixed=tuple(fixed),
        signed=tuple(signed),
        initial=initial,
        output=output,
        dosed=tuple(dosed),
    )


def _named_by(function: Callable[..., Any], constants: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in constants.items() if takes_all or name in parameters}


def _check_equations(
    equations: Callable[..., Any], guesses: dict[str, float], size: int, inputs: int
) -> None:
    def rate() -> Array:
        u = jnp.ones(inputs) if inputs else None
        return jnp.asarray(equations(jnp.zeros(()), jnp.ones(size), u, **guesses))

    name = getattr(equations, "__name__", "equations")
    problem = (
        f"{name} does not work with {size} state(s), {inputs} input(s) and the "
        f"constants {list(guesses)}"
    )
    remedy = "The state is the observed columns and then task.hidden more, or else model.states."
    try:
        shape = jax.eval_shape(rate).shape
    except (TypeError, ValueError) as error:
        raise ValueError(f"{problem}: {error}. {remedy}") from error
    if shape != (size,):
        raise ValueError(f"{problem}: it returns shape {shape}. {remedy}")


def lotka_volterra(
    t: Float[ArrayLike, ""],
    y: Float[Array, " size"],
    u: Any,
    *,
    prey_birth: Float[ArrayLike, ""],
    predation: Float[ArrayLike, ""],
    predator_death: Float[ArrayLike, ""],
    predator_growth: Float[ArrayLike, ""],
) -> Float[Array, " 2"]:
    """Return the rates of the predator-prey equations. Pass this to `known_field`.

    Args:
        t: The time, which is not used.
        y: The numbers of prey and of predators.
        u: The inputs, which are not used.
        prey_birth: The prey's growth rate without predators.
        predation: The prey's death rate for each predator.
        predator_death: The predators' death rate without prey.
        predator_growth: The predators' growth rate for each unit of prey.
    """
    prey, predator = y
    return jnp.stack(
        [
            (prey_birth - predation * predator) * prey,
            (predator_growth * prey - predator_death) * predator,
        ]
    )


def cascaded_tanks(
    t: Float[ArrayLike, ""],
    y: Float[Array, " size"],
    u: Any,
    *,
    pump: Float[ArrayLike, ""],
    upper_drain: Float[ArrayLike, ""],
    lower_fill: Float[ArrayLike, ""],
    lower_drain: Float[ArrayLike, ""],
    lower_linear: Float[ArrayLike, ""],
    spill: Float[ArrayLike, ""],
    upper_full: Float[ArrayLike, ""],
    lower_full: Float[ArrayLike, ""],
) -> Float[Array, " 2"]:
    """Return the rates of two cascaded tanks. Pass this to `known_field`.

    A pump fills a tank that drains into another, by Torricelli's law, and both can overflow.

    Args:
        t: The time, which is not used.
        y: The lower level and then the upper level.
        u: The pump's voltage, as a vector of length one.
        pump: The upper level's rate of rise for each volt.
        upper_drain: The upper level's rate of fall, over the square root of that level.
        lower_fill: The lower level's rate of rise, over the square root of the upper level.
        lower_drain: The lower level's rate of fall, over the square root of that level.
        lower_linear: The factor of a linear term that flattens the lower tank's law at high levels.
        spill: The lower level's rise for each unit that the upper tank overflows.
        upper_full: The level at which the upper tank is full.
        lower_full: The level at which the lower tank is full.
    """
    lower, upper = y
    (voltage,) = u

    def outflow(level: Array) -> Array:
        # The square root has no gradient in an empty tank.
        return jnp.sqrt(jnp.maximum(level, 1e-3))

    def overflow(inflow: Array, level: Array, full: ArrayLike) -> Array:
        # It sets in over the top twentieth, as a sharp edge would give `full` no gradient.
        return jax.nn.relu(inflow) * jnp.clip(1 + 20 * (level / full - 1), 0, 1)

    upper_net = pump * voltage - upper_drain * outflow(upper)
    spilt = overflow(upper_net, upper, upper_full)
    drained = lower_drain * outflow(lower) - lower_linear * lower
    lower_net = lower_fill * outflow(upper) + spill * spilt - drained
    return jnp.stack([lower_net - overflow(lower_net, lower, lower_full), upper_net - spilt])


def oral_dose(
    t: Float[ArrayLike, ""],
    y: Float[Array, " size"],
    u: Any,
    *,
    absorption: Float[ArrayLike, ""],
    elimination: Float[ArrayLike, ""],
) -> Float[Array, " 2"]:
    """A drug passes from the gut into the plasma, and is cleared. The state is those amounts."""
    gut, plasma = y
    return jnp.stack([-gut * absorption, absorption * gut - elimination * plasma])


def dose_in_gut(row: Mapping[str, Array]) -> list[Any]:
    """The start of `oral_dose`, from the column Dose."""
    return [row["Dose"], 0.0]


def empty_body(row: Mapping[str, Array]) -> list[float]:
    """The start of `oral_dose`, where doses are added at their rows."""
    return [0.0, 0.0]


def plasma_concentration(
    t: Float[ArrayLike, ""], y: Float[Array, " size"], u: Any, *, volume: Float[ArrayLike, ""]
) -> Float[Array, ""]:
    """The output of `oral_dose`."""
    return y[1] / volume
