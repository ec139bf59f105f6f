"""Ends a run with the error against lead time, as a table and beside a picture of one rollout."""

import csv
from pathlib import Path

import numpy as np

from ..pictures import draw_rollout
from .model import Surrogate
from .scores import Rollouts

_PRINTED_LEADS, _DRAWN_LEADS = 8, 3


def present(rollouts: Rollouts, model: Surrogate, folder: Path) -> None:
    own, held = rollouts.errors["model"], rollouts.errors["persistence"]
    header = ["lead", "nrmse", "persistence_nrmse"]
    columns = [np.arange(1, rollouts.lead + 1), own.nrmse, held.nrmse]
    for name, *errors in zip(model.channels, own.rmse.T, held.rmse.T, strict=True):
        header += [f"rmse {name}", f"persistence_rmse {name}"]
        columns += errors
    rows = [[f"{value:.4g}" for value in row] for row in zip(*columns, strict=True)]
    with open(folder / "errors.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])

    print(f"The error of {len(rollouts.starts)} test rollouts, by lead time in frames:")
    for row in [header, *(rows[lead - 1] for lead in _spread(rollouts.lead, _PRINTED_LEADS))]:
        print(
            "  ".join(cell.rjust(max(len(x), 9)) for cell, x in zip(row[:5], header, strict=False))
        )
    curves = {"model": own.nrmse, "persistence": held.nrmse}
    draw_rollout(
        *_first_rollout(rollouts, model), model.channels[0], curves, folder / "rollout.png"
    )


def _spread(last: int, count: int) -> list[int]:
    """Return up to `count` lead times from 1 to `last`, closer together at first."""
    if last <= count:
        return list(range(1, last + 1))
    return np.unique(np.geomspace(1, last, count).round().astype(int)).tolist()


def _first_rollout(rollouts: Rollouts, model: Surrogate) -> tuple[np.ndarray, np.ndarray, list]:
    """Return the true and the predicted first channel at some lead times, and those times.

    Of a volume they hold the middle plane.
    """
    source, (run, start) = rollouts.part.source, rollouts.starts[0].tolist()
    leads = _spread(rollouts.lead, rollouts.lead if model.dims == 1 else _DRAWN_LEADS)
    shown = (0, source.space[0] // 2) if model.dims == 3 else (0,)
    frame, truths, predictions = source.frames(run, start, start + 1)[0], [], []
    # A frame at a time, which takes less memory than scoring did.
    for number in range(start, start + rollouts.lead):
        hour = model.step_days and 24 * ((source.clock.first_phase + number * model.step_days) % 1)
        frame = np.asarray(model.rollout(frame, 1, hour=hour))[0]
        if number + 1 - start in leads:
            truths.append(source.frames(run, number + 1, number + 2)[0][shown])
            predictions.append(frame[shown])
    return np.stack(truths), np.stack(predictions), leads
