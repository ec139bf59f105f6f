"""A run's measured memory in words, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

from ..planning.budget import format_bytes

# Below this, the difference is the wandering of resident memory.
_WORTH_TELLING_BYTES = 2 * 2**20


def peak_in_words(summary: Mapping[str, Any]) -> dict[str, str]:
    if not (peak := summary.get("peak_bytes")):
        return {}
    predicted, budget = (format_bytes(summary[f"{key}_bytes"]) for key in ("predicted", "budget"))
    needed = summary.get("warmup_peak_bytes") or peak
    if peak - needed < _WORTH_TELLING_BYTES:
        planning = summary.get("planning_peak_bytes")
        apart = {"peak while planning and autotuning": format_bytes(planning)} if planning else {}
        return {"peak": f"{format_bytes(peak)} of {budget} ({predicted} predicted)"} | apart
    return {
        "peak of a step": f"{format_bytes(needed)} ({predicted} predicted)",
        "peak with what the allocator keeps": f"{format_bytes(peak)} of {budget}",
    }
