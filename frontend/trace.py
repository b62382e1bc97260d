"""A model under construction, and the variables that it uses."""

from collections.abc import Sequence

import onnx_ir as ir

from acdc.frontend.program import Program
from acdc.frontend.variable import Variable
from acdc.ir import edits, names, walk
from acdc.ir.effects.dead_code import remove_dead_code
from acdc.ir.errors import Error
from acdc.ir.schemas import ACDC
from acdc.ir.shapes import Shapes
from acdc.passes.context import Context
from acdc.runtime.kernels import empty_model


class Trace:
    def __init__(self, extended: ir.Model | None = None) -> None:
        """Starts a new model, or appends to the `extended` one that is being rewritten."""
        self.model, self.extends = extended or empty_model(), extended is not None
        self.model.opset_imports[ACDC] = 1
        self.shapes = Shapes(self.model)
        self._namer = names.Namer(value.name for value in walk.values(self.model.graph))
        self._handles: dict[Variable, ir.Value] = {}
        self._stored: dict[int, ir.Value] = {}

    def add_input(self, name: str, type: ir.TypeProtocol, shape: ir.Shape | None) -> ir.Value:
        value = ir.Value(name=self._namer.fresh(name), type=type, shape=shape)
        self.model.graph.inputs.append(value)
        return value

    def handle(self, variable: Variable) -> ir.Value:
        if self.extends:
            raise Error(
                f"a loss cannot use the variable {variable.name!r}. Pass its .numpy() for a "
                "constant, or put its results into the batch."
            )
        if variable not in self._handles:
            type = ir.TensorType(ir.DataType.from_numpy(variable.dtype))
            self._handles[variable] = self.add_input(variable.name, type, ir.Shape(variable.shape))
        return self._handles[variable]

    def stored(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        """The initializer for a tensor, which is neither copied nor read."""
        if id(tensor) not in self._stored:
            shape = tensor.shape.numpy()
            value = ir.val(self._namer.fresh(name), tensor.dtype, shape, const_value=tensor)
            self.model.graph.register_initializer(self._stored.setdefault(id(tensor), value))
        return self._stored[id(tensor)]

    def program(self, outputs: Sequence[tuple[str, ir.Value]], effects: bool = True) -> Program:
        """A program from a copy of all that is traced so far. Tracing may go on."""
        graph = self.model.graph
        graph.outputs[:] = [value for _, value in outputs]
        names.settle(self.model)
        model = self.model.clone()
        graph.outputs.clear()
        namer = names.Namer(value.name for value in graph.inputs)
        for (name, _), value in zip(outputs, model.graph.outputs, strict=True):
            names.insist(value, namer.fresh(name))
        if not effects:
            needed = set(walk.needed_for(model.graph, model.graph.outputs))
            edits.remove([node for node in model.graph if node not in needed])
        remove_dead_code(model, Context().effects(model))
        return Program(model, {walk.name(value): v for v, value in self._handles.items()})
