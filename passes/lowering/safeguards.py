"""Works around the faults of onnxruntime's optimizer, with which a right model goes wrong."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import AddDefaultAttributesPass

from acdc.ir import ops, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.constants import stored_tensor
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.lowering.misinferred import replace_misinferred
from acdc.passes.policy import Policy

_BARRIERS = ("Sum", "Max", "Min", "Mean")
"""The ops that, with one input, are a copy that the optimizer keeps."""
_MAY_VANISH = {"Cast", "Dropout", "Expand", "Identity"}
_HAS_NEUTRAL_OPERAND = {"Add", "Div", "Mul", "Sub"}
_MOVES_ELEMENTS = {"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_TYPED_QUANTIZERS_SINCE = 21

_Use = tuple[ir.Node, int]


def safeguards(model: ir.Model, context: Context) -> None:
    if context.has_changed(model):
        _guard(model, context)
    if context.options.write_defaults:
        write_defaults(model)


def write_defaults(model: ir.Model) -> bool:
    """Writes out each default attribute but `layout`, which converters' older opsets lack."""

    def count() -> int:
        return sum(len(node.attributes) for node in walk.nodes(model.graph))

    before = count()
    AddDefaultAttributesPass()(model)
    for node in walk.nodes(model.graph):
        if not node.domain and walk.attribute(node, "layout") == 0:
            del node.attributes["layout"]
    return count() != before


def _guard(model: ir.Model, context: Context) -> None:
    replace_misinferred(model, context)
    op, policy = Builder(model), Policy(context.options)
    barrier = next((name for name in _BARRIERS if not policy.denies(("", name))), None)
    for node in list(walk.nodes(model.graph)):
        if node.op_type == "MatMulNBits" and None in map(stored_tensor, walk.inputs(node)[2:4]):
            node.attributes.pop("accuracy_level", None)  # its kernel for AVX2 would give zeros
        if find := _FAULTS.get(node.op_type):
            for user, index in list(find(node, op.shapes)):
                if barrier is None:
                    context.warn(
                        f"onnxruntime's optimizer may fail on {ops.describe(user)}. Allow "
                        f"{_BARRIERS[0]}, which prevents that."
                    )
                    continue
                op.scope = scope_of(user)
                op.insert_before(user, copy := op[barrier](user.inputs[index]))
                user.replace_input_with(index, copy.value)


def _padded_filters(pad: ir.Node, shapes: Shapes) -> Iterator[_Use]:
    """Yields a Pad's uses as filters, which the optimizer would fuse into the Conv's own pads."""
    uses = _final_uses(pad.outputs[0], shapes, also="Transpose")
    return ((node, index) for node, index in uses if node.op_type == "Conv" and index)


def _moved_signed_codes(node: ir.Node, shapes: Shapes) -> Iterator[_Use]:
    """Yields the moves of dequantized values that the optimizer would requantize wrongly."""
    codes, scale, zero = node.inputs[0], node.inputs[1], walk.input_at(node, 2)
    assert codes is not None and scale is not None
    is_typed = shapes.model.opset_imports.get("", 0) >= _TYPED_QUANTIZERS_SINCE
    dtype = shapes[codes].dtype
    is_hit = dtype == ir.DataType.INT32 or (dtype == ir.DataType.INT8 and is_typed and zero)
    if is_hit and stored_tensor(codes) is None and shapes[scale].shape in ((), (1,)):
        for user, index in _final_uses(node.outputs[0], shapes):
            is_moved = user.op_type in _MOVES_ELEMENTS and not index
            if is_moved and not any(map(_is_quantizer, user.outputs[0].consumers())):
                yield user, index


def _is_quantizer(node: ir.Node) -> bool:
    return node.op_type == "QuantizeLinear"


def _final_uses(value: ir.Value, shapes: Shapes, also: str = "") -> Iterator[_Use]:
    """The uses that are left once the optimizer has removed the ops that do nothing."""
    pending = [value]
    while pending:
        for node, index in pending.pop().uses():
            if node.op_type in _HAS_NEUTRAL_OPERAND:
                other = node.inputs[1 - index]
                known = None if other is None else shapes[other].constant
                may_vanish = known is not None and known.size == 1 and known.item() in (0, 1)
            else:
                may_vanish = node.op_type in (*_MAY_VANISH, also) and not index
            if may_vanish:
                pending.append(node.outputs[0])
            else:
                yield node, index


_FAULTS = {"Pad": _padded_filters, "DequantizeLinear": _moved_signed_codes}
