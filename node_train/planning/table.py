"""The table of plans, which `nt.jit`, `nt.plan` and `nt.fit` all keep theirs in."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, Protocol, TypeVar

from ..backend.cpu.memory import CpuMemory
from ..backend.footprint import Footprint
from ..backend.gpu.memory import GpuMemory

# A short last batch is one more shape, and a growing horizon a few.
MANY_PLANS = 5
MANY_SHAPES_ADVICE = (
    f"That makes {MANY_PLANS} shapes, and each is compiled anew. Pad the arrays to one shape, or "
    "to a few."
)


class _HasFootprints(Protocol):
    @property
    def footprints(self) -> Sequence[Footprint]: ...


Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry", bound=_HasFootprints)


class PlanTable(dict[Key, Entry], Generic[Key, Entry]):
    """Holds plans that take turns in one budget, and the memory through which they are run."""

    def __init__(self, memory: CpuMemory | GpuMemory) -> None:
        super().__init__()
        self.memory = memory

    def adopt(self, key: Key, entry: Entry) -> None:
        """Add or replace a plan. What a small one leaves in memory must suit the largest."""
        self[key] = entry
        self.memory.expect(*(footprint for each in self.values() for footprint in each.footprints))

    def keep_only(self, is_kept: Callable[[Entry], bool]) -> None:
        for key in [key for key, entry in self.items() if not is_kept(entry)]:
            del self[key]
