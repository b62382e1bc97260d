"""Computes each size once, from the first value that has it, so that no tensor waits for it."""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping

import numpy as np
import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.build.builder import replacing_many, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.shapes import Fact
from acdc.ir.shapes.sizes import Monomial
from acdc.passes.optimize.patterns import Rewriter

_Firsts = MutableMapping[Hashable, ir.Value]
_SIZE_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def share_sizes(rewriter: Rewriter, is_thorough: bool) -> bool:
    """Reuses sizes. If `is_thorough`, it also picks them from a Shape, and enters subgraphs."""
    with replacing_many(rewriter.op):
        return _Sharing(rewriter, is_thorough).visit(rewriter.op.model.graph, {})


class _Sharing:
    def __init__(self, rewriter: Rewriter, is_thorough: bool) -> None:
        self._rewriter, self._op, self._is_thorough = rewriter, rewriter.op, is_thorough

    def visit(self, graph: ir.Graph, firsts: _Firsts) -> bool:
        """Shares sizes in a graph. `firsts` has the first value with each shape and content."""
        shapes, changed = self._op.shapes, False
        for value in graph.inputs:
            if (shape := shapes[value].shape) is not None:
                firsts.setdefault(shape, value)
        for node in list(graph):
            bodies = walk.bodies(node)
            for body in bodies if self._is_thorough else ():
                changed |= self.visit(body, ChainMap({}, firsts))
            if not node.outputs or node.op_type == "Constant":
                continue
            result = node.outputs[0]
            fact = shapes[result]
            if fact.shape is not None and fact.static_shape is None:
                firsts.setdefault(fact.shape, result)
            if len(node.outputs) > 1 or fact.dtype not in _SIZE_TYPES or bodies:
                continue
            if not result.is_graph_output() and not self._rewriter.is_pinned(node):
                changed |= self._share(node, fact, firsts)
        return changed

    def _share(self, node: ir.Node, fact: Fact, firsts: _Firsts) -> bool:
        op, (result,) = self._op, node.outputs
        op.scope = scope_of(node)
        if fact.constant is not None:
            return self._rewriter.replace(node, op(fact.constant))
        key = _contents_key(fact)
        if key is not None and (first := firsts.setdefault(key, result)) is not result:
            return self._rewriter.replace(node, op(first))
        if ops.key_of(node) == ("", "Shape"):
            return self._from_first_holder(node, fact, firsts)
        new = self._picked(node, fact, firsts) if self._is_thorough and key else None
        if new is None or not self._rewriter.replace(node, new):
            return False
        firsts[key] = new.value
        return True

    def _from_first_holder(self, node: ir.Node, fact: Fact, firsts: _Firsts) -> bool:
        for size in () if fact.contents is None else fact.contents.flat:
            firsts.setdefault(("in a shape", size), node.outputs[0])
        (holder,) = walk.inputs(node)
        shape = self._op.shapes[holder].shape
        if shape is None or firsts.get(shape, holder) is holder:
            return False
        node.replace_input_with(0, firsts[shape])
        return True

    def _picked(self, node: ir.Node, fact: Fact, firsts: _Firsts) -> Expr | None:
        """One Gather from a Shape that holds all these sizes."""
        assert fact.contents is not None
        sizes = list(fact.contents.flat)
        source = firsts.get(("in a shape", next(n for n in sizes if isinstance(n, Monomial))))
        if source is None or source in node.inputs or fact.dtype != ir.DataType.INT64:
            return None
        held = list(np.ravel(self._op.shapes[source].contents))  # type: ignore[arg-type]
        if not set(sizes) <= set(held):
            return None
        places = np.array([held.index(size) for size in sizes], np.int64)
        return self._op.Gather(source, places.reshape(fact.contents.shape))


def _contents_key(fact: Fact) -> Hashable | None:
    if fact.contents is None or any(item is None for item in fact.contents.flat):
        return None
    return fact.dtype, fact.shape, *fact.contents.flat
