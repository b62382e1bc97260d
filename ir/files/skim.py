"""Reading a model's structure while seeking past its weights."""

import os
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

from acdc.ir.files.wire import DELIMITED, FIXED_BYTES, VARINT, read_varint, varint

_SMALL = 1024
"""The most bytes of a field that is always read. Shapes and axes are smaller."""

_HOLDERS = {"GraphProto", "FunctionProto", "NodeProto", "AttributeProto", "TensorProto"}
_NUMBERS = {"raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"}
_DEEPEST = 100  # protobuf's own limit
_ELSEWHERE = onnx.TensorProto(
    data_location=onnx.TensorProto.EXTERNAL, external_data=[{"key": "location", "value": ""}]
).SerializeToString()


def skim(file: BinaryIO) -> onnx.ModelProto:
    """Reads a model without its weights: each large tensor is marked as stored elsewhere."""
    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    return onnx.ModelProto.FromString(_message(file, end, onnx.ModelProto.DESCRIPTOR, 0))


def _message(file: BinaryIO, end: int, descriptor: Any, depth: int) -> bytes:
    kept, dropped = bytearray(), False
    while file.tell() < end:
        tag = read_varint(file)
        wire_type, field = tag & 7, descriptor.fields_by_number.get(tag >> 3)
        if wire_type == VARINT:
            kept += varint(tag) + varint(read_varint(file))
            continue
        size = read_varint(file) if wire_type == DELIMITED else FIXED_BYTES.get(wire_type)
        if size is None or (field is None and tag < 8) or file.tell() + size > end:
            raise DecodeError("a field is malformed, or ends after its message")
        is_large = size > _SMALL and field is not None and depth < _DEEPEST
        if is_large and field.name in _NUMBERS:
            file.seek(size, os.SEEK_CUR)
            dropped = True
            continue
        if is_large and field.message_type and field.message_type.name in _HOLDERS:
            content = _message(file, file.tell() + size, field.message_type, depth + 1)
        else:
            content = file.read(size)
        length = varint(len(content)) if wire_type == DELIMITED else b""
        kept += varint(tag) + length + content
    return bytes(kept) + _ELSEWHERE * dropped
