"""The IR as text, close to ONNX's syntax, with each effect and the reason for each edge."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

from acdc.ir import ops
from acdc.ir.edges import Edges
from acdc.ir.effects.hard_dependencies import Paths
from acdc.ir.effects.hazards import hazards
from acdc.ir.effects.table import Effects

_BARE = re.compile(r"[\w./:-]+")
_SHOWN_FLOATS, _SHOWN_INTEGERS = 8, 32
"""The most elements shown. Integers are shapes, axes and pads, which say what a node does."""
_ROOM = 200
"""The most characters that are shown of a list or a string."""


def quoted(name: str | None) -> str:
    return name if name and _BARE.fullmatch(name) else json.dumps(name or "", ensure_ascii=False)


def type_text(type: ir.TypeProtocol | None, shape: ir.Shape | None) -> str:
    if not isinstance(type, ir.TensorType):
        if isinstance(type, ir.SequenceType | ir.OptionalType):
            kind = "seq" if isinstance(type, ir.SequenceType) else "optional"
            return f"{kind}({type_text(type.elem_type, shape)})"
        return "?"
    if shape is None:
        return f"{type.dtype.name.lower()}[...]"
    sizes = (str(n) if isinstance(n, int) else n.value or "?" for n in shape)
    return type.dtype.name.lower() + (f"[{','.join(sizes)}]" if len(shape) else "")


def model_text(model: ir.Model, effects: Effects) -> str:
    opsets = ", ".join(f"{d or 'ai.onnx'} {v}" for d, v in model.opset_imports.items())
    lines = [f"# opsets: {opsets}"]
    lines += [f"# {quoted(key)}: {_literal(value)}" for key, value in model.metadata_props.items()]
    lines += _graph(model.graph, quoted(model.graph.name), effects)
    for (domain, name, _), function in model.functions.items():
        lines += ["", *_graph(function.graph, quoted(ops.display_name((domain, name))), effects)]
    return "\n".join(lines) + "\n"


def _declarations(values: Iterable[ir.Value]) -> str:
    return ", ".join(f"{type_text(v.type, v.shape)} {quoted(v.name)}" for v in values)


def contents_text(tensor: ir.TensorProtocol) -> str | None:
    """A tensor's elements as text, or None if there are too many to read."""
    most = _SHOWN_INTEGERS if tensor.dtype.is_integer() else _SHOWN_FLOATS
    # An empty tensor may still be a million empty lists.
    is_small = math.prod(max(size, 1) for size in tensor.shape.numpy()) <= most
    return _literal(tensor.numpy().tolist()) if is_small else None


def _literal(value: Any) -> str:
    """A value as text. A long one is cut after a whole element, and says how long it is."""
    if isinstance(value, str | bytes) and len(value) > _ROOM:
        return f"{value[:_ROOM]!r}... ({len(value):,} in all)"
    if hasattr(value, "dtype"):  # a tensor, which `isinstance` is slow to tell
        declared = type_text(ir.TensorType(value.dtype), value.shape)
        return f"{declared} {contents_text(value) or '...'}"
    if not isinstance(value, list | tuple):
        return repr(value)
    shown, length = [], 0
    for item in value:
        if length > _ROOM:
            shown.append(f"... ({len(value):,} in all)")
            break
        shown.append(_literal(item))
        length += len(shown[-1]) + len(", ")
    return f"[{', '.join(shown)}]"


def attribute_texts(node: ir.Node) -> Iterator[str]:
    """Yields `name=value` for each attribute of a node that is no subgraph."""
    for name, attribute in node.attributes.items():
        if attribute.is_ref():
            yield f"{name} = @{attribute.ref_attr_name}"
        elif attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
            yield f"{name} = {_literal(attribute.value)}"


def named_bodies(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield name, attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from ((f"{name}[{index}]", body) for index, body in enumerate(attribute.value))


def _graph(graph: ir.Graph, title: str, effects: Effects) -> Iterator[str]:
    yield f"{title} ({_declarations(graph.inputs)}) => ({_declarations(graph.outputs)}) {{"
    for value in graph.initializers.values():
        if value.const_value is not None:
            yield f"  {_declarations([value])} = {contents_text(value.const_value) or '...'}"
    order = waits(graph, effects)
    cited = {earlier for reasons in order.values() for earlier in reasons}
    labels = {
        node: quoted(node.name) if node.name else f"#{index}"
        for index, node in enumerate(graph)
        if node.name or node in cited
    }
    for node in graph:
        yield f"  {f'[{labels[node]}] ' if node in labels else ''}{_node(node)}"
        if effects.of(node):
            yield f"      # {', '.join(map(str, effects.of(node)))}"
        for earlier, reasons in order[node].items():
            yield f"      # after [{labels[earlier]}]: {'; '.join(reasons)}"
        for name, body in named_bodies(node):
            yield from (f"    {line}" for line in _graph(body, name, effects))
    yield "}"


def _node(node: ir.Node) -> str:
    settings = ", ".join(attribute_texts(node))
    results = ", ".join(quoted(value.name) for value in node.outputs)
    inputs = ", ".join("" if value is None else quoted(value.name) for value in node.inputs)
    call = f"{quoted(ops.name_of(node))}{f'<{settings}>' if settings else ''}({inputs})"
    return f"{results} = {call}" if results else call


def waits(graph: ir.Graph, effects: Effects) -> dict[ir.Node, dict[ir.Node, list[str]]]:
    """For each node, those that it must follow, with the reasons and what enforces the order."""
    found: dict[ir.Node, dict[ir.Node, list[str]]] = defaultdict(dict)
    for hazard in hazards(graph, effects):
        found[hazard.later].setdefault(hazard.earlier, []).append(hazard.reason)
    edges, paths = Edges(graph), Paths(graph)
    for node in graph:
        held = dict.fromkeys(edges.before(node), "control edge")
        for earlier in held:
            found[node].setdefault(earlier, ["it was asked for, or allows an update in place"])
        loose = paths.unordered(found[node].keys() - held.keys(), node)
        held |= dict.fromkeys(loose, "not enforced yet")
        for earlier, reasons in found[node].items():
            reasons[-1] += f" ({held.get(earlier, 'data flow')})"
    return found
