"""Which values are fixed in the file."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.errors import Error

CONTENTS_LIMIT = 64
"""The most elements whose values are tracked: enough for shapes, and too few for weights."""

_LITERAL_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class Unread(ir.ExternalTensor):
    """A tensor of which only the type and the shape are known."""

    def numpy(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(f"that takes the values of {self.name!r}, which were not read.")

    __array__ = tobytes = numpy


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of a Constant node, or of an initializer that no caller can override."""
    tensor = _stored(value)
    # Passes look into small tensors, so one that was not read must count as unknown.
    return None if isinstance(tensor, Unread) and tensor.size <= CONTENTS_LIMIT else tensor


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    node = value.producer()
    if node is None:
        return None if value.is_graph_input() else value.const_value
    if (node.domain, node.op_type) != ("", "Constant"):
        return None
    for name, attribute in node.attributes.data.items():
        if attribute.is_ref():
            continue
        if name == "value":
            # `as_tensor` checks against a protocol, which is slow.
            return cast(ir.TensorProtocol, attribute.value)
        if name in _LITERAL_TYPES:
            return ir.Tensor(np.array(attribute.value, _LITERAL_TYPES[name]))
        if name in ("value_string", "value_strings"):
            return ir.StringTensor(np.char.encode(np.array(attribute.value, str)))
    return None


def recast(
    tensor: ir.TensorProtocol,
    dtype: ir.DataType,
    shape: Sequence[int],
    convert: Callable[[NDArray[Any]], NDArray[Any]],
) -> ir.TensorProtocol:
    """Converts a tensor to another type and shape. An `Unread` one stays unread."""
    if isinstance(tensor, Unread):
        return Unread("", None, None, dtype, shape=ir.Shape(shape), name=tensor.name or "")
    return ir.Tensor(np.asarray(convert(tensor.numpy()), dtype.numpy()).reshape(shape))
