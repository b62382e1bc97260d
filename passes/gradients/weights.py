"""Which initializers are weights. Exporters store statistics, masks and scales beside them."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, schemas, walk
from acdc.ir.ops import key_of
from acdc.ir.variables import is_state_op, is_write
from acdc.passes.gradients.codes import is_code_type, is_quantized_op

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
_VIEWS = {"Identity", "Cast", "CastLike", "Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_APPLIES_A_MASK = {"Add", "Sub", "Mul", "Where", "Equal"}


def is_candidate(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or is_code_type(tensor.dtype):
        return False
    return tensor.dtype.is_floating_point() and len(tensor.shape) > 0


def other_role(value: ir.Value) -> str | None:
    """What a candidate is, if it is no weight."""
    uses = list(final_uses(value))
    for node, index in uses:
        history = schemas.history(key_of(node))
        parameter = history[-1].input(index) if history else None
        name = parameter.name if parameter else ""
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


def final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The uses of a value, seen through the ops that only pass on some of its elements."""
    pending = [value]
    while pending:
        for node, index in pending.pop().uses():
            if is_write(node) and index == 0:
                continue
            if (node.op_type in _VIEWS and not node.domain) or is_state_op(node):
                pending.extend(node.outputs[:1] if index == 0 else ())
            else:
                yield node, index


def _is_quantization_parameter(node: ir.Node, name: str) -> bool:
    if key_of(node) == ("", "Mul"):  # a weight's scale meets that of a quantized activation
        makers = [value.producer() for value in walk.inputs(node) if value.index() == 1]
        return any(maker and maker.op_type == "DynamicQuantizeLinear" for maker in makers)
    return is_quantized_op(node) and ("scale" in name or "zero_point" in name)


def _is_mask(value: ir.Value, uses: list[tuple[ir.Node, int]]) -> bool:
    assert value.const_value is not None
    array = value.const_value.numpy().astype(np.float32, copy=False)
    blocked = exporters.blocked(array)
    if ((array == 0) | blocked).all():  # a bias that starts at zero is none of these
        return bool(blocked.any()) or all(node.op_type == "Where" for node, _ in uses)
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.shape[-1] < 2:
        return False
    lower = np.tri(array.shape[-1])
    return any((array == causal).all() for causal in (lower, lower.T, 1 - lower, 1 - lower.T))
