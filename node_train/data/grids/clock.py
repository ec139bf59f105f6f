"""Checks that the frames of a file are evenly spaced, and finds their times of day."""

import math
from typing import Any, NamedTuple

import numpy as np

_DAY_S = 86_400
# Gaps may differ by this share, since times are often saved with few digits.
_TOLERANCE = 0.01


class Clock(NamedTuple):
    """What a file says of its frames' times. None stands for nothing."""

    # Between frames, in seconds for dates and durations, and otherwise in the file's own unit.
    step: float | None = None
    # The same as a share of a day.
    step_days: float | None = None
    # The share of its day that has passed at the first frame.
    first_phase: float = 0.0


def is_same_step(first: float, second: float) -> bool:
    """Return whether two times between frames are equal, up to the digits that files keep."""
    return math.isclose(first, second, rel_tol=_TOLERANCE)


def is_dated(times: np.ndarray) -> bool:
    """Return whether these are NumPy's dates, or those of a climate model's own calendar."""
    return times.dtype.kind == "M" or (times.size > 0 and hasattr(times.flat[0], "calendar"))


def clock_of(times: np.ndarray, where: str) -> Clock:
    """Return the clock of these times, or raise `ValueError` if they do not rise evenly."""
    if not (is_dated(times) or times.dtype.kind in "mfiu"):
        raise ValueError(f"{where}: times must be numbers or dates, but are {times.dtype}.")
    if len(times) < 2:
        return Clock()
    if times.dtype.kind in "fiu":
        gaps = np.diff(times.astype(np.float64))
    else:
        gaps = np.diff(times).astype("m8[ns]") / np.timedelta64(1, "s")
    step = float(np.median(gaps[np.isfinite(gaps)])) if np.isfinite(gaps).any() else 0.0
    rounding = np.spacing(np.abs(times)[1:]) if times.dtype.kind == "f" else 0
    slack = np.minimum(_TOLERANCE * step + rounding, step / 4)
    if (is_off := ~(np.abs(gaps - step) <= slack) | (gaps <= 0)).any():
        at = int(is_off.argmax())
        raise ValueError(
            f"{where}: the times are uneven or do not rise. Frame {at} is at {times[at]}, and the "
            f"next at {times[at + 1]}. Sort the file by time, and resample it to an even step or "
            "cut it at the gap."
        )
    step = float(gaps.mean())
    return Clock(step, step / _DAY_S, _phase(times[0])) if is_dated(times) else Clock(step)


def _phase(date: Any) -> float:
    if isinstance(date, np.datetime64):
        return float((date - date.astype("M8[D]")) / np.timedelta64(1, "D"))
    return (3600 * date.hour + 60 * date.minute + date.second) / _DAY_S
