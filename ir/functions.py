"""Local functions. Passes see into one by inlining it."""

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from acdc.ir import origins, walk
from acdc.ir.errors import Error

_CALL = "acdc.inlined_call"


def callees_first(model: ir.Model) -> list[ir.Function]:
    functions = model.functions
    calls = {
        key: [n.op_identifier() for n in walk.nodes(f.graph) if n.op_identifier() in functions]
        for key, f in functions.items()
    }
    try:
        return [functions[key] for key in TopologicalSorter(calls).static_order()]
    except CycleError as error:
        cycle = " -> ".join(name for _, name, _ in error.args[1])
        raise Error(
            f"functions call themselves ({cycle}), which ONNX forbids. Use a Loop."
        ) from None


def inline(
    model: ir.Model,
    holding: Callable[[ir.Node], bool] = lambda node: True,
    also: Iterable[ir.OperatorIdentifier] = (),
) -> None:
    """Inline each function that holds such a node, itself or through the functions it calls."""
    chosen: set[ir.OperatorIdentifier] = set()
    for function in callees_first(model):
        if any(
            node.op_identifier() in chosen or holding(node) for node in walk.nodes(function.graph)
        ):
            chosen.add(function.identifier())
    chosen.update(also)
    if not chosen:
        return
    for key in chosen:
        _prepare(model, model.functions[key])
    calls = _number_calls(model, chosen)
    try:
        InlinePass(lambda function: function.identifier() in chosen)(model)
    except (ValueError, ir.passes.PreconditionError) as error:
        raise Error(f"a function cannot be inlined: {error.__cause__ or error}.") from error
    for key in chosen:
        model.functions.pop(key, None)  # those that nothing calls
    for node in (node for graph in walk.every_graph(model) for node in graph):
        if (number := node.metadata_props.pop(_CALL, None)) in calls:
            origins.note_copy(node, node)  # it came with the record of the function's node
            origins.of(node).sources = (calls[number],)


def _number_calls(model: ir.Model, chosen: set[ir.OperatorIdentifier]) -> dict[str, origins.Origin]:
    """Numbers the outermost calls in their metadata, which the inliner hands to each new node."""
    callers = [model.graph, *(f.graph for key, f in model.functions.items() if key not in chosen)]
    calls: dict[str, origins.Origin] = {}
    for node in (node for graph in callers for node in walk.nodes(graph)):
        if node.op_identifier() in chosen:
            node.metadata_props[_CALL] = number = str(len(calls))
            calls[number] = origins.of(node)
    return calls


def _prepare(model: ir.Model, function: ir.Function) -> None:
    # The inliner gives a call's output name to the value returned, even to the caller's own.
    returned: set[ir.Value] = set()
    for index, value in enumerate(function.outputs):
        if value.producer() is None or value in returned:
            copy = ir.node("Identity", [value], name="")
            function.append(copy)
            function.outputs[index] = copy.outputs[0]
        returned.add(value)
    # ONNX lets a function import another opset only where its ops are the same in both.
    for domain, version in model.opset_imports.items():
        if domain in function.opset_imports:
            function.opset_imports[domain] = version
