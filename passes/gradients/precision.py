"""Mixed precision: products in float16, all else in float32, and a scale for small gradients.

The products are narrowed before they are differentiated, so their gradients are in float16 too, and
so is what the backward pass keeps of their operands.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from acdc.ir import names, ops, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.interface import Interface

_PRODUCTS = {("", name) for name in ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")}
LOSS_SCALE = "loss_scale"
_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


def narrow_products(op: Builder) -> bool:
    """Computes float32 products in float16, and returns whether there were any."""

    @cache
    def narrowed(value: ir.Value, graph: ir.Graph) -> ir.Value:
        return op.Cast(value, to=ir.DataType.FLOAT16).value

    products = [
        node
        for node in walk.nodes(op.model.graph)
        if ops.key_of(node) in _PRODUCTS and op(node.inputs[0]).dtype == ir.DataType.FLOAT
    ]
    for node in products:
        op.scope = f"{scope_of(node)}/half"
        values: Substitution = {x: narrowed(x, walk.graph_of(node)) for x in walk.inputs(node)}
        op.replay([node], values)
        product = op(values[node.outputs[0]]).value
        product.type = ir.TensorType(ir.DataType.FLOAT16)
        op.replace(node, op.Cast(product, to=ir.DataType.FLOAT))
    return bool(products)


def add_loss_scale(model: ir.Model) -> ir.Value:
    name = names.Namer(value.name for value in walk.values(model.graph)).fresh(LOSS_SCALE)
    first = ir.tensor(np.array(_FIRST_SCALE, np.float32), name=name)
    model.graph.register_initializer(scale := ir.val(name, first.dtype, (), const_value=first))
    Interface(model).let_callers_feed(scale)
    return scale


def next_scale(op: Builder, scale: Expr, streak: Expr, is_finite: Expr) -> tuple[Expr, Expr]:
    """Returns the next loss scale and streak: halved on overflow, doubled after a long streak."""
    streak = op.Where(is_finite, streak + 1, 0)
    grows = op.Equal(streak, _GROWTH_INTERVAL)
    grown = op.Where(grows, op.Min(scale * 2, 2.0**64), scale)
    return op.Where(is_finite, grown, scale / 2), op.Where(grows, 0, streak)
