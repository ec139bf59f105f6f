"""Names, in plain words, what makes a run slow or suspect."""

from collections.abc import Callable
from typing import NamedTuple

from ..runs.records import LEAST_SQUARES
from ..training.options import DISPATCH_BOUND_S, UPDATES_PER_CALL
from ..units import format_bytes
from .run import Run

_LONG_WAIT_S = 10


class Finding(NamedTuple):
    cause: str
    advice: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.advice}"


def _data(run: Run) -> str | None:
    data_s, step_s = run.steady.data_s, run.steady.step_s
    # A single long wait is the machine's doing, and a wait of microseconds is a thread's.
    waits_s = data_s.sum() - data_s.max()
    if waits_s > 0.25 * step_s.sum() and waits_s > 1e-3 * len(data_s):
        return (
            f"{data_s.sum() / (data_s + step_s).sum():.0%} of the time goes to waiting for the "
            "next batch. Prepare the data ahead, or load it with more workers."
        )


def _dispatch(run: Run) -> str | None:
    step_s = run.steady.step_s.median()
    if step_s < DISPATCH_BOUND_S and run.steady.updates_in_call.max() == 1:
        return (
            f"A step takes only {step_s * 1e3:.2g} ms, so the time to start and log it counts. "
            f"Set updates_per_call={UPDATES_PER_CALL}, or use a larger batch."
        )


def _recomputation(run: Run) -> str | None:
    if (again := run.steady.recomputation_derived.median()) > 2:
        return (
            f"Each solver step is taken {again:.1f} more times to save memory. Raise the budget or "
            "the checkpoint count, or use a smaller batch."
        )


def _rising(run: Run) -> str | None:
    counts = run.steps.solver_steps_mean
    tenth = max(1, len(counts) // 10)
    early, late = counts.iloc[:tenth].median(), counts.iloc[-tenth:].median()
    if late > 2 * early and late > early + 15:
        return (
            f"Solves went from {early:.0f} to {late:.0f} steps, so the dynamics are getting stiff. "
            "Try weight decay, a lower learning rate, or a stiff solver."
        )


def _rejected(run: Run) -> str | None:
    rejected = run.steady.rejected_steps_mean
    # A loss need not return any solution.
    share = rejected.sum() / max(run.steady.solver_steps_mean.sum(), 1)
    if share > 0.3 and rejected.mean() > 5:
        return (
            f"{share:.0%} of solver steps are thrown away. If the field jumps, tell the controller "
            "where (jump_ts); if it is stiff, try PIDController(pcoeff=0.3, icoeff=0.3)."
        )


def _tf32(run: Run) -> str | None:
    precision = run.plan.matmul_precision
    is_rounded = precision in ("default", "high", "bfloat16", "tensorfloat32")
    steps = run.steady.solver_steps_mean.median()
    # TF32 keeps about three digits, which the controller notices below this tolerance.
    is_tight = run.plan.adaptive and (run.plan.tolerance or 1) < 1e-3
    if is_rounded and is_tight and run.plan.device != "cpu" and steps > 25:
        return (
            f"Solves take {steps:.0f} steps with matmul_precision={precision}, whose rounding "
            "looks like solver error. Leave matmul_precision unset, or loosen the tolerances."
        )


def _hard_sample(run: Run) -> str | None:
    most, mean = run.steady.solver_steps_max.median(), run.steady.solver_steps_mean.median()
    if most > 2.5 * mean and most > mean + 15 and "phases" not in run.plan.adjoint:
        return (
            f"The slowest sample takes {most:.0f} solver steps and the average {mean:.0f}, and the "
            "whole batch waits for it. Look for outliers, or batch similar samples together."
        )


def _loose(run: Run) -> str | None:
    # Any field that has barely begun to learn is easy, so go by the latest solves.
    steps = run.steady.solver_steps_mean.iloc[-10:].median()
    if run.plan.adaptive and steps <= 4 and (run.plan.tolerance or 1) > 1e-3:
        return (
            f"A solve takes only {steps:.0f} steps, so the model may be fitting the solver's error "
            "and not an ODE. Tighten rtol and atol, and see whether the loss changes."
        )


def _compilation(run: Run) -> str | None:
    compile_s, steps_s = run.summary.compile_s or 0, run.steps.step_s.sum()
    if compile_s > max(steps_s, _LONG_WAIT_S):
        plans = f", for {run.summary.plans} plans" * (run.summary.plans > 1)
        again = "The commands keep what they compile, so the same run starts sooner next time."
        if run.plan.has_host_callbacks:
            again = (
                "The update calls back to the host, so JAX cannot keep it for the next run. Solve "
                "with nt.Integrator on times that are not in the batch, and print nothing."
            )
        return (
            f"It took {compile_s:.0f} s{plans}, and all the updates {steps_s:.2g} s. {again} To "
            "compile less, name a strategy, raise a tight budget, and keep batches to one shape."
        )


def _failures(run: Run) -> str | None:
    if skipped := int(run.steps.skipped.sum()):
        return f"{skipped} of {len(run.steps)} updates failed. events.jsonl names the samples."


def _over_budget(run: Run) -> str | None:
    # A resumed run may have had a larger budget before.
    peak, budget = run.steps.peak_bytes.iloc[-1], run.plan.budget_bytes
    if peak > budget:
        return (
            f"The peak of {format_bytes(peak)} is above the budget of {format_bytes(budget)}. Look "
            "for memory that the plan cannot see, such as a data loader's."
        )


_OF_STEADY_STEPS: dict[str, Callable[[Run], str | None]] = {
    "Waiting for data": _data,
    "Dispatch overhead": _dispatch,
    "Recomputation": _recomputation,
    "Rising step counts": _rising,
    "Many rejected steps": _rejected,
    "TF32 products": _tf32,
    "One hard sample": _hard_sample,
    "Loose tolerances": _loose,
}


def diagnose(run: Run) -> list[Finding]:
    # Their remedies are those of gradient descent, which a least-squares run does not use.
    is_descent = run.plan.strategy != LEAST_SQUARES
    checks = _OF_STEADY_STEPS if len(run.steady) and is_descent else {}
    if len(run.steps):
        checks = checks | {"Skipped updates": _failures, "Over budget": _over_budget}
    if len(run.steps) and is_descent:
        checks = checks | {"Compilation": _compilation}
    of_fit = [Finding("Doubtful fit", warning) for warning in run.scores.get("warnings", [])]
    of_cost = [Finding(cause, advice) for cause, check in checks.items() if (advice := check(run))]
    return of_fit + of_cost
