"""Defines the settings of `nt.fit` that most runs leave alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ..checks import require_count
from ..runs.recorder import Recorder
from ..strategies.allowed import AllowedStrategies, StrategyArgument

# Feeding and starting a call can take a millisecond, so shorter steps gain from sharing one.
DISPATCH_BOUND_S = 2e-3
UPDATES_PER_CALL = 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions:
    """Holds the rarer settings of `nt.fit`. All but `config` are also keys of `node-train train`.

    Attributes:
        strategy: "auto", a strategy's name, an adjoint to use as it is, or a strategy of your own.
        checkpoints: A count of checkpoints to use as it is, with the checkpoint strategy.
        splits: The number of microbatches for gradient accumulation, or "auto" for as few as fit.
            That is exact only if the loss is a plain mean over samples.
        updates_per_call: How many updates one compiled call makes. By default it is 25 if steps are
            short and the run is long, and otherwise one.
        devices: How many devices share each batch, or with `state_axis` each sample's state.
        cores: The most CPU cores that may share each batch. The default is one.
        state_axis: The axis of the state that the devices share, counted from the end.
        seed: The seed of the `key` that the loss gets.
        ema: The decay of a moving average of the weights, which is then validated and saved.
        resume: Whether to continue the run in `run_dir`. An empty folder starts a new run.
        snapshot_every: The number of steps between snapshots.
        keep_snapshots: How many snapshots stay on disk.
        validate_every: The number of steps between validations.
        patience: The number of validations with no new best model after which the run ends.
        max_steps_ceiling: How far the solves' `max_steps` may be raised.
        max_failures: The number of skipped updates in a row after which the run ends.
        profile_steps: The first and last step of a JAX profiler trace.
        tensorboard: Whether to log to TensorBoard as well.
        progress: Whether to report on standard error.
        config: Settings to save as config.json, and to compare on a resume.
    """

    strategy: StrategyArgument = "auto"
    checkpoints: int | None = None
    splits: int | Literal["auto"] | None = None
    updates_per_call: int | None = None
    devices: int | None = None
    cores: int | None = None
    state_axis: int | None = None
    seed: int = 0
    ema: float | None = None
    resume: bool = False
    snapshot_every: int = 500
    keep_snapshots: int = 3
    validate_every: int = 100
    patience: int | None = None
    max_steps_ceiling: int | None = None
    max_failures: int = 20
    profile_steps: Sequence[int] | None = None
    tensorboard: bool = False
    progress: bool = True
    config: Mapping[str, Any] | None = None

    @property
    def fixed_splits(self) -> int | None:
        return None if self.splits == "auto" else self.splits

    @property
    def times_strategies(self) -> bool:
        """Whether the planner is free to choose by timing, since the user has fixed nothing."""
        return self.strategy == "auto" and self.checkpoints is None and not self.fixed_splits

    def __post_init__(self) -> None:
        AllowedStrategies.of(self.strategy, self.checkpoints)
        require_count("seed", self.seed, least=0)
        for name in ("snapshot_every", "keep_snapshots", "validate_every", "max_failures"):
            require_count(name, getattr(self, name))
        optional = "updates_per_call devices cores patience max_steps_ceiling"
        if self.fixed_splits is not None:
            require_count("splits", self.fixed_splits)
        for name in optional.split():
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        for name in ("resume", "tensorboard", "progress"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if self.ema is not None and not (isinstance(self.ema, int | float) and 0 <= self.ema < 1):
            raise ValueError(f"ema is a decay from 0 to below 1, such as 0.999, not {self.ema!r}.")
        axis = self.state_axis
        if axis is not None and not (type(axis) is int and axis < 0):
            raise ValueError(
                f"state_axis counts from the end, so it must be negative, not {axis!r}. For the "
                "rows of a state of shape (rows, columns, channels) it is -3."
            )
        span = self.profile_steps
        if span is not None and not (
            isinstance(span, tuple | list) and len(span) == 2 and 1 <= span[0] <= span[1]
        ):
            raise ValueError(f"profile_steps must be [first, last], such as [10, 12], not {span}.")


def recorder_for(
    options: FitOptions, run_dir: Path | None, steps: int, is_writer: bool = True
) -> Recorder:
    names = ("resume", "progress", "tensorboard", "keep_snapshots", "config")
    return Recorder(run_dir, steps, is_writer=is_writer, **{x: getattr(options, x) for x in names})
