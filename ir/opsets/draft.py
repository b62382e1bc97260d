"""A draft of a node's inputs and attributes, which can change while the node does not."""

from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import schemas, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact, Shapes, Size


class NodeDraft:
    def __init__(self, node: ir.Node, schema: schemas.Schema, shapes: Shapes) -> None:
        self.node, self.schema, self._shapes = node, schema, shapes
        self.attributes = dict(node.attributes)
        self.inputs = {i: shapes[v] for i, v in enumerate(node.inputs) if v is not None}
        """What is known of each input that stays, by its position."""
        self.constants: dict[int, NDArray[Any]] = {}
        """The constant inputs to add, by their position."""

    def output(self, index: int = 0) -> Fact:
        return self._shapes[self.node.outputs[index]]

    def sizes(self, index: int = 0) -> tuple[Size, ...]:
        if (shape := self.inputs[index].shape) is None:
            raise Error(f"the rank of its input {self.schema.inputs[index].name!r} is not known")
        return shape

    def take_constant(self, index: int) -> NDArray[Any]:
        """Remove an input that an older version has as an attribute."""
        constant = self.inputs.pop(index).constant
        if constant is None:
            raise Error(f"its input {self.schema.inputs[index].name!r} is not a constant")
        return constant

    def get(self, name: str) -> Any:
        """An attribute, or its default in the node's own version."""
        if name in self.attributes:
            return self.attributes[name].value
        return self.schema.attributes[name].default

    def set(self, name: str, value: Any) -> None:
        self.attributes[name] = ir.convenience.convert_attribute(name, value)

    def drop(self, *names: str) -> None:
        for name in names:
            self.attributes.pop(name, None)

    def refuse_values(self, name: str, values: tuple[str, ...]) -> None:
        if self.get(name) in values:
            raise Error(f"it sets {name}={self.get(name)!r}")

    def apply(self, op: Builder) -> None:
        """Write the draft to the node."""
        node, op.scope = self.node, scope_of(self.node)
        values = {index: node.inputs[index] for index in self.inputs}
        if added := {index: op(array) for index, array in self.constants.items()}:
            op.insert_before(node, *added.values())
            values |= {index: expr.value for index, expr in added.items()}
        if not walk.bodies(node):  # a loop's inputs count by position, also those left out
            node.resize_inputs(max(values, default=-1) + 1)
        for index, present in enumerate(node.inputs):
            if values.get(index) is not present:
                node.replace_input_with(index, values.get(index))
        for name in node.attributes.keys() - self.attributes.keys():
            del node.attributes[name]
        node.attributes.update(self.attributes)
