"""The scratch space of XLA's CPU library, YNNPACK, which the compiler's memory figures leave out.

It is estimated from the compiled program's text, since that alone says what the library was given.
tests/test_real_memory.py holds the estimates against real memory.
"""

import dataclasses
import math
import os
import re

_LIBRARY_CALL = re.compile(r"calls=(%[\w.-]+).*__ynn_fusion")
_INSTRUCTION = re.compile(r"(%[\w.-]+) = [a-z]+(\d+)\w*\[([\d,]*)\]\S* ([\w-]+)\((.*)")
_NAME = re.compile(r"%[\w.-]+")
_CONTRACTED = re.compile(r"hs_contracting_dims=\{([\d,]*)\}")
_NOT_COMPUTED = ("parameter", "bitcast", "constant")
# Each thread packs a panel of a product's right side, in whole vectors.
_PANEL_COLUMNS, _VECTOR_COLUMNS = 64, 16
# With so few rows on the left, the right side is read where it is.
_UNPACKED_ROWS = 32
# The most copies of a transposed left operand that were measured.
_TRANSPOSED_COPIES = 2


@dataclasses.dataclass(frozen=True)
class _Instruction:
    operation: str
    shape: list[int]
    item_bytes: int
    # The operands and the attributes.
    text: str

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def library_scratch_bytes(program_text: str) -> int:
    """Return the most scratch space that any one call into the library may take."""
    called = set(_LIBRARY_CALL.findall(program_text))
    computations = (text.strip() for text in program_text.split("\n\n"))
    bodies = (text for text in computations if text.partition(" ")[0] in called)
    return max((_call_bytes(_instructions(body)) for body in bodies), default=0)


def _integers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def _instructions(body: str) -> dict[str, _Instruction]:
    return {
        name: _Instruction(operation, _integers(shape), int(bits) // 8, text)
        for name, bits, shape, operation, text in _INSTRUCTION.findall(body)
    }


def _call_bytes(instructions: dict[str, _Instruction]) -> int:
    """Estimate the scratch space of the library call that consists of `instructions`."""
    # What is fused may be stored after all. The last instruction is the result.
    fused = list(instructions.values())[:-1]
    stored = (each.size_bytes for each in fused if each.operation not in _NOT_COMPUTED)
    total = max(stored, default=0)
    for each in instructions.values():
        operands = [instructions[n] for n in _NAME.findall(each.text) if n in instructions]
        if each.operation == "convolution":
            total += sum(operand.size_bytes for operand in operands)
        elif each.operation == "dot":
            total += _product_bytes(each, *operands[:2])
    return total


def _product_bytes(product: _Instruction, left: _Instruction, right: _Instruction) -> int:
    """Estimate the bytes of the copies that the library makes of a product's operands."""
    left_axes, right_axes = map(_integers, _CONTRACTED.findall(product.text))
    depth = max(math.prod(left.shape[axis] for axis in left_axes), 1)
    rows, columns = math.prod(left.shape) // depth, math.prod(right.shape) // depth
    is_left_transposed = left_axes != [len(left.shape) - 1]
    is_right_transposed = right_axes != [len(right.shape) - 2]
    if rows <= _UNPACKED_ROWS and not is_left_transposed and not is_right_transposed:
        return 0
    whole_vectors = math.ceil(columns / _VECTOR_COLUMNS) * _VECTOR_COLUMNS
    packed_columns = min(whole_vectors, _PANEL_COLUMNS * (os.cpu_count() or 1))
    left_copies = _TRANSPOSED_COPIES if is_left_transposed else 0
    return depth * packed_columns * right.item_bytes + left_copies * left.size_bytes
