"""The data and the settings of a series, as both methods take them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from .readers import SeriesData
from .scaling import Scaling


@dataclasses.dataclass(frozen=True, eq=False)
class SeriesProblem:
    """A setting that is None is chosen from the training and validation parts."""

    parts: dict[str, SeriesData]
    # The training and validation parts as one, if the model may be fitted on both in the end.
    both: SeriesData | None
    data: Mapping[str, Any]
    scaling: Scaling
    builder: Callable[..., Any]
    # The field, if its form is given. Otherwise `builder` makes a linear one with a network.
    field: Any
    size: int
    hidden: int | None
    window: int | None
    warmup: int | None
    interpolation: str | None
    step: float | None
    seed: int
