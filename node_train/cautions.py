"""Warnings about a user's data, settings or results, and how the command line shows them."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from .waiting import say


class Caution(UserWarning):
    """The work goes on, but its result may not be what the user wants."""


def caution(message: str) -> None:
    warnings.warn(message, Caution, stacklevel=2)


@contextlib.contextmanager
def plain_cautions() -> Iterator[None]:
    """Show every caution of the block as one line, without a place in the source."""
    with warnings.catch_warnings(action="always", category=Caution):
        show_others = warnings.showwarning

        def show(message: Any, category: type[Warning], *place: Any, **keys: Any) -> None:
            if issubclass(category, Caution):
                say(f"Warning: {message}")
            else:
                show_others(message, category, *place, **keys)

        warnings.showwarning = show
        yield
