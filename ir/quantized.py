"""The ops and the element types of quantized models."""

import re
from functools import cache

import onnx_ir as ir

_QUANTIZED_OP = re.compile("[Qq]uantize|^Q[A-Z]|NBits|Integer")


def is_quantized_op(node: ir.Node) -> bool:
    return _is_quantized(node.op_type)


@cache
def _is_quantized(op_type: str) -> bool:
    return bool(_QUANTIZED_OP.search(op_type))


@cache
def is_code_type(dtype: ir.DataType | None) -> bool:
    if dtype is None:
        return False
    return dtype.is_integer() or (dtype.is_floating_point() and dtype.bitwidth <= 8)
