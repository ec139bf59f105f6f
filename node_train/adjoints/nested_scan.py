"""Runs a scan in blocks under `jax.checkpoint`, so that its backward pass keeps less."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jaxtyping import PyTree

from ..backend.scans import Arrays, Scan

# The steps in a block at each level, outermost first. Each level runs the body once more in the
# backward pass. `()` is a scan as it was written, and `(1,)` recomputes one step at a time.
Blocks = tuple[int, ...]
# Pairs of a length and the blocks of every scan of that length. Unlike a source line, a length
# still names the same scan after the code around it has been edited or moved.
Nesting = tuple[tuple[int, Blocks], ...]

LONGEST_UNROLLED = 3
# A block may be this factor off its best size, if it then divides the length.
_SLACK = 1.5
_LABEL = re.compile(r"users_(reverse_)?scan(_with_effects)?")


def kept_bytes(length: int, blocks: Blocks, carry_bytes: int, step_bytes: int) -> int:
    """Return what a scan keeps for its backward pass, if one step's residuals take `step_bytes`."""
    if not blocks:
        return length * step_bytes
    inner_bytes = kept_bytes(blocks[0], blocks[1:], carry_bytes, step_bytes)
    return length // blocks[0] * carry_bytes + inner_bytes


def best_blocks(length: int, levels: int, carry_bytes: int, step_bytes: int) -> Blocks:
    """Return the blocks of so many levels for which `kept_bytes` is about the least."""
    if not levels:
        return ()
    # At the optimum each level keeps as much as the residuals of the innermost block take.
    innermost = max((length * (carry_bytes / step_bytes) ** levels) ** (1 / (levels + 1)), 1)
    best = min(length / (length / innermost) ** (1 / levels), length)
    near = range(math.ceil(best / _SLACK), math.floor(best * _SLACK) + 1)
    # Steps that are left over need a second copy of the body to be compiled.
    divisors = (size for size in near if length % size == 0)
    size = min(divisors, key=lambda size: abs(math.log(size / best)), default=round(best))
    return size, *best_blocks(size, levels - 1, carry_bytes, step_bytes)


def nested_scan(
    step: Callable, carry: PyTree, xs: PyTree, length: int, blocks: Blocks, **options: Any
) -> tuple[PyTree, PyTree]:
    """Return what `jax.lax.scan` does, with its backward pass recomputing a block at a time."""
    if not blocks:
        return jax.lax.scan(step, carry, xs, length, **options)
    size, is_reversed = blocks[0], options["reverse"]
    inner = functools.partial(nested_scan, step, blocks=blocks[1:], **options)
    # A loop already keeps the compiler from merging the recomputation with the original.
    recomputed = functools.partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    if size >= length:
        return inner(carry, xs, length)
    if size == 1:
        return jax.lax.scan(recomputed(step), carry, xs, length, **options)

    if blocks[-1] == size <= LONGEST_UNROLLED:
        # The compiler can then overlap the recomputation with the backward pass, and drop what the
        # last step computes only for the next block.
        inner = functools.partial(inner, unroll=size)
    count, left = divmod(length, size)
    # The steps that are left over run last, so the backward pass needs their residuals first.
    whole = slice(left, None) if is_reversed else slice(count * size)
    rest = slice(left) if is_reversed else slice(count * size, None)
    stacked = jax.tree.map(lambda x: x[whole].reshape(count, size, *x.shape[1:]), xs)
    block = recomputed(lambda carry, xs: inner(carry, xs, size))
    carry, ys = jax.lax.scan(block, carry, stacked, count, is_reversed)
    ys = jax.tree.map(lambda y: y.reshape(count * size, *y.shape[2:]), ys)
    if not left:
        return carry, ys
    carry, last = inner(carry, jax.tree.map(lambda x: x[rest], xs), left)
    in_order = (last, ys) if is_reversed else (ys, last)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *in_order)


@dataclasses.dataclass(frozen=True)
class NestScans:
    """Computes a scan in the blocks that `nesting` has for its length, or else as it was written.

    A scan that stays as written gets a name scope, which JAX passes on to its derivatives.
    """

    nesting: Nesting = ()

    def __call__(self, scan: Scan) -> Arrays:
        length, can_be_repeated = scan.params["length"], scan.can_be_repeated
        options = {name: scan.params[name] for name in ("reverse", "unroll")}
        if can_be_repeated and (blocks := dict(self.nesting).get(length)):
            carry, ys = nested_scan(*scan.arguments(), length, blocks, **options)
            return [*carry, *ys]
        direction, effects = (
            "reverse_" * options["reverse"],
            "" if can_be_repeated else "_with_effects",
        )
        with jax.named_scope(f"users_{direction}scan{effects}"):
            return scan.as_written()


class Origin(NamedTuple):
    """How an equation comes from a scan that `NestScans` left as it was written."""

    # Whether it runs the other way, as the backward pass does.
    is_transposed: bool
    has_effects: bool

    @classmethod
    def of(cls, equation: JaxprEqn) -> "Origin | None":
        """Return the origin of `equation`, or None if it does not come from such a scan."""
        if equation.primitive.name != "scan":
            return None
        if not (labels := _LABEL.findall(str(equation.source_info.name_stack))):
            return None
        was_reversed, has_effects = map(bool, labels[-1])
        return cls(was_reversed != equation.params["reverse"], has_effects)
