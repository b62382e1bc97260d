"""Respells whole phrases for a runtime, where no replacement of one node would do."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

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


def respell_phrases(model: ir.Model, context: Context) -> bool:
    options, found = context.options, 0
    for name, patterns, is_judged in _suitable(options):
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
            found += count
    return bool(found)


def _suitable(options: Options) -> Iterator[tuple[str, list[Pattern], bool]]:
    """With each: whether the policy must take its result as it stands."""
    if any(lists_of((), (one.allow,)).objection(("", "Erf")) for one in options.runtimes):
        yield "GELU", [fusion.EXACT_GELU], True
    if any(runtime.float16 for runtime in options.runtimes):
        # Squares and sums of codes overflow there. A fused op keeps its statistics wider.
        yield "normalization", [fusion.LAYER_NORM, *fusion.RMS_NORMS], True
        yield "dynamic quantization", list(_OF_CODES), False


def _product_in_floats(op_type: str, in_floats: Callable[..., Expr], axis: int) -> Pattern:
    """The same codes, scaled before the product and not after it."""

    def find(
        op: Builder, x: Expr, w: Expr, zero: Expr, w_zero: Expr, scale: Expr, **settings: Any
    ) -> Expr:
        sums = op[op_type](op.DynamicQuantizeLinear(x), w, zero, w_zero, **settings)
        return op(op.Cast(sums, to=_FLOAT) * scale)

    def replace(
        op: Builder, x: Expr, w: Expr, zero: Expr, w_zero: Expr, scale: Expr, **settings: Any
    ) -> Expr | None:
        quantizer, product = zero.value.producer(), scale.value.producer()
        if quantizer is None or product is None or product.op_type != "Mul":
            return None
        factors = [op(f) for f in walk.inputs(product) if f is not quantizer.outputs[1]]
        if walk.inputs(quantizer) != [x.value] or len(factors) != 1 or factors[0].rank > 1:
            return None
        if factors[0].rank and axis != -1:  # the sums of a Conv would broadcast it otherwise
            return None
        codes, step, middle = dynamic_codes(op, x, keepdims=1)  # converters stumble on scalars
        along = {"axis": w.rank - 1} if factors[0].rank else {}
        zeros = op.Expand(w_zero, idioms.shape_of(op, factors[0]))
        weights = op.DequantizeLinear(w, factors[0], zeros, **along)
        return in_floats(op, (codes - middle) * step, weights, **settings)

    return Pattern(find, replace, shared=True)


_OF_CODES = (
    _product_in_floats("MatMulInteger", lambda op, x, w: x @ w, -1),
    _product_in_floats("ConvInteger", lambda op, x, w, **settings: op.Conv(x, w, **settings), 0),
)
