"""The pictures with which classifiers, image flows and surrogates end."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ..data.labelled import Labelled

MOST_PANELS, _COLUMNS, _MOST_CURVES = 40, 10, 8


def draw_samples(
    samples: Float[np.ndarray, "count channels *space"],
    captions: Sequence[str],
    title: str,
    path: Path,
) -> None:
    """A panel for each image, or for each signal's channels against time."""
    from matplotlib.figure import Figure  # Slow to import, and only a finished run needs it.

    rows = max(math.ceil(len(samples) / _COLUMNS), 1)
    height = 0.5 + rows * (1.2 if any(captions) else 1.0)
    figure = Figure(figsize=(_COLUMNS, height), layout="constrained")
    panels: Any = figure.subplots(rows, _COLUMNS, squeeze=False).ravel()
    for panel in panels:
        panel.set_axis_off()
    seen = samples[np.isfinite(samples)]
    low, span = (seen.min(), np.ptp(seen) or 1) if seen.size else (0, 1)
    for panel, sample, caption in zip(panels, samples, captions, strict=False):
        panel.set_title(caption, fontsize="small")
        if sample.ndim == 3:
            shown = np.moveaxis(sample, 0, -1) if len(sample) == 3 else sample[0]
            panel.imshow(np.nan_to_num((shown - low) / span), cmap="gray_r", vmin=0, vmax=1)
            continue
        for values in sample[:_MOST_CURVES]:
            times = np.flatnonzero(np.isfinite(values))
            panel.plot(times, values[times], ".-", linewidth=0.6, markersize=1.2)
    figure.suptitle(title)
    figure.savefig(path, dpi=90)
    print(f"Drew {path}")


def draw_guesses(
    data: Labelled, guesses: Int[np.ndarray, " samples"], labels: Sequence[Any], path: Path
) -> None:
    """The test samples that were taken for another class, and then some that were not."""
    truth: Any = data.y
    wrong, names = guesses != truth, [*map(str, labels), "nothing"]
    shown = np.argsort(~wrong, kind="stable")[:MOST_PANELS]
    captions = [names[truth[i]] + f" as {names[guesses[i]]}" * bool(wrong[i]) for i in shown]
    title = f"{wrong.sum()} of {len(wrong)} test samples are mistaken, and those come first"
    draw_samples(data.x[shown].astype(float), captions, title, path)


def draw_rollout(
    truth: Float[np.ndarray, "leads *space"],
    prediction: Float[np.ndarray, "leads *space"],
    leads: Sequence[int],
    name: str,
    errors: Mapping[str, Float[np.ndarray, " all_leads"]],
    path: Path,
) -> None:
    """Draw one channel's truth, prediction and error, above each forecast's error by lead time.

    A signal is one image of place against lead time, and a plane has a row for each of the `leads`.
    """
    from matplotlib.figure import Figure

    is_signal = truth.ndim == 2
    rows = [(truth, prediction)] if is_signal else list(zip(truth, prediction, strict=True))
    figure = Figure(figsize=(11, 2.6 * (len(rows) + 1)), layout="constrained")
    grid = figure.add_gridspec(len(rows) + 1, 3)
    extent: Any = (-0.5, truth.shape[1] - 0.5, leads[-1] + 0.5, 0.5) if is_signal else None
    for row, (true, predicted) in enumerate(rows):
        error = predicted - true
        most = np.abs(error[np.isfinite(error)]).max(initial=0) or 1
        usual = {"vmin": true.min(), "vmax": true.max()}
        images = {
            "Truth": (true, usual),
            "Prediction": (predicted, usual),
            "Error": (error, {"vmin": -most, "vmax": most, "cmap": "RdBu_r"}),
        }
        for column, (title, (image, style)) in enumerate(images.items()):
            panel = figure.add_subplot(grid[row, column])
            figure.colorbar(panel.imshow(image, aspect="auto", extent=extent, **style))
            panel.set_title(title if is_signal else f"{title} at lead {leads[row]}")
            if is_signal:
                panel.set(xlabel="place", ylabel="lead time")
    panel = figure.add_subplot(grid[-1, :])
    for forecast, values in errors.items():
        shown = np.where(values > 0, values, np.nan)
        panel.plot(np.arange(1, len(values) + 1), shown, ".-", label=forecast)
    if any((np.isfinite(values) & (values > 0)).any() for values in errors.values()):
        panel.set_yscale("log")
    panel.set(xlabel="lead time in frames", ylabel="nRMSE of all test rollouts")
    panel.legend()
    figure.suptitle(f"The first test rollout of {name}", parse_math=False)
    figure.savefig(path, dpi=80)
    print(f"Drew {path}")
