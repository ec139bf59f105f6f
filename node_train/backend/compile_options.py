"""Ways to compile a step that give one result, up to rounding, and which of them suit a step."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from .cpu import convolution, kernels, wide_convolution
from .jaxprs import equations, unclosed


class CompileOptions(enum.Flag):
    """Changes to how a step is compiled. With none, it is compiled as by `jax.jit`."""

    PRODUCTS = enum.auto()
    ONE_KERNEL = enum.auto()
    OWN_REDUCTIONS = enum.auto()
    COMMAND_BUFFERS = enum.auto()
    CHANNELS_LAST = enum.auto()
    DIRECT_CONVOLUTIONS = enum.auto()

    def to_json(self) -> list[str]:
        return [str(flag.name).lower() for flag in self]

    @classmethod
    def from_json(cls, names: Iterable[str]) -> "CompileOptions":
        return cls(sum(cls[name.upper()].value for name in set(names)))

    def __str__(self) -> str:
        return ", ".join(_WORDS[flag] for flag in self)


PLAIN = CompileOptions(0)
_WORDS = {
    CompileOptions.PRODUCTS: "convolutions as matrix products",
    CompileOptions.ONE_KERNEL: "small loops as one kernel",
    CompileOptions.OWN_REDUCTIONS: "plain loops for sums",
    CompileOptions.COMMAND_BUFFERS: "loops in command buffers",
    CompileOptions.CHANNELS_LAST: "channels last",
    CompileOptions.DIRECT_CONVOLUTIONS: "convolutions without scratch space",
}
# XLA's usual schedulers start each segment's recomputation early, which undoes the saving.
MEMORY_FIRST: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    "gpu": {"xla_gpu_enable_latency_hiding_scheduler": False},
}
_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"
_PASSES = "xla_disable_hlo_passes"
# Later versions have a convolution that is as fast as a product, given enough channels.
_PRODUCTS_ALWAYS_WIN = jax.__version_info__ < (0, 12)
# YNNPACK is faster at reductions of so many elements, by less than it is slower at shorter ones.
_LONG_REDUCTION, _SHORT_WEIGHT = 1024, 4
# Later versions make kernels of small loops by themselves.
_NEEDS_KERNELS = jax.__version_info__ < (0, 12)
# The flag replaces XLA's own list, and cannot add to it.
_IN_COMMAND_BUFFERS_BY_DEFAULT = (
    "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL"
    + (",COLLECTIVES_KERNEL" if jax.__version_info__ >= (0, 12, 1) else "")
)
_FLAGS: dict[CompileOptions, dict[str, Any]] = {
    # YNNPACK's reductions are several times slower on the short axes that fields have.
    CompileOptions.OWN_REDUCTIONS: {
        _LIBRARY: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    },
    # A kernel can call no library, and hold no other kernel.
    CompileOptions.ONE_KERNEL: {
        _LIBRARY: "",
        _PASSES: "small-while-loop-hoisting",
    },
    # With channels first, XLA sums over the taps in place and makes no copy of the input's patches.
    CompileOptions.DIRECT_CONVOLUTIONS: {_PASSES: "convolution-canonicalization"},
    # One operation of a kind that is not listed keeps its loop, and all around it, on the host.
    CompileOptions.COMMAND_BUFFERS: {
        "xla_gpu_enable_command_buffer": f"{_IN_COMMAND_BUFFERS_BY_DEFAULT},WHILE,CONVOLUTION"
    },
}


def xla_flags(options: CompileOptions, platform: str, devices: int) -> dict[str, Any]:
    """Return the XLA flags that carry out `options` on so many devices of a platform."""
    chosen = [_FLAGS[option] for option in _FLAGS if option in options]
    flags = functools.reduce(operator.or_, chosen, {})
    if passes := [each[_PASSES] for each in chosen if _PASSES in each]:
        flags[_PASSES] = ",".join(passes)
    # When virtual devices keep every core busy, the tasks of YNNPACK's kernels pile up in XLA's
    # thread pool, with memory that the compiler does not count.
    return flags | {_LIBRARY: ""} if platform == "cpu" and devices > 1 else flags


@dataclasses.dataclass(frozen=True)
class SuitableOptions:
    """The compile options that are worth considering for one step."""

    possible: CompileOptions = PLAIN
    likeliest: CompileOptions = PLAIN
    # The options about which `likeliest` is seldom wrong.
    settled: CompileOptions = PLAIN

    @classmethod
    def of(cls, jaxpr: Jaxpr, platform: str, is_shared: bool) -> "SuitableOptions":
        """Return the options that suit `jaxpr`. `is_shared` says that it is sharded."""
        if platform != "cpu":
            return cls(CompileOptions.COMMAND_BUFFERS if platform == "gpu" else PLAIN)
        possible = settled = CompileOptions.OWN_REDUCTIONS
        likeliest = PLAIN if _has_long_reductions(jaxpr) else CompileOptions.OWN_REDUCTIONS
        convolutions = [e for e in equations(jaxpr) if e.primitive.name == "conv_general_dilated"]
        if convolutions:
            last = CompileOptions.CHANNELS_LAST
            possible |= last | CompileOptions.DIRECT_CONVOLUTIONS
            likeliest |= last
        if products := list(filter(_becomes_product, convolutions)):
            possible |= CompileOptions.PRODUCTS
            share = functools.partial(_share_of_work, products)
            if _PRODUCTS_ALWAYS_WIN or share(wide_convolution.SOME_CHANNELS) >= 0.5:
                likeliest |= CompileOptions.PRODUCTS
            if share(wide_convolution.FEW_CHANNELS) >= 0.9:
                settled |= CompileOptions.PRODUCTS
        # XLA aborts when it partitions a kernel's call between devices.
        if _NEEDS_KERNELS and not is_shared and kernels.would_matter(jaxpr):
            possible |= CompileOptions.ONE_KERNEL
            likeliest |= CompileOptions.ONE_KERNEL
        return cls(possible, likeliest, settled)

    def without(self, options: CompileOptions) -> "SuitableOptions":
        """Return a copy in which `options` are ruled out."""
        return SuitableOptions(*(each & ~options for each in dataclasses.astuple(self)))

    def preferring(self, option: CompileOptions) -> "SuitableOptions":
        """Return a copy with `option` among the likeliest, if it is possible."""
        return dataclasses.replace(self, likeliest=self.likeliest | (option & self.possible))

    def rivals(self, options: CompileOptions, *, thorough: bool) -> list[CompileOptions]:
        """Return the flags that are worth toggling in `options`, to time the difference."""
        flags = self.possible if thorough else self.possible & ~self.settled
        # These two are toggled only to save memory.
        flags &= ~(CompileOptions.CHANNELS_LAST | CompileOptions.DIRECT_CONVOLUTIONS)
        if CompileOptions.DIRECT_CONVOLUTIONS in options:
            flags &= ~CompileOptions.PRODUCTS
        # A kernel calls no library in any case.
        return list(
            flags & ~CompileOptions.OWN_REDUCTIONS
            if CompileOptions.ONE_KERNEL in options
            else flags
        )


def _looped(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Return the equations inside `while` loops."""
    loops = (e.params["body_jaxpr"] for e in equations(jaxpr) if e.primitive.name == "while")
    return list({id(e): e for body in loops for e in equations(unclosed(body))}.values())


def _has_long_reductions(jaxpr: Jaxpr) -> bool:
    """Return whether the `while` loops reduce far more along long axes than along short ones."""
    long = short = 0
    for equation in _looped(jaxpr):
        if equation.primitive.name in ("reduce_sum", "reduce_max", "reduce_min"):
            operand, result = _shapes(equation)
            if operand.size >= _LONG_REDUCTION * result.size:
                long += operand.size
            elif operand.size > result.size:
                short += operand.size
    return long > _SHORT_WEIGHT * short


def _shapes(equation: JaxprEqn) -> list[Any]:
    return [v.aval for v in (*equation.invars, *equation.outvars)]


def _becomes_product(equation: JaxprEqn) -> bool:
    """Return whether the option `PRODUCTS` changes a convolution whose channels would be last."""
    shapes, params = _shapes(equation), equation.params
    return convolution.can_rewrite(*shapes, **params) and (
        wide_convolution.suits_product(*shapes, **params)
        or wide_convolution.prefers_channels_first(*shapes, **params)
    )


def _work(equation: JaxprEqn) -> int:
    """Return the number of multiplications in a convolution."""
    _, kernel, out = _shapes(equation)
    out_channels = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    return out.size * kernel.size // out_channels


def _share_of_work(convolutions: list[JaxprEqn], most_channels: int) -> float:
    """Return the fraction of the work in convolutions with at most so many channels on one side."""
    narrow = (each for each in convolutions if _fewer_channels(each) <= most_channels)
    return sum(map(_work, narrow)) / sum(map(_work, convolutions))


def _fewer_channels(equation: JaxprEqn) -> int:
    return convolution.fewer_channels(*_shapes(equation), **equation.params)
