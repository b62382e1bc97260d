"""When a variable's next value may be written over its present one.

onnxruntime accepts one buffer for both and checks nothing, so every case here errs on the side of
a second buffer.
"""

from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import marks, walk
from acdc.ir.effects.hard_dependencies import Paths
from acdc.ir.marks import Role
from acdc.ir.shapes import Shapes

_SCATTERS = {"ScatterND", "ScatterElements"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div"}
# These copy what they read. Any other op may be a view, or be fused into a later one.
_READERS = {"Gather", "GatherElements", "GatherND", "Gemm", "MatMul"}
_READERS |= {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"}


class Overwrite(NamedTuple):
    writer: ir.Node
    readers: list[ir.Node]
    """The nodes that must have run before the writer."""


class InPlace:
    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._shapes = Shapes(model)
        self.paths = Paths(model.graph)

    def is_safe(self, variable: ir.Value, following: ir.Value) -> bool:
        found = self.overwrite(variable, following)
        return found is not None and not self.paths.unordered(found.readers, found.writer)

    def overwrite(self, variable: ir.Value, following: ir.Value) -> Overwrite | None:
        """The write that could be done in place once its readers are ordered, if there is one."""
        writer, fact = following.producer(), self._shapes[variable]
        if writer is None or writer.domain or writer.op_type not in _SCATTERS | _ELEMENTWISE:
            return None
        target, *others = walk.inputs(writer)
        if marks.ungated(target) is not variable or self._shapes[following].dtype != fact.dtype:
            return None
        if fact.dtype is None or fact.dtype.is_string() or fact.shape is None:
            return None
        found = self._readers(variable, writer)
        if found is None or not found[1].isdisjoint(others):
            return None
        readers = found[0]
        # An elementwise writer can be fused with a reader: MatMul(v, w) + v becomes one Gemm.
        if writer.op_type in _ELEMENTWISE and (
            readers or self._shapes[following].shape != fact.shape
        ):
            return None
        position = self.paths.position
        late = any(position[reader] > position[writer] for reader in readers)
        return None if late else Overwrite(writer, readers)

    def _readers(
        self, variable: ir.Value, writer: ir.Node
    ) -> tuple[list[ir.Node], set[ir.Value]] | None:
        """The nodes that copy from a variable, and the values that may share its memory."""
        readers: dict[ir.Node, None] = {}
        views, pending = {variable}, [variable]
        while pending:
            view = pending.pop()
            if view.is_graph_output():
                return None
            for user in view.consumers():
                if user.graph is not self._graph or user.domain or walk.bodies(user):
                    return None
                if user is writer or user.op_type in ("Shape", "Size"):
                    continue
                if user.op_type in _READERS:
                    readers[user] = None
                elif marks.role(user) not in (Role.TAP, Role.SCAFFOLD):
                    pending.extend(value for value in user.outputs if value not in views)
                    views.update(user.outputs)
        return list(readers), views
