"""Models of one node, for `acdc probe`: the standard's node tests, and what exporters write."""

import warnings
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from acdc.ir import ops, schemas
from acdc.runtime.fitting.remedies import USUAL_TYPES

USUAL_OPSET, _OF_NARROW_CODES = 18, 21
_DTYPES = [np.dtype({"float": "float32"}.get(name, name)) for name in USUAL_TYPES]
_CODES = {"uint8": (0, 200), "int8": (-60, 60), "uint4": (0, 16), "int4": (-8, 8)}
_RETYPED = (np.int64, np.int32, np.bool_)


class OpTest(NamedTuple):
    node: onnx.NodeProto
    opset: int
    arrays: dict[str, Any]
    fed: tuple[str, ...]
    """The names of the arrays that are fed. The others are stored."""
    pattern: tuple[onnx.NodeProto, ...] = ()
    """All the nodes, if the op has others around it. Without a remedy, they are a QDQ group."""
    remedy: str = ""
    """For a pattern: a form to deny, or a key of [policy] to set."""

    @property
    def op(self) -> str:
        return ops.display_name((self.node.domain, self.node.op_type))

    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.arrays.items()
            if name in self.fed
        ]
        stored = [
            numpy_helper.from_array(x, n) for n, x in self.arrays.items() if n not in self.fed
        ]
        nodes = self.pattern or (self.node,)
        outputs = [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output if name]
        graph = helper.make_graph(nodes, "op_test", inputs, outputs, stored)
        versions = {self.node.domain: 1, "": self.opset}
        imports = [helper.make_opsetid(*pair) for pair in versions.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=8)


def usual() -> Iterator[OpTest]:
    """Yields the tests in `forms.txt`, which has the nodes that exporters usually write."""
    for line in files(__package__).joinpath("forms.txt").read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            given, call, *remedy = line.split(" | ")
            random = np.random.default_rng(0)  # so that a new line changes no other
            graph = onnx.parser.parse_graph(f"g () => () <{given}> {{ {call} }}")
            arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
            arrays |= {
                info.name: _drawn(info, random)
                for info in graph.value_info
                if info.name not in arrays
            }
            ordered = {name: arrays[name] for name in (*graph.node[0].input, *arrays) if name}
            fed = tuple(name for name in ordered if name.startswith("x"))
            own = next(node for node in graph.node if "y" in node.output)
            pattern = tuple(graph.node) if len(graph.node) > 1 else ()
            is_late = any(x.dtype not in _DTYPES for x in arrays.values())
            first = min((s.since for s in schemas.history(("", own.op_type))), default=0)
            opset = max(_OF_NARROW_CODES if is_late else USUAL_OPSET, 0 if own.domain else first)
            yield OpTest(own, opset, ordered, fed, pattern, *remedy)


def _drawn(info: onnx.ValueInfoProto, random: np.random.Generator) -> Any:
    tensor = info.type.tensor_type
    shape, dtype = (
        [d.dim_value for d in tensor.shape.dim],
        helper.tensor_dtype_to_np_dtype(tensor.elem_type),
    )
    if dtype.kind != "f":
        return np.asarray(random.integers(*_CODES.get(dtype.name, (0, 2)), shape), dtype)
    return np.asarray(random.uniform(0.1 if info.name.endswith("p") else -2, 2, shape), dtype)


def standard() -> Iterator[OpTest]:
    """Yields the standard's node tests, with the first input fed and with all but integers."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    for test in tests:
        assert test.model is not None and test.data_sets is not None
        graph, given = test.model.graph, test.data_sets[0][0]
        is_usual = all(isinstance(x, np.ndarray | np.generic) and x.dtype in _DTYPES for x in given)
        if len(graph.node) != 1 or not len(given) or not is_usual:
            continue
        arrays = {info.name: np.asarray(x) for info, x in zip(graph.input, given, strict=True)}
        opset = next(
            (one.version for one in test.model.opset_import if not one.domain), USUAL_OPSET
        )
        first, *others = arrays
        data = (
            n
            for n in others
            if arrays[n].dtype.kind != "i" or arrays[first].dtype == arrays[n].dtype
        )
        for fed in dict.fromkeys([(first,), (first, *data)]):
            yield OpTest(graph.node[0], opset, arrays, fed)


def in_other_types(test: OpTest) -> Iterator[OpTest]:
    for dtype in _RETYPED if any(x.dtype == np.float32 for x in test.arrays.values()) else ():
        arrays = {
            name: _whole(x, dtype) if x.dtype == np.float32 else x
            for name, x in test.arrays.items()
        }
        yield test._replace(arrays=arrays)


def _whole(x: Any, dtype: Any) -> Any:
    """Converts floats to bools, or to integers that are never zero, since they may divide."""
    numbers = np.ceil(np.abs(np.nan_to_num(x).clip(-9, 9)) * 2 + 0.1) * np.where(x < 0, -1, 1)
    return np.asarray(x > 0 if dtype == np.bool_ else numbers, dtype)
