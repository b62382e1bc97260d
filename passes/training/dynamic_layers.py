"""Dynamically quantized layers, which round their input to codes on each run."""

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.ops import key_of

_WHOLE = ("com.microsoft", "DynamicQuantizeMatMul")
_SCALING = ("com.microsoft", "MatMulIntegerToFloat")
_BARE = ("", "MatMulInteger")
PRODUCTS = {_WHOLE, _SCALING, _BARE}


def float_input(product: ir.Node) -> ir.Value | None:
    """Returns the layer's input before it is quantized."""
    x = walk.inputs(product)[0]
    if key_of(product) == _WHOLE:
        return x
    quantizer = x.producer()
    is_dynamic = quantizer and key_of(quantizer) == ("", "DynamicQuantizeLinear")
    return walk.inputs(quantizer)[0] if quantizer and is_dynamic else None


def last_node(product: ir.Node) -> ir.Node | None:
    """The node that gives the layer's result in floats, with both scales applied."""
    if float_input(product) is None:
        return None
    if key_of(product) != _BARE:
        return product
    cast = _only_user(product, "Cast")
    if (scaling := cast and _only_user(cast, "Mul")) is None:
        return None
    quantizer = walk.inputs(product)[0].producer()
    scales = [node for node in scaling.predecessors() if key_of(node) == ("", "Mul")]
    return scaling if any(quantizer in node.predecessors() for node in scales) else None


def _only_user(node: ir.Node, op_type: str) -> ir.Node | None:
    users = node.outputs[0].consumers()
    return users[0] if [key_of(user) for user in users] == [("", op_type)] else None
