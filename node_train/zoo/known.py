"""Known equations with trainable constants, alone or plus a learned term."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from node_train.zoo.mlp import Mlp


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

    @property
    def constants(self) -> dict[str, Float[Array, ""]]:
        factors = jnp.exp(self.changes)
        return {
            name: self.guesses[name] * factors[i] for i, name in enumerate(sorted(self.guesses))
        }

    def __call__(
        self, t: Float[ArrayLike, ""], y: Float[Array, " size"], args: Any = None
    ) -> Float[Array, " size"]:
        rate = jnp.asarray(self.equations(t, y, args, **self.constants))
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
) -> KnownField:
    """dy/dt = `equations(t, y, u, **constants)`, plus a network if `width` is above zero.

    `constants` are first guesses. Each is trained, and keeps its sign.
    """
    for name, guess in constants.items():
        if not isinstance(guess, int | float) or guess == 0 or not math.isfinite(guess):
            raise ValueError(
                f"The constant {name} starts at {guess!r}. Give a number other than zero, of the "
                "right sign and about the right size."
            )
    guesses = {name: float(guess) for name, guess in constants.items()}
    _check_equations(equations, guesses, size, inputs)
    term = Mlp(size + inputs, size, width, depth, key=key) if width else None
    given = size + inputs
    changes = jnp.zeros(len(guesses))
    return KnownField(equations, guesses, changes, term, (0.0,) * given, (1.0,) * given, 1.0)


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
    remedy = "The state is the observed columns, then the hidden states."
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
    """Predator and prey. The state is (prey, predator)."""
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
    """A pump fills a tank that drains into another, by Torricelli's law, and both can overflow.

    The state is (lower level, upper level). `spill` is the lower level's rise for each unit that
    the upper tank overflows, and `lower_linear` flattens the lower tank's law at high levels.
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
