"""Reading a model's structure while seeking past its weights."""

import os
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

from acdc.ir.files.raw_text import varint

_SMALL = 1024
"""Bytes. Every tensor whose contents shape inference follows is smaller."""

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_HOLDERS = {"GraphProto", "FunctionProto", "NodeProto", "AttributeProto", "TensorProto"}
_NUMBERS = {"raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"}
_DEEPEST = 100  # protobuf's own limit
_ELSEWHERE = onnx.TensorProto(
    data_location=onnx.TensorProto.EXTERNAL, external_data=[{"key": "location", "value": ""}]
).SerializeToString()


def skim(file: BinaryIO) -> onnx.ModelProto:
    """The model, with each large tensor marked as stored elsewhere."""
    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    return onnx.ModelProto.FromString(_message(file, end, onnx.ModelProto.DESCRIPTOR, 0))


def _message(file: BinaryIO, end: int, descriptor: Any, depth: int) -> bytes:
    kept, dropped = bytearray(), False
    while file.tell() < end:
        tag = _read_varint(file)
        wire_type, field = tag & 7, descriptor.fields_by_number.get(tag >> 3)
        if wire_type == _VARINT:
            kept += varint(tag) + varint(_read_varint(file))
            continue
        size = _read_varint(file) if wire_type == _DELIMITED else _FIXED_BYTES.get(wire_type)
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
        length = varint(len(content)) if wire_type == _DELIMITED else b""
        kept += varint(tag) + length + content
    return bytes(kept) + _ELSEWHERE * dropped


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("a number does not end")
