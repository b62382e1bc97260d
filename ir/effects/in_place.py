"""When a variable's next value may be written over its present one.

onnxruntime accepts one buffer for both and checks nothing, so every case here errs on the side of
a second buffer. A *view* of a variable is a value that may share its memory, or whose node an
optimizer may fuse into a later one. A *reader* takes a view and surely computes a result of its
own. The write is safe if all readers run before it, and it takes no view of another element.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, cached_property
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import interface, marks, walk
from acdc.ir.control_flow import is_if, is_loop
from acdc.ir.effects import hard_dependencies
from acdc.ir.marks import Role
from acdc.ir.shapes import Shapes
from acdc.ir.variables import before_identities

WORTH_BYTES = 64 * 1024
"""A smaller variable is cheap to copy, and so is left untouched by a step that fails."""

SCATTERS = {"ScatterND", "ScatterElements"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div"}
_WRITERS = {*SCATTERS, *_ELEMENTWISE, "If"}
_MIXING = {"Conv", "ConvTranspose", "Gather", "GatherElements", "GatherND", "Gemm", "MatMul"}
_MIXING |= {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"}

_Views = dict[ir.Value, bool]
"""Each view, and whether each of its elements comes from the variable's at the same place."""


class Overwrite(NamedTuple):
    writer: ir.Node
    waits: list[ir.Node]
    """The nodes that the writer does not wait for yet, and must."""


def overwrites(model: ir.Model) -> dict[ir.Value, Overwrite]:
    """The variables that can be written in place once their readers are ordered."""
    if not (pairs := interface.state_pairs(model)):
        return {}
    analysis = _Analysis(model)
    readers: dict[ir.Value, tuple[ir.Node | None, list[ir.Node]]] = {}
    for variable, following in pairs:
        if _is_numeric(variable) and following.dtype == variable.dtype:
            result = before_identities(following)  # an optimizer may drop those copies
            found = analysis.readers({variable: True}, result, model.graph)
            readers |= {} if found is None else {variable: (result.producer(), found)}
    order = _Order(model.graph, (node for _, found in readers.values() for node in found))
    return {
        variable: Overwrite(writer, order.missing(found, writer))
        for variable, (writer, found) in readers.items()
        if writer is not None and order.allows(found, writer)
    }


def safe_variables(model: ir.Model) -> set[str]:
    """The names of the variables whose next value may be given their own buffer."""
    return {walk.name(variable) for variable, found in overwrites(model).items() if not found.waits}


def _is_numeric(variable: ir.Value) -> bool:
    is_tensor = isinstance(variable.type, ir.TensorType) and variable.shape is not None
    return is_tensor and variable.dtype != ir.DataType.STRING


class _Order:
    """Which of some nodes each node of a graph surely waits for, as a set of bits."""

    def __init__(self, graph: ir.Graph, followed: Iterable[ir.Node]) -> None:
        self._bits = {node: 1 << index for index, node in enumerate(dict.fromkeys(followed))}
        self._position = {node: index for index, node in enumerate(graph if self._bits else ())}
        self._before: dict[ir.Node | None, int] = defaultdict(int)
        for node in graph if self._bits else ():
            for maker in filter(None, map(ir.Value.producer, hard_dependencies.hard_inputs(node))):
                self._before[node] |= self._before[maker] | self._bits.get(maker, 0)

    def allows(self, earlier: Iterable[ir.Node], later: ir.Node) -> bool:
        return all(self._position[node] < self._position[later] for node in earlier)

    def missing(self, earlier: Collection[ir.Node], later: ir.Node) -> list[ir.Node]:
        """The fewest of the `earlier` nodes whose edges to `later` would order them all."""
        covered = self._before[later]
        for node in earlier:
            covered |= self._before[node]
        return [node for node in earlier if not covered & self._bits[node]]


class _Analysis:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._shapes = model, Shapes(model)
        self._paths = cache(hard_dependencies.Paths)

    @cached_property
    def _run_time(self) -> set[ir.Value]:
        return hard_dependencies.run_time_values(self._model)

    @cached_property
    def _holders(self) -> dict[ir.Graph, ir.Node]:
        return {body: node for node in walk.nodes(self._model.graph) for body in walk.bodies(node)}

    def readers(self, given: _Views, following: ir.Value, graph: ir.Graph) -> list[ir.Node] | None:
        """The readers in a graph, or None if its output `following` needs a buffer of its own."""
        writer, variable = following.producer(), next(iter(given))
        if writer is None or writer.domain or writer.op_type not in _WRITERS:
            return None
        if not (found := self._spread(given, writer, graph)):
            return None
        views, readers = found
        inputs = walk.inputs(writer)
        if writer.op_type in SCATTERS:
            is_safe = marks.ungated(inputs[0]) is variable and views.keys().isdisjoint(inputs[1:])
        elif writer.op_type in _ELEMENTWISE:
            is_safe = (
                all(views.get(value, True) for value in inputs)
                and self._keeps_shape(variable, following)
                # The others may be fused with a reader, into a Gemm or a Gelu that reads again.
                and (writer.op_type == "Sub" or not readers)
            )
        else:
            is_safe = is_if(writer) and self._are_branches_safe(views, writer, following)
        return readers if is_safe else None

    def _keeps_shape(self, variable: ir.Value, following: ir.Value) -> bool:
        """A variable of fixed sizes can take no others, and onnxruntime checks a bound output."""
        if variable.shape is not None and all(isinstance(n, int) and n > 0 for n in variable.shape):
            return True
        return self._shapes[following].shape == self._shapes[variable].shape

    def _are_branches_safe(self, views: _Views, holder: ir.Node, following: ir.Value) -> bool:
        variable, condition = next(iter(views)), walk.inputs(holder)[0]
        if condition in views or marks.ungated(condition) not in self._run_time:
            return False  # an optimizer could put a branch's nodes in the place of the If
        for branch in walk.bodies(holder):
            end = before_identities(branch.outputs[holder.outputs.index(following)])
            if not self._keeps_shape(variable, end):
                return False
            if end is variable or not any(self._users(view, branch) for view in views):
                continue
            if (writer := end.producer()) is None or writer.graph is not branch:
                return False
            if (inner := self.readers(views, end, branch)) is None:
                return False
            if self._paths(branch).unordered(inner, writer):
                return False
        return True

    def _spread(
        self, given: _Views, writer: ir.Node, graph: ir.Graph
    ) -> tuple[_Views, list[ir.Node]] | None:
        """The views and the readers, or None if a view gets out of sight."""
        views, pending = dict(given), list(given)
        readers: dict[ir.Node, None] = {}
        while pending:
            if (view := pending.pop()).is_graph_output():
                return None
            for user in self._users(view, graph):
                if user is writer or marks.role(user) in (Role.TAP, Role.SCAFFOLD):
                    continue
                if self._computes(user):
                    readers[user] = None
                elif user.domain or walk.bodies(user):
                    return None
                elif user.op_type not in ("Shape", "Size"):
                    is_alike = user.op_type in _ELEMENTWISE or marks.role(user) == Role.GATE
                    is_aligned = is_alike and views[view]
                    for value in user.outputs:
                        if value not in views or views[value] > is_aligned:
                            views[value] = is_aligned
                            pending.append(value)
        return views, list(readers)

    def _users(self, value: ir.Value, graph: ir.Graph) -> list[ir.Node]:
        """The nodes of that graph that take the value, or hold one that does."""
        found = []
        for user in value.consumers():
            while user.graph is not graph and user.graph in self._holders:
                user = self._holders[walk.graph_of(user)]
            found += [user] * (user.graph is graph)
        return found

    def _computes(self, node: ir.Node) -> bool:
        """Whether a node's result is surely its own. With a constant, Mul may become a factor."""
        if node.domain:
            return False
        if node.op_type in _ELEMENTWISE:
            return self._run_time.issuperset(walk.inputs(node))
        return node.op_type in _MIXING or is_loop(node)
