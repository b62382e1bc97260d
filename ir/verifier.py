"""Checks that a graph is well formed: when it is loaded, and after every pass."""

from graphlib import CycleError, TopologicalSorter

import numpy as np
import onnx_ir as ir

from acdc.ir import schemas, walk
from acdc.ir.constants import Unread, stored_tensor
from acdc.ir.edges import Edges, has_edges
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.ops import describe
from acdc.ir.shapes import Shapes


def verify(model: ir.Model) -> None:
    """Checks that every value is defined before its use, and that every node fits its schema."""
    _verify_graph(model.graph, set(), model.opset_imports)
    for function in model.functions.values():
        _verify_graph(function.graph, set(), function.opset_imports)


def verify_types(model: ir.Model) -> None:
    """Checks that every standard node accepts its inputs' element types. This needs inference."""
    shapes = Shapes(model)
    for node in walk.nodes(model.graph):
        verify_node_types(node, shapes)


def verify_node_types(node: ir.Node, shapes: Shapes) -> None:
    schema = schemas.of(node, shapes.model.opset_imports)
    if schema is None or schema.standard is None:
        return
    bound: dict[str, ir.DataType] = {}
    for index, value in enumerate(node.inputs):
        parameter = schema.input(index)
        if value is None or parameter is None or (dtype := shapes[value].dtype) is None:
            continue
        expected = bound.setdefault(parameter.type_variable or str(index), dtype)
        if expected != dtype or not parameter.allows(dtype):
            wanted = expected.name if expected != dtype else "another type"
            raise Error(f"{describe(node)} gets {value.name!r} as {dtype.name}, not {wanted}.")


def verify_names(model: ir.Model) -> None:
    """Refuses the one reuse of a name that ONNX and onnxruntime read differently.

    Where one branch takes a value from outside, onnxruntime feeds it to the other too, in place of
    an initializer of that name. So renaming either would change the result.
    """
    for node in (node for graph in walk.every_graph(model) for node in graph):
        bodies = walk.bodies(node)
        if len(bodies) < 2 or not any(body.initializers for body in bodies):
            continue
        for outer in walk.operands(node)[len(walk.inputs(node)) :]:
            for inner in (body.initializers.get(walk.name(outer)) for body in bodies):
                if inner is not None and not _are_equal_constants(inner, outer):
                    raise Error(
                        f"a branch of {describe(node)} has its own {outer.name!r}, and another "
                        "uses the outer one. Runtimes disagree on what that means. Rename one."
                    )


def _are_equal_constants(first: ir.Value, second: ir.Value) -> bool:
    a, b = stored_tensor(first), stored_tensor(second)
    if a is None or b is None:
        return False
    if isinstance(a, Unread) or isinstance(b, Unread):
        return True  # a rewrite will tell
    return a.dtype == b.dtype and np.array_equal(a.numpy(), b.numpy())


def sort(graph: ir.Graph) -> None:
    """Put nodes after their inputs. A sorted graph keeps its order, which is program order."""
    if all(map(_is_sorted, walk.graphs(graph))):
        return
    for inner in walk.graphs(graph):
        sources = {
            node: [n for v in walk.operands(node) if (n := v.producer()) and n.graph is inner]
            for node in inner
        }
        try:
            TopologicalSorter(sources).prepare()
        except CycleError as error:
            cycle = " -> ".join(map(describe, error.args[1][:6]))
            raise Error(
                f"the graph has a cycle: {cycle}. No value may depend on itself; "
                "use a Loop or a variable for that."
            ) from None
    graph.sort()


def _is_sorted(graph: ir.Graph) -> bool:
    to_come = set(graph)
    for node in graph:
        if any(value.producer() in to_come for value in walk.operands(node)):
            return False
        to_come.remove(node)
    return True


def _verify_graph(graph: ir.Graph, visible: set[ir.Value], opsets: dict[str, int]) -> None:
    own = {*graph.inputs, *graph.initializers.values()}
    visible |= own
    passed: set[object] = set()
    has_any_edge = False
    for name, initializer in graph.initializers.items():
        if initializer.const_value is None:
            raise Error(f"the initializer {name!r} has no value.")
    for node in graph:
        for value in node.inputs:
            if value is not None and value not in visible:
                raise Error(f"{describe(node)} uses {value.name!r}, {_absence(value, visible)}")
        # Without attributes, a node is judged by its op and by which of its inputs are given.
        form = None
        if not node.attributes.data and None not in node.inputs:
            form = node.domain, node.op_type, node.version, len(node.inputs), len(node.outputs)
        if form is None or form not in passed:
            _verify_node(node, opsets)
            passed.add(form)
        for body in () if form else walk.bodies(node):
            _verify_graph(body, visible, opsets)
        has_any_edge = has_any_edge or has_edges(node)
        own.update(node.outputs)
        visible.update(node.outputs)
    for value in graph.outputs:
        if value not in own:
            raise Error(f"an output of {graph.name!r} is {value.name!r}, {_absence(value, own)}")
    if has_any_edge:
        Edges(graph)
    visible -= own


def _absence(value: ir.Value, visible: set[ir.Value]) -> str:
    node = value.producer()
    if node is not None and node.graph is not None:
        return f"which {describe(node)} makes only later, or in another graph."
    return f"which nothing makes.{did_you_mean(walk.name(value), map(walk.name, visible))}"


def _verify_node(node: ir.Node, opsets: dict[str, int]) -> None:
    if not node.inputs and not node.outputs:
        raise Error(f"{describe(node)} has no input and no output. ONNX needs one or the other.")
    settings = node.attributes.data
    for name, setting in settings.items():
        if setting.type == ir.AttributeType.UNDEFINED and not setting.is_ref():
            raise Error(f"{describe(node)} has the attribute {name!r}, which has no type.")
    schema = schemas.of(node, opsets)
    if schema is None:
        history = schemas.history((node.domain, node.op_type))
        if history and history[0].standard:
            raise Error(f"{describe(node)} needs opset {history[0].since} or later.")
        if node.domain == schemas.ACDC:
            own = (op_type for domain, op_type in schemas.known_ops() if domain == schemas.ACDC)
            raise Error(f"{describe(node)} is no op of acdc's.{did_you_mean(node.op_type, own)}")
        return
    if schema.standard is None and node.domain != schemas.ACDC:
        return  # onnxruntime lets some of its own ops take more than their schemas say
    for index, parameter in enumerate(schema.inputs):
        if not (parameter.optional or parameter.variadic) and walk.input_at(node, index) is None:
            raise Error(f"{describe(node)} lacks its input {parameter.name!r}.")
    if schema.standard and schema.inputs and (last := schema.inputs[-1]).variadic:
        given_last = node.inputs[len(schema.inputs) - 1 :]
        if None in given_last or (not given_last and schema.inputs[0] is last):
            raise Error(f"{describe(node)} lacks one of its inputs {last.name!r}.")
    if node.inputs and schema.input(len(node.inputs) - 1) is None:
        raise Error(f"{describe(node)} has {len(node.inputs)} inputs, not {len(schema.inputs)}.")
    if node.outputs and schema.output(len(node.outputs) - 1) is None:
        raise Error(f"{describe(node)} has {len(node.outputs)} outputs, not {len(schema.outputs)}.")
    if not node.outputs and schema.outputs and not schema.outputs[0].optional:
        raise Error(f"{describe(node)} lacks its output {schema.outputs[0].name!r}.")
    for name, attribute in schema.attributes.items():
        given = settings.get(name)
        if given is None and attribute.required:
            raise Error(f"{describe(node)} lacks its attribute {name!r}.")
        if given is not None and not given.is_ref() and given.type != attribute.type:
            raise Error(
                f"{describe(node)} has {name!r} as {given.type.name}, not {attribute.type.name}."
            )


def verify_bodies(model: ir.Model) -> None:
    """Checks that each If, Loop and Scan has as many inputs and outputs as its subgraphs."""
    for node in (node for graph in walk.every_graph(model) for node in graph):
        if node.domain or node.op_type not in ("If", "Loop", "Scan"):
            continue
        takes, gives = len(node.inputs), len(node.outputs) + (node.op_type == "Loop")
        if node.op_type == "If":
            takes = 0
        elif node.op_type == "Loop":
            takes = max(takes, 2)
        elif (node.version or model.opset_imports.get("", 0)) < 9:
            takes -= 1  # the old Scan's sequence lengths
        for body in walk.bodies(node):
            # Old files list a body's initializers among its inputs.
            required = sum(not value.is_initializer() for value in body.inputs)
            if not required <= takes <= len(body.inputs) or len(body.outputs) != gives:
                raise Error(
                    f"{describe(node)} needs a subgraph of {takes} inputs and {gives} outputs, but "
                    f"{body.name!r} has {len(body.inputs)} and {len(body.outputs)}."
                )
