"""Checking what is fed to a model, before anything runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.files import raw_text
from acdc.ir.printer import type_text


def checked(feeds: Mapping[str, Any], inputs: Mapping[str, ir.Value]) -> dict[str, Any]:
    for name in feeds:
        if name not in inputs:
            hint = did_you_mean(name, inputs) or f" The inputs are {list(inputs)[:8]}."
            raise Error(f"the model has no input {name!r}.{hint}")
    return {name: fitted(given, inputs[name]) for name, given in feeds.items()}


def fitted(given: Any, declared: ir.Value) -> Any:
    """An array of the declared type. NumPy's default float64 and int64 are converted."""
    if not isinstance(declared.type, ir.TensorType):
        return given
    array, dtype, shape = np.asarray(given), declared.type.dtype, declared.shape
    if shape is not None and (
        len(shape) != array.ndim
        or any(isinstance(n, int) and 0 <= n != m for n, m in zip(shape, array.shape, strict=True))
    ):
        raise Error(f"{_wanted(declared)}, but its shape is {list(array.shape)}.")
    if dtype.is_string() or array.dtype == dtype.numpy():
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy())
        if dtype.is_floating_point() or np.array_equal(converted, array):
            return converted
    raise Error(f"{_wanted(declared)}, which cannot hold the given {array.dtype} values.")


def _wanted(declared: ir.Value) -> str:
    return f"{declared.name!r} must be {type_text(declared.type, declared.shape)}"


def named_sizes(feeds: Mapping[str, Any], inputs: Mapping[str, ir.Value]) -> dict[str, int]:
    """The size that each dimension name has in these feeds."""
    return {
        label: length
        for name, array in feeds.items()
        if isinstance(array, np.ndarray) and (shape := inputs[name].shape) is not None
        for size, length in zip(shape, array.shape, strict=True)
        if (label := exporters.size_name(size))
    }


def to_array(tensor: ir.TensorProtocol) -> Any:
    """A stored tensor as onnxruntime takes it."""
    if tensor.dtype.is_string():
        return np.vectorize(raw_text.decode, otypes=[object])(tensor.numpy())
    return tensor.numpy()
