"""Kernel launches and host waits in one solver step, counted in the program for an H100.

These are compile-time figures, and need no GPU. The field is an MLP under Midpoint.
"""

import functools
import re

import diffrax
import jax

import node_train as nt
from node_train.backend.gpu.targets import compiling_for
from node_train.planning.program import Program

from .against_scan import gradient_of, problem, scanned
from .measure import print_table

SAMPLES, STATE, WIDTH, STEPS, STAGES = 8, 64, 512, 100, 2
NO_KERNEL = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")


class Launches:
    """Counts what the loops of a compiled program launch.

    `trips` gives the passes of each loop whose count the compiler does not know, in their order.
    """

    def __init__(self, text, trips):
        blocks = re.finditer(r"^(ENTRY )?%?([\w.-]+) \(.*\{\n((?:  .*\n)*)\}", text, re.M)
        self.lines = {"ENTRY" if x[1] else x[2]: x[3].splitlines() for x in blocks}
        self.trips = list(trips)

    def of_line(self, line):
        """Return the kernels, the host waits, and whether any kernel is a matrix product."""
        kind = re.match(r"\s*(?:ROOT )?\S+ = .*? ([\w-]+)\(", line)[1]
        if kind == "conditional":
            raise ValueError("A branch's kernels depend on the data.")
        if kind != "while":
            return int(kind not in NO_KERNEL), 0, "gemm" in line.partition("metadata")[0]
        known = re.search(r'known_trip_count":\{"n":"(\d+)', line)
        trips = int(known[1]) if known else self.trips.pop(0)
        kernels, waits, multiplies = self.of_computation(re.search(r"body=%?([\w.-]+)", line)[1])
        if known:  # The host counts the passes, and never runs the condition.
            return trips * kernels, trips * waits, multiplies
        tests = self.of_computation(re.search(r"condition=%?([\w.-]+)", line)[1])[0]
        return trips * kernels + (trips + 1) * tests, trips * waits + trips + 1, multiplies

    def of_computation(self, name):
        kernels, waits, multiplies = zip(*map(self.of_line, self.lines[name]), strict=True)
        return sum(kernels), sum(waits), any(multiplies)

    def per_step(self):
        """Return the kernels and waits of the forward loop, and then of the backward loop."""
        loops = [self.of_line(line) for line in self.lines["ENTRY"] if " while(" in line]
        forward, backward = (found[:2] for found in loops if found[2])
        if self.trips:
            raise ValueError("The program has fewer loops than expected.")
        return [count / STEPS for count in (*forward, *backward)]


def solved(mlp, y0):
    term = diffrax.ODETerm(lambda t, y, _: mlp(y))
    return diffrax.diffeqsolve(term, diffrax.Midpoint(), 0, 1, 1 / STEPS, y0, max_steps=STEPS).ys[0]


def rows():
    args, step = problem(SAMPLES, STATE, WIDTH), gradient_of(solved)

    def compiled(step, adjoint=None):
        with compiling_for("h100"):
            program = Program(step, args, target="h100")
            return program.compile(program.trace(adjoint)).compiled.as_text()

    plan = nt.plan(step, *args, budget="1GiB", target="h100", progress=False)
    groups = -(-STEPS // plan.candidate.strategy.deferred)
    ours = plan.executable.compiled.as_text()
    yield f"node_train: {plan.candidate}", Launches(ours, [STEPS, groups, STEPS / groups])
    in_loop = nt.adjoints.ReplayAdjoint("activations", STEPS, 1, STEPS)
    yield "The same, with products in the loop", Launches(compiled(step, in_loop), [STEPS] * 2)
    stock = compiled(step, diffrax.RecursiveCheckpointAdjoint(STEPS))
    yield "diffrax, a checkpoint for every step", Launches(stock, [STEPS, STEPS, STAGES])
    by_hand = gradient_of(functools.partial(scanned, STEPS))
    yield "A scan that stores everything", Launches(compiled(by_hand), [])


if __name__ == "__main__":
    print(f"Compile-time counts for an H100, jax {jax.__version__}\n")
    header = ["", "Kernels forward", "Waits forward", "Kernels back", "Waits back"]
    print_table(header, [[name, *(f"{x:.1f}" for x in found.per_step())] for name, found in rows()])
