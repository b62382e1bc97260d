"""Keeps onnxruntime from taking two sizes for one because they share a name.

It hands the inputs' names on from node to node, and gives values with the same names one buffer.
The run then fails where they differ. So each size inside gets a name of its own. So does the
result of an op whose inference hands a name on to another size.
"""

from collections import Counter
from functools import cache
from itertools import count

import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.shapes import Fact, Shapes, Size
from acdc.passes.lowering.declarations import may_be_declared

_MAY_MISNAME = ("DFT", "Einsum", "PRelu")


def tell_sizes_apart(model: ir.Model) -> None:
    graph = model.graph
    named = [v for v in dict.fromkeys([*graph.inputs, *graph.outputs]) if v.uses() and _names(v)]
    suspects = [node for node in walk.nodes(graph) if node.op_type in _MAY_MISNAME]
    counts = Counter(name for value in named for name in _names(value))
    if not suspects and max(counts.values(), default=0) < 2:
        return
    shapes = Shapes(model)
    meanings: dict[str, Size] = {}
    sources, shared = set(), set()
    for value in named:
        for declared, size in zip(value.shape or (), shapes[value].shape or (), strict=False):
            if (name := exporters.size_name(declared)) and meanings.setdefault(name, size) != size:
                sources.add(value)
                shared.add(name)
    symbol_names, numbers = {size: name for name, size in reversed(meanings.items())}, count(1)

    def as_dim(size: Size) -> int | str:
        """A number, or a name that no other size has. The first size of a name keeps it."""
        while not isinstance(size, int) and size not in symbol_names:
            if (own := f"{shapes.symbols.name(size) or 'size'}.{next(numbers)}") not in meanings:
                symbol_names[size] = own
        return size if isinstance(size, int) else symbol_names[size]

    @cache
    def are_namesakes(*operands: Fact) -> bool:
        """Whether they have different sizes of one name, so that onnxruntime loses a shape."""
        sizes = {size for fact in operands for size in fact.shape or ()}
        uses = Counter(map(shapes.symbols.name, sizes))
        return any(uses[name] > 1 for name in shared)

    inner = dict.fromkeys(may_be_declared(model))
    for value in inner if shared else ():
        node, fact = value.producer(), shapes[value]
        if (
            node is None
            or fact.dtype is None
            or fact.shape is None
            or fact.static_shape is not None
        ):
            continue
        is_first = not sources.isdisjoint(walk.operands(node))
        is_named = not shared.isdisjoint(_names(value))
        if is_first or is_named or are_namesakes(*map(shapes.__getitem__, walk.inputs(node))):
            value.type, value.shape = fact.type, ir.Shape(map(as_dim, fact.shape))
    for value in (node.outputs[0] for node in suspects if shapes.is_misnamed(node)):
        fact = shapes[value]
        sizes: list[int | str | ir.SymbolicDim] = [*map(as_dim, fact.shape or ())]
        if value in graph.outputs and value.uses():  # what the interface says of a size stays
            for axis, given in enumerate(value.shape or ()):
                if isinstance(given, int) or exporters.size_name(given):
                    sizes[axis] = given
        elif value not in inner:
            continue
        value.type, value.shape = fact.type, ir.Shape(sizes)


def _names(value: ir.Value) -> list[str]:
    return list(filter(None, map(exporters.size_name, value.shape or ())))
