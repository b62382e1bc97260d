"""Tensors that live in a data file beside the model. Large ones stay there until needed."""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.constants import CONTENTS_LIMIT, Unread
from acdc.ir.errors import Error
from acdc.ir.files import lossless
from acdc.ir.files.paging import FileMap

INLINE_BYTES = 1024
"""The size below which a tensor stays in the model file, for onnxruntime's shape inference."""

LFS_POINTER = b"version https://git-lfs"
LFS_REMEDY = "Run `git lfs pull`, or give actions/checkout `lfs: true`."

Holder = ir.Value | ir.Node
"""What holds a tensor: an initializer, or a Constant node."""
Tensors = dict[Holder, ir.TensorProtocol]

_FILES, _LOCATION = "acdc.data_files", "acdc.location"
_MAPS: WeakValueDictionary[tuple[Path, int, int, int], mmap.mmap] = WeakValueDictionary()


class _InFile(ir.ExternalTensor):
    """An external tensor that shares one map of its file, where onnx-ir would open one each."""

    def numpy(self) -> Any:
        if not self.size or self.dtype.bitwidth < 8:  # nothing to map, or it must be unpacked
            return in_memory(self).numpy()
        dtype = self.dtype.numpy().newbyteorder("<")
        try:
            flat = np.frombuffer(mapped(Path(self.path)), dtype, self.size, self.offset or 0)
        except (OSError, ValueError) as error:
            raise Error(f"cannot read {self.name!r} from {self.path!r}: {error}.") from error
        return flat.reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return in_memory(self).tobytes()


def mapped(path: Path) -> mmap.mmap:
    """Maps a file into memory, once for all its tensors, for as long as an array uses it."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        key = path, status.st_ino, status.st_size, status.st_mtime_ns
        if (found := _MAPS.get(key)) is None:
            found = _MAPS[key] = FileMap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return found


def large_tensors(model: ir.Model) -> Tensors:
    """The tensors that are large enough to be stored in a data file, by their holders."""
    found: dict[Holder, ir.TensorProtocol | None] = {}
    for graph in (graphs := [model.graph]):
        found |= {value: value.const_value for value in graph.initializers.values()}
        for node in [node for node in graph if node.attributes.data]:
            held = node.attributes.data.get("value")
            if held and (node.domain, node.op_type) == ("", "Constant") and not held.is_ref():
                found[node] = held.value if held.type == ir.AttributeType.TENSOR else None
            else:
                graphs += walk.bodies(node)
    return {
        holder: tensor
        for holder, tensor in found.items()
        if tensor is not None and not tensor.dtype.is_string() and tensor.nbytes >= INLINE_BYTES
    }


def hold(holder: Holder, tensor: ir.TensorProtocol, attribute: str = "value") -> None:
    if isinstance(holder, ir.Value):
        holder.const_value = tensor
    else:
        note = holder.attributes[attribute].doc_string
        holder.attributes.add(ir.AttrTensor(attribute, tensor, note))


def attach(model: ir.Model, path: Path, weights: bool) -> None:
    """Find the data of a model that was read from `path`."""
    files: dict[str, Path] = {}

    def located(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        location = os.fspath(tensor.location)
        data = files[location] = files.get(location) or _find(path, location, tensor.name)
        if tensor.dtype.is_string() or (tensor.length or tensor.nbytes) != tensor.nbytes:
            raise Error(f"the length of {tensor.name!r} does not fit its type. Export it again.")
        if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise Error(
                f"its data file {location!r} ends before {tensor.name!r} does. Copy it again."
            )
        found = external(tensor, data, tensor.offset)
        found.meta[_LOCATION] = location
        return found

    def read_if_small(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        """Reads a small tensor, which may be a shape or axes, and leaves any other `Unread`."""
        if tensor.size <= CONTENTS_LIMIT:
            with suppress(Error, OSError):
                return in_memory(located(tensor))
        return Unread("", None, None, tensor.dtype, shape=tensor.shape, name=tensor.name or "")

    large = large_tensors(model)
    for holder, tensor, attribute in _external_tensors(model):
        if not weights:
            hold(holder, read_if_small(tensor), attribute)
        else:
            hold(
                holder,
                located(tensor) if holder in large else in_memory(located(tensor)),
                attribute,
            )
    model.meta[_FILES] = frozenset(files.values())


def _external_tensors(model: ir.Model) -> list[tuple[Holder, ir.ExternalTensor, str]]:
    every: list[tuple[Holder, ir.TensorProtocol | None, str]] = []
    for graph in walk.every_graph(model):
        every += ((value, value.const_value, "") for value in graph.initializers.values())
        every += ((node, a.value, a.name) for node, a in lossless.tensor_attributes(graph))
    return [(holder, t, name) for holder, t, name in every if isinstance(t, ir.ExternalTensor)]


def sources(model: ir.Model) -> frozenset[Path]:
    """The data files that the model came with, or draws on now."""
    tensors = large_tensors(model).values()
    present = (Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor))
    return frozenset([*model.meta.get(_FILES, ()), *present])


def as_found_from(folder: Path, tensor: ir.TensorProtocol) -> ir.ExternalTensor | None:
    """The tensor with the location that its source gave, if that is valid from `folder` too."""
    if not isinstance(tensor, ir.ExternalTensor) or _LOCATION not in tensor.meta:
        return None
    location = tensor.meta[_LOCATION]
    # A link out of the folder was good only while the model was a link too.
    data = Path(tensor.path)
    is_there = (folder / location).resolve() == data and data.is_relative_to(folder.resolve())
    return external(tensor, location, tensor.offset) if is_there else None


def _find(model: Path, location: str, name: str | None) -> Path:
    data = (model.parent / location).resolve()
    # The Hugging Face cache links a model and its data into one other folder.
    inside = any(map(data.is_relative_to, (model.parent.resolve(), model.resolve().parent)))
    climbs = Path(os.path.normpath(location)).parts[:1] == ("..",)
    if Path(location).is_absolute() or climbs or not inside:
        raise Error(
            f"{name!r} is stored in {location!r}, outside the model's folder. "
            "Keep the data beside the model, under a relative path."
        )
    if not data.is_file():
        raise Error(f"its data file {location!r} is missing. Put it beside the model.")
    with data.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise Error(f"its data file {location!r} is a Git LFS pointer. {LFS_REMEDY}")
    return data


def external(tensor: ir.TensorProtocol, file: Path | str, offset: int | None) -> ir.ExternalTensor:
    """A tensor of the same type and shape, whose contents are at `offset` in `file`."""
    return _InFile(
        file,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def in_memory(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    """Reads an external tensor into a copy that no longer needs the file."""
    proto = ir.serde.serialize_tensor(tensor)
    proto.ClearField("external_data")
    proto.ClearField("data_location")
    try:
        with Path(tensor.path).open("rb") as file:
            file.seek(tensor.offset or 0)
            proto.raw_data = file.read(tensor.nbytes)
    except OSError as error:
        raise Error(f"cannot read {tensor.path!r}: {error.strerror}.") from error
    loaded = ir.TensorProtoTensor(proto)
    loaded.metadata_props.clear()  # its proto has them, and both would be written
    return loaded


def reinterpreted(
    tensor: ir.TensorProtocol, dtype: ir.DataType, shape: Sequence[int]
) -> ir.TensorProtocol:
    """Views a tensor's bytes as integers of a few bits, without copying them."""
    if isinstance(tensor, ir.ExternalTensor):
        return _InFile(
            tensor.path, tensor.offset, tensor.nbytes, dtype, shape=ir.Shape(shape), name=""
        )
    return ir.LazyTensor(
        lambda: ir.PackedTensor(tensor.numpy().ravel(), dtype, shape=shape), dtype, ir.Shape(shape)
    )


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in large_tensors(model).values())
