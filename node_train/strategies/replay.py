"""Strategies that use `ReplayAdjoint`, which keeps records of a window of the latest steps."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, final

from ..adjoints import replay
from ..adjoints.call import Call
from ..adjoints.schedule import revolve_advances
from .base import AbstractStrategy, Search
from .solves import Narrowing, Solve, Storage

# A window that holds the whole solve still gets these, in case the solve outgrows it.
_SPARE_CHECKPOINTS = 2
# A store this small costs no time, so it may as well have room for solves to grow in training.
_FREE_BYTES = 2**19
# A store this large is mapped afresh at every call on CPU, which can cost more than recomputing.
_LARGE_STORE_BYTES = 32 * 2**20
# The next batch's samples finish at other steps than the example's did.
_PHASE_HEADROOM = 1.5
_UNLIMITED_BYTES = 2**62
# Smaller weights stay in a CPU's nearest cache, and adding to their gradient costs little.
_LEAST_DEFERRED_BYTES = 2**16
# A product that sums over so many samples and stages is as fast as any longer one. On a GPU each
# product also costs a launch.
_PRODUCT_ROWS_ON_CPU, _PRODUCT_ROWS_ON_GPU = 256, 4096


@dataclasses.dataclass(frozen=True)
class _AbstractReplay(AbstractStrategy):
    """The sizes and costs of `ReplayAdjoint`, whose docstring describes the fields."""

    name: ClassVar[Any]
    reverses_rejected_steps: ClassVar[bool] = False
    allows_higher_derivatives: ClassVar[bool] = True
    # Whether transposing a stage calls the field again.
    evaluates_to_transpose: ClassVar[bool]

    window: int = 1
    checkpoints: int = 1
    expected_steps: int = 1
    phases: Narrowing | None = None
    deferred: int | None = None

    def __str__(self) -> str:
        phases = f", in {len(self.phases)} phases" if self.phases else ""
        deferred = f", deferred {self.deferred}" if self.deferred else ""
        sizes = f"window {self.window}, checkpoints {self.checkpoints}{deferred}{phases}"
        return f"{self.name} ({sizes})"

    def adjoint(self) -> replay.ReplayAdjoint:
        sizes = self.window, self.checkpoints, self.expected_steps
        return replay.ReplayAdjoint(self.name, *sizes, self.phases or (), self.deferred or 0)

    def from_json(self, stored: Mapping[str, Any]) -> Self:
        phases = tuple(map(tuple, stored.get("phases", ()))) or None
        return super().from_json({**stored, "phases": phases})

    def storage(self, call: Call) -> Storage:
        record_bytes, weight_bytes = replay.record_and_weight_bytes(call, self.name)
        return Storage(
            record_bytes,
            replay.tape_bytes(call),
            replay.evaluations(call),
            replay.timed_bytes(call),
            weight_bytes,
        )

    def tape_bytes(self, solves: Sequence[Solve]) -> int:
        def of(solve: Solve) -> int:
            whole_bytes = AbstractStrategy.tape_bytes(self, [solve])
            most = solve.max_steps or 1
            steps = most if solve.sized_by_max_steps else self.adjoint().tape_steps(most)
            return whole_bytes * steps // most

        return sum(map(of, solves))

    def stored_steps(self, solves: Sequence[Solve]) -> int:
        return self.window + self.checkpoints

    def store_bytes(self, solves: Sequence[Solve]) -> int:
        def of(solve: Solve, layout: replay.Layout) -> int:
            window = min(layout.window, solve.max_steps or layout.window)
            stack = 0 if window == solve.max_steps else layout.checkpoints
            # The factors of a deferred step take about as much as its record.
            records = window + min(self.deferred or 0, window)
            return records * solve.storage(self.name).record_bytes + stack * solve.state_bytes

        whole = replay.Layout(self.window, self.checkpoints, self.expected_steps)
        layouts = [(n, replay.phase_layout(steps, whole, steps)) for n, steps in self.phases or ()]
        transposed = (s.storage(self.name).weight_bytes for s in solves if s.samples > 1)
        return bool(self.deferred) * max(transposed, default=0) + sum(
            math.ceil(solve.copies / share) * of(solve, layout)
            for solve in solves
            for share, layout in layouts or [(1, whole)]
        )

    def recomputed_steps(self, steps: int, solve: Solve) -> int:
        blocks = math.ceil(steps / self.window)
        repeats = revolve_advances(blocks, self.checkpoints) - (blocks - 1)
        unexpected_blocks = max(0, steps - self.expected_steps) / self.window
        if unexpected_blocks**2 > 2 * blocks:
            # The backward pass gives up the forward pass's checkpoints, and places its own.
            repeats = revolve_advances(blocks - 1, self.checkpoints)
        return max(0, steps - self.window) + repeats * self.window

    def field_evaluations(self, solve: Solve, attempts: int, accepted: int) -> int | None:
        if self.phases or not (evaluations := solve.storage(self.name).evaluations):
            return None
        each, first = evaluations
        steps = accepted
        again = self.recomputed_steps(max(steps, 1), solve)
        restarts = math.ceil(max(steps - self.window, 0) / self.window)
        restarts += self.window < (solve.max_steps or 0)
        transposed = steps if self.evaluates_to_transpose else 0
        return each * (attempts + again + transposed) + first * (restarts + 2)

    def _sized(self, window: int, checkpoints: int, solves: Sequence[Solve]) -> Self:
        """Return the strategy at this size, with `expected_steps` set to suit the solves."""
        steps = max(solve.steps(rejected_too=False) for solve in solves)
        expected_steps = max(steps, (checkpoints + 1) * window)
        return type(self)(window, checkpoints, expected_steps, deferred=self.deferred)

    def best_within(self, room_bytes: float, solves: Sequence[Solve]) -> Self:
        longest = max(solves, key=lambda solve: solve.steps(rejected_too=True))
        if not (longest.narrowing and all(solve.narrowing for solve in solves)):
            return self._whole_within(room_bytes, solves)
        phases = [(n, math.ceil(_PHASE_HEADROOM * steps) + 2) for n, steps in longest.narrowing]
        window = max(max(solve.steps_with_headroom(rejected_too=False) for solve in solves), 1)
        # Without room for all of each phase, some steps are taken again.
        for divisor in (1, 2, 4):
            shorter = tuple((share, math.ceil(steps / divisor)) for share, steps in phases)
            found = self._sized(
                math.ceil(window / divisor), _SPARE_CHECKPOINTS + divisor - 1, solves
            )
            if (found := dataclasses.replace(found, phases=shorter)).store_bytes(
                solves
            ) <= room_bytes:
                return found
        return self._whole_within(room_bytes, solves)

    def _whole_within(self, room_bytes: float, solves: Sequence[Solve]) -> Self:
        """Return the size that recomputes least within `room_bytes`, without phases."""
        steps = max(solve.steps_with_headroom(rejected_too=False) for solve in solves)
        slot_bytes = max(1, sum(solve.copies * solve.state_bytes for solve in solves))
        record_bytes = max(1, sum(s.copies * s.storage(self.name).record_bytes for s in solves))

        bound = max(s.max_steps or 0 for s in solves)
        free_steps = _FREE_BYTES // record_bytes
        if all(solve.steps_vary for solve in solves):
            steps = max(steps, min(8 * steps, free_steps, bound))
        # A window for every possible step needs no code to recompute, and compiles far sooner.
        if bound <= max(1.1 * steps, free_steps):
            steps = bound

        def with_window(window: int) -> Self:
            wanted = max(_SPARE_CHECKPOINTS, math.ceil(steps / window) - 1)
            records = window + min(self.deferred or 0, window)
            fitting = int((room_bytes - records * record_bytes) // slot_bytes)
            return self._sized(window, max(1, min(wanted, fitting)), solves)

        records = (room_bytes - slot_bytes) // record_bytes
        widest = int(min(steps, max(records - (self.deferred or 0), records // 2)))
        # Try every short window, where each step matters, and a geometric selection of longer ones.
        windows = {widest, *(round(widest ** (i / 40)) for i in range(40))} if widest > 1 else {1}
        options = [with_window(window) for window in sorted(windows, reverse=True)]
        return min(options, key=lambda option: option.recomputation(solves) or 0)


@final
@dataclasses.dataclass(frozen=True)
class Stages(_AbstractReplay):
    """Stores the input of each solver stage, and evaluates the field again to transpose it."""

    name: ClassVar[Any] = "stages"
    allows_segments: ClassVar[bool] = True
    evaluates_to_transpose: ClassVar[bool] = True

    def candidates(self, search: Search) -> Iterator[AbstractStrategy | None]:
        solves = search.solves
        room_bytes = search.room_bytes()
        largest = self.best_within(room_bytes, solves)
        lean = self._lean(solves)
        largest_bytes = largest.store_bytes(solves)
        is_large = largest_bytes > max(_LARGE_STORE_BYTES, 2 * lean.store_bytes(solves))
        leads = is_large and (search.estimated_s(lean) or 0) < (search.estimated_s(largest) or 0)
        if leads:
            yield lean
        if search.may_win(largest):
            yield search.largest_fitting(self) or self
        if is_large and not leads and search.on_cpu and search.may_win(lean):
            yield lean

    def _lean(self, solves: Sequence[Solve]) -> "Stages":
        """Return the size that takes the least memory while no step is recomputed twice."""
        steps = max(solve.steps_with_headroom(rejected_too=False) for solve in solves)
        ratio = max(s.storage(self.name).record_bytes / s.state_bytes for s in solves)
        window = math.ceil(math.sqrt(steps / ratio))
        return self._sized(window, math.ceil(steps / window), solves)


@final
@dataclasses.dataclass(frozen=True)
class Activations(_AbstractReplay):
    """Stores the field's residuals, so that transposing a stage does not evaluate it again."""

    name: ClassVar[Any] = "activations"
    leads_on_gpu: ClassVar[bool] = True
    evaluates_to_transpose: ClassVar[bool] = False

    def _deferring(self, search: Search) -> "Activations | None":
        """Return this strategy with deferred products, if the weights outweigh the activations."""
        solve = max(search.solves, key=lambda solve: solve.copies * solve.steps(rejected_too=False))
        storage, steps = solve.storage(self.name), solve.steps(rejected_too=False)
        if not storage.evaluations:
            return None
        stages = storage.evaluations[0]
        stage_bytes = solve.samples * storage.record_bytes / stages
        if storage.weight_bytes < max(stage_bytes, _LEAST_DEFERRED_BYTES):
            return None
        rows = _PRODUCT_ROWS_ON_CPU if search.on_cpu else _PRODUCT_ROWS_ON_GPU
        products = math.ceil(steps * stages * solve.samples / rows)
        return dataclasses.replace(self, deferred=math.ceil(steps / products))

    def leads(self, search: Search) -> bool:
        return super().leads(search) or bool(self._deferring(search))

    def candidates(self, search: Search) -> Iterator[AbstractStrategy | None]:
        deferring = self._deferring(search)
        sized = deferring and deferring.best_within(search.room_bytes(), search.solves)
        # Recomputing a step more than once costs more than deferring saves.
        if deferring and sized and (sized.recomputation(search.solves) or 0) <= 1:
            yield search.largest_fitting(deferring)
        # If steps have to be recomputed, stage inputs put the room to better use.
        whole = self.best_within(_UNLIMITED_BYTES, search.solves)
        # The estimates do not tell deferred products from the others.
        is_worth_timing = deferring or search.may_win(whole)
        if whole.store_bytes(search.solves) < search.room_bytes() and is_worth_timing:
            yield whole
