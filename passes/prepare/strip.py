"""Removes ops that pass their inputs through, or that have no outputs."""

import onnx_ir as ir

from acdc.ir import functions, ops, schemas, walk
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.edges import Edges, erase
from acdc.ir.errors import Error
from acdc.passes.context import Context

_PASS_THROUGH = {("", "Dropout"), ("", "Identity"), (schemas.ACDC, "StopGradient")}


def strip(model: ir.Model, context: Context) -> None:
    def is_listed(node: ir.Node) -> bool:
        return ops.matches_any(context.options.strip, ops.key_of(node))

    functions.inline(model, is_listed)
    op, stripped = Builder(model), context.report.stripped
    for graph in walk.graphs(model.graph):
        doomed = list(filter(is_listed, graph))
        Edges(graph).bypass(doomed)
        for node in doomed:
            stripped[ops.name_of(node)] = stripped.get(ops.name_of(node), 0) + 1
            context.is_edited = True
            op.scope = scope_of(node)
            erase(node)
            used = calls.used_outputs(node)
            results = [
                _passed(op, node, i) if i in used else None for i in range(len(node.outputs))
            ]
            op.replace(node, *results)


def _passed(op: Builder, node: ir.Node, index: int) -> Expr:
    """What stands for a used output once the node is gone."""
    key, source = ops.key_of(node), walk.input_at(node, index)
    if key == ("", "Dropout") and index == 1:
        return idioms.filled(op, idioms.shape_of(op, op(node.inputs[0])), True, op(True))
    if source is not None and (key in _PASS_THROUGH or not schemas.history(key)):
        given, promised = op.shapes[source], op.shapes[node.outputs[index]]
        same_type = None in (given.type, promised.type) or given.type == promised.type
        same_rank = (
            given.shape is None
            or promised.shape is None
            or (len(given.shape) == len(promised.shape))
        )
        if same_type and same_rank:
            return op(source)
    raise Error(
        f"{ops.describe(node)} cannot be stripped: its output {node.outputs[index].name!r} is "
        "used, and is not its input passed through. Use --deny to replace it."
    )
