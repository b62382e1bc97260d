"""Where each node came from: the pass that made it, and the nodes that it stands for.

The record is in `node.meta`, so it is never written. It refers to other records and never to a
node, so it keeps no graph alive. The builder, edits, cloning and inlining set it: rules need not.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import ops, walk

_KEY = "acdc.node_origin"

NodePath = tuple[str, ...]
"""The labels from the main graph or a function, through each enclosing body, to a node."""


class Given(NamedTuple):
    """A node of the user's, as it came in."""

    title: str
    path: NodePath
    op_type: str


@dataclass(slots=True, eq=False)
class Origin:
    sources: tuple["Origin", ...] = ()
    """The nodes that it replaces or was built for. One of its own op comes first."""
    is_gradient: bool = False
    """Whether it computes a part of a gradient: of its source's, if it has one."""
    copied: "Origin | None" = None
    made_by: str | None = None
    """The name of the pass that made it, which is set when that pass ends."""
    given: Given | None = None

    def lineage(self) -> Iterator["Origin"]:
        """Yields this origin and each step back, to the user's node or one that a pass added."""
        step: Origin | None = self
        while step is not None:
            yield step
            source = step.sources[0] if step.sources else None
            step = source if step.is_gradient else step.copied or source


def of(node: ir.Node) -> Origin:
    found: Origin | None = node.meta.data.get(_KEY)
    if found is None:
        found = node.meta.data[_KEY] = Origin()
    return found


def adopt(model: ir.Model) -> None:
    """Records the model's present nodes as the user's own, whatever made them."""
    for node, path in node_paths(model).items():
        node.meta.data[_KEY] = Origin(given=Given(ops.describe(node), path, node.op_type))


def credit(nodes: Iterable[ir.Node], pass_name: str) -> None:
    for origin in map(of, nodes):
        if origin.made_by is None and origin.given is None:
            origin.made_by = pass_name


def note_built_for(nodes: Iterable[ir.Node], *sources: ir.Node) -> None:
    """Records `sources` as the origin of new nodes and of those in their bodies."""
    for node in walk.nodes(nodes):
        origin = of(node)
        if not (origin.sources or origin.is_gradient or origin.made_by or origin.given):
            alike = (source for source in sources if source.op_type == node.op_type)
            origin.sources = tuple(dict.fromkeys(map(of, (*alike, *sources))))


def note_gradient(node: ir.Node, forward: tuple[Origin, ...]) -> None:
    origin = of(node)
    origin.sources, origin.is_gradient = forward, True


def note_copy(copy: ir.Node, original: ir.Node) -> None:
    """Records that a node is a copy of another, unless that is from a schema's body."""
    copy.meta.data[_KEY] = Origin(copied=original.meta.data.get(_KEY))


def is_gradient(node: ir.Node) -> bool:
    return any(step.is_gradient for step in of(node).lineage())


def given_path(node: ir.Node) -> NodePath | None:
    """The path of the user's node that this one is, or is a copy of."""
    origin = of(node)
    while origin.copied is not None:
        origin = origin.copied
    return origin.given and origin.given.path


def given_op(node: ir.Node) -> str | None:
    """The op type of the user's node that this one is, or was built for."""
    *_, root = of(node).lineage()
    return root.given and root.given.op_type


def given_label(node: ir.Node) -> str:
    """The label of the user's node in the main graph that this one is, stands for, or lies in."""
    *_, root = of(node).lineage()
    return root.given.path[0] if root.given else label(node)


def blame(node: ir.Node) -> str:
    """Names a node for a message, and the user's own node too if a pass made it."""
    given = of(node).given
    return given.title if given else ops.describe(node) + remark(node)


def remark(node: ir.Node) -> str:
    """Says where a node came from, to follow its name in a message. Empty for the user's own."""
    if (origin := of(node)).given is not None:
        return "" if origin.given.title == ops.describe(node) else f" (from {origin.given.title})"
    steps = list(origin.lineage())
    if (given := steps[-1].given) is None:
        return f" (added by {steps[-1].made_by})" if steps[-1].made_by else ""
    title = given.title
    if steps[-2].copied is steps[-1] and steps[-2].sources:
        *_, holder = steps[-2].sources[0].lineage()  # a call that was inlined, or a loop unrolled
        if holder.given is not None and holder is not steps[-1]:
            title += f" in {holder.given.title}"
    if is_gradient(node):
        return f" (from the gradient of {title})"
    return "" if title == ops.describe(node) else f" (from {title})"


def label(node: ir.Node) -> str:
    """A node's name, or else its op with its first output or input."""
    if node.name:
        return node.name
    values = (*node.outputs, *walk.inputs(node))
    return f"{node.op_type}({next((v.name for v in values if v.name), '')})"


def node_paths(model: ir.Model) -> dict[ir.Node, NodePath]:
    """The path of every node, in program order, followed by those of the functions' nodes."""

    def within(graph: ir.Graph, outer: NodePath) -> Iterator[tuple[ir.Node, NodePath]]:
        for node in graph:
            yield node, (path := (*outer, label(node)))
            for body in walk.bodies(node):
                slot = next((n for n, a in node.attributes.items() if a.value is body), body.name)
                yield from within(body, (*path, slot or "body"))

    paths = dict(within(model.graph, ()))
    for (domain, name, _), function in model.functions.items():
        paths.update(within(function.graph, (ops.display_name((domain, name)),)))
    return paths
