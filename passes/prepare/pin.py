"""`--pin`: an input becomes a constant, so that the optimizer can drop the branches not taken."""

import json
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import interface, printer, walk
from acdc.ir.errors import Error, did_you_mean, some
from acdc.passes.context import Context


def pin(model: ir.Model, context: Context) -> None:
    graph, carried = model.graph, {variable for variable, _ in interface.state_pairs(model)}
    inputs = {walk.name(value): value for value in graph.inputs if value not in carried}
    for assignment in context.options.pin:
        name, _, text = (part.strip() for part in assignment.rpartition("="))
        if name not in inputs:
            hint = did_you_mean(name, inputs) or f" The inputs are {some(inputs)}."
            raise Error(f"--pin {assignment!r} is not INPUT=VALUE, as in sr=16000.{hint}")
        value = inputs.pop(name)
        array = _parsed(value, text)
        graph.inputs.remove(value)
        graph.initializers.pop(name, None)
        node = ir.node("Constant", [], {"value": ir.tensor(array)}, name="")
        graph.insert_before(graph[0], node) if len(graph) else graph.append(node)
        value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        node.outputs[0].name, node.outputs[0].type = name, value.type
        context.report.pinned[name] = text
    context.is_edited = context.awaits_optimizer = True


def _parsed(value: ir.Value, text: str) -> NDArray[Any]:
    """Parses the value of `--pin`.

    One number fills the input; several are its elements in order.
    """
    type_text = printer.type_text(value.type, value.shape)
    wrong = Error(f"--pin cannot make {value.name!r}, which is {type_text}, of {text!r}.")
    if not isinstance(value.type, ir.TensorType) or value.type.dtype.is_string():
        raise wrong
    try:
        given = np.array(json.loads(f"[{text.lower()}]"))
        array = given.astype(value.type.dtype.numpy())
    except (TypeError, ValueError, OverflowError):
        raise wrong from None
    is_exact = value.type.dtype.is_floating_point() or np.array_equal(given, array)
    sizes = [n if isinstance(n, int) and n >= 0 else -1 for n in value.shape or ()]
    if not is_exact or not given.size or given.dtype.kind not in "biuf":
        raise wrong
    try:
        if array.size == 1:
            return np.full([max(n, 1) if n else 0 for n in sizes], array.item(), array.dtype)
        return (
            array.reshape(sizes)
            if sizes.count(-1) < 2 and value.shape is not None
            else array[0]
            if len(array) == 1
            else array
        )
    except ValueError:
        raise wrong from None
