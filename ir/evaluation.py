"""Runs one node on onnxruntime's own kernel, at compile time."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from acdc.ir import schemas
from acdc.ir.runtime_facts import RUNTIME_ERRORS

Array = NDArray[Any]

_IR_VERSION = 10
_KEPT_BYTES = 4096  # a larger model holds weights, which the cache should not pin
_FATAL = 4  # the log level
_TYPES = {schemas.type_string(dtype): dtype for dtype in ir.DataType if dtype}


def is_foreign(dtype: ir.DataType | None) -> bool:
    """Whether NumPy lacks a type, such as int4. onnxruntime takes and gives no array of it."""
    return dtype is not None and dtype.numpy().isbuiltin == 2


def fetching_all(
    model: onnx.ModelProto, open: Callable[[onnx.ModelProto], ort.InferenceSession]
) -> Callable[[Mapping[str, Any]], list[Any]]:
    """Returns a function that runs the model, fetching types that NumPy lacks through float32."""
    session = open(model)
    types = [_TYPES.get(output.type) for output in session.get_outputs()]
    foreign = {index: dtype for index, dtype in enumerate(types) if dtype and is_foreign(dtype)}
    for index in foreign:
        output = model.graph.output[index]
        ends = [output.name], [f"{output.name}/float"]
        model.graph.node.append(onnx.helper.make_node("Cast", *ends, to=ir.DataType.FLOAT))
        output.name = ends[1][0]
    session = open(model) if foreign else session

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        results = enumerate(session.run(None, feeds))
        return [x.astype(foreign[i].numpy()) if i in foreign else x for i, x in results]

    return run


def evaluate(
    node: ir.Node, schema: schemas.Schema, inputs: Sequence[Array | None]
) -> list[Array | None] | None:
    """Runs a node without subgraphs, and returns its outputs, or None if it cannot be run."""
    arrays = {f"in{index}": x for index, x in enumerate(inputs) if x is not None}
    if _traps(node, inputs) or any(x.dtype.kind in "OSU" for x in arrays.values()):
        return None
    call = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if x is None else f"in{index}" for index, x in enumerate(inputs)],
        output=[f"out{index}" if y.name else "" for index, y in enumerate(node.outputs)],
        attribute=map(ir.serde.serialize_attribute, node.attributes.data.values()),
    )
    types = {name: ir.DataType.from_numpy(x.dtype) for name, x in arrays.items()}
    fed = {name: x for name, x in arrays.items() if not is_foreign(types[name])}
    graph = onnx.helper.make_graph(
        [call],
        "alone",
        [onnx.helper.make_tensor_value_info(name, types[name], None) for name in fed],
        [onnx.ValueInfoProto(name=name) for name in call.output if name],
        [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in fed],
    )
    opsets = {"": 21, node.domain: schema.since}
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
    serialized = model.SerializeToString()
    try:
        run = (_kernel if len(serialized) > _KEPT_BYTES else _kept_kernel)(serialized)
        results = run({name: np.asarray(x, order="C") for name, x in fed.items()})
    except RUNTIME_ERRORS:
        return None
    if not all(isinstance(y, np.ndarray) and y.dtype.kind != "O" for y in results):
        return None
    return [results.pop(0) if name else None for name in call.output]


def _traps(node: ir.Node, inputs: Sequence[Array | None]) -> bool:
    """Whether an integer division would end the process, by a zero divisor or by overflow."""
    if node.op_type not in ("Div", "Mod") or len(inputs) != 2:
        return False
    a, b = inputs
    if a is None or b is None or a.dtype.kind not in "iu":
        return False
    return not b.all() or bool((b == -1).any() and (a == np.iinfo(a.dtype).min).any())


def _kernel(serialized: bytes) -> Callable[[Mapping[str, Any]], list[Any]]:
    def open(model: onnx.ModelProto) -> ort.InferenceSession:
        return ort.InferenceSession(model.SerializeToString(), _options(), ["CPUExecutionProvider"])

    return fetching_all(onnx.ModelProto.FromString(serialized), open)


_kept_kernel = lru_cache(256)(_kernel)


@cache
def _options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    return options
