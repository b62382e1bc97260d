"""Some nodes of a model as a model of their own, fed with the true values."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import names, walk
from acdc.ir.build.builder import Builder
from acdc.ir.constants import stored_tensor
from acdc.ir.extraction import extract, is_constant, taken_by
from acdc.runtime.engine import Engine
from acdc.runtime.judge.candidate import taken_by as inputs_of
from acdc.runtime.judge.reference import Arrays, Case, Reference

_USUAL_RANKS = range(1, 5)
_PERTURBED_RUNS = 3
"""The perturbed runs for a part: few, since a false alarm only misleads the search."""
_PLAIN = Engine()


def fed(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def has_open_sizes(model: ir.Model) -> bool:
    return any(value.shape and value.shape.is_dynamic() for value in fed(model))


def feeds_for(model: ir.Model, inputs: Arrays) -> dict[str, Any]:
    """The inputs that a model must be fed, in its types and its order."""
    return inputs_of(model, {name: inputs[name] for name in map(walk.name, fed(model))})


def case_of(model: ir.Model, inputs: Arrays, engine: Engine = _PLAIN) -> Case:
    """A case in which the model is its own reference."""
    reference = Reference(model.clone(), engine)
    reference.perturbed_runs = _PERTURBED_RUNS
    return reference.case(feeds_for(model, inputs))


def declare_outputs(model: ir.Model, case: Case) -> None:
    """Declares the outputs as they were in a case. Some runtimes refuse one without a type."""
    for value, y in zip(model.graph.outputs, case.expected.values(), strict=True):
        value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(y.dtype)), ir.Shape(y.shape)


class Part(NamedTuple):
    nodes: list[ir.Node]
    """Its nodes, as they are in the whole model."""
    model: ir.Model
    case: Case


class Whole:
    def __init__(self, model: ir.Model, inputs: Arrays, engine: Engine) -> None:
        self.model, self._inputs, self._engine = model, feeds_for(model, inputs), engine
        self.shapes = Builder(model).shapes
        self.nodes = [node for node in model.graph if not is_constant(node)]
        self.varying: set[ir.Value] = set(fed(model))
        """The values that depend on an input."""
        for node in self.nodes:
            if not self.varying.isdisjoint(walk.operands(node)):
                self.varying.update(node.outputs)

    @cached_property
    def _values(self) -> dict[str, Any]:
        made = {y.name for node in self.nodes for y in node.outputs if y.uses()}
        reference = Reference(self.model.clone(), self._engine, watched=set(filter(None, made)))
        return {**self._inputs, **reference.run(self._inputs)}

    def forget_values(self) -> None:
        """Frees the inner values, which are large, and are computed again if need be."""
        vars(self).pop("_values", None)

    def is_usual(self, value: ir.Value) -> bool:
        """Whether any runtime can take a value as an input, so that a cut there adds no fault."""
        x = self._values.get(walk.name(value))
        is_float = isinstance(x, np.ndarray) and x.dtype == np.float32 and value in self.varying
        return is_float and self._true(value).size > 1 and self._true(value).ndim in _USUAL_RANKS

    def ends(self, node: ir.Node) -> bool:
        """Whether a part may end with this node."""
        return any(y.is_graph_output() or self.is_usual(y) for y in node.outputs if y.name)

    def part(self, chosen: Sequence[ir.Node], is_closed: bool) -> Part:
        """The part with these nodes, grown back to tensors, and to usual ones if `is_closed`."""

        def can_cut(value: ir.Value) -> bool:
            is_tensor = isinstance(self._values.get(walk.name(value)), np.ndarray)
            return self.is_usual(value) if is_closed else is_tensor and value in self.varying

        own, pending = set(chosen), list(chosen)
        while pending:
            for value in walk.operands(pending.pop()):
                maker = value.producer()
                if maker and maker not in own and not is_constant(maker) and not can_cut(value):
                    own.add(maker)
                    pending.append(maker)
        nodes = [node for node in self.nodes if node in own]
        results = [y for node in chosen for y in node.outputs if self._leaves(y, own)]
        shown = [y for y in results if y.is_graph_output() or can_cut(y)] or results
        model = extract(self.model, "part", nodes, taken_by(nodes), shown)
        model.functions.update(self.model.functions)
        originals = {value.name: value for value in (*taken_by(nodes), *shown)}
        for value in (*fed(model), *model.graph.outputs):
            self._declare(value, originals[value.name])
        names.settle(model)
        inputs = {walk.name(value): self._true(value) for value in fed(model)}
        return Part(nodes, model, case_of(model, inputs, self._engine))

    def _leaves(self, value: ir.Value, own: set[ir.Node]) -> bool:
        if not isinstance(self._values.get(value.name or ""), np.ndarray):
            return False
        users = (self._outermost(user) for user in value.consumers())
        return value.is_graph_output() or any(user not in own for user in users)

    def _outermost(self, node: ir.Node) -> ir.Node | None:
        """The node if it is in the main graph, or None if it is in a body."""
        return node if node.graph is self.model.graph else None

    def _true(self, value: ir.Value) -> Any:
        tensor = stored_tensor(value)
        return self._values[walk.name(value)] if tensor is None else tensor.numpy()

    def _declare(self, value: ir.Value, original: ir.Value) -> None:
        """Declares a part's value.

        A size that is open in the whole stays open: it may be the fault.
        """
        x, proven = self._true(original), self.shapes.declaration(original)
        dtype = self.shapes[original].dtype or ir.DataType.from_numpy(x.dtype)
        value.type = ir.TensorType(dtype)
        value.shape = proven if proven is not None else ir.Shape([None] * x.ndim)
