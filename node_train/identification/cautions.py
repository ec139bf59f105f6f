"""Reasons not to trust a free run, each with the next thing to try."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float

from .conditions import Conditions, blank_counts
from .readers import SeriesData

# Of the training range. A little beyond it is only noise.
_MARGIN = 0.1
# A few blank inputs, or this share of a series more than in training, are filled in quietly.
_FEW_BLANKS, _MORE_BLANKS = 3, 0.1
# The nearest units of time, days and weeks, are further apart.
_OTHER_UNIT = 5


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
    return _outside("The prediction of", records.observed_names, records, values, ranges)


def about_conditions(records: SeriesData, trained: Conditions) -> Iterator[str]:
    names, found = records.input_names, Conditions.of(records)
    yield from _outside("The input", names, records, records.inputs, trained.input_ranges)
    for name, counts, share in zip(
        names, blank_counts(records).T, trained.blank_shares, strict=True
    ):
        allowed = np.maximum((share + _MORE_BLANKS) * records.lengths, _FEW_BLANKS)
        if len(series := np.flatnonzero(counts > allowed)):
            yield (
                f"The input {name} is blank in {counts[series[0]]:.0f} of "
                f"{records.lengths[series[0]]} rows{_where(records, series)}, far more than in "
                "training. The prediction fills it in from its nearest values. If it changed "
                "there, give it in each row."
            )
    is_coarser = found.spacing > _OTHER_UNIT * trained.spacing
    # Closer rows over as long a time are only a finer grid.
    is_as_long = 0.5 < found.duration / trained.duration < 2
    is_finer = 0 < _OTHER_UNIT * found.spacing < trained.spacing and not is_as_long
    if (is_coarser or is_finer) and not records.dated:
        yield (
            f"The rows are {found.spacing:.4g} apart in time, and those of training were "
            f"{trained.spacing:.4g} apart. If the times are in another unit, convert them to that "
            "of training."
        )


def _outside(
    kind: str,
    names: Sequence[str],
    records: SeriesData,
    values: Float[np.ndarray, "rows columns"],
    ranges: Sequence[tuple[float, float]],
) -> Iterator[str]:
    for name, column, (low, high) in zip(names, values.T, ranges, strict=False):
        excess = np.nan_to_num(np.maximum(low - column, column - high))
        if (outside := excess > _MARGIN * (high - low) + 1e-6 * abs(high)).any():
            yield (
                f"{kind} {name} reaches {column[excess.argmax()]:.4g}"
                f"{_where(records, np.unique(records.series[outside]))}, outside the training "
                f"data's {low:.4g} to {high:.4g}. The model extrapolates there, so check it "
                "against measurements, or train on data that cover that range."
            )


def _where(records: SeriesData, series: np.ndarray) -> str:
    name = records.ids[series[0]]
    others = f" and {len(series) - 1} more" if len(series) > 1 else ""
    return f" in series {name!r}{others}" if name else ""
