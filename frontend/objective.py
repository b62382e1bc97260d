"""A loss that is a Python function, traced to the end of the model that it judges."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from acdc.frontend import mode
from acdc.frontend.scope import Scope, Symbolic
from acdc.frontend.tensor import Tensor, as_array
from acdc.frontend.trace import Trace
from acdc.ir import walk
from acdc.ir.errors import Error, some
from acdc.ir.interface import Interface
from acdc.passes.gradients.selection import unzipped
from acdc.passes.training.losses import Batch

LossFunction = Callable[[dict[str, Tensor], dict[str, Tensor]], Any]


class _Named(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise Error(f"{mode.site()}: the loss asks for {name!r}, but there is only {some(self)}.")


def trace_loss(
    function: LossFunction, model: ir.Model, batch: Batch
) -> tuple[ir.Value, dict[str, str]]:
    graph, scope, boundary = model.graph, Scope(Trace(model)), Interface(model)
    inputs = {walk.name(value): value for value in graph.inputs if not value.is_initializer()}
    added = {
        name: ir.Value(type=ir.TensorType(dtype), shape=shape.copy())
        for name, (dtype, shape) in batch.items()
        if name not in inputs
    }
    for name, value in added.items():
        boundary.add_input(value, name)
    outputs = _Named({walk.name(v): Symbolic(scope, unzipped(v)) for v in graph.outputs})
    given = _Named({name: Symbolic(scope, value) for name, value in (inputs | added).items()})
    with mode.entered(mode.Mode(scope, in_function=True)):
        loss = function(outputs, given)
        if not isinstance(loss, Symbolic) or loss.dtype.kind != "f":
            raise Error(f"the loss must return a float tensor, made of the outputs, not {loss!r}.")
        if loss.fact.shape:
            raise Error(f"the loss has {loss.ndim} axes. End it with .mean().")
        (mean,) = scope.outputs([loss.reshape()])
    for name in [name for name, value in added.items() if not value.uses()]:
        graph.inputs.remove(added.pop(name))
    return mean, {name: walk.name(value) for name, value in added.items()}


def examples_of(arrays: Mapping[str, Any]) -> Batch:
    """Describes a batch with the types and ranks of these arrays, and any sizes."""
    given = {name: as_array(x) for name, x in arrays.items()}
    return {
        name: (ir.DataType.from_numpy(x.dtype), ir.Shape([None] * x.ndim))
        for name, x in given.items()
        if x.dtype.kind in "biuf"
    }
