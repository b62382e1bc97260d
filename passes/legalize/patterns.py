"""Rewrites whole patterns for a runtime, where no replacement of one node would do."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.decompositions.rules.quantization import dynamic_codes
from acdc.passes.optimize import fusion
from acdc.passes.optimize.patterns import Pattern, Rewriter, is_pinned
from acdc.passes.policy import Unwanted
from acdc.passes.policy.lists import lists_of

_FLOAT = ir.DataType.FLOAT


class _Rewrite(NamedTuple):
    name: str
    patterns: list[Pattern]
    is_judged: bool = False
    """Whether it applies only where the policy takes its result as it stands."""
    approximates: str | None = None
    """The op whose result it changes, if it is not exact."""


def rewrite_patterns(model: ir.Model, context: Context) -> bool:
    options, found = context.options, 0
    for name, patterns, is_judged, approximates in _suitable(options):
        op, effects = Builder(model), context.effects(model)
        is_denied = Unwanted(options, op.shapes)

        def is_unwanted(node: ir.Node, is_denied: Unwanted = is_denied) -> bool:
            is_late = not node.domain and (node.version or 0) > (options.opset_limit or math.inf)
            return node.op_type != "Constant" and (is_late or is_denied(node))

        judge = is_unwanted if is_judged else lambda _: False
        rewriter = Rewriter(op, partial(is_pinned, effects=effects), judge)
        if count := rewriter.apply(patterns, walk.nodes(model.graph)):
            remove_dead_code(model, effects)
            context.report.matched[name] = context.report.matched.get(name, 0) + count
            if approximates:
                context.report.approximated[approximates] = None
            found += count
    return bool(found)


def _suitable(options: Options) -> Iterator[_Rewrite]:
    """The rewrites that the target runtimes need."""
    if any(lists_of((), (one.allow,)).objection(("", "Erf")) for one in options.runtimes):
        yield _Rewrite("GELU", [fusion.EXACT_GELU], is_judged=True)
    if any(runtime.float16 for runtime in options.runtimes):
        # Squares and sums of codes overflow there. A fused op keeps its statistics wider.
        yield _Rewrite("normalization", [fusion.LAYER_NORM, *fusion.RMS_NORMS], is_judged=True)
        yield _Rewrite("dynamic quantization", list(_OF_CODES))
        if options.approximate:
            yield _Rewrite(
                "dynamic quantization with a rounded bias",
                [Pattern(_biased_conv, _conv_in_floats, shared=True)],
                approximates="ConvInteger",
            )


def _real_operands(
    op: Builder, x: Expr, w: Expr, zero: Expr, w_zero: Expr, scale: Expr, by_column: bool
) -> tuple[Expr, Expr] | None:
    """Dequantizes the operands, so that the codes are scaled before their product, not after."""
    quantizer, product = zero.value.producer(), scale.value.producer()
    if quantizer is None or product is None or product.op_type != "Mul":
        return None
    factors = [op(f) for f in walk.inputs(product) if f is not quantizer.outputs[1]]
    if walk.inputs(quantizer) != [x.value] or len(factors) != 1 or factors[0].rank > 1:
        return None
    if factors[0].rank and not by_column:  # the sums of a Conv would broadcast it otherwise
        return None
    codes, step, middle = dynamic_codes(op, x, keepdims=1)  # converters stumble on scalars
    along = {"axis": w.rank - 1} if factors[0].rank else {}
    zeros = _one_for_each(op, w_zero, factors[0])
    return (codes - middle) * step, op(op.DequantizeLinear(w, factors[0], zeros, **along))


def _one_for_each(op: Builder, zero: Expr, scales: Expr) -> Expr:
    """Repeats a zero point for each scale. A stored one stays so, since a target may judge it."""
    if (sizes := scales.fact.static_shape) is not None:
        if zero.fact.static_shape == sizes:
            return zero
        if zero.constant is not None:
            return op(np.resize(zero.constant, sizes))
    return op.Expand(zero, idioms.shape_of(op, scales))


def _product_in_floats(on_codes: str, on_floats: str) -> Pattern:
    def find(
        op: Builder, x: Expr, w: Expr, zero: Expr, w_zero: Expr, scale: Expr, **settings: Any
    ) -> Expr:
        sums = op[on_codes](op.DynamicQuantizeLinear(x), w, zero, w_zero, **settings)
        return op(op.Cast(sums, to=_FLOAT) * scale)

    def replace(
        op: Builder, x: Expr, w: Expr, zero: Expr, w_zero: Expr, scale: Expr, **settings: Any
    ) -> Expr | None:
        real = _real_operands(op, x, w, zero, w_zero, scale, by_column=on_floats == "MatMul")
        return None if real is None else op(op[on_floats](*real, **settings))

    return Pattern(find, replace, shared=True)


_OF_CODES = _product_in_floats("MatMulInteger", "MatMul"), _product_in_floats("ConvInteger", "Conv")


def _biased_conv(
    op: Builder,
    x: Expr,
    w: Expr,
    zero: Expr,
    w_zero: Expr,
    scale: Expr,
    bias: Expr,
    bias_scale: Expr,
    shape: Expr,
    **settings: Any,
) -> Expr:
    """The pattern of onnxruntime's older quantizer, where the bias joins the sums as an integer."""
    sums = op.ConvInteger(op.DynamicQuantizeLinear(x), w, zero, w_zero, **settings)
    steps = op.Reshape(op.Cast(op.Floor(bias / bias_scale), to=ir.DataType.INT32), shape)
    return op(op.Cast(sums + steps, to=_FLOAT) * scale)


def _conv_in_floats(
    op: Builder,
    x: Expr,
    w: Expr,
    zero: Expr,
    w_zero: Expr,
    scale: Expr,
    bias: Expr,
    bias_scale: Expr,
    shape: Expr,
    **settings: Any,
) -> Expr | None:
    """Convolves in floats and adds the bias unrounded: its steps would overflow float16."""
    if _factors(scale) != _factors(bias_scale):
        return None
    real = _real_operands(op, x, w, zero, w_zero, scale, by_column=False)
    return None if real is None else op.Conv(*real, **settings) + op.Reshape(bias, shape)


def _factors(x: Expr) -> set[ir.Value]:
    maker = x.value.producer()
    return set(walk.inputs(maker)) if maker and maker.op_type == "Mul" else {x.value}
