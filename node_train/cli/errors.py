"""Turns the errors that users can mend into one short message."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from hydra.errors import HydraException, InstantiationException
from omegaconf.errors import OmegaConfBaseException

from ..backend.footprint import is_out_of_memory
from ..training import TrainingError

# Read before `main` sets the variable for its own purposes.
_WANTS_TRACEBACKS = os.environ.get("HYDRA_FULL_ERROR") == "1"
_OF_CONFIG = (HydraException, OmegaConfBaseException)


def message(error: BaseException) -> str | None:
    """What to tell the user, or None if only a traceback will do."""
    if isinstance(error, InstantiationException) and error.__cause__:
        return message(error.__cause__) or str(error)
    if isinstance(error, _OF_CONFIG):
        return str(error).split("\nConfig search path:")[0].strip()
    if isinstance(error, MemoryError) and not str(error):
        return "The machine ran out of memory. Close other programs, or use less data."
    if isinstance(error, OSError | MemoryError | TrainingError):
        return str(error)
    if is_out_of_memory(error):
        return f"The device ran out of memory outside the planned step. Raise the budget. {error}"
    origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    is_ours = origin.is_relative_to(Path(__file__).parents[1])
    return str(error) if isinstance(error, ValueError) and is_ours else None


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if _WANTS_TRACEBACKS or (text := message(error)) is None:
            raise
        sys.exit(f"Error: {text}")
