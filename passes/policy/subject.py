"""The model that is judged, and the views of it that rules need. It is never edited."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from acdc.ir import functions, origins
from acdc.ir.effects.table import Effects
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.passes.policy.basic_optimizer import Remains
from acdc.passes.state.inlining import inline_effects


class Subject:
    def __init__(self, model: ir.Model, context: Context, file: Path | None = None) -> None:
        self.file = file
        """Where the model stands, if it is judged as it was read."""
        self.model, self.context, self.options = model, context, context.options
        self._originals: dict[origins.Origin, ir.Node] = {}

    @cached_property
    def paths(self) -> dict[ir.Node, origins.NodePath]:
        return origins.node_paths(self.model)

    @cached_property
    def flat(self) -> ir.Model:
        """The model with every call inlined, so a function is judged by what each caller gives."""
        return self._copy(functions.inline)

    @cached_property
    def shapes(self) -> Shapes:
        """What is proven about `flat`."""
        return Shapes(self.flat)

    @cached_property
    def remains(self) -> Remains:
        """What is left of `flat` once onnxruntime has loaded it."""
        return Remains(self.shapes)

    @cached_property
    def program(self) -> ir.Model:
        """The model with those calls inlined that hide effects."""
        return self._copy(lambda model: inline_effects(model, self.context))

    @cached_property
    def effects(self) -> Effects:
        """The effect table of `program`."""
        return self.context.effects(self.program)

    def original(self, node: ir.Node) -> ir.Node:
        """The node of the file that a node of `flat` or `program` stands for."""
        if node in self.paths:
            return node
        *_, root = origins.of(node).lineage()
        return self._originals.get(root, node)

    def _copy(self, edit: Callable[[ir.Model], None]) -> ir.Model:
        if not self.model.functions:
            return self.model
        copy = self.model.clone()
        origins.adopt(copy)
        self._originals.update(
            zip(map(origins.of, origins.node_paths(copy)), self.paths, strict=True)
        )
        edit(copy)
        return copy
