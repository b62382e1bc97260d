"""Cuts a model into its largest part without some nodes, and what runs before and after that."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import names, walk
from acdc.ir.arithmetic import operations
from acdc.ir.errors import Error
from acdc.ir.extraction import extract, is_constant, taken_by
from acdc.ir.shapes import Shapes


class Parts(NamedTuple):
    """The parts of a model. Each is fed by name, from the inputs and the earlier parts' outputs."""

    before: ir.Model | None
    middle: ir.Model
    after: ir.Model | None
    share: float
    """The middle part's share of the arithmetic."""


class Partitioner:
    """Cuts a model into parts. A set of nodes is an integer here, with a bit for each."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.shapes = model, Shapes(model)
        self._inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        varying, self.nodes = set(self._inputs), list[ir.Node]()
        """The nodes that depend on an input. The others go to each part that needs them."""
        for node in model.graph:
            if not varying.isdisjoint(walk.operands(node)):
                varying.update(node.outputs)
                self.nodes.append(node)
        self._weights = np.array([1 + operations(node, self.shapes) for node in self.nodes], float)
        self._earlier = {node: 1 << index for index, node in enumerate(self.nodes)}
        self._later = dict(self._earlier)
        for node in self.nodes:
            for maker in self._makers(node):
                self._earlier[node] |= self._earlier[maker]
        for node in reversed(self.nodes):
            for maker in self._makers(node):
                self._later[maker] |= self._later[node]

    def without(self, excluded: Collection[ir.Node]) -> Parts | None:
        """Splits off the largest middle part without the `excluded` nodes, if there is one.

        An excluded node goes before the middle with all that it needs, or after it with all that
        needs it. Those that need the least go before.
        """
        readers = (n for n in self.nodes if any(one in excluded for one in self._stored([n])))
        own = {*readers, *(node for node in self.nodes if node in excluded)}
        order = sorted(own, key=lambda n: (self._weight(self._earlier[n]), self._earlier[n]))
        befores = accumulate((self._earlier[node] for node in order), or_, initial=0)
        afters = accumulate((self._later[node] for node in reversed(order)), or_, initial=0)
        choices = zip(befores, reversed(list(afters)), strict=True)
        before, after = min(choices, key=lambda pair: self._weight(pair[0] | pair[1]))
        middle = (1 << len(self.nodes)) - 1 & ~before & ~after
        if not middle:
            return None
        first, second, third = (self._members(bits) for bits in (before, middle, after))
        return Parts(
            self._part("before", first) if first else None,
            self._part("middle", second, gives_constants=not third),
            self._part("after", third, gives_constants=True) if third else None,
            self._weight(middle) / self._weights.sum(),
        )

    def _makers(self, node: ir.Node) -> list[ir.Node]:
        makers = filter(None, map(ir.Value.producer, walk.operands(node)))
        return [maker for maker in makers if maker in self._earlier]

    def _flags(self, bits: int) -> np.ndarray:
        packed = np.frombuffer(bits.to_bytes(len(self.nodes) // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, bitorder="little")[: len(self.nodes)].astype(bool)

    def _weight(self, bits: int) -> float:
        return float(self._weights[self._flags(bits)].sum())

    def _members(self, bits: int) -> list[ir.Node]:
        return [self.nodes[index] for index in np.flatnonzero(self._flags(bits))]

    def _stored(self, nodes: Iterable[ir.Node], more: Iterable[ir.Value] = ()) -> set[ir.Node]:
        """The nodes that compute the constants of `nodes`, and the values in `more`."""
        found, pending = set(), [*more, *(x for node in nodes for x in walk.operands(node))]
        while pending:
            maker = pending.pop().producer()
            if maker and maker not in self._earlier and maker not in found:
                found.add(maker)
                pending += walk.operands(maker)
        return found

    def _part(self, name: str, nodes: Sequence[ir.Node], gives_constants: bool = False) -> ir.Model:
        graph, own = self._model.graph, set(nodes)
        needed = {x for node in self.nodes if node not in own for x in walk.operands(node)}
        outputs = [y for y in graph.outputs if y.producer() in own]
        outputs += (y for n in nodes for y in n.outputs if y in needed and not y.is_graph_output())
        rest = [y for y in graph.outputs if y.producer() not in self._earlier and gives_constants]
        own |= {node for node in self._stored(nodes, rest) if not is_constant(node)}
        ordered = [node for node in graph if node in own]
        taken = taken_by(ordered, rest)
        taken.sort(key=lambda x: self._inputs.index(x) if x in self._inputs else len(self._inputs))
        part = extract(self._model, name, ordered, taken, [*outputs, *rest])
        part.functions.update(self._model.functions)
        originals = {value.name: value for value in (*taken, *outputs, *rest)}
        for value in (*part.graph.inputs, *part.graph.outputs):
            self._declare(value, originals[value.name])
        return part

    def _declare(self, value: ir.Value, original: ir.Value) -> None:
        value.type = self.shapes[original].type or original.type
        value.shape = self.shapes.declaration(original) or original.shape
        if value.type is None:
            raise Error(f"the model cannot be cut at {value.name!r}, whose type is not known.")


def retype_interface(model: ir.Model, types: Mapping[str, ir.DataType]) -> None:
    """Gives inputs and outputs other types, by casts at the borders."""
    graph, taken = model.graph, names.Namer(map(walk.name, walk.values(model.graph)))
    for value in graph.inputs:
        if (new := types.get(walk.name(value), value.dtype)) and new != value.dtype:
            cast = ir.node("Cast", [value], {"to": int(value.dtype or 0)})
            value.replace_all_uses_with(cast.outputs[0])
            cast.replace_input_with(0, value)
            cast.outputs[0].name, value.type = taken.fresh(f"{value.name}/cast"), ir.TensorType(new)
            graph.insert_before(graph[0], cast)
    for index, value in enumerate(graph.outputs):
        if (new := types.get(name := walk.name(value), value.dtype)) and new != value.dtype:
            value.name, y = taken.fresh(f"{name}/uncast"), ir.val(name, new, value.shape)
            graph.append(ir.node("Cast", [value], {"to": int(new)}, outputs=[y]))
            graph.outputs[index] = y
