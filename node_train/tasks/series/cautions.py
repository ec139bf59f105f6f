"""Reasons not to trust a free run, each with the next thing to try."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float

from ...data import SeriesData

# Of the training range. A little beyond it is only noise.
_MARGIN = 0.1


def about_opening(
    records: SeriesData, warmup: int, is_determined: Bool[np.ndarray, " series"]
) -> Iterator[str]:
    is_blank = (records.offsets < warmup) & np.isnan(records.observed).all(axis=1)
    if is_blank.any():
        first = records.series[is_blank.argmax()]
        count = np.count_nonzero(is_blank & (records.series == first))
        yield (
            f"{count} of the {warmup} opening rows that set the initial state are blank"
            f"{_where(records, np.unique(records.series[is_blank]))}, so the start is less certain "
            "than in training. Fill them in, or train with a smaller task.warmup."
        )
    if not is_determined.all():
        where = _where(records, np.flatnonzero(~is_determined))
        yield (
            f"The opening rows do not determine the state{where}, "
            "so a part of it is a guess. Give more observed rows at the start and train with a "
            "larger task.warmup, or use fewer hidden states."
        )


def about_range(
    records: SeriesData,
    values: Float[np.ndarray, "rows observed"],
    ranges: Sequence[tuple[float, float]],
) -> Iterator[str]:
    for name, column, (low, high) in zip(records.observed_names, values.T, ranges, strict=False):
        excess = np.nan_to_num(np.maximum(low - column, column - high))
        if (outside := excess > _MARGIN * (high - low) + 1e-6 * abs(high)).any():
            yield (
                f"The prediction of {name} reaches {column[excess.argmax()]:.4g}"
                f"{_where(records, np.unique(records.series[outside]))}, outside the training "
                f"data's {low:.4g} to {high:.4g}. It extrapolates there, so check it against "
                "measurements, or train on data that cover that range."
            )


def _where(records: SeriesData, series: np.ndarray) -> str:
    name = records.ids[series[0]]
    others = f" and {len(series) - 1} more" if len(series) > 1 else ""
    return f" in series {name!r}{others}" if name else ""
