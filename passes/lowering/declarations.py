"""Makes the shapes that a result declares agree with those that are proven.

Exporters declare what they saw in one trace. onnxruntime believes it: it folds the Shape of such a
value, and shares a buffer between two whose sizes have the same names.
"""

from collections import defaultdict

import onnx_ir as ir

from acdc.ir import control_flow, edits, exporters, names, ops, schemas, walk
from acdc.ir.shapes import Shapes, Size
from acdc.passes.context import Context
from acdc.passes.policy import Policy

_Dimension = int | ir.SymbolicDim


def declarations(model: ir.Model, context: Context) -> None:
    if not context.has_changed(model):
        return
    shapes, graph, original = Shapes(model), model.graph, set(context.original_outputs)
    inner = {v: shapes.declaration(v) for v in may_be_declared(model) if v.shape is not None}
    outputs = [v for v in dict.fromkeys(graph.outputs) if v.name in original and v.producer()]
    claims, can_copy = (
        _Claims(shapes, outputs),
        not Policy(context.options).denies(("", "Identity")),
    )
    for value in outputs:
        value.shape, is_proven = claims.corrected(value)
        if value.uses() and not is_proven and not _is_believed(value):
            if can_copy:
                _set_apart(graph, value)
            else:
                value.shape = shapes.declaration(value)
    scans = (node for node in walk.nodes(graph) if ops.key_of(node) == ("", "Scan"))
    for value in (y for scan in scans for body in walk.bodies(scan) for y in body.outputs):
        if value in inner and inner[value] is None:  # onnxruntime needs the rank of each state
            inner[value] = ir.Shape([None] * len(value.shape or ()))
    for value, shape in inner.items():
        value.shape = shape


def may_be_declared(model: ir.Model) -> list[ir.Value]:
    """The inner values whose shapes may be declared anew, which excludes a loop's stacked rows."""
    found, kept = [], set(model.graph.outputs)
    for node in walk.nodes(model.graph):
        if node.attributes.data and control_flow.is_loop(node):
            (body,) = walk.bodies(node)
            carried = len(node.inputs) - walk.attribute(node, "num_scan_inputs", 1)
            kept.update(body.outputs[carried:])
        found += [value for value in node.outputs if value.name]
    return [v for v in found if v not in kept and _is_tensor(v) and not _is_believed(v)]


def _is_tensor(value: ir.Value) -> bool:
    return value.type is None or isinstance(value.type, ir.TensorType)


def _is_believed(value: ir.Value) -> bool:
    """Whether a value's declaration is all that is known of it, as for a custom op's result."""
    node = value.producer()
    return node is None or not schemas.history(ops.key_of(node))


class _Claims:
    """The shapes that the outputs declare. As part of the interface, they stay unless false."""

    def __init__(self, shapes: Shapes, outputs: list[ir.Value]) -> None:
        self._shapes = shapes
        self._meanings: dict[str | None, set[Size | str]] = defaultdict(set)
        for value in (*shapes.model.graph.inputs, *outputs):
            for declared, size in zip(value.shape or (), shapes[value].shape or (), strict=False):
                self._meanings[exporters.size_name(declared)].add(shapes.symbols.name(size) or size)

    def corrected(self, value: ir.Value) -> tuple[ir.Shape | None, bool]:
        """The shape to declare, and whether all that it says is proven."""
        given, sizes = value.shape, self._shapes[value].shape
        if given is None or not _is_tensor(value):
            return given, True
        proven = self._shapes.declaration(value)
        if sizes is None or proven is None:
            return given, False
        if len(given) != len(sizes):
            return proven, True
        found = [self._size(*three) for three in zip(given, proven, sizes, strict=True)]
        declared = [size for size, _ in found]
        return given if declared == list(given) else ir.Shape(declared), all(ok for _, ok in found)

    def _size(self, given: _Dimension, proven: _Dimension, size: Size) -> tuple[_Dimension, bool]:
        name = exporters.size_name(given)
        is_harmless = len(self._meanings[name]) == 1 if name else not isinstance(given, int)
        if isinstance(size, int) or given == proven:
            return proven, True
        if is_harmless or self._denotes(name or "", size) or (isinstance(given, int) and given < 0):
            return given, True
        return (proven, True) if self._shapes.symbols.is_free(size) else (given, False)

    def _denotes(self, name: str, size: Size) -> bool:
        """Whether a name such as `past_length + length` is a true formula."""
        symbols = self._shapes.symbols
        terms = sorted(str(symbols.name(term)) for term in symbols.terms(size))
        return terms == sorted(term.strip() for term in name.split("+"))


def _set_apart(graph: ir.Graph, value: ir.Value) -> None:
    """Make a copy the output, so that nothing is computed from its declaration."""
    name, copy = value.name, edits.copy(graph, value)
    copy.type, copy.shape, copy.doc_string = value.type, value.shape, value.doc_string
    copy.meta.update(value.meta)
    copy.metadata_props.update(value.metadata_props)
    graph.outputs[:] = [copy if output is value else output for output in graph.outputs]
    names.propose(value, f"{name}/computed")
    names.insist(copy, name)
    value.shape = None
