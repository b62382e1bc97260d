"""Where a model can be cut, so that all before the cut gives the same result in every epoch."""

from collections.abc import Collection

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.effects.table import is_random, is_training_batch_norm
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context


def features(model: ir.Model, y: str, changing: Collection[str]) -> list[str]:
    """Returns the frozen values from which `y` follows, or none unless caching them pays.

    Each has the rows on its first axis, and fixed sizes after it.
    """
    graph, shapes, effects = model.graph, Shapes(model), Context().effects(model)
    fed = {value for value in graph.inputs if not value.is_initializer()}
    live = {value for value in walk.values(graph) if value.name in changing}
    lasting: list[ir.Value] = []
    for node in graph:
        inner = list(walk.nodes([node]))
        stores_changing = any(
            v.name in changing for body in walk.bodies(node) for v in walk.values(body)
        )
        varies = any(is_random(n) or is_training_batch_norm(n) for n in inner) or effects.of(node)
        lasting += node.outputs[:1] or [ir.Value()] if varies else []
        if varies or stores_changing or not live.isdisjoint(walk.operands(node)):
            live.update(node.outputs)
        if not fed.isdisjoint(walk.operands(node)):
            fed.update(node.outputs)

    def can_be_kept(value: ir.Value) -> bool:
        fact = shapes[value]
        is_float = isinstance(fact.type, ir.TensorType) and fact.type.dtype.is_floating_point()
        return (
            is_float
            and bool(fact.shape)
            and all(isinstance(n, int) for n in (fact.shape or ())[1:])
        )

    pending = [value for value in graph.outputs if value.name == y]
    seen, found = set(pending), []
    for value in pending:
        if value in fed and value.producer() is None:
            return []
        if value in fed and value not in live and can_be_kept(value):
            found.append(value)
        elif (maker := value.producer()) is not None:
            fresh = [v for v in dict.fromkeys(walk.operands(maker)) if v not in seen]
            pending += fresh
            seen.update(fresh)
    if not seen.issuperset(lasting):  # it would have to run without its inputs
        return []
    stored = {v: t.size for v in graph.initializers.values() if (t := v.const_value) is not None}
    is_most = sum(size for value, size in stored.items() if value not in seen) * 2 > sum(
        stored.values()
    )
    return list(map(walk.name, found)) if is_most else []
