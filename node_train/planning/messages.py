"""Describes plans and refusals in words.

A plan is read from its JSON, so that a stored run's report says the same.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params

from ..backend.footprint import WORKING, Footprint
from ..strategies import Solve
from ..strategies.candidate import MEMORY_SAVERS, OWN_KEYS, options_in
from ..strategies.fixed import NO_STRATEGY
from ..units import format_bytes
from .budget import BudgetError
from .loops import Loop
from .peak import Peak
from .sizing import MAX_RECOMPUTATION

STORED, TAPE = "checkpoints", "tape of step times"
LISTED_BUFFERS = 4
# A step of Tsit5 on a light field works on about 40 states.
_STATES_IN_A_STEP = 64
# Each saved state is held about three times: itself, its cotangent, and the loss's copy.
_SAVED_SHARE = 1 / 6
# A solver step holds several arrays of the size of its largest.
_OUTSIDE_FACTOR = 4
# These make and fill the tape, the checkpoints and the saved states.
_STORING = (
    *("broadcast_in_dim", "dynamic_update_slice", "empty", "empty2", "mark_solve", "maybe_set"),
    *("scatter", "select_if_vmap", "select_n", "stop_gradient", "transpose"),
)


def largest_first(parts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(((k, v) for k, v in parts.items() if v), key=lambda part: -part[1])


def title(plan: Mapping[str, Any]) -> str:
    """Return the name of a plan's strategy, with its sizes in brackets."""
    if plan["strategy"] == NO_STRATEGY.name and plan.get("loops"):
        return "recomputed scans" if "scans" in plan["adjoint"] else "scans as written"
    unshown = ("strategy", "expected_steps", "phases", *OWN_KEYS)
    sizes = [f"{key} {value}" for key, value in plan["adjoint"].items() if key not in unshown]
    is_shown = sizes and not _stores_nothing(plan)
    return f"{plan['strategy']} ({', '.join(sizes)})" if is_shown else plan["strategy"]


def _stores_nothing(plan: Mapping[str, Any]) -> bool:
    """Return whether the strategy has checkpoints, but no solve is differentiated."""
    return "checkpoints" in plan["adjoint"] and plan["checkpoints"] == 0


def buffers_in_words(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = ["Largest at the peak:"] if groups else []
    for group in groups:
        size, copies = format_bytes(group["count"] * group["bytes"]), group["count"]
        what = f"{f'{copies} x ' if copies > 1 else ''}{group['dtype']}{list(group['shape'])}"
        where = group["name"] or group["source"].removeprefix(os.getcwd() + os.sep)
        lines.append(f"  {size:>10}  {what}  {where}")
    return lines


def _loop_in_words(loop: Loop) -> str:
    if loop.has_effects:
        what = "is left as written, because recomputing it would repeat its effects or read a Ref"
    elif not loop.blocks:
        what = "is left as written"
    else:
        sizes = ["one step" if size == 1 else f"{size} steps" for size in loop.blocks]
        what = f"is recomputed {', and within those '.join(sizes)} at a time"
    where = loop.source.removeprefix(os.getcwd() + os.sep)
    return f"The scan of {loop.length} steps at {where} {what}."


def describe(plan: Mapping[str, Any]) -> str:
    rows = [*largest_first(plan["parts"]), ("predicted peak", plan["predicted_bytes"])]
    rows += [("margin", plan["margin_bytes"]), ("budget", plan["budget_bytes"])]
    lines = [f"Plan for {plan['device']}: {title(plan)}"]
    lines += [f"  {label:<32}{format_bytes(size):>11}" for label, size in rows]
    if plan["host_bytes"]:
        lines.append(f"The host holds another {format_bytes(plan['host_bytes'])}, for snapshots.")
    lines += buffers_in_words(plan["largest_buffers"])
    adjoint = plan["adjoint"]
    if measures := [
        text.format(adjoint[key]) for key, text in MEMORY_SAVERS.items() if key in adjoint
    ]:
        lines.append(f"To fit, {', and '.join(measures)}.")
    if shares := [f"1/{share}" for share, _ in adjoint.get("phases", ())[1:]]:
        lines.append(f"As samples finish, the batch narrows to {', then '.join(shares)} of them.")
    lines += [_loop_in_words(Loop(**loop)) for loop in plan.get("loops", ())]
    if adjoint.get("higher_order"):
        lines.append("It takes higher derivatives of a solve, each of which solves again.")
    if options := options_in(adjoint):
        lines.append(f"It is compiled with {options}.")
    taken = plan["solver_steps"] or "not measured"
    if plan["strategy"] == NO_STRATEGY.name:
        lines += [] if plan.get("loops") else ["It has no solve to plan."]
    elif _stores_nothing(plan):
        lines.append("No solve is differentiated, so nothing is stored.")
    else:
        lines.append(f"Solver steps: {taken} (max_steps={plan['max_steps']}).")
    if (again := plan["recomputation"]) is not None:
        lines.append(f"Each is recomputed {again:.2g} times on average (derived).")
        if again > MAX_RECOMPUTATION:
            lines.append(
                "Warning: with so few checkpoints, recomputation takes most of the time. "
                "Raise the budget, or use a smaller batch."
            )
    return "\n".join([*lines, *plan["notes"]])


def _remedy(
    parts: dict[str, int],
    excess_bytes: int,
    solves: Sequence[Solve],
    outside: str | None,
    samples_at_once: int | None,
) -> str:
    total, largest = sum(parts.values()), max(parts, key=parts.__getitem__)
    jacobian = max((solve.dense_jacobian_bytes for solve in solves), default=0)
    if jacobian > 0.02 * total:
        return (
            f"The implicit solver builds dense Jacobians of {format_bytes(jacobian)} for each "
            "sample. Use nt.solvers.KrylovKvaerno, whose memory is linear in the state."
        )
    if largest == TAPE or parts.get(TAPE, 0) > max(excess_bytes, 0.1 * total):
        max_steps = max(solve.max_steps or 0 for solve in solves)
        return (
            f"The tape of step times takes {format_bytes(parts[TAPE])}, because it has room for "
            f"up to max_steps={max_steps} steps. Lower max_steps."
        )
    if largest == "optimiser_state":
        return (
            "Most of it is the optimiser's state. Freeze parts of the model, or use an optimiser "
            "that keeps less, such as optax.adafactor or optax.sgd."
        )
    if largest not in (WORKING, STORED, "outputs"):
        return f"Raise the budget, or shrink the largest part: {largest}."
    if any(solve.sized_by_max_steps for solve in solves):
        return "Raise the budget, or lower max_steps, which sizes saved steps and dense output."
    if largest == "outputs":
        return (
            "Most of it is what the step returns. Return less, or let the results overwrite the "
            "arguments with donate=."
        )
    return _for_working_memory(parts[largest], solves, outside, samples_at_once)


def _for_working_memory(
    working_bytes: int, solves: Sequence[Solve], outside: str | None, samples_at_once: int | None
) -> str:
    if not solves:
        return "Raise the budget, or shrink the largest arrays."
    solve = max(solves, key=lambda solve: solve.samples * solve.state_bytes)
    states = working_bytes / max(solve.samples * solve.state_bytes, 1)
    if solve.saved_states > max(2, _SAVED_SHARE * states):
        return f"Much of it is the {solve.saved_states} saved states. Save fewer times."
    if outside:
        return (
            f"Most of it lies outside the solve, in arrays such as {outside}, so solving in "
            "microbatches cannot help. Use a smaller batch, or compute the loss in blocks under "
            "jax.checkpoint. If the loss is a plain mean over samples, nt.fit can accumulate its "
            "gradients: set splits."
        )
    if (samples_at_once or 0) > 1:
        return f"It solves only {samples_at_once} samples at once already. Raise the budget."
    if solve.samples > 1:
        return (
            f"It solves {solve.samples} samples at once. Use a smaller batch, or "
            'strategy="auto", which solves a batch in microbatches.'
        )
    unsplit = (
        "The solve has one state, which cannot be cut into microbatches. If that holds "
        "independent samples, solve them with batched=True or under vmap."
    )
    if states > _STATES_IN_A_STEP:
        return (
            f"{unsplit} The field's activations take as much as {states:.0f} states. Use a "
            "narrower field, or share the state between devices (state_axis)."
        )
    return (
        f"{unsplit} One solver step works on {states:.0f} copies of the state. Share the state "
        "between devices (state_axis), or use a solver with fewer stages, such as Bosh3."
    )


def _computed(jaxpr: Jaxpr, is_in_loop: bool = False) -> Iterator[tuple[bool, Any]]:
    """Yield each array that an operation computes, and whether that is in a solver's loop."""
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        for each in inner:
            yield from _computed(each, is_in_loop or equation.primitive.name == "while")
        if not inner and equation.primitive.name not in _STORING:
            yield from ((is_in_loop, v.aval) for v in equation.outvars if hasattr(v.aval, "shape"))


def largest_outside_solves(jaxpr: Jaxpr, solved_share: float) -> str | None:
    """Return the type of the largest array outside the solves, if it dwarfs those inside.

    `solved_share` is the share of the batch that the solves take at once.
    """
    arrays = list(_computed(jaxpr))
    inside = max((x.size for is_in_loop, x in arrays if is_in_loop), default=0)
    outside = max(
        (x for is_in_loop, x in arrays if not is_in_loop), key=lambda x: x.size, default=None
    )
    if outside is None:
        return None
    is_larger = outside.size > _OUTSIDE_FACTOR * solved_share * inside
    return f"{outside.dtype}{list(outside.shape)}" if is_larger else None


def ran_out_while_planning(guess_bytes: int) -> BudgetError:
    return BudgetError(
        "The device ran out of memory while even the smallest plan was compiled or timed, so its "
        "need is not known and minimum_bytes is a guess. Stop other programs that use the device, "
        "or raise the budget.",
        minimum_bytes=guess_bytes,
    )


def refusal(
    footprint: Footprint,
    budget_bytes: int,
    free_bytes: int,
    solves: Sequence[Solve] = (),
    parts: dict[str, int] | None = None,
    outside: str | None = None,
    peak: Peak | None = None,
    samples_at_once: int | None = None,
    loops: Sequence[Loop] = (),
) -> BudgetError:
    need, parts = footprint.safe_budget_bytes, parts or footprint.parts
    have = f"the budget is {format_bytes(budget_bytes)}"
    if free_bytes < budget_bytes:
        have = f"only {format_bytes(free_bytes)} of the budget is free on the device"
    remedy = _remedy(parts, need - min(budget_bytes, free_bytes), solves, outside, samples_at_once)
    if need > footprint.needed_bytes:
        parts = parts | {"the libraries' scratch space": footprint.uncounted_bytes}
    largest = ", ".join(f"{name} {format_bytes(size)}" for name, size in largest_first(parts)[:3])
    arrays = buffers_in_words(peak.largest_groups(LISTED_BUFFERS) if peak else [])
    remedy = "\n".join([remedy, *map(_loop_in_words, loops), *arrays])
    return BudgetError(
        f"This needs at least {format_bytes(need)} ({need} bytes, margin included), but {have}. "
        f"Largest parts: {largest}. {remedy}",
        minimum_bytes=need,
    )
