"""`nt.plan`, and the step that it returns."""

import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import PyTree
from tqdm import tqdm

from ..backend.cpu_memory import CpuMemory
from ..backend.gpu_memory import GpuMemory
from ..backend.gpu_targets import compiling_for
from ..strategies.allowed import AllowedStrategies, StrategyArgument
from ..waiting import waiting
from .arguments import Shapes, changed_shapes, shapes_of, split
from .budget import Budget, BudgetError, oversized
from .planner import plan_program
from .program import Executable, Program
from .result import Plan

# A short last batch is one more shape, and a growing horizon a few.
MANY_SHAPES = 5
MANY_SHAPES_ADVICE = (
    f"That makes {MANY_SHAPES} shapes, and each is compiled anew. Pad the arrays to one shape, or "
    "to a few."
)


def plan(
    step: Callable[..., Any],
    *args: PyTree,
    budget: Budget = "auto",
    strategy: StrategyArgument = "auto",
    checkpoints: int | None = None,
    steps: int | None = None,
    donate: Sequence[int] = (),
    target: str | None = None,
    progress: bool = True,
) -> Plan:
    """Compile `step(*args)` with the fastest adjoint that fits in `budget`.

    Args:
        step: Any function. The adjoint goes to each of its solves that has diffrax's default, and
            to its parameter `adjoint` if it has one.
        args: Typical arguments. The step is run on them, to count solver steps and to time it.
        budget: Bytes, a size such as "8GiB", a share of free memory such as "50%", or "auto".
        strategy: "auto", the name of one strategy, an adjoint to use as it is, or your own
            `nt.strategies.AbstractStrategy`.
        checkpoints: Use the checkpoint strategy with exactly this count.
        steps: How often the step will be called, so that tuning stops when it cannot pay.
        donate: Positions of the arguments that `Plan.step` may overwrite.
        target: A GPU to compile for in place of this machine's device: an estimate, not runnable.
        progress: Whether to report on standard error.

    Raises:
        BudgetError: If nothing fits.
    """
    _require_callable_with(step, args)
    allowed = AllowedStrategies.of(strategy, checkpoints)
    program_of = functools.partial(Program, step, donate=donate, target=target)
    return plan_step(program_of, args, allowed, budget, steps, target, progress)


def _require_callable_with(step: Callable, args: tuple) -> None:
    signature = inspect.signature(step)
    try:
        unbound = signature.parameters.keys() - signature.bind_partial(*args).arguments.keys()
        signature.bind(*args, **dict.fromkeys(unbound & {"adjoint"}))
    except TypeError as error:
        raise TypeError(f"nt.plan calls step(*args), which fails: {error}.") from None


def plan_step(
    program_of: Callable[[tuple], Program],
    args: tuple,
    allowed: AllowedStrategies,
    budget: Budget,
    steps: int | None,
    target: str | None,
    progress: bool,
) -> Plan:
    """A plan whose step keeps to the budget, and plans again for other shapes."""

    def plan_for(
        args: tuple, allowed: AllowedStrategies, budget: Budget, calls: int | None
    ) -> Plan:
        with compiling_for(target), waiting("tracing and compiling", is_shown=progress):
            return plan_program(program_of(args), allowed, budget, calls=calls, progress=progress)

    found, program = plan_for(args, allowed, budget, steps), program_of(args)
    if not target and (warning := oversized(program.device, found.budget_bytes)):
        warnings.warn(warning, stacklevel=3)

    def replan(args: tuple) -> Executable:
        try:
            same = allowed.narrowed(found.candidate.to_json())
            return plan_for(args, same, found.budget_bytes, steps).executable
        except BudgetError:
            # Another strategy may need less.
            return plan_for(args, allowed, found.budget_bytes, 1).executable

    memory = GpuMemory([program.device])
    if program.platform == "cpu":
        memory = CpuMemory(found.budget_bytes, program.local_device_count)
    return dataclasses.replace(found, step=PlannedStep(found.executable, memory, replan))


class PlannedStep:
    """Calls the compiled step inside its budget. `replan(args)` compiles it for other shapes."""

    def __init__(
        self,
        executable: Executable,
        memory: CpuMemory | GpuMemory,
        replan: Callable[[tuple], Executable],
    ) -> None:
        self._first, self.memory, self._replan = executable, memory, replan
        self._executables = {executable.shapes: executable}
        memory.expect(executable.footprint)

    @property
    def compiled(self) -> Any:
        """JAX's executable for the shapes that were planned first."""
        return self._first.compiled

    def __call__(self, *args: PyTree) -> PyTree:
        arrays, layout = split(args)
        self._first.require_layout(layout)
        return self.on_arrays(arrays, args)

    def on_arrays(self, arrays: list[Any], args: tuple) -> PyTree:
        shapes = shapes_of(arrays)
        if shapes not in self._executables:
            self._add(args, shapes)
        return self.memory.run(lambda: self._executables[shapes].on_arrays(arrays))

    def _add(self, args: tuple, shapes: Shapes) -> None:
        change = changed_shapes(self._first.names, args, self._first.shapes)
        tqdm.write(f"plan: {change}, so that is planned in the same budget.", file=sys.stderr)
        self.memory.pause()
        self._executables[shapes] = self._replan(args)
        self.memory.expect(*(each.footprint for each in self._executables.values()))
        if len(self._executables) == MANY_SHAPES:
            warnings.warn(f"{change}. {MANY_SHAPES_ADVICE}", stacklevel=4)
