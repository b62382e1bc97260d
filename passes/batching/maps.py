"""`acdc.vmap` is traced as a Loop whose iterations are independent. Here they become one batch."""

from contextlib import suppress

import onnx_ir as ir

from acdc.ir import edits, schemas, walk
from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.errors import Error
from acdc.passes.batching.rows import Batch
from acdc.passes.batching.transform import Transform

MARK = "acdc.vmap"


def vectorize(model: ir.Model) -> bool:
    """Batches each marked Loop, inner ones first, unless it holds a gradient or state."""
    changed = False
    for node in reversed([node for node in walk.nodes(model.graph) if MARK in node.metadata_props]):
        body = walk.attribute(node, "body")
        is_own = (
            n.domain == schemas.ACDC and n.op_type != "StopGradient" for n in walk.nodes(body)
        )
        carried = [*body.inputs[2:], *node.outputs[: len(body.inputs) - 2]]
        if any(is_own) or any(map(walk.is_used, carried)):
            continue
        for stored in [v for graph in walk.graphs(body) for v in graph.initializers.values()]:
            edits.hoist(stored, model.graph)
        op = Builder(model)
        op.scope = scope_of(node)
        with suppress(Error):
            b = Batch(op, idioms.as_extent(op, op(node.inputs[0])))
            numbers = b.rows(idioms.positions(op, b.count), None, regions.ITERATION)
            (transform := Transform(b, {body.inputs[0]: numbers})).run(body)
            stacks = [b.stacked(transform[value]) for value in body.outputs[len(body.inputs) - 1 :]]
            op.replace(node, *[None] * (len(body.inputs) - 2), *stacks)
            changed = True
        op.take(())
    return changed
