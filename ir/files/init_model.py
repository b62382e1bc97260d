"""The init model, `NAME.init.onnx`: no inputs, and an output for each variable's initial value."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from acdc.ir import interface, limits, names, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error, in_file
from acdc.ir.files import load
from acdc.ir.variables import is_identity

_NAME, _OPSET, _IR_VERSION = "init", 11, 6


class Zeros(ir.Tensor):  # type: ignore[type-arg]
    """A tensor of zeros that takes no memory, and no room in the init model."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        super().__init__(np.broadcast_to(np.zeros((), dtype), shape))


def build(state: Mapping[str, ir.TensorProtocol], step: ir.Model) -> ir.Model:
    opsets = {"": max(step.opset_imports.get("", 0), _OPSET)}
    graph = ir.Graph([], [], nodes=[], name=_NAME, opset_imports=opsets)
    namer = names.Namer(state)
    for name, tensor in state.items():
        shape = tensor.shape.numpy()
        output, maker, settings = ir.val(name, tensor.dtype, shape), "Identity", {}
        if isinstance(tensor, Zeros) and shape:
            maker, settings = "ConstantOfShape", {"value": Zeros([1], tensor.dtype.numpy())}
            tensor = ir.Tensor(np.array(shape, np.int64))
        stored = ir.val(
            namer.fresh(f"{name}/initial"), tensor.dtype, tensor.shape.numpy(), const_value=tensor
        )
        graph.register_initializer(stored)
        graph.append(ir.node(maker, [stored], settings, outputs=[output], name=""))
        graph.outputs.append(output)
    model = ir.Model(graph, ir_version=max(step.ir_version, _IR_VERSION))
    interface.stamp(model)
    return model


def values(init: ir.Model) -> dict[str, ir.TensorProtocol]:
    found = {}
    for output in init.graph.outputs:
        node = output.producer()
        fill = (
            None
            if node is None or node.op_type != "ConstantOfShape"
            else walk.attribute(node, "value")
        )
        is_zeros = fill is not None and not fill.numpy().any()
        source = walk.inputs(node)[0] if node and (is_zeros or is_identity(node)) else output
        if (tensor := stored_tensor(source)) is None:
            raise Error(
                f"the initial value of {output.name!r} is computed. Store it as a constant."
            )
        if fill is not None:
            sizes = tensor.numpy().tolist()
            limits.check_made(f"the state {output.name!r}", sizes, fill.dtype.numpy().itemsize)
            tensor = Zeros(sizes, fill.dtype.numpy())
        found[walk.name(output)] = tensor
    return found


def read_beside(step: ir.Model, path: Path | None) -> dict[str, ir.TensorProtocol]:
    """The initial values that the model at `path` needs, as far as its init model has them."""
    wanted = {v.name for v, _ in interface.state_pairs(step) if not v.is_initializer()}
    if not wanted or path is None or not (init := load.beside(path, "init")).is_file():
        return {}
    with in_file(init):
        stored = values(load.load(init))
    return {name: tensor for name, tensor in stored.items() if name in wanted}
