"""Which forms suit a step, which is likeliest to be the fastest, and what each tells XLA."""

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from ..adjoints.closure import equations
from ..strategies.form import PLAIN, Form
from . import kernels, products

_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"
# With more channels on both sides, XLA's own convolution is a large matrix product already.
_FEW_CHANNELS = 16
# With so few on one side, as in an image, XLA's is several times slower.
_VERY_FEW_CHANNELS = 4
# YNNPACK is faster at reductions of so many elements, by less than it is slower at shorter ones.
_LONG_REDUCTION, _SHORT_WEIGHT = 1024, 4
# Later versions make kernels of small loops by themselves.
_NEEDS_KERNELS = jax.__version_info__ < (0, 12)
_OPTIONS: dict[Form, dict[str, Any]] = {
    # YNNPACK's reductions are several times slower on the short axes that fields have.
    Form.OWN_REDUCTIONS: {
        _LIBRARY: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    },
    # A kernel can call no library, and hold no other kernel.
    Form.ONE_KERNEL: {_LIBRARY: "", "xla_disable_hlo_passes": "small-while-loop-hoisting"},
    Form.COMMAND_BUFFERS: {
        "xla_gpu_enable_command_buffer": (
            "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
        )
    },
}


def compiler_options(form: Form, platform: str, devices: int) -> dict[str, Any]:
    options = functools.reduce(operator.or_, (o for f, o in _OPTIONS.items() if f in form), {})
    # When virtual devices keep every core busy, the tasks of YNNPACK's kernels pile up in XLA's
    # thread pool, with memory that the compiler does not count.
    return options | {_LIBRARY: ""} if platform == "cpu" and devices > 1 else options


@dataclasses.dataclass(frozen=True)
class Forms:
    possible: Form = PLAIN
    likeliest: Form = PLAIN
    # Where `likeliest` is seldom wrong.
    settled: Form = PLAIN

    @classmethod
    def of(cls, jaxpr: Jaxpr, platform: str, is_shared: bool) -> "Forms":
        if platform != "cpu":
            return cls(Form.COMMAND_BUFFERS if platform == "gpu" else PLAIN)
        possible = settled = Form.OWN_REDUCTIONS
        likeliest = PLAIN if _has_long_reductions(jaxpr) else Form.OWN_REDUCTIONS
        if convolutions := list(filter(_is_rewritable, equations(jaxpr))):
            possible |= Form.PRODUCTS
            if _share_of_work(convolutions, _FEW_CHANNELS) >= 0.5:
                likeliest |= Form.PRODUCTS
            if _share_of_work(convolutions, _VERY_FEW_CHANNELS) >= 0.9:
                settled |= Form.PRODUCTS
        # XLA aborts when it partitions a kernel's call between devices.
        if _NEEDS_KERNELS and not is_shared and kernels.would_matter(jaxpr):
            possible, likeliest = possible | Form.ONE_KERNEL, likeliest | Form.ONE_KERNEL
        return cls(possible, likeliest, settled)

    def rivals(self, form: Form, *, thorough: bool) -> list[Form]:
        """The flags worth turning over."""
        flags = self.possible if thorough else self.possible & ~self.settled
        # A kernel calls no library in any case.
        return list(flags & ~Form.OWN_REDUCTIONS if Form.ONE_KERNEL in form else flags)


def _has_long_reductions(jaxpr: Jaxpr) -> bool:
    """Whether most of what the solver's loops reduce lies along long axes."""
    loops = (e.params["body_jaxpr"] for e in equations(jaxpr) if e.primitive.name == "while")
    looped = {id(e): e for body in loops for e in equations(getattr(body, "jaxpr", body))}
    long = short = 0
    for equation in looped.values():
        if equation.primitive.name in ("reduce_sum", "reduce_max", "reduce_min"):
            operand, result = _shapes(equation)
            if operand.size >= _LONG_REDUCTION * result.size:
                long += operand.size
            elif operand.size > result.size:
                short += operand.size
    return long > _SHORT_WEIGHT * short


def _shapes(equation: JaxprEqn) -> list[Any]:
    return [v.aval for v in (*equation.invars, *equation.outvars)]


def _is_rewritable(equation: JaxprEqn) -> bool:
    is_convolution = equation.primitive.name == "conv_general_dilated"
    return is_convolution and products.can_rewrite(*_shapes(equation), **equation.params)


def _work(convolution: JaxprEqn) -> int:
    _, kernel, out = _shapes(convolution)
    out_channels = kernel.shape[convolution.params["dimension_numbers"].rhs_spec[0]]
    return out.size * kernel.size // out_channels


def _share_of_work(convolutions: list[JaxprEqn], most_channels: int) -> float:
    narrow = (each for each in convolutions if _fewer_channels(each) <= most_channels)
    return sum(map(_work, narrow)) / sum(map(_work, convolutions))


def _fewer_channels(convolution: JaxprEqn) -> int:
    _, kernel, out = _shapes(convolution)
    numbers = convolution.params["dimension_numbers"]
    out_channels, channels, *taps = (kernel.shape[axis] for axis in numbers.rhs_spec)
    samples, _, *places = (out.shape[axis] for axis in numbers.out_spec)
    # In a kernel's gradient, the input's channels stand where the samples usually do.
    channels = channels if math.prod(taps) <= math.prod(places) else samples
    return min(channels, out_channels)
