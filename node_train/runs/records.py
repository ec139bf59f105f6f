"""What plan.json, steps.jsonl, events.jsonl and summary.json hold. docs/formats.md explains them.

A field's default is what it reads as in a file that lacks it, and None is "not measured".
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

# The `strategy` of a run that has no gradient to plan.
LEAST_SQUARES = "least_squares"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Record:
    # These are written only if they have a value.
    _OPTIONAL: ClassVar[tuple[str, ...]] = ()

    def to_json(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if v is not None or k not in self._OPTIONAL}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored})


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanRecord(_Record):
    _OPTIONAL = (
        "largest_batch",
        "largest_unsplit_batch",
        "host_peak_bytes",
        "step_s",
        "batch_step",
    )

    strategy: str
    adjoint: dict[str, Any]
    device: str
    budget_bytes: int
    predicted_bytes: int
    margin_bytes: int
    parts: dict[str, int]
    compile_s: float
    largest_buffers: Sequence[dict[str, Any]] = ()
    loops: Sequence[dict[str, Any]] = ()
    memory_profile: Sequence[int] = ()
    host_bytes: int = 0
    checkpoints: int = 0
    max_steps: int | None = None
    solver_steps: int | None = None
    recomputation: float | None = None
    compilations: int | None = None
    notes: Sequence[str] = ()
    adaptive: bool = False
    tolerance: float | None = None
    estimated_without_device: bool = False
    has_host_callbacks: bool = False
    splits: int = 1
    updates_per_call: int = 1
    devices: int = 1
    cores: int = 1
    matmul_precision: str | None = None
    state_axis: int | None = None
    # Of a dry run.
    largest_batch: int | None = None
    largest_unsplit_batch: int | None = None
    host_peak_bytes: int | None = None
    # The step whose batch it planned for, which is the largest.
    batch_step: int | None = None
    # By device, if a dry run was timed.
    step_s: dict[str, float] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepRecord(_Record):
    _OPTIONAL = ("stage", "batch", "metrics", "validation", "skip_reason", "failed_samples")

    step: int
    stage: str | None = None
    # The dtypes and shapes of the batch, where they differ from those of the line before.
    batch: str | None = None
    loss: float | None
    metrics: dict[str, float | None] | None = None
    validation: dict[str, float] | None = None
    gradient_norm: float | None = None
    learning_rate: float | None = None
    skipped: bool = False
    skip_reason: str | None = None
    failed_samples: list[int] | None = None
    solver_steps_mean: float | None = None
    solver_steps_max: int | None = None
    accepted_steps_mean: float | None = None
    rejected_steps_mean: float | None = None
    field_evaluations_derived: int | None = None
    recomputation_derived: float | None = None
    checkpoints: int | None = None
    predicted_bytes: int | None = None
    step_s: float
    data_s: float | None = None
    memory_wait_s: float | None = None
    updates_in_call: int = 1
    warmup: bool = False
    forward_s: float | None = None
    peak_bytes: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event(_Record):
    _OPTIONAL = ("plan", "metrics", "predicted_bytes")

    step: int
    kind: str
    message: str | None = None
    plan: dict[str, Any] | None = None
    metrics: dict[str, float] | None = None
    predicted_bytes: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary(_Record):
    status: str
    steps: int
    skipped_steps: int = 0
    best_step: int | None = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    compile_s: float | None = None
    wall_s: float | None = None
    median_step_s: float | None = None
    step_s_p25: float | None = None
    step_s_p75: float | None = None
    median_data_s: float | None = None
    forward_s: float | None = None
    gradient_to_forward: float | None = None
    peak_bytes: int | None = None
    warmup_peak_bytes: int | None = None
    planning_peak_bytes: int | None = None
    host_peak_bytes: int | None = None
    memory_wait_s: float | None = None
    predicted_bytes: int = 0
    budget_bytes: int = 0
    plans: int = 0
    unsaved: dict[str, str] = dataclasses.field(default_factory=dict)
