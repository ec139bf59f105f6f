"""Ways to compile one step that give the same result, up to rounding, at different speeds."""

import enum
from collections.abc import Mapping
from typing import Any

KEY = "form"


class Form(enum.Flag):
    """With no flag set, the step is compiled as `jax.jit` would compile it."""

    PRODUCTS = enum.auto()
    ONE_KERNEL = enum.auto()
    OWN_REDUCTIONS = enum.auto()
    COMMAND_BUFFERS = enum.auto()

    def to_json(self) -> dict[str, list[str]]:
        """To be merged into a strategy's JSON."""
        return {KEY: [str(flag.name).lower() for flag in self]} if self else {}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Form":
        return cls(sum(cls[name.upper()].value for name in set(stored.get(KEY, ()))))

    def __str__(self) -> str:
        return ", ".join(_WORDS[flag] for flag in self)


PLAIN = Form(0)
_WORDS = {
    Form.PRODUCTS: "convolutions as matrix products",
    Form.ONE_KERNEL: "small loops as one kernel",
    Form.OWN_REDUCTIONS: "plain loops for sums",
    Form.COMMAND_BUFFERS: "loops in command buffers",
}
