"""A model with its Ifs decided, as for one batch. All that runs is then in its main graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import edits, names, walk
from acdc.ir.build.builder import Builder
from acdc.ir.control_flow import is_if
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.interface import Interface
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.optimize.folding import take_decided_branches
from acdc.runtime.engine import Engine, failures

Batch = Mapping[str, Any]


def by_route(
    model: ir.Model, batches: Sequence[Batch], engine: Engine
) -> list[tuple[ir.Model, list[Batch]]]:
    """For each way through the Ifs, a copy of the model and the batches that take that way.

    The values keep their names.
    """
    if (first := next(filter(is_if, model.graph), None)) is None:
        return [(model.clone(), list(batches))]
    identity = giving(model, [walk.name(walk.inputs(first)[0])])
    with failures("the model fails on the examples"):
        session = engine.open(identity)
        ways = [bool(session.run(None, dict(batch))[0].all()) for batch in batches]
    found = []
    for way in dict.fromkeys(ways):
        own = [batch for batch, taken in zip(batches, ways, strict=True) if taken == way]
        found += by_route(_decided(model, way), own, engine)
    return found


def giving(model: ir.Model, wanted: Sequence[str]) -> ir.Model:
    """A copy of the model whose only outputs are the `wanted` values of its main graph."""
    copy = model.clone()
    graph, shapes = copy.graph, Shapes(copy)
    values = {value.name: value for value in walk.values(graph)}
    graph.outputs.clear()
    for value in (values[name] for name in dict.fromkeys(wanted)):
        if value.producer() is not None:
            value.type, value.shape = shapes[value].type or value.type, None
        graph.outputs.append(value)
    remove_dead_code(copy, Context().effects(copy))
    return copy


def _decided(model: ir.Model, way: bool) -> ir.Model:
    copy = model.clone()
    op, node, outputs = Builder(copy), next(filter(is_if, copy.graph)), copy.graph.outputs
    op.insert_before(node, condition := op(np.array(way)))
    node.replace_input_with(0, condition.value)
    count = len(outputs)
    for value in node.outputs:  # an output keeps its name
        Interface(copy).expose(value, op.shapes)
    take_decided_branches(op, [node])
    del outputs[count:]
    edits.remove_unused(condition.value)
    names.settle(copy)
    return copy
