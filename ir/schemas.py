"""What ONNX, onnxruntime and acdc say about each op, in one form."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import onnx
import onnx_ir as ir

from acdc.ir.runtime_facts import runtime_schemas, serialized_default

ACDC = "acdc"

OpKey = tuple[str, str]
"""An op's domain and type."""

_ADOPTED = {("", "LayerNormalization"): 17}
"""The opset that adopted each op which onnxruntime runs, and writes, in any opset."""

MEANING_CHANGED = {
    "DFT": 20,
    "GridSample": 20,
    "GroupNormalization": 21,
    "Hardmax": 13,
    "LogSoftmax": 13,
    "Resize": 13,
    "RoiAlign": 16,
    "Scan": 9,
    "Softmax": 13,
}
"""For some ops, the opset before which the same call means something else."""

ALL_REDUCE = (ACDC, "AllReduce")
"""The sum of a tensor over all replicas. The host carries it out, between two stages of a step."""

GRADIENT = (ACDC, "Gradient")
"""A gradient in a trace. It takes targets, a seed or nothing for each, and sources."""
CUSTOM_GRADIENT = (ACDC, "CustomGradient")
"""Attaches a custom gradient between two passes.

It takes a call's arguments and results, and passes the results on.
"""
ATTEND = (ACDC, "Attend")
"""Fused attention, within the gradients' pass.

It takes queries, keys, values, and a bias. To run in blocks, it also takes a survey of the bias.
"""
ROW_LOSSES = (ACDC, "RowLosses")
"""Fused cross-entropy, within the gradients' pass.

It takes an output layer's input, its scores, each row's class, and whether it is ignored. It gives
the loss of each row, and its slope for that input. Given the layer's matrix too, it also gives the
slope of all losses together for that.
"""
NORMALIZE = (ACDC, "Normalize")
"""Fused RMS normalization of vectors with an epsilon. It gives their root mean square too."""
SILU = (ACDC, "SiLU")
"""Fused `x * sigmoid(x)`, which gives the sigmoid too. It ends with the gradients' pass."""
PACK, UNPACK = (ACDC, "Pack"), (ACDC, "Unpack")
"""From a padded batch to a row for each distinct token, and back, within the gradients' pass."""


@dataclass(frozen=True)
class Parameter:
    name: str
    type_variable: str = ""
    """Parameters with the same type variable have one type. It is empty where types may differ."""
    types: frozenset[str] = frozenset()
    """The types allowed, as in "tensor(float)". Empty allows all."""
    variadic: bool = False
    optional: bool = False

    def allows(self, type: ir.TypeProtocol | ir.DataType) -> bool:
        return not self.types or type_string(type) in self.types

    @property
    def is_index(self) -> bool:
        """Whether it holds only positions, sizes or axes."""
        return bool(self.types) and self.types <= {"tensor(int32)", "tensor(int64)"}


_TENSOR_TYPES = {dtype: f"tensor({dtype.name.lower()})" for dtype in ir.DataType}


def type_string(type: ir.TypeProtocol | ir.DataType) -> str:
    if isinstance(type, ir.SequenceType | ir.OptionalType):
        holder = "seq" if isinstance(type, ir.SequenceType) else "optional"
        return f"{holder}({type_string(type.elem_type)})"
    dtype = type if isinstance(type, ir.DataType) else type.dtype
    return "" if dtype is None else _TENSOR_TYPES[dtype]


@dataclass(frozen=True)
class Attribute:
    type: ir.AttributeType
    default: Any = None
    required: bool = False


@dataclass(frozen=True, eq=False)
class Schema:
    since: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    standard: onnx.defs.OpSchema | None = None
    """ONNX's own schema, which can infer shapes, for the ops of the standard."""

    def input(self, index: int) -> Parameter | None:
        return _parameter(self.inputs, index)

    def output(self, index: int) -> Parameter | None:
        return _parameter(self.outputs, index)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is the standard's, and takes no subgraph."""
        kinds = {attribute.type for attribute in self.attributes.values()}
        return self.standard is not None and ir.AttributeType.GRAPH not in kinds

    @cached_property
    def many_outputs(self) -> bool:
        return len(self.outputs) > 1 or any(output.variadic for output in self.outputs)


@cache
def history(key: OpKey) -> list[Schema]:
    """Every version of an op, oldest first. Empty for a custom op."""
    return _standard().get(key) or _OWN.get(key) or _contributed().get(key, [])


@cache
def find(key: OpKey, version: int) -> Schema | None:
    """The schema that holds in opset `version`."""
    return next((schema for schema in reversed(history(key)) if schema.since <= version), None)


def of(node: ir.Node, opsets: Mapping[str, int]) -> Schema | None:
    """A node's schema. A node that was built for a later opset than its model's says so."""
    key = node.domain, node.op_type
    version = node.version or opsets.get(key[0], 1)
    return find(key, max(version, _ADOPTED[key]) if key in _ADOPTED else version)


def known_ops() -> list[OpKey]:
    return list({**_standard(), **_OWN, **_contributed()})


def _parameter(parameters: tuple[Parameter, ...], index: int) -> Parameter | None:
    if index < len(parameters):
        return parameters[index]
    return parameters[-1] if parameters and parameters[-1].variadic else None


def _attribute(source: Any, default: onnx.AttributeProto) -> Attribute:
    value = ir.serde.deserialize_attribute(default).value if default.type else None
    return Attribute(ir.AttributeType(int(source.type)), value, source.required)


def _table(sources: Iterable[Any], convert: Callable[[Any], Schema]) -> dict[OpKey, list[Schema]]:
    table = defaultdict(list)
    for source in sorted(sources, key=lambda source: source.since_version):
        table[source.domain, source.name].append(convert(source))
    return dict(table)


def _formal(source: Any, type_variable: str) -> Parameter:
    option = source.option.name
    types = frozenset(source.types)
    return Parameter(source.name, type_variable, types, option == "Variadic", option == "Optional")


@cache
def _standard() -> dict[OpKey, list[Schema]]:
    def formal(source: Any) -> Parameter:
        return _formal(source, source.type_str if source.is_homogeneous else "")

    def convert(source: onnx.defs.OpSchema) -> Schema:
        return Schema(
            source.since_version,
            tuple(map(formal, source.inputs)),
            tuple(map(formal, source.outputs)),
            {name: _attribute(a, a.default_value) for name, a in source.attributes.items()},
            source,
        )

    return _table(onnx.defs.get_all_schemas_with_history(), convert)


@cache
def _contributed() -> dict[OpKey, list[Schema]]:
    def formal(source: Any) -> Parameter:
        return _formal(source, source.typeStr if source.isHomogeneous else "")

    def convert(source: Any) -> Schema:
        return Schema(
            source.since_version,
            tuple(map(formal, source.inputs)),
            tuple(map(formal, source.outputs)),
            {
                name: _attribute(a, onnx.AttributeProto.FromString(serialized_default(a)))
                for name, a in source.attributes.items()
            },
        )

    return _table((s for s in runtime_schemas() if (s.domain, s.name) not in _standard()), convert)


_VARIABLE, _VALUE = Parameter("variable", "T"), Parameter("value", "T")
_NEW_VALUE = Parameter("new_value", "T", optional=True)
_ANY = Parameter("values", variadic=True)
_ASSIGN = Schema(1, (_VARIABLE, _VALUE), (_NEW_VALUE,))
_SCATTER = Schema(1, (_VARIABLE, Parameter("indices"), Parameter("rows", "T")), (_NEW_VALUE,))
_OWN = {
    (ACDC, "Read"): [Schema(1, (_VARIABLE,), (_VALUE,))],
    (ACDC, "Assign"): [_ASSIGN],
    (ACDC, "AssignAdd"): [_ASSIGN],
    (ACDC, "AssignSub"): [_ASSIGN],
    (ACDC, "ScatterUpdate"): [_SCATTER],
    (ACDC, "ScatterAdd"): [_SCATTER],
    (ACDC, "StopGradient"): [Schema(1, (_VALUE,), (_VALUE,))],
    ALL_REDUCE: [Schema(1, (_VALUE,), (_VALUE,))],
    ATTEND: [Schema(1, (_ANY,), (_VALUE,))],
    NORMALIZE: [Schema(1, (_ANY,), (_ANY,))],
    SILU: [Schema(1, (_ANY,), (_ANY,))],
    PACK: [Schema(1, (_ANY,), (_VALUE,))],
    UNPACK: [Schema(1, (_ANY,), (_VALUE,))],
    ROW_LOSSES: [Schema(1, (_ANY,), (_ANY,))],
    CUSTOM_GRADIENT: [
        Schema(1, (_ANY,), (_ANY,), {"acdc.gradient": Attribute(ir.AttributeType.GRAPH)})
    ],
    GRADIENT: [Schema(1, (_ANY,), (_ANY,), {"allow_unused": Attribute(ir.AttributeType.INT, 0)})],
    (ACDC, "Assert"): [
        Schema(1, (Parameter("condition"),), (), {"message": Attribute(ir.AttributeType.STRING)})
    ],
}
