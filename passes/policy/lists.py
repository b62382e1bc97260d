"""Which ops a model may hold, by name, or by name and type."""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from acdc.ir import ops, schemas
from acdc.ir.schemas import ACDC, OpKey
from acdc.ir.shapes import Shapes
from acdc.passes.config.options import Options
from acdc.passes.config.values import op_and_type


@dataclass(frozen=True)
class Policy:
    deny: tuple[str, ...]
    allow_lists: tuple[tuple[str, ...], ...]
    """An op must be on each."""
    typed: tuple[tuple[str, ir.DataType], ...]
    """The ops that are denied for one type."""

    @classmethod
    def of(cls, options: Options) -> Self:
        entries = list(map(op_and_type, options.deny))
        return cls(
            tuple(pattern for pattern, dtype in entries if dtype is None),
            tuple(filter(None, (options.allow, *options.allow_lists))),
            tuple((pattern, dtype) for pattern, dtype in entries if dtype is not None),
        )

    @property
    def is_empty(self) -> bool:
        return not self.deny and not self.allow_lists

    def denies(self, key: OpKey) -> bool:
        return self.objection(key) is not None

    def objection(self, key: OpKey) -> str | None:
        for pattern in self.deny:
            if ops.matches(pattern, key):
                by = "" if pattern == ops.spell(key) else f" by {pattern!r}"
                return f"{ops.spell(key)} is denied{by}"
        # acdc's own ops never reach the result; what they are lowered to is judged then.
        if key[0] != ACDC and not all(ops.matches_any(one, key) for one in self.allow_lists):
            return f"{ops.spell(key)} is not on the allow list"
        return None

    def objection_to_types(self, node: ir.Node, shapes: Shapes) -> str | None:
        """An input that can have only one type, such as the condition of Where, does not count."""
        key = ops.key_of(node)
        for dtype in (dtype for pattern, dtype in self.typed if ops.matches(pattern, key)):
            schema = schemas.of(node, shapes.model.opset_imports)
            for index, value in enumerate(node.inputs):
                parameter = schema and schema.input(index)
                if (
                    value
                    and shapes[value].dtype == dtype
                    and not (parameter and len(parameter.types) == 1)
                ):
                    return f"{ops.spell(key)} is denied on {dtype.name.lower()}"
        return None
