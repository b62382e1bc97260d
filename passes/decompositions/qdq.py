"""QDQ groups: DequantizeLinear, an op, QuantizeLinear. Each runs as one integer kernel."""

import onnx_ir as ir

from acdc.ir import walk

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
MIDDLE_CODES = {ir.DataType.INT8: 0, ir.DataType.UINT8: 128}
_ABSORBED = ("Relu", "Clip")
"""The ops that become part of the kernel if they stand before its QuantizeLinear."""


def is_in_group(node: ir.Node) -> bool:
    if node.op_type == "DequantizeLinear":
        return any(map(_is_center, _consumers(node)))
    if node.op_type == "QuantizeLinear":
        return any(map(_is_between, _producers(node)[:1]))
    return _is_between(node)


def _is_between(node: ir.Node) -> bool:
    is_absorbed = node.op_type in _ABSORBED and _is_quantized(node)
    return _is_center(node) or (is_absorbed and any(map(_is_center, _producers(node))))


def _is_center(node: ir.Node) -> bool:
    last = [node, *(user for user in _consumers(node) if user.op_type in _ABSORBED)]
    is_fed = any(maker.op_type == "DequantizeLinear" for maker in _producers(node))
    return is_fed and any(map(_is_quantized, last))


def _is_quantized(node: ir.Node) -> bool:
    return any(user.op_type == "QuantizeLinear" for user in _consumers(node))


def _producers(node: ir.Node) -> list[ir.Node]:
    return [maker for value in walk.inputs(node) if (maker := value.producer()) is not None]


def _consumers(node: ir.Node) -> list[ir.Node]:
    return [user for value in node.outputs for user in value.consumers()]
