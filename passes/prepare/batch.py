"""Makes a fixed batch of 1 larger.

Exporters write that 1 into constants, where it looks like any other. This follows the batch through
the graph, and mends what it meets. It is a guess, so a run has to confirm it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import functions, walk
from acdc.ir.build import calls
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact, Shapes, Size
from acdc.ir.shapes.sizes import product, quotient
from acdc.passes.context import Context

_STATES = {"GRU": (4, 5), "RNN": (4, 5), "LSTM": (4, 5, 6)}
"""The inputs that have a row for each example."""


class _Place(NamedTuple):
    axis: int
    outside: Size = 1
    """An axis may hold the batch with other axes merged in. This is the size of those before it."""


def enlarge_batch(
    model: ir.Model, context: Context, batch: Mapping[tuple[ir.Value, int], int]
) -> None:
    """`batch` has the new size for some axes of the inputs."""
    if len(set(batch.values())) > 1 or len({value for value, _ in batch}) < len(batch):
        raise Error("--shape can enlarge one fixed size of 1 in each input, and all to one size.")
    functions.inline(model)
    shapes = Shapes(model)
    before = {v: shapes[v] for graph in walk.graphs(model.graph) for v in walk.values(graph)}
    for (value, axis), count in batch.items():
        value.shape = ir.Shape([count if a == axis else n for a, n in enumerate(value.shape or ())])
        context.report.batch = count
    follower = _Follower(Builder(model), before, max(batch.values()))
    follower.places = {value: _Place(axis) for value, axis in batch}
    follower.visit(model.graph)


class _Follower:
    def __init__(self, op: Builder, before: Mapping[ir.Value, Fact], count: int) -> None:
        self._op, self._before, self._count = op, before, count
        self.places: dict[ir.Value, _Place] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in list(graph):
            for body in walk.bodies(node):
                self.visit(body)
            batched = [value for value in walk.inputs(node) if value in self.places]
            if batched and not node.domain:
                self._op.scope = scope_of(node)
                self._mend(node, batched[0], self.places[batched[0]])
            for value in node.outputs:
                if value not in self.places and (axis := self._grown_axis(value)) is not None:
                    self.places[value] = self._inherited(batched, value, axis)

    def _old_shape(self, value: ir.Value) -> Sequence[Size]:
        return self._before[value].shape or ()

    def _grown_axis(self, value: ir.Value) -> int | None:
        pairs = enumerate(
            zip(self._old_shape(value), self._op.shapes[value].shape or (), strict=False)
        )
        return next(
            (a for a, (old, new) in pairs if old and new == product([old, self._count])), None
        )

    def _inherited(self, sources: list[ir.Value], value: ir.Value, axis: int) -> _Place:
        for source in sources:
            if self._old_shape(source)[self.places[source].axis] == self._old_shape(value)[axis]:
                return self.places[source]._replace(axis=axis)
        return _Place(axis)

    def _mend(self, node: ir.Node, x: ir.Value, place: _Place) -> None:
        if node.op_type == "Reshape" and x is node.inputs[0]:
            if found := self._reshaped(x, place, node.outputs[0]):
                self.places[node.outputs[0]] = found
                self._multiply(node, 1, found.axis)
        elif node.op_type == "Resize" and not walk.attribute(node, "axes"):
            self._multiply(node, 3, place.axis)
        elif node.op_type == "Slice" and len(node.inputs) > 2:
            self._keep_whole(node, x, place.axis)
        elif node.op_type == "Concat":
            if (walk.attribute(node, "axis") - place.axis) % len(self._old_shape(x)):
                for index in range(len(node.inputs)):
                    self._repeat(node, index, place.axis)
        elif node.op_type in _STATES:
            for index in _STATES[node.op_type]:
                self._repeat(node, index, int(index > 4 and not walk.attribute(node, "layout")))

    def _reshaped(self, x: ir.Value, place: _Place, y: ir.Value) -> _Place | None:
        """The batch stays behind the same number of elements."""
        old, new = self._old_shape(x), self._old_shape(y)
        outside = product([*old[: place.axis], place.outside])
        rests = [quotient(outside, product(new[:axis])) for axis in range(len(new))]
        fitting = [_Place(axis, rest) for axis, rest in enumerate(rests) if rest is not None]
        at_the_start = [found for found in fitting if found.outside == 1]
        if own := [found for found in at_the_start if new[found.axis] == 1]:
            return own[0]
        if at_the_start and (axis := at_the_start[0].axis):
            # Between two axes, it joins the one that has changed, or else the earlier one.
            behind = old[place.axis + 1 :]
            is_last_part = old[place.axis] == place.outside
            if is_last_part and tuple(new[axis : axis + 1]) == tuple(behind[:1]):
                return _Place(axis - 1, new[axis - 1])
        return fitting[-1] if fitting else None

    def _multiply(self, node: ir.Node, index: int, axis: int) -> None:
        """Make one entry of a vector of sizes follow the batch, unless it does."""
        given = walk.input_at(node, index)
        contents = None if given is None else self._op.shapes[given].contents
        if given is None or contents is None or axis >= contents.size:
            return
        old, entry = self._before[given].contents, contents.flat[axis]
        if old is not None and old.flat[axis] == entry and entry not in (None, 0, -1):
            factors = [self._count if a == axis else 1 for a in range(contents.size)]
            self._feed(node, index, self._op(given) * factors)

    def _keep_whole(self, node: ir.Node, x: ir.Value, axis: int) -> None:
        """A Slice that took all of the batch goes on doing so."""
        op, shape = self._op, self._old_shape(x)
        _, _, ends, axes = [*calls.arguments(op, node)[0], None][:4]
        if ends is None or (known := ends.constant) is None:
            return
        named = range(len(known)) if axes is None else axes.fact.integers or ()
        along = [a % len(shape) for a in named]
        if axis in along and known[along.index(axis)] == shape[axis]:
            known[along.index(axis)] *= self._count
            self._feed(node, 2, op(known))

    def _repeat(self, node: ir.Node, index: int, axis: int) -> None:
        """Give each example its own copy of an input that has no batch, such as a class token."""
        given = walk.input_at(node, index)
        if given is not None and given not in self.places and (shape := self._old_shape(given)):
            repeats = [self._count if a == axis else 1 for a in range(len(shape))]
            self._feed(node, index, self._op.Tile(given, repeats))

    def _feed(self, node: ir.Node, index: int, new: Expr) -> None:
        self._op.insert_before(node, new)
        node.replace_input_with(index, new.value)
