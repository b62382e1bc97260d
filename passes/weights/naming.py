"""The names of a weight, for `--wrt`, `--lora`, `acdc show` and `acdc.load`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.errors import did_you_mean
from acdc.ir.variables import is_identity
from acdc.passes.weights import roles

_Item = TypeVar("_Item")
_ON_THE_WAY = {"DequantizeLinear", "QuantizeLinear", "Transpose"}
_VECTORS = {"Add": "bias", "Mul": "weight"}
_INHERITED = "acdc.inherited_names"


class Names(NamedTuple):
    own: list[str]
    """The names of the weight itself, with the most telling one first."""
    layers: list[str]
    """The names of the layers that use it."""


def names_of(weight: ir.Value) -> Names:
    """A weight's names. One that its exporter only numbered is named after its layer."""
    stored = walk.name(weight)
    # PyTorch keeps one of several equal weights, and makes the others copies of it.
    copies = [walk.name(node.outputs[0]) for node in weight.consumers() if is_identity(node)]
    copies = [name for name in copies if not exporters.is_anonymous(name)]
    places = [place for use in roles.final_uses(weight, _ON_THE_WAY) for place in _places(*use)]
    derived = [f"{layer}.{part}" for layer, part in places] * exporters.is_anonymous(stored)
    own = [*derived, stored, *copies, *weight.meta.get(_INHERITED, ())]
    return Names(list(dict.fromkeys(own)), list(dict.fromkeys(layer for layer, _ in places)))


def inherit(weight: ir.Value, copy: ir.Value) -> None:
    """Gives a weight the names of a copy that it replaces."""
    weight.meta[_INHERITED] = (*weight.meta.get(_INHERITED, ()), *names_of(copy).own)


def matching(pattern: str, named: Mapping[_Item, Names]) -> list[_Item]:
    """The weights with such a name, or else those of the layers with such a name."""
    return [item for item, names in named.items() if fits(pattern, names.own)] or [
        item for item, names in named.items() if fits(pattern, names.layers)
    ]


def fits(pattern: str, names: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def nearest(pattern: str, named: Iterable[Sequence[str]]) -> str:
    """A hint for a pattern that matched no weight. Each weight's best name comes first."""
    every = list(named)
    examples = ", ".join(repr(names[0]) for names in every[:3])
    hint = did_you_mean(pattern, (name for names in every for name in names))
    return hint or (f" There are {examples}{', and more' * (len(every) > 3)}." if every else "")


def _places(node: ir.Node, index: int) -> Iterator[tuple[str, str]]:
    """The names of a layer, each with the part that this input plays in it."""
    part = roles.layer_part(node, index)
    if part == "weight":
        yield from ((name.removesuffix(".bias"), part) for name in _biases(node))
    elif part is None:
        part = _VECTORS.get(node.op_type) if _is_vector(node.inputs[index]) else None
    for module in exporters.modules_of(node):
        yield module, part or roles.parameter_name(node, index) or str(index)


def _biases(layer: ir.Node) -> list[str]:
    """The names of a layer's biases, which survive in a file whose nodes have lost theirs."""
    added = [node for node in layer.outputs[0].consumers() if node.op_type == "Add"]
    beside = [*layer.inputs[2:3], *(value for node in added for value in node.inputs)]
    return [walk.name(value) for value in beside if value and walk.name(value).endswith(".bias")]


def _is_vector(value: ir.Value | None) -> bool:
    tensor = None if value is None else value.const_value
    return tensor is None or sum(size != 1 for size in tensor.shape) <= 1
