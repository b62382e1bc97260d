"""Writing models. Nothing is replaced until every file is whole."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from acdc.ir import limits
from acdc.ir.errors import Error, in_file
from acdc.ir.files import data_files, lossless, ownership, splice
from acdc.ir.files.atomic import check_writable, staging
from acdc.ir.files.data_files import Tensors, in_memory

CAME_APART = "acdc.came_apart"
"""Marks a model whose source had a data file, though none of those tensors is left."""

_PROTOBUF_LIMIT = 2**31 - 2**27  # leaves room for the graph
_LENT_BYTES = 1 << 16
_ALIGNMENT = 4096  # lets onnxruntime map a weight in place of copying it


def needs_data_file(model: ir.Model) -> bool:
    """Whether a model's weights go in a data file: they came that way, or are too large."""
    tensors = data_files.large_tensors(model).values()
    came_so = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    came_so |= bool(model.meta.get(CAME_APART))
    return came_so or sum(tensor.nbytes for tensor in tensors) > _PROTOBUF_LIMIT


def whole_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all of its weights inside."""
    weights = data_files.large_tensors(model)
    if sum(tensor.nbytes for tensor in weights.values()) > _PROTOBUF_LIMIT:
        raise Error("the model is larger than one ModelProto can be (2 GB). Save it to a file.")
    loaded = {v: in_memory(t) for v, t in weights.items() if isinstance(t, ir.ExternalTensor)}
    with _holding(loaded, weights):
        return lossless.to_proto(model)


def weightless(model: ir.Model) -> onnx.ModelProto:
    """The model with its large tensors marked as stored elsewhere."""
    weights = data_files.large_tensors(model)
    with _holding({h: data_files.external(t, "", None) for h, t in weights.items()}, weights):
        return lossless.to_proto(model)


def size(model: ir.Model) -> int:
    """Estimates the total size of the model's files, in bytes."""
    return weightless(model).ByteSize() + data_files.weight_bytes(model)


def referring(model: ir.Model) -> tuple[bytes, Path | None] | None:
    """The model's bytes, with weights left in their data files, and the folder of those files.

    None if the other weights are too large for one ModelProto, or the files cannot be named so.
    """
    weights = data_files.large_tensors(model)
    apart = {holder: t for holder, t in weights.items() if isinstance(t, ir.ExternalTensor)}
    if sum(t.nbytes for holder, t in weights.items() if holder not in apart) > _PROTOBUF_LIMIT:
        return None
    if not apart:
        return b"".join(_serialized(model)), None
    files = {tensor.path: Path(tensor.path).resolve() for tensor in apart.values()}
    try:
        folder = Path(os.path.commonpath([file.parent for file in files.values()]))
        "".join(map(str, files.values())).encode()
    except ValueError:  # they are on several drives, or onnxruntime cannot encode their paths
        return None
    placed: Tensors = {
        holder: data_files.external(t, files[t.path].relative_to(folder), t.offset)
        for holder, t in apart.items()
    }
    with _holding(placed, weights):
        return b"".join(_serialized(model)), folder


@contextmanager
def lending(model: ir.Model) -> Iterator[dict[str, memoryview]]:
    """Exposes in-memory weights as the contents of files that the model names during the block."""
    own: Tensors = {
        holder: tensor
        for holder, tensor in data_files.large_tensors(model).items()
        if isinstance(holder, ir.Value)
        and holder.graph is model.graph
        and not holder.is_graph_input()
        if tensor.nbytes > _LENT_BYTES and tensor.dtype.bitwidth >= 8
        if not isinstance(tensor, ir.ExternalTensor)
    }
    files = {f"acdc.lent.{number}": holder for number, holder in enumerate(own)}
    arrays = {
        name: np.require(own[holder].numpy(), requirements=["C", "A"])
        for name, holder in files.items()
    }
    with _holding({holder: _Lent(own[holder], name) for name, holder in files.items()}, own):
        yield {name: array.reshape(-1).view(np.uint8).data for name, array in arrays.items()}


def mapped_files(model: ir.Model, folder: Path) -> dict[str, memoryview]:
    """The contents of the data files, by the names that `referring` gives them."""
    tensors = data_files.large_tensors(model).values()
    files = {Path(t.path).resolve() for t in tensors if isinstance(t, ir.ExternalTensor)}
    return {str(file.relative_to(folder)): memoryview(data_files.mapped(file)) for file in files}


class _Lent(ir.TensorProtoTensor):
    def __init__(self, tensor: ir.TensorProtocol, file: str) -> None:
        proto = onnx.TensorProto(
            name=tensor.name, dims=tensor.shape.numpy(), data_type=tensor.dtype.value
        )
        proto.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", file), ("length", str(tensor.nbytes))):
            proto.external_data.add(key=key, value=value)
        super().__init__(proto)


def check_destination(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() == ".onnxtxt":
        with in_file(path):
            raise Error("acdc writes binary ONNX. Name it *.onnx, and read it with `acdc show`.")


def save(
    models: Mapping[Path, ir.Model],
    spared: frozenset[Path] = frozenset(),
    in_place: bool = False,
    bound_for: Path | None = None,
    layout: Mapping[str, str] = {},
) -> list[Path]:
    """Write models into one folder, and replace no `spared` file. Returns the files written.

    In place, weights stay in the data file that they are in: another model may read it too.
    If the files are to move on, `bound_for` is that folder, whose data files then count.
    `layout` has the data file that each tensor is to be in, where that name may be used.
    """
    *_, last = models
    check_destination(last)
    for path in filter(lambda path: path.resolve() in spared, models):
        with in_file(path):
            raise Error("it is part of the source model. Choose another name.")
    written: list[Path] = []
    home = bound_for or last.parent
    owners = ownership.Owners(home, [home / path.name for path in models])
    with staging(last) as folder:
        if last.is_file() and not ownership.is_model(last):
            owners.check_unread(last)
        for path, model in models.items():
            apart = data_files.large_tensors(model) if layout or needs_data_file(model) else {}
            found = {
                h: in_place and data_files.as_found_from(path.parent, t) for h, t in apart.items()
            }
            placed: Tensors = {holder: tensor for holder, tensor in found.items() if tensor}
            rest = {holder: t for holder, t in apart.items() if holder not in placed}
            for name, tensors in _by_data_file(rest, layout, home / path.name, spared, owners):
                written.append(path.with_name(name))
                placed |= _write_data(tensors, folder / name)
            with _holding(placed, apart), (folder / path.name).open("wb") as file:
                file.writelines(_serialized(model))
            written.append(path)
    return written


def _serialized(model: ir.Model) -> list[splice.Piece]:
    cut = list(splice.stand_ins(model.graph))
    originals: dict[Any, Any] = {value: value.const_value for value, _, _ in cut}
    try:
        with _holding({value: short for value, short, _ in cut}, originals):
            outline = lossless.to_proto(model).SerializeToString()
        pieces = splice.put_back(outline, {short.raw.raw_data: held for _, short, held in cut})
    except EncodeError:
        pieces = None
    if pieces is None or sum(map(len, pieces)) > limits.FILE_BYTES:
        raise Error(
            "even without its weights, the model is larger than an ONNX file can be (2 GB)."
        )
    return pieces


def data_files_of(model: Path, spared: frozenset[Path], owners: ownership.Owners) -> list[Path]:
    """The data files that acdc named after the model, and that no other model needs."""
    own_name = re.compile(rf"{re.escape(model.name)}\.data\d*")
    named = (f for f in model.parent.glob("*.data*") if own_name.fullmatch(f.name))
    return sorted(file for file in named if owners.is_own(file) and file.resolve() not in spared)


def _by_data_file(
    tensors: Tensors,
    layout: Mapping[str, str],
    model: Path,
    spared: frozenset[Path],
    owners: ownership.Owners,
) -> list[tuple[str, Tensors]]:
    """Groups tensors by data file. One that the layout does not place goes into the first."""

    def is_usable(name: str) -> bool:
        file = model.parent / name
        is_free = not os.path.lexists(file) or owners.is_own(file)
        return file.name == name != model.name and is_free and file.resolve() not in spared

    files: dict[str, Tensors] = {n: {} for n in dict.fromkeys(layout.values()) if is_usable(n)}
    if tensors and not files:
        files[_data_name(model, spared, owners)] = {}
    for holder, tensor in tensors.items():
        name = layout.get((holder.name if isinstance(holder, ir.Value) else tensor.name) or "", "")
        files[name if name in files else next(iter(files))][holder] = tensor
    return list(files.items())


def _data_name(model: Path, spared: frozenset[Path], owners: ownership.Owners) -> str:
    """A name for the model's data file: that of the one it replaces, or else a free one."""
    paths = (model.with_name(f"{model.name}.data{n if n > 1 else ''}") for n in count(1))
    free = (path for path in paths if not os.path.lexists(path) and path.resolve() not in spared)
    return next(chain(data_files_of(model, spared, owners), free)).name


def _write_data(tensors: Tensors, path: Path) -> Tensors:
    placed: Tensors = {}
    with path.open("wb") as file:
        for holder, tensor in tensors.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            placed[holder] = data_files.external(tensor, path.name, file.tell())
            if isinstance(tensor, ir.ExternalTensor):
                tensor.tofile(file)
            else:
                file.write(tensor.tobytes())
    return placed


@contextmanager
def _holding(tensors: Tensors, originals: Tensors) -> Iterator[None]:
    try:
        for holder, tensor in tensors.items():
            data_files.hold(holder, tensor)
        yield
    finally:
        for holder in tensors:
            data_files.hold(holder, originals[holder])
