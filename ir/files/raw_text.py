"""Text that is not UTF-8: onnxruntime takes it, and Python's protobuf reads but cannot write it.

While a model is in memory, a private-use character stands for each byte that does not decode.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from acdc.ir.files.wire import varint

_STAND_INS = {0xDC00 + byte: 0x10FE00 + byte for byte in range(0x80, 0x100)}
_SURROGATES = {stand_in: surrogate for surrogate, stand_in in _STAND_INS.items()}
_STAND_IN = re.compile("[\U0010fe80-\U0010feff]")


def decode(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape").translate(_STAND_INS)


def encode(text: str) -> bytes:
    return text.translate(_SURROGATES).encode(errors="surrogateescape")


def disguise(model: onnx.ModelProto) -> bool:
    """Make every string field valid. Returns whether one was not."""
    found = False
    for message, field, texts in _strings(model):
        if bytes in map(type, texts):
            found = True
            _store(message, field, [(decode(t) if type(t) is bytes else t).encode() for t in texts])
    return found


def restore(model: onnx.ModelProto) -> None:
    for message, field, texts in _strings(model):
        if any(map(_STAND_IN.search, texts)):
            _store(message, field, list(map(encode, texts)))


def _strings(root: Message) -> Iterator[tuple[Message, FieldDescriptor, Any]]:
    pending = [root]
    while pending:
        message = pending.pop()
        for field, value in _fields(message):
            if field.type == FieldDescriptor.TYPE_STRING:
                yield message, field, [value] if isinstance(value, str | bytes) else value
            elif field.type == FieldDescriptor.TYPE_MESSAGE:
                pending += [value] if isinstance(value, Message) else value


def _fields(message: Message) -> Any:
    if isinstance(message, onnx.TensorProto):  # ListFields would copy its contents
        return [(field, getattr(message, field.name)) for field in _tensor_fields()]
    return message.ListFields()


@cache
def _tensor_fields() -> list[Any]:
    fields = onnx.TensorProto.DESCRIPTOR.fields_by_name
    return [fields[name] for name in ("name", "doc_string", "metadata_props", "external_data")]


def _store(message: Message, field: FieldDescriptor, texts: list[bytes]) -> None:
    """Sets a string field through the wire format, which does not check for UTF-8."""
    message.ClearField(field.name)
    for text in texts:
        message.MergeFromString(varint(field.number << 3 | 2) + varint(len(text)) + text)
