"""Lowers a traced step with `CompileOptions`, through JAX's private lowering API.

Replacing a primitive's lowering reaches every use of it, however deeply nested or differentiated,
and needs no second trace.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax._src.interpreters import mlir
from jax.extend.core.primitives import conv_general_dilated_p, while_p
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from .compile_options import CompileOptions
from .cpu import convolution, kernels, wide_convolution
from .effects import CALLBACKS

_CONVOLUTION_OPTIONS = (
    CompileOptions.PRODUCTS | CompileOptions.CHANNELS_LAST | CompileOptions.DIRECT_CONVOLUTIONS
)


class LoweringError(RuntimeError):
    """This version of JAX cannot lower a step with the compile options."""


def lower(traced: Any, options: CompileOptions, *, keeps_callbacks: bool = True) -> Any:
    """Lower a traced step with `options`.

    Without `keeps_callbacks`, callbacks that have effects are left out, and return zeros.
    """
    rules = []
    if not keeps_callbacks and traced.jaxpr.effects:
        lowered = {*mlir._lowerings, *mlir._platform_specific_lowerings["cpu"]}
        rules += [(each, _without_callback) for each in lowered if each.name in CALLBACKS]
    if options & _CONVOLUTION_OPTIONS:
        rules.append((conv_general_dilated_p, functools.partial(_convolution, options)))
    if CompileOptions.ONE_KERNEL in options:
        rules.append((while_p, _as_one_kernel))
    if not rules:
        return traced.lower()
    try:
        parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules))  # pyright: ignore[reportArgumentType]
        return traced.lower(_private_parameters=parameters)
    except (AttributeError, KeyError, TypeError) as error:
        raise LoweringError(f"JAX's lowering has changed: {error!r}") from error


def _without_callback(context: Any, *operands: Any, **_: Any) -> Any:
    def zeros(*_: Any) -> list[Any]:
        return [jnp.zeros(x.shape, x.dtype) for x in context.avals_out]

    return mlir.lower_fun(zeros, multiple_results=True)(context, *operands)


def _usual_rule(primitive: Any) -> Any:
    """Return JAX's own rule for lowering `primitive` on a CPU."""
    on_cpu = mlir._platform_specific_lowerings["cpu"]
    return (on_cpu.get(primitive) or mlir._lowerings[primitive]).rule


def _convolution(options: CompileOptions, context: Any, *operands: Any, **params: Any) -> Any:
    rewrite = _rewrite_for(options, [*context.avals_in, *context.avals_out], params)
    rule = _usual_rule(conv_general_dilated_p)
    if rewrite:
        rule = mlir.lower_fun(rewrite, multiple_results=False)
    return rule(context, *operands, **params)


def _rewrite_for(options: CompileOptions, shapes: list[Any], params: dict[str, Any]) -> Any:
    """Return the function that replaces a convolution under `options`, or None to keep it."""
    if CompileOptions.DIRECT_CONVOLUTIONS in options and params.get("out_sharding") is None:
        is_first = params["dimension_numbers"] == convolution.channels_first(shapes[0].ndim)
        return None if is_first else convolution.with_channels_first
    as_product = CompileOptions.PRODUCTS in options and convolution.can_rewrite(*shapes, **params)
    if CompileOptions.CHANNELS_LAST not in options or params.get("out_sharding") is not None:
        return convolution.convolve if as_product else None
    if as_product and wide_convolution.prefers_channels_first(*shapes, **params):
        return convolution.convolve
    as_product = as_product and wide_convolution.suits_product(*shapes, **params)
    is_last = params["dimension_numbers"] == wide_convolution.channels_last(shapes[0].ndim - 2)
    is_cut = any(side < 0 for sides in params["padding"] for side in sides)
    if as_product or is_cut or not is_last:
        return functools.partial(wide_convolution.convolve, as_product=as_product)
    return None


def _as_one_kernel(context: Any, *operands: Any, **params: Any) -> Any:
    """Lower a suitable `while` loop inside a call that XLA compiles as one kernel.

    XLA itself puts the same call around the very smallest loops.
    """
    usual_rule = _usual_rule(while_p)
    if not kernels.suits(params):
        return usual_rule(context, *operands, **params)
    module = context.module_context
    # XLA aborts if a constant is an operand of the call. Inside a tuple it may be one.
    packed = stablehlo.tuple(list(operands))
    results = [x.type for x in operands[len(operands) - len(context.avals_out) :]]
    kernel = func.FuncOp(
        "kernel", ir.FunctionType.get([packed.type], results), visibility="private", ip=module.ip
    )
    module.symbol_table.insert(kernel)
    block = kernel.add_entry_block()
    with ir.InsertionPoint(block):
        inner = [stablehlo.get_tuple_element(block.arguments[0], i) for i in range(len(operands))]
        func.return_(list(usual_rule(_inside_kernel(context), *inner, **params)))
    call = func.CallOp(kernel, [packed])
    marks = {"xla_cpu_small_call": "true", "inlineable": "false"}
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {name: ir.StringAttr.get(value) for name, value in marks.items()}
    )
    return call.results


def _inside_kernel(context: Any) -> Any:
    """Return a lowering context with no replaced rules and empty caches, as kernels cannot nest."""
    module = context.module_context
    module = module.replace(
        lowering_parameters=dataclasses.replace(
            module.lowering_parameters, override_lowering_rules=None
        ),
        lowering_cache={},
        cached_primitive_lowerings={},
    )
    return context.replace(module_context=module, const_lowering={})
