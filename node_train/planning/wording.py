"""A plan in words, from its JSON, so that the terminal and the report say the same."""

from collections.abc import Mapping
from typing import Any

from ..strategies.candidate import MEASURES
from ..strategies.form import KEY, Form
from .budget import format_bytes

STORED, TAPE = "checkpoints", "tape of step times"
# Recomputed steps for each solver step, above which a gradient takes about twice as long.
RUINOUS = 4.0


def largest_first(parts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(((k, v) for k, v in parts.items() if v), key=lambda part: -part[1])


def title(plan: Mapping[str, Any]) -> str:
    """The strategy and its sizes."""
    unshown = ("strategy", "expected_steps", KEY, *MEASURES)
    sizes = [f"{key} {value}" for key, value in plan["adjoint"].items() if key not in unshown]
    return f"{plan['strategy']} ({', '.join(sizes)})" if sizes else plan["strategy"]


def describe(plan: Mapping[str, Any]) -> str:
    rows = [*largest_first(plan["parts"]), ("predicted peak", plan["predicted_bytes"])]
    rows += [("margin", plan["margin_bytes"]), ("budget", plan["budget_bytes"])]
    lines = [f"Plan for {plan['device']}: {title(plan)}"]
    lines += [f"  {label:<32}{format_bytes(size):>11}" for label, size in rows]
    if plan.get("host_bytes"):
        lines.append(f"The host holds another {format_bytes(plan['host_bytes'])}, for snapshots.")
    adjoint = plan["adjoint"]
    if measures := [text.format(adjoint[key]) for key, text in MEASURES.items() if key in adjoint]:
        lines.append(f"To fit, {', and '.join(measures)}.")
    if form := Form.from_json(plan["adjoint"]):
        lines.append(f"It is compiled with {form}.")
    taken = plan["solver_steps"] or "not measured"
    lines.append(f"Solver steps: {taken} (max_steps={plan['max_steps']}).")
    if (again := plan["recomputation"]) is not None:
        lines.append(f"Each is recomputed {again:.2g} times on average (derived).")
        if again > RUINOUS:
            lines.append(
                "Warning: with so few checkpoints, recomputation takes most of the time. "
                "Raise the budget, or use a smaller batch."
            )
    return "\n".join([*lines, *plan["notes"]])
