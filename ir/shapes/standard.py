"""Asks ONNX's own inference about one node. Models repeat themselves, so answers are kept."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
import onnx_ir as ir

from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.sizes import Size

_KEPT_BYTES = 4096  # a larger node holds weights or tables, which the cache should not pin


class Operand(NamedTuple):
    type: Any
    shape: Any
    """None, or a tuple of numbers and names."""
    data: bytes | None

    @classmethod
    def of(cls, fact: Fact, symbol_names: dict[Size, str]) -> Self:
        """Converts a fact, and adds a name for each of its symbols to `symbol_names`."""
        sizes = [
            n if isinstance(n, int) else symbol_names.setdefault(n, f"size{len(symbol_names)}")
            for n in fact.shape or ()
        ]
        shape = None if fact.shape is None else tuple(sizes)
        constant = fact.constant
        return cls(fact.type, shape, None if constant is None else constant.tobytes())


def infer(
    node: ir.Node, schema: onnx.defs.OpSchema, operands: Sequence[Operand | None]
) -> list[onnx.TypeProto]:
    call = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if operand is None else f"in{i}" for i, operand in enumerate(operands)],
        output=[f"out{i}" for i in range(len(node.outputs))],
        attribute=map(ir.serde.serialize_attribute, node.attributes.data.values()),
    ).SerializeToString()
    ask = _ask if len(call) > _KEPT_BYTES else _remembered
    return ask(call, schema, tuple(operands))


def _ask(
    serialized: bytes, schema: onnx.defs.OpSchema, operands: tuple[Operand | None, ...]
) -> list[onnx.TypeProto]:
    call, types, data = onnx.NodeProto.FromString(serialized), {}, {}
    for name, operand in zip(call.input, operands, strict=True):
        if operand is not None:
            types[name] = proto = onnx.TypeProto()
            ir.serde.serialize_type_into(proto, operand.type)
            if operand.shape is not None:
                ir.serde.serialize_shape_into(proto, ir.Shape(operand.shape))
            if operand.data is not None:
                array = np.frombuffer(operand.data, operand.type.dtype.numpy())
                data[name] = onnx.numpy_helper.from_array(array.reshape(operand.shape))
    opset = onnx.helper.make_opsetid(call.domain, schema.since_version)
    found = onnx.shape_inference.infer_node_outputs(schema, call, types, data, None, [opset])
    return [found.get(name, onnx.TypeProto()) for name in call.output]


_remembered = lru_cache(4096)(_ask)
