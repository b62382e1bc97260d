"""What onnxruntime removes from a model on loading, before it asks a provider for any node.

Only the main graph is followed, and a node in doubt counts as staying.
"""

import math

import onnx_ir as ir

from acdc.ir import families, ops, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.effects.table import is_random, is_training_batch_norm
from acdc.ir.shapes import Shapes
from acdc.passes import targets
from acdc.passes.policy.kernels import missing_kernel

_MOST_ELEMENTS = 2**26
"""The most elements of a folded result. onnxruntime folds none of more than a gigabyte."""
_PASSING = ("Cast", "Dropout", "Expand", "Identity")
_MAY_BE_IDLE = (*_PASSING, "Add", "Div", "Mul", "Slice", "Sub")
_UNMEASURED = ("GroupNormalization", "Range")
"""The ops for whose results ONNX's inference may give no sizes."""
_NEVER_FOLDED = ("DequantizeLinear", "Dropout")
_SAFE_IN_FLOAT16 = families.MOVING | {"Cast", "ConstantOfShape"}
"""The ops that fold in float16. The CPU runs most others only between casts, added later."""


class Remains:
    """What onnxruntime folds or removes in a model without calls. An edit makes it stale."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, graph = shapes, shapes.model.graph
        self.constants = {v for v in graph.initializers.values() if not v.is_graph_input()}
        """The values that are stored in the file, or folded."""
        self.removed: set[ir.Node] = set()
        # acdc proves more shapes than onnxruntime, which knows these to be fixed.
        self._sized = {v for v in walk.values(graph) if not v.producer() and self._is_static(v)}
        for node in graph:
            if not node.domain and not walk.bodies(node):
                self._follow(node)

    def _follow(self, node: ir.Node) -> None:
        made = [value for value in node.outputs if value.name]
        is_folded = self._is_folded(node, made)
        if is_folded:
            self.constants.update(made)
        if is_folded or self._is_idle(node) or self._joins_a_conv(node):
            self.removed.add(node)
        is_measured = node.op_type not in _UNMEASURED
        if is_folded or (is_measured and all(map(self._is_plain, walk.inputs(node)))):
            self._sized.update(filter(self._is_static, made))

    def _is_static(self, value: ir.Value) -> bool:
        return self._shapes[value].static_shape is not None

    def _is_plain(self, value: ir.Value) -> bool:
        """Whether onnxruntime knows all about a value that acdc could derive a shape from."""
        is_opaque = self._shapes[value].contents is None
        return value in self.constants or (is_opaque and value in self._sized)

    def _is_folded(self, node: ir.Node, made: list[ir.Value]) -> bool:
        given, shapes = walk.inputs(node), self._shapes
        if node.op_type == "Constant":
            return True
        if node.op_type == "Shape" and given[0] in self._sized:
            return True
        if not self.constants.issuperset(given) or is_random(node):
            return False
        sizes = [shapes[value].static_shape for value in made]
        types = {shapes[value].dtype for value in (*given, *made)}
        return (
            node.op_type not in _NEVER_FOLDED
            and all(size is not None and math.prod(size) <= _MOST_ELEMENTS for size in sizes)
            and types.isdisjoint((None, ir.DataType.STRING))
            and (ir.DataType.FLOAT16 not in types or node.op_type in _SAFE_IN_FLOAT16)
            and ops.key_of(node) in targets.stock().kernels
            and missing_kernel(targets.stock(), node, shapes) is None
        )

    def _is_idle(self, node: ir.Node) -> bool:
        """Whether a node's users can take its input in place of its output."""
        if node.op_type not in _PASSING or _keeps_its_name(node.outputs[0]):
            return False
        given = walk.inputs(node)
        maker = given[0].producer()
        # Among several inputs, onnxruntime passes on only one that comes from a node.
        if len(given) > 1 and (not maker or maker in self.removed or maker.op_type in _MAY_BE_IDLE):
            return False
        before, after = self._shapes[given[0]], self._shapes[node.outputs[0]]
        if node.op_type == "Cast":
            return before.dtype is not None and before.dtype == after.dtype
        if node.op_type == "Expand":
            is_known = given[0] in self._sized and given[1] in self.constants
            return is_known and before.shape == after.shape
        training = walk.input_at(node, 2)
        is_off = training is None or (stored_tensor(training) is not None and not is_random(node))
        return is_off and not any(map(walk.is_used, node.outputs[1:]))

    def _joins_a_conv(self, node: ir.Node) -> bool:
        if node.op_type != "BatchNormalization" or is_training_batch_norm(node):
            return False
        data, *statistics = walk.inputs(node)
        conv = data.producer()
        if conv is None or ops.key_of(conv) != ("", "Conv") or len(node.outputs) > 1:
            return False
        weights = [*walk.inputs(conv)[1:], *statistics]
        return (
            len(data.uses()) == 1
            and not data.is_graph_output()
            and self.constants.issuperset(weights)
            and len({self._shapes[value].dtype for value in weights}) == 1
        )


def _keeps_its_name(value: ir.Value) -> bool:
    """Whether an output or a subgraph needs a value's name, also through Identity nodes."""
    pending = [value]
    for one in pending:
        users = [use.node for use in one.uses()]
        if one.is_graph_output() or any(user.graph is not value.graph for user in users):
            return True
        pending += (user.outputs[0] for user in users if user.op_type == "Identity")
    return False
