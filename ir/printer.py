"""The IR as text, close to ONNX's syntax, with each effect and the reason for each edge."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from acdc.ir import ops
from acdc.ir.edges import Edges
from acdc.ir.effects.firmness import Paths
from acdc.ir.effects.hazards import hazards
from acdc.ir.effects.table import Effects

_BARE = re.compile(r"[\w./:-]+")
_SHOWN_ELEMENTS = 8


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
    lines += [f"# {quoted(key)}: {value[:200]!r}" for key, value in model.metadata_props.items()]
    lines += _graph(model.graph, quoted(model.graph.name), effects)
    for (domain, name, _), function in model.functions.items():
        lines += ["", *_graph(function.graph, quoted(ops.spell((domain, name))), effects)]
    return "\n".join(lines) + "\n"


def _declarations(values: Iterable[ir.Value]) -> str:
    return ", ".join(f"{type_text(v.type, v.shape)} {quoted(v.name)}" for v in values)


def _tensor(tensor: ir.TensorProtocol) -> str:
    return str(tensor.numpy().tolist()) if tensor.size <= _SHOWN_ELEMENTS else "..."


def attribute_text(attribute: ir.Attr) -> str:
    if attribute.is_ref():
        return f"@{attribute.ref_attr_name}"
    if attribute.type == ir.AttributeType.TENSOR:
        tensor = attribute.as_tensor()
        return f"{type_text(ir.TensorType(tensor.dtype), tensor.shape)} {_tensor(tensor)}"  # type: ignore[arg-type]
    value = attribute.value
    return repr(list(value) if isinstance(value, tuple) else value)[:200]


def _graph(graph: ir.Graph, title: str, effects: Effects) -> Iterator[str]:
    yield f"{title} ({_declarations(graph.inputs)}) => ({_declarations(graph.outputs)}) {{"
    for value in graph.initializers.values():
        if value.const_value is not None:
            yield f"  {_declarations([value])} = {_tensor(value.const_value)}"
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
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
                yield from (f"    {line}" for line in _graph(attribute.as_graph(), name, effects))
    yield "}"


def _node(node: ir.Node) -> str:
    settings = ", ".join(
        f"{name} = {attribute_text(attribute)}"
        for name, attribute in node.attributes.items()
        if attribute.type != ir.AttributeType.GRAPH
    )
    results = ", ".join(quoted(value.name) for value in node.outputs)
    inputs = ", ".join("" if value is None else quoted(value.name) for value in node.inputs)
    call = f"{quoted(ops.name_of(node))}{f'<{settings}>' if settings else ''}({inputs})"
    return f"{results} = {call}" if results else call


def waits(graph: ir.Graph, effects: Effects) -> dict[ir.Node, dict[ir.Node, list[str]]]:
    """For each node, those that it must follow, why, and what holds it there."""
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
