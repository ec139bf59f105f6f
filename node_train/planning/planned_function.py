"""Plans the step of `nt.jit` or `nt.plan` whenever `jax.jit` would compile it, and calls it."""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from ..adjoints.call import UnsupportedError
from ..backend.cpu.memory import CpuMemory
from ..backend.default_adjoint import with_adjoint
from ..backend.footprint import Footprint
from ..backend.gpu.memory import GpuMemory
from ..backend.gpu.targets import compiling_for
from ..backend.run_time_errors import RunTimeCheckError, failed_check
from ..strategies import Solve
from ..strategies.allowed import AllowedStrategies
from ..waiting import say, waiting
from .arguments import changed_layout, changed_shapes, names_of, require_concrete, require_hashable
from .budget import Budget, BudgetError, oversized
from .changing_numbers import NumberHistory, TracedNumbers, passed_on_if_alike
from .device import Device
from .distance import agree
from .growth import GrowthWatch
from .planner import Planner
from .program import Program
from .result import Plan
from .step_call import StepCall, with_call
from .table import MANY_PLANS, MANY_SHAPES_ADVICE, PlanTable


@dataclasses.dataclass(frozen=True)
class Settings:
    """Holds the keyword arguments of `nt.jit` or `nt.plan`."""

    allowed: AllowedStrategies
    budget: Budget
    steps: int | None
    donate: Sequence[int]
    progress: bool
    target: str | None = None
    # Whether calls return their step counts, so that longer solves are planned again.
    follows_growth: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    plan: Plan
    keywords: tuple[str, ...]
    watch: GrowthWatch

    @property
    def footprints(self) -> list[Footprint]:
        return [self.plan.executable.footprint]


class PlannedFunction:
    """Runs each call with the plan for its arguments, which it makes first if there is none."""

    def __init__(self, step: Callable[..., Any], settings: Settings) -> None:
        self._step, self._settings = step, settings
        self._lock = threading.RLock()
        self.table: PlanTable[Hashable, Entry] = PlanTable(GpuMemory([]))
        self._histories: dict[Hashable, NumberHistory] = {}
        self._device_kind: tuple[str, int] | None = None
        self.latest: Entry | None = None

    def run(self, call: StepCall) -> PyTree:
        traced, key, entry, passed_on = self._find(call)
        if longer := entry.watch.longer_solves():
            entry = self._plan_longer(traced, key, entry, longer)
        self.latest = entry
        executable = entry.plan.executable
        try:
            arrays, _, counts = self.table.memory.run(lambda: executable.compiled(*traced.arrays))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if failure := failed_check(error):
                raise failure from None
            raise
        entry.watch.expect(counts)
        # If the call has finished, planning now keeps the compiler out of the next one.
        if not self._settings.donate and (longer := entry.watch.longer_solves()):
            self._plan_longer(traced, key, entry, longer)
        numbers = {leaf: call.layout[1][place] for leaf, place in passed_on.items()}
        return executable.outputs_of(arrays, numbers)

    def plan_for(self, call: StepCall) -> Entry:
        """Return the plan with which `run` would make that call."""
        return self._find(call)[2]

    def plan_apart(self, call: StepCall) -> Plan:
        """Return the plan for that call's static values, which is kept only if it could be run."""
        if all(not isinstance(x, jax.ShapeDtypeStruct) for x in call.arrays):
            return self._entry(call, self._key(call)).plan
        known = self.table.get(self._key(call))
        return known.plan if known else self._plan(call)

    def _key(self, call: StepCall) -> tuple[Hashable, tuple]:
        try:
            hash(key := call.key())
        except (TypeError, AttributeError, jax.errors.ConcretizationTypeError):
            require_concrete(call.arrays)
            require_hashable(self._names(call), call.layout)
            raise
        return key

    def _find(self, call: StepCall) -> tuple[StepCall, Hashable, Entry, dict[int, int]]:
        """Return the call as it is traced, its key, its plan, and the numbers that it passes on."""
        key = self._key(call)
        history = self._histories.get(key[0]) if key[1] else None
        if history is None:
            return call, key, self._entry(call, key), {}
        numbers = call.numbers
        rule = next((rule for rule in history.traced if rule.suits(numbers)), None)
        if rule is None and key not in self.table:
            rule = self._trace_changed_numbers(call, history)
        if rule is None:
            return call, key, self._entry(call, key), {}
        traced = call.with_traced(rule.places)
        return traced, (key := self._key(traced)), self._entry(traced, key), dict(rule.passed_on)

    def _entry(self, call: StepCall, key: tuple[Hashable, tuple]) -> Entry:
        if entry := self.table.get(key):
            return entry
        with self._lock:
            if key not in self.table:
                self._say_what_changed(call)
                self._adopt(call, key, self._plan(call))
                self._warn_of_many_plans(call)
            return self.table[key]

    def _adopt(self, call: StepCall, key: Any, plan: Plan) -> Entry:
        """Put a plan into the table, whose memory follows the device of the latest plan."""
        device = Device(call.arrays, self._settings.target)
        is_real_first = not self.table and not device.target
        if is_real_first and (warning := oversized(device.first, plan.budget_bytes)):
            warnings.warn(warning, stacklevel=2)
        if (device.platform, device.local_count) != self._device_kind:
            self._device_kind = device.platform, device.local_count
            self.table.memory.close()
            self.table.memory = device.memory(plan.budget_bytes)
        if key not in self.table and key[1]:
            self._histories.setdefault(key[0], NumberHistory()).static.append(call.numbers)
        self.table.adopt(key, entry := Entry(plan, call.keywords, GrowthWatch(plan)))
        return entry

    def _names(self, call: StepCall) -> list[str]:
        count = len(call.layout[0].children()) - len(call.keywords)
        return [*names_of(self._step, count), *call.keywords]

    def _program(self, call: StepCall) -> Program:
        # Plans keep this function, which must not keep the call's arrays alive.
        step, positional = self._step, dataclasses.replace(call, arrays=[]).positional

        def planned(*args: PyTree, adjoint: Any) -> PyTree:
            return positional(with_adjoint(step, adjoint))(*args)

        return Program(
            planned,
            call.args,
            donate=self._settings.donate,
            target=self._settings.target,
            names=self._names(call),
            defined_by=step,
        )

    def _plan(self, call: StepCall, longer: Sequence[Solve] = ()) -> Plan:
        settings, program = self._settings, self._program(call)
        plans = [entry.plan for entry in self.table.values()]
        # A share of free memory is worked out once, since earlier plans hold some of it.
        budget = plans[0].budget_bytes if plans else settings.budget

        def plan_with(allowed: AllowedStrategies, calls: int | None) -> Plan:
            with (
                compiling_for(settings.target),
                waiting("tracing and compiling", is_shown=settings.progress),
            ):
                return Planner(
                    program,
                    allowed,
                    budget,
                    calls=calls,
                    progress=settings.progress,
                    returns_counts=settings.follows_growth,
                    longer=longer,
                ).plan()

        if plans:
            self.table.memory.pause()
        # What was fastest for short solves says little about long ones.
        if longer or not (alike := self._alike(call)):
            return plan_with(settings.allowed, settings.steps)
        # Timing the strategies again would not pay, but one that lost may need less.
        with contextlib.suppress(BudgetError, UnsupportedError):
            return plan_with(
                settings.allowed.narrowed(alike[0].candidate.to_json()), settings.steps
            )
        return plan_with(settings.allowed, 1)

    def _plan_longer(
        self, call: StepCall, key: Hashable, entry: Entry, longer: Sequence[Solve]
    ) -> Entry:
        """Return a plan for the longer solves, or the old one if there is no other."""
        if self._settings.progress:
            steps = max(solve.attempts or 0 for solve in longer)
            say(f"plan: solves have grown to {steps} steps, so they are planned again.")
        with self._lock, contextlib.suppress(BudgetError):
            return self._adopt(call, key, self._plan(call, longer))
        return entry

    def _trace_changed_numbers(
        self, call: StepCall, history: NumberHistory
    ) -> TracedNumbers | None:
        with self._lock:
            for places, earlier in history.worth_trying(call.numbers):
                passed_on = self._try_tracing(call, call.with_numbers(earlier), places)
                if passed_on is None:
                    history.untraceable.add(places)
                    continue
                fixed = {place: x for place, x in earlier.items() if place not in places}
                history.traced.append(TracedNumbers(places, fixed, passed_on))
                return history.traced[-1]
        return None

    def _try_tracing(
        self, call: StepCall, earlier: StepCall, places: frozenset[int]
    ) -> dict[int, int] | None:
        """Plan with those numbers traced, and keep the plan if it does what the static one does."""
        static, traced = self.table[earlier.key()].plan, call.with_traced(places)
        known = self.table.get(key := traced.key())
        try:
            plan = known.plan if known else self._plan(traced)
        except RunTimeCheckError:
            raise
        except Exception:
            # Code that needs a concrete number can fail in any way. A fault that has nothing to do
            # with tracing is raised again when the call is planned as it is.
            return None
        passed_on = passed_on_if_alike(static, plan, earlier, places)
        if passed_on is None or not self._give_the_same(static, plan, earlier, places):
            return None
        if not known:
            self._adopt(traced, key, plan)
        return passed_on

    def _give_the_same(
        self, static: Plan, traced: Plan, call: StepCall, places: frozenset[int]
    ) -> bool:
        """Return whether the step gives the same results with its numbers static and traced."""
        # A step may treat an array differently from a number, as Equinox's filters do.
        programs = self._program(call), self._program(call.with_traced(places))
        if not programs[0].can_run(static.executable):
            return True
        try:
            outputs = [
                x.outputs(y.executable) for x, y in zip(programs, (static, traced), strict=True)
            ]
        except jax.errors.JaxRuntimeError:
            return False  # The earlier numbers need not suit these arrays.
        return agree(*outputs, is_adaptive=any(solve.steps_vary for solve in static.solves))

    def _say_what_changed(self, call: StepCall) -> None:
        earlier = next((plan.executable for plan in self._alike(call)), None)
        if earlier and (change := changed_shapes(earlier.names, call.args, earlier.shapes)):
            say(f"plan: {change}, so that is planned in the same budget.")

    def _alike(self, call: StepCall) -> list[Plan]:
        """Return the plans that have this call's static values, the earliest first."""
        entries = (x for x in self.table.values() if x.keywords == call.keywords)
        return [x.plan for x in entries if x.plan.executable.inputs == call.layout]

    def _warn_of_many_plans(self, call: StepCall) -> None:
        *earlier, new = alike = [plan.executable for plan in self._alike(call)]
        shapes = [each.shapes for each in alike]
        if len(set(shapes)) == MANY_PLANS and shapes.count(new.shapes) == 1:
            change = changed_shapes(new.names, call.args, shapes[0])
            warnings.warn(f"{change}. {MANY_SHAPES_ADVICE}", stacklevel=7)
        entries = [x for x in self.table.values() if x.keywords == call.keywords]
        layouts = [x.plan.executable.inputs for x in entries]
        distinct = [x for n, x in enumerate(layouts) if x not in layouts[:n]]
        distinct = [x for x in distinct if len(x[0].children()) == len(new.names)]
        if len(distinct) == MANY_PLANS and not earlier:
            change = changed_layout(new.names, call.layout, distinct[-2]).partition(". ")[0]
            warnings.warn(
                f"{change}. That makes {MANY_PLANS} plans, because that value has to be static. "
                "Pass one that keeps changing as an array.",
                stacklevel=7,
            )

    def published(self, entry: Entry) -> Plan:
        """Return the plan as users get it, whose `step` keeps to the budget for any shapes."""
        return dataclasses.replace(entry.plan, step=PlannedStep(self, entry.plan, entry.keywords))


class PlannedStep:
    """Calls a planned function, and refuses static values other than those of one plan."""

    def __init__(self, function: PlannedFunction, plan: Plan, keywords: tuple[str, ...]) -> None:
        self._function, self._executable, self._keywords = function, plan.executable, keywords

    @property
    def compiled(self) -> Any:
        """JAX's executable for the arguments that the step was planned with."""
        return self._executable.compiled

    @property
    def memory(self) -> CpuMemory | GpuMemory:
        return self._function.table.memory

    def __call__(self, *args: PyTree) -> PyTree:
        def run(call: StepCall) -> PyTree:
            self._executable.require_layout(call.layout)
            return self._function.run(dataclasses.replace(call, keywords=self._keywords))

        return with_call(run, args, {}, runs=True)
