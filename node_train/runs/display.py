"""Shows a run to people: the progress line, TensorBoard, and the summary in words."""

import math
import sys
import time
from pathlib import Path

from tqdm import tqdm

from ..units import format_bytes, format_seconds
from ..waiting import say
from .records import StepRecord, Summary

_PLAIN_INTERVAL_S, _BAR_INTERVAL_S = 8.0, 0.2
_ON_BOARD = (
    "loss gradient_norm learning_rate step_s data_s memory_wait_s solver_steps_mean peak_bytes"
)
# Below this, the difference is the wandering of resident memory.
_WORTH_TELLING_BYTES = 2 * 2**20


class ProgressLine:
    def __init__(self, done: int, steps: int) -> None:
        self._steps, self._shown_at, self._bar = steps, -math.inf, None
        if sys.stderr.isatty():
            self._bar = tqdm(total=steps, initial=done, unit="step", dynamic_ncols=True)

    def show(
        self, record: StepRecord, validation: dict[str, float], budget_bytes: int, is_last: bool
    ) -> None:
        interval_s = _PLAIN_INTERVAL_S if self._bar is None else _BAR_INTERVAL_S
        if time.monotonic() - self._shown_at < interval_s and not is_last:
            return
        self._shown_at = time.monotonic()
        figures = {"loss": record.loss, **(record.metrics or {})}
        figures |= {f"validation {name}": value for name, value in validation.items()}
        words = ["skipped"] if record.skipped else []
        words += [f"{name} {value:.4g}" for name, value in figures.items() if value is not None]
        peak = format_bytes(record.peak_bytes) if record.peak_bytes else "unmeasured"
        words += [format_seconds(record.step_s), f"peak {peak} of {format_bytes(budget_bytes)}"]
        if self._bar is None:
            say(f"step {record.step}/{self._steps}: {', '.join(words)}")
        else:
            self._bar.set_postfix_str(", ".join(words), refresh=False)
            self._bar.update(record.step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Board:
    """TensorBoard. Making one checks that it is installed, and writes nothing yet."""

    def __init__(self) -> None:
        try:
            import tensorboardX
        except ImportError:
            raise ValueError('tensorboard=true needs: pip install ".[tensorboard]"') from None
        self._writer_type = tensorboardX.SummaryWriter

    def open(self, folder: Path, done: int) -> "Board":
        self._writer = self._writer_type(str(folder), purge_step=done + 1)
        return self

    def step(self, record: StepRecord) -> None:
        self.plot(record.step, {name: getattr(record, name) for name in _ON_BOARD.split()})
        self.plot(record.step, record.metrics or {}, "metrics/")

    def plot(self, step: int, values: dict, prefix: str = "") -> None:
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(prefix + name, value, step)

    def close(self) -> None:
        self._writer.close()


def peak_in_words(summary: Summary) -> dict[str, str]:
    if not (peak := summary.peak_bytes):
        return {}
    predicted, budget = format_bytes(summary.predicted_bytes), format_bytes(summary.budget_bytes)
    needed = summary.warmup_peak_bytes or peak
    if peak - needed < _WORTH_TELLING_BYTES:
        planning = summary.planning_peak_bytes
        apart = {"peak while planning and autotuning": format_bytes(planning)} if planning else {}
        return {"peak": f"{format_bytes(peak)} of {budget} ({predicted} predicted)"} | apart
    return {
        "peak of a step": f"{format_bytes(needed)} ({predicted} predicted)",
        "peak with what the allocator keeps": f"{format_bytes(peak)} of {budget}",
    }


def print_summary(summary: Summary) -> None:
    for name, value in summary.metrics.items():
        print(f"{name}: {value:.4g}")
    if summary.median_step_s:
        ratio = summary.gradient_to_forward
        cost = f", {ratio:.1f} forward solves" if ratio else ""
        print(f"median step: {format_seconds(summary.median_step_s)}{cost}")
    for label, text in peak_in_words(summary).items():
        print(f"{label}: {text}")
