"""Tensors as a file stores them: whether they hold what they declare, and sparse ones."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from acdc.ir import limits
from acdc.ir.errors import Error
from acdc.ir.files.splice import Contents

_DATA_KEYS = {"location", "offset", "length", "checksum", "basepath"}
_TYPED_FIELDS = (
    "float_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "double_data",
    "string_data",
)
_WAS_SPARSE = onnx.StringStringEntryProto(key="acdc.stored", value="sparse")


def check(tensor: onnx.TensorProto, contents: Contents | None = None) -> None:
    """Raises unless a tensor holds what it declares. onnx-ir would read an empty one as zeros."""
    shape, dtype = list(tensor.dims), ir.DataType(tensor.data_type)
    title = f"the tensor {tensor.name!r}" if tensor.name else "a tensor"
    if len(shape) > limits.RANK:
        raise Error(f"{title} has more than {limits.RANK} axes, which is acdc's limit.")
    if dtype == ir.DataType.UNDEFINED or min(shape, default=0) < 0:
        raise Error(f"{title} has no type, or a negative size. Export the model again.")
    size = math.prod(shape)
    if math.prod(filter(None, shape)) > limits.ELEMENTS:
        raise Error(f"{title} is declared with the sizes {shape}, which is beyond acdc's limit.")
    if tensor.data_location == onnx.TensorProto.EXTERNAL and not dtype.is_string():
        for key in {entry.key for entry in tensor.external_data} - _DATA_KEYS:
            raise Error(
                f"{title} has the unknown key {key!r} for its data. Export the model again."
            )
        return
    if tensor.HasField("raw_data") and not dtype.is_string():
        raw = tensor.raw_data
        held, needed = (
            len(contents.get(raw, raw) if contents else raw),
            -(-size * dtype.bitwidth // 8),
        )
    else:
        own = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        for field in (one for one in _TYPED_FIELDS if one != own and getattr(tensor, one)):
            raise Error(
                f"{title} is declared as {dtype.name.lower()}, but has values in {field}, which is "
                "for other types. Export the model again."
            )
        values = getattr(tensor, own)
        if dtype.name.startswith("FLOAT6") and not all(0 <= code < 64 for code in values):
            raise Error(f"{title} holds codes of more than 6 bits. Export the model again.")
        held = len(values)
        packed = not dtype.is_string() and dtype.bitwidth in (2, 4)
        needed = (
            -(-size * dtype.bitwidth // 8) if packed else size * (1 + ("COMPLEX" in dtype.name))
        )
    if held != needed:
        raise Error(
            f"{title} is declared as {dtype.name.lower()}{shape}, but holds "
            f"{'less' if held < needed else 'more'}. Export the model again."
        )


def dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    element = onnx.helper.tensor_dtype_to_np_dtype(ir.DataType(sparse.values.data_type)).itemsize
    limits.check_made(f"the sparse tensor {sparse.values.name!r}", sparse.dims, element)
    return math.prod(sparse.dims) * element


def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Converts a sparse tensor to a dense one, as onnxruntime does when it loads the model."""
    for part in (sparse.values, sparse.indices):
        check(part)
        if [entry.value for entry in part.external_data] == [""]:  # it was skimmed, and not read
            unread = onnx.TensorProto(name=sparse.values.name, dims=sparse.dims)
            unread.data_type, unread.data_location = sparse.values.data_type, part.data_location
            unread.external_data.extend(part.external_data)
            return unread
        if part.data_location == onnx.TensorProto.EXTERNAL:
            raise Error(
                f"acdc reads no sparse tensor from a data file, as {sparse.values.name!r} is."
            )
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    array = (
        np.full(sparse.dims, "", object)
        if values.dtype == object
        else np.zeros(sparse.dims, values.dtype)
    )
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
    if values.shape != flat.shape or (flat < 0).any():
        raise ValueError(f"the indices of the sparse tensor {sparse.values.name!r} do not fit it")
    array.flat[flat] = values
    tensor = onnx.numpy_helper.from_array(array, sparse.values.name)
    tensor.doc_string = sparse.values.doc_string
    tensor.metadata_props.extend(sparse.values.metadata_props)
    return tensor


def remember_sparse(tensor: onnx.TensorProto) -> None:
    if tensor.data_type != onnx.TensorProto.STRING:
        tensor.metadata_props.append(_WAS_SPARSE)


def make_sparse_again(graph: onnx.GraphProto) -> None:
    """Restores the sparse initializers, unless they are now inputs, outputs or in a data file."""
    interface = {info.name for info in (*graph.input, *graph.output)}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if _WAS_SPARSE in tensor.metadata_props:
            tensor.metadata_props.remove(_WAS_SPARSE)
            if tensor.name not in interface and tensor.raw_data:
                graph.sparse_initializer.insert(0, _sparse(tensor))
                del graph.initializer[index]


def _sparse(tensor: onnx.TensorProto) -> onnx.SparseTensorProto:
    flat = onnx.numpy_helper.to_array(tensor).ravel()
    indices = np.flatnonzero(flat.view(np.uint8).reshape(flat.size, -1).any(1))  # keeps -0.0
    values = onnx.numpy_helper.from_array(flat[indices], tensor.name)
    values.doc_string = tensor.doc_string
    values.metadata_props.extend(tensor.metadata_props)
    positions = onnx.numpy_helper.from_array(indices.astype(np.int64))
    return onnx.SparseTensorProto(values=values, indices=positions, dims=tensor.dims)
