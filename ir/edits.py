"""Small edits that keep a graph's interface and control edges whole."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from acdc.ir import edges, names, origins, walk


def remove(nodes: Iterable[ir.Node]) -> None:
    """Take nodes out of their graphs, and release all that they use."""
    doomed: dict[ir.Graph, list[ir.Node]] = {}
    for node in nodes:
        detach(node)
        doomed.setdefault(walk.graph_of(node), []).append(node)
    for graph, members in doomed.items():
        graph.remove(members)


def remove_unused(value: ir.Value) -> None:
    """Remove a value that nothing uses any more, and all that only served it."""
    pending = [value]
    while pending:
        value = pending.pop()
        node, graph = value.producer(), value.graph
        if graph is None or any(map(walk.is_used, node.outputs if node else [value])):
            continue
        if node is not None:
            pending += walk.inputs(node)
            remove([node])
        elif value.is_initializer():
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[walk.name(value)]


def detach(node: ir.Node) -> None:
    """Make a node, and its subgraphs, use nothing."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for body in walk.bodies(node):
        for inner in body:
            detach(inner)


def succeed(old: ir.Value, new: ir.Value) -> None:
    """Put `new` in the place of `old`, with its name, declared type and notes."""
    names.rename(new, old.name)
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.meta.update(old.meta)
    new.metadata_props.update(old.metadata_props)
    while old.is_graph_output() and old.graph is not None and old is not new:
        outputs = old.graph.outputs  # onnx-ir would search them far more slowly
        outputs[outputs.index(old)] = new
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make all that uses a node's output `old` use `new`. A graph output keeps its name."""
    if not old.is_graph_output():
        old.replace_all_uses_with(new)
        return
    node = old.producer()
    assert node is not None
    succeed(old, as_output(walk.graph_of(node), new, before=node))


def needs_copy(old: ir.Value, new: ir.Value) -> bool:
    """Whether `new` cannot stand for `old`: a graph's output needs a node of its own there."""
    maker = new.producer()
    is_free = maker is not None and maker.graph in (None, old.graph) and not new.is_graph_output()
    return old.is_graph_output() and not is_free


def as_output(graph: ir.Graph, value: ir.Value, before: ir.Node | None = None) -> ir.Value:
    """Returns `value`, or an Identity of it if it cannot be renamed into an output of `graph`."""
    node = value.producer()
    if node is not None and node.graph is graph and not value.is_graph_output():
        return value
    return copy(graph, value, before)


def copy(graph: ir.Graph, value: ir.Value, before: ir.Node | None = None) -> ir.Value:
    node = ir.node("Identity", [value], name="")
    names.propose(node.outputs[0], f"{value.name}/Identity")
    if before is None:
        graph.append(node)
    else:
        origins.note_built_for([node], before)
        graph.insert_before(before, node)
    return node.outputs[0]


def hoist(stored: ir.Value, main: ir.Graph) -> None:
    """Move an initializer from a subgraph to the main graph."""
    home = stored.graph
    assert home is not None
    if stored.is_graph_output():
        home.outputs[:] = [as_output(home, v) if v is stored else v for v in list(home.outputs)]
    del home.initializers[walk.name(stored)]
    if stored.is_graph_input():  # its value was only a default, and a body's inputs are all fed
        stored.const_value = None
        return
    stored.name = names.Namer(main.initializers).fresh(walk.name(stored))
    main.register_initializer(stored)


def hoist_all(main: ir.Graph) -> None:
    for body in walk.graphs(main)[1:]:
        for stored in list(body.initializers.values()):
            hoist(stored, main)


def copy_node(
    node: ir.Node, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value]
) -> ir.Node:
    """Copies a node onto other inputs and outputs.

    The copy is in no graph, and shares subgraphs.
    """
    made = ir.Node(
        node.domain,
        node.op_type,
        inputs,
        node.attributes.values(),
        overload=node.overload,
        outputs=outputs,
        version=node.version,
        name=node.name,
        doc_string=node.doc_string,
        metadata_props=dict(node.metadata_props),
    )
    origins.note_copy(made, node)
    return made


def swap(old: ir.Node, new: ir.Node, pairs: Iterable[tuple[ir.Value, ir.Value]]) -> None:
    """Put one node in the place of another, given which output succeeds which."""
    walk.graph_of(old).insert_before(old, new)
    edges.inherit(old, new)
    origins.note_built_for([new], old)
    for before, after in pairs:
        succeed(before, after)
    for name, attribute in list(old.attributes.items()):
        if new.attributes.get(name) is attribute:
            del old.attributes[name]  # a subgraph that lives on must not be detached
    remove([old])


def rebuild(
    node: ir.Node, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value]
) -> ir.Node:
    """Replace a node by the same op with other inputs and outputs. Its values stay themselves."""
    uses = [(value, use) for value in node.outputs for use in value.uses()]
    for _, (user, index) in uses:
        user.replace_input_with(index, None)  # onnx-ir lets go of unused outputs only
    node.resize_outputs(0)
    rebuilt = copy_node(node, inputs, outputs)
    for value, (user, index) in uses:
        user.replace_input_with(index, value)
    swap(node, rebuilt, ())
    return rebuilt


def output(node: ir.Node, index: int) -> ir.Value:
    """Returns a node's output, first adding it if it is an optional one that was left out."""
    known = len(node.outputs)
    if index >= known:
        node.resize_outputs(index + 1)
        for skipped in node.outputs[known:]:
            skipped.name = ""
    value = node.outputs[index]
    if not value.name:
        names.propose(value, f"{node.outputs[0].name or node.name or node.op_type}/{index}")
    return value
