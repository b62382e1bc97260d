"""Weights go around protobuf, which would copy them once to read a model and thrice to write it.

Protobuf sees a short stand-in for each weight's contents. These stay in the bytes that were read,
and take the stand-in's place again on the way out. The result is what protobuf would write.
"""

import io
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from acdc.ir.errors import Error
from acdc.ir.files import paging
from acdc.ir.files.wire import DELIMITED, FIXED_BYTES, VARINT, read_varint, varint

_WORTH_BYTES = 1 << 16
_TO_CONTENTS = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)

Piece = bytes | memoryview
Contents = Mapping[bytes, memoryview]
"""The bytes of the weights, by the stand-ins that take their place."""


class _Arriving(dict[bytes, memoryview]):
    """Contents that are whole once `filled` is done."""

    filled: Future[None] | None = None


class _Spliced(ir.TensorProtoTensor):
    def __init__(self, short: onnx.TensorProto, contents: Contents) -> None:
        super().__init__(short)
        self.short, self.buffer = short, contents[short.raw_data]
        self._filled = contents.filled if isinstance(contents, _Arriving) else None

    @property
    def contents(self) -> memoryview:
        if self._filled is not None:
            self._filled.result()
        return self.buffer

    @property
    def raw(self) -> onnx.TensorProto:
        whole = onnx.TensorProto()
        whole.CopyFrom(self.short)
        whole.raw_data = self.tobytes()
        return whole

    def tobytes(self) -> bytes:
        return bytes(self.contents)

    def numpy(self) -> Any:
        if self.dtype.bitwidth < 8:  # it must be unpacked
            return ir.TensorProtoTensor(self.raw).numpy()
        flat = np.frombuffer(self.contents, self.dtype.numpy().newbyteorder("<"))
        return flat.reshape(self.shape.numpy())


def read(
    file: io.BufferedReader, size: int, reader: Executor | None = None
) -> tuple[onnx.ModelProto, Contents]:
    """Reads a model, with each weight in pages of its own, which a runtime can use in place.

    A `reader` brings the weights in the background, and whatever needs one waits for it.
    """
    if size <= _WORTH_BYTES:
        return cut_out(file.read())
    whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    proto, fields = cut_out(whole)
    starts = [_address(field) - _address(whole) for field in fields.values()]
    buffers = paging.allocate(map(len, fields.values()))
    contents = _Arriving(zip(fields, (memoryview(x).toreadonly() for x in buffers), strict=True))
    fill = partial(_fill, os.dup(file.fileno()), starts, buffers)
    contents.filled = fill() if reader is None else reader.submit(fill)
    return proto, contents


def _fill(descriptor: int, starts: Sequence[int], buffers: Sequence[mmap.mmap]) -> None:
    try:
        with open(descriptor, "rb") as file:
            for start, buffer in zip(starts, buffers, strict=True):
                file.seek(start)
                if file.readinto(buffer) != len(buffer):
                    raise Error("it shrank while it was read. Wait until it is written.")
    except OSError as error:
        raise Error(f"cannot read it: {error.strerror}.") from error


def _address(buffer: mmap.mmap | memoryview) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


def cut_out(serialized: bytes | mmap.mmap) -> tuple[onnx.ModelProto, Contents]:
    contents = {}

    def stand_in(field: memoryview) -> Piece:
        if len(field) < _WORTH_BYTES:
            return field
        contents[key := uuid4().bytes] = field
        return key

    pieces = (
        _edited(serialized, stand_in) if len(serialized) > _WORTH_BYTES else [bytes(serialized)]
    )
    return onnx.ModelProto.FromString(b"".join(pieces)), contents


def attach(graph: ir.Graph, contents: Contents) -> None:
    """Gives the main graph's initializers the contents that `cut_out` took from them."""
    for value in graph.initializers.values() if contents else ():
        tensor = value.const_value
        if isinstance(tensor, ir.TensorProtoTensor) and tensor.raw.raw_data in contents:
            value.const_value = _Spliced(tensor.raw, contents)


def page_out(tensors: Iterable[ir.TensorProtocol], folder: Path) -> None:
    """Moves the contents of the weights that were read into memory to a file in that folder."""
    held = [tensor for tensor in tensors if isinstance(tensor, _Spliced)]
    copies = paging.on_disk([np.asarray(t.contents) for t in held], folder) if held else []
    for tensor, copy in zip(held, copies, strict=True):
        tensor.buffer = copy.data


def stand_ins(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.TensorProtoTensor, memoryview]]:
    """For each large weight in memory: its value, a short tensor, and the contents."""
    for value in graph.initializers.values():
        if isinstance(tensor := value.const_value, _Spliced):
            proto, contents = tensor.short, tensor.contents
        elif type(tensor) is ir.Tensor and _is_plain(tensor):
            proto = onnx.TensorProto(dims=tensor.shape.numpy(), data_type=tensor.dtype.value)
            proto.raw_data, contents = uuid4().bytes, np.ravel(tensor.numpy()).view(np.uint8).data
            if tensor.doc_string:
                proto.doc_string = tensor.doc_string
        else:
            continue
        short = ir.TensorProtoTensor(proto)
        short.metadata_props.clear()  # its proto has them, and both would be written
        short.metadata_props.update(tensor.metadata_props)
        yield value, short, contents


def _is_plain(tensor: ir.TensorProtocol) -> bool:
    """Whether it is large, and has the same bytes in memory as in a file."""
    is_unpacked = not tensor.dtype.is_string() and tensor.dtype.bitwidth >= 8
    return is_unpacked and tensor.nbytes >= _WORTH_BYTES and sys.byteorder == "little"


def put_back(serialized: bytes, contents: Contents) -> list[Piece]:
    if not contents:
        return [serialized]
    return _edited(serialized, lambda field: contents.get(bytes(field), field))


def _edited(serialized: bytes | mmap.mmap, edit: Callable[[memoryview], Piece]) -> list[Piece]:
    """Applies `edit` to the contents of the main graph's initializers in a serialized model."""
    stream: Any = io.BytesIO(serialized) if isinstance(serialized, bytes) else serialized
    view = memoryview(serialized)

    def message(end: int, path: Sequence[int]) -> list[Piece]:
        done = stream.tell()
        if not path:
            return [edit(view[done:end])]
        pieces: list[Piece] = []
        while stream.tell() < end:
            number, wire_type = divmod(read_varint(stream), 8)
            if wire_type not in (VARINT, DELIMITED, *FIXED_BYTES):
                break  # what the rest means is for protobuf to say
            start = stream.tell()
            size = FIXED_BYTES.get(wire_type) or read_varint(stream)
            if (after := stream.tell() + size * (wire_type != VARINT)) > end:
                raise DecodeError("a field ends after its message")
            if number == path[0] and wire_type == DELIMITED:
                inner = message(after, path[1:])
                pieces += [view[done:start], varint(sum(map(len, inner))), *inner]
                done = after
            stream.seek(after)
        return [*pieces, view[done:end]]

    return message(len(serialized), _TO_CONTENTS)
