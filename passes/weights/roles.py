"""Which stored tensors are weights. Exporters store statistics, masks and scales beside them."""

import re
from collections.abc import Container, Iterator

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, schemas, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.ops import key_of
from acdc.ir.quantized import is_code_type, is_quantized_op
from acdc.ir.variables import is_state_op, is_write

LITERAL = "/acdc.constant"
"""Marks the name of an initializer that the optimizer made of what was no weight."""
RESCALED = "/equalized"
"""Marks the name of a weight whose channels were scaled, so that no other adapter fits it."""

_ROLES: dict[str, dict[str, tuple[str, ...]]] = {
    "a BatchNorm statistic": {"BatchNormalization": ("input_mean", "input_var")},
    "an attribute-like input": {
        "Clip": ("min", "max"),
        "Dropout": ("ratio",),
        "OneHot": ("depth", "values"),
        "Pad": ("constant_value",),
        "Range": ("start", "limit", "delta"),
        "Resize": ("roi", "scales"),
        "Upsample": ("scales",),
    },
}
_AFFINE = {1: "weight", 2: "bias"}
_LAYERS: dict[str, dict[int, str]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "FusedGemm", "Gemm", "PRelu"), _AFFINE),
    **{f"{kind}Normalization": _AFFINE for kind in ("Batch", "Group", "Instance", "Layer", "RMS")},
    **{name: {0: "weight", 1: "weight"} for name in ("FusedMatMul", "MatMul")},
    **{name: {1: "weight"} for name in ("ConvInteger", "MatMulInteger", "MatMulNBits")},
    **{name: {1: "weight"} for name in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")},
    **{name: {1: "W", 2: "R", 3: "B"} for name in ("DynamicQuantizeLSTM", "GRU", "LSTM", "RNN")},
    "Gather": {0: "weight"},
}
_SAYS_HOW_TO_READ = re.compile("scale|zero_point|g_idx|indices|sequence_lens")
_VIEWS = {"Identity", "Cast", "CastLike", "Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_APPLIES_A_MASK = {"Add", "Sub", "Mul", "Where", "Equal"}


def is_candidate(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or is_code_type(tensor.dtype):
        return False
    return tensor.dtype.is_floating_point() and len(tensor.shape) > 0


def is_literal(value: ir.Value) -> bool:
    return LITERAL in walk.name(value)


def is_weight(value: ir.Value) -> bool:
    return is_candidate(value) and not other_role(value)


def parameter_name(node: ir.Node, index: int) -> str:
    history = schemas.history(key_of(node))
    parameter = history[-1].input(index) if history else None
    return parameter.name if parameter else ""


def layer_part(node: ir.Node, index: int) -> str | None:
    """What a layer calls the parameter in that input, if it takes one there."""
    return _LAYERS.get(node.op_type, {}).get(index)


def quantized_uses(value: ir.Value) -> list[ir.Node]:
    """The nodes that take an initializer for a quantized weight."""
    if value.const_value is None or not is_code_type(value.const_value.dtype):
        return []
    return [
        node
        for node, index in final_uses(value, through={"Gather", "Transpose"})
        if is_quantized_op(node) and not _SAYS_HOW_TO_READ.search(parameter_name(node, index))
    ]


def other_role(value: ir.Value) -> str | None:
    """What a candidate is, if it is no weight."""
    if is_literal(value):
        return "a constant of the code"
    uses = list(final_uses(value))
    for node, index in uses:
        name = parameter_name(node, index)
        for role, inputs in _ROLES.items():
            if name in inputs.get(node.op_type, ()):
                return role
        if _is_quantization_parameter(node, name):
            return "a quantization scale"
        if name in ("cos_cache", "sin_cache"):
            return "a rotary cache"
        if exporters.names_mask(name):
            return "a mask"
    if exporters.names_rotary_table(walk.name(value)):
        return "a rotary cache"
    if uses and all(node.op_type in _APPLIES_A_MASK for node, _ in uses) and _is_mask(value, uses):
        return "a mask"
    return None


def final_uses(value: ir.Value, through: Container[str] = ()) -> Iterator[tuple[ir.Node, int]]:
    """The uses of a value, seen through the ops that only pass on some of its elements."""
    pending = [value]
    while pending:
        for node, index in pending.pop().uses():
            if is_write(node) and index == 0:
                continue
            if (node.op_type in _VIEWS and not node.domain) or is_state_op(node):
                pending.extend(node.outputs[:1] if index == 0 else ())
            elif node.op_type in through and index == 0:
                pending.append(node.outputs[0])
            else:
                yield node, index


def _is_quantization_parameter(node: ir.Node, name: str) -> bool:
    if key_of(node) == ("", "Mul"):  # a weight's scale meets that of a quantized activation
        makers = [value.producer() for value in walk.inputs(node) if value.index() == 1]
        return any(maker and maker.op_type == "DynamicQuantizeLinear" for maker in makers)
    return is_quantized_op(node) and ("scale" in name or "zero_point" in name)


def _is_mask(value: ir.Value, uses: list[tuple[ir.Node, int]]) -> bool:
    tensor = value.const_value or stored_tensor(value)
    assert tensor is not None
    array = tensor.numpy().astype(np.float32, copy=False)
    blocked = exporters.blocked(array)
    if ((array == 0) | blocked).all():  # a bias that starts at zero is none of these
        return bool(blocked.any()) or all(node.op_type == "Where" for node, _ in uses)
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.shape[-1] < 2:
        return False
    lower = np.tri(array.shape[-1])
    return any((array == causal).all() for causal in (lower, lower.T, 1 - lower, 1 - lower.T))
