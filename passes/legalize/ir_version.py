"""The oldest file format that holds a model. A runtime refuses a format later than its own."""

import onnx
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.files import lossless

_OVERRIDABLE_SINCE = 4
"""Before this version, an initializer is an input that no caller can feed."""
_OPTIONALS_SINCE = 8
_LAST_TYPE = {9: "FLOAT8E5M2FNUZ", 10: "INT4", 11: "FLOAT4E2M1", 12: "FLOAT8E8M0"}
"""The last element type of each IR version. Types are numbered in the order they came."""


def lower_ir_version(model: ir.Model, opset: int | None = None) -> None:
    """Lowers the IR version as far as it goes, or to that of `opset`. Metadata does not count."""
    if model.functions or getattr(model, "device_configurations", None):
        return
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    imports += (
        [onnx.helper.make_opsetid("", min(opset, onnx.defs.onnx_opset_version()))] if opset else []
    )
    needed = [onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)]
    needed.append(_OVERRIDABLE_SINCE)
    types = [v.type for graph in walk.graphs(model.graph) for v in walk.values(graph) if v.type]
    if any(isinstance(type, ir.OptionalType) for type in types):
        needed.append(_OPTIONALS_SINCE)
    dtypes = {type.dtype for type in types} | {tensor.dtype for tensor in lossless.tensors(model)}
    for dtype in filter(None, dtypes):
        holding = (version for version, last in _LAST_TYPE.items() if dtype <= ir.DataType[last])
        needed.append(0 if dtype <= ir.DataType.BFLOAT16 else next(holding, model.ir_version))
    model.ir_version = min(model.ir_version, max(needed))
