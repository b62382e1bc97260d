"""The meaning of a quantized model, for the judge.

Such a model is a staircase. A last bit can tip a code to its neighbour, and all later layers
magnify that; and finite differences say nothing about a straight-through gradient. That is the
gradient of a smooth model, in which each quantizer adds the error that it made in one run.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import evaluation, ops, walk
from acdc.ir.errors import Error
from acdc.ir.quantized import is_quantized_op
from acdc.ir.shapes import Shapes
from acdc.runtime.engine import Engine
from acdc.runtime.judge.interpreter import Interpreter, Observer, Perturber, Scope, content_of

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_ROUND_INSIDE = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_HALF_A_STEP = 0.51
_SMOOTH_CODES = np.float64  # no quantized op takes doubles, so they cannot be mistaken


class StaircaseError(Error):
    def __init__(self, node: ir.Node) -> None:
        super().__init__(
            f"finite differences see a staircase: {ops.describe(node)} needs whole codes"
        )


class Call(NamedTuple):
    inputs: list[Any]
    outputs: list[Any]


def expose_codes(model: ir.Model) -> ir.Model:
    shapes = Shapes(model)
    for codes in (node.outputs[0] for node in model.graph if node.op_type in _QUANTIZERS):
        if not codes.is_graph_output() and not evaluation.is_foreign(shapes[codes].dtype):
            model.graph.outputs.append(codes)
    return model


class QuantizedInterpreter(Interpreter):
    def __init__(self, model: ir.Model, engine: Engine) -> None:
        super().__init__(model, engine)
        self.quantizes = any(node.op_type in _QUANTIZERS for node in model.graph)
        self.rival_codes: Mapping[str, Any] = {}
        """Another run's codes, by name. They decide where a number lies between two codes."""
        self.roundings: dict[ir.Node, Call] = {}
        """What each op that rounds took and gave in the latest run."""
        self.held: Mapping[ir.Node, Call] = {}
        """The roundings whose errors the smooth model keeps. Without any, it is the model."""
        self._fed_types: dict[ir.Node, list[Any]] = {}

    def run(
        self,
        inputs: Mapping[str, Any],
        observe: Observer | None = None,
        perturb: Perturber | None = None,
    ) -> dict[str, Any]:
        self.roundings = {}
        return super().run(inputs, observe, perturb)

    def _kernel(self, node: ir.Node, scope: Scope) -> list[Any]:
        inputs = [None if value is None else content_of(scope[value]) for value in node.inputs]
        types = [getattr(x, "dtype", None) for x in inputs]
        if self._fed_types.setdefault(node, types) != types:
            self._fed_types[node] = types
            self._kernels.pop(node, None)
        if self.held and any(map(_is_smooth, inputs)) and _needs_whole_codes(node):
            return [self._on_smooth_codes(node, *inputs)]
        call = Call(inputs, super()._kernel(node, scope))
        if node in self.held:
            return _smoothly(node, call, self.held[node], node.graph is self.model.graph)
        if node.op_type in _QUANTIZERS:
            rival = self.rival_codes.get(walk.name(node.outputs[0]))
            if rival is not None and rival.shape == call.outputs[0].shape:
                is_as_near = np.abs(rival - _unrounded(node, call)) <= _HALF_A_STEP
                call.outputs[0] = np.where(is_as_near, rival, call.outputs[0])
        if node.op_type in (*_QUANTIZERS, *_ROUND_INSIDE):
            self.roundings[node] = call
        return call.outputs

    def _on_smooth_codes(self, node: ir.Node, x: Any, other: Any = None, *zeros: Any) -> Any:
        first, second = (*zeros, None, None)[:2]
        match node.op_type:
            case "DequantizeLinear":
                real = (x - _spread(node, first, x)) * _spread(node, other, x)
                return np.asarray(real, other.dtype)
            case "MatMulInteger" if first is None or first.size == 1:
                return (x - _along(first, x, -1)) @ (other - _along(second, other, -1))
            case "ConvInteger":
                centered = {"x": x - _along(first, x, 1), "w": other - _along(second, other, 0)}
                operands, y = [ir.Value(name=name) for name in centered], ir.Value(name="y")
                conv = ir.Node("", "Conv", operands, node.attributes.values(), outputs=[y])
                fed = {name: array.astype(np.float32) for name, array in centered.items()}
                (result,) = self._run_alone(conv, fed)
                del self._kernels[conv]
                return result.astype(_SMOOTH_CODES)
        raise StaircaseError(node)


def _needs_whole_codes(node: ir.Node) -> bool:
    is_cast = ops.key_of(node) == ("", "Cast")
    return (
        ir.DataType(walk.attribute(node, "to")).is_integer() if is_cast else is_quantized_op(node)
    )


def _is_smooth(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == _SMOOTH_CODES


def _smoothly(node: ir.Node, now: Call, then: Call, runs_once: bool) -> list[Any]:
    if all(map(np.array_equal, now.inputs, then.inputs)):
        return then.outputs
    if node.op_type not in _QUANTIZERS or not runs_once:
        raise StaircaseError(node)
    codes = then.outputs[0].astype(_SMOOTH_CODES)
    if node.op_type == "QuantizeLinear":
        before = _unrounded(node, then)
        is_saturated = np.abs(codes - before) > _HALF_A_STEP
        return [np.where(is_saturated, codes, codes + (_unrounded(node, now) - before))]
    (_, scale, _), (_, old_scale, zero) = now.outputs, then.outputs
    real = (codes - zero) * old_scale + (now.inputs[0] - then.inputs[0])
    return [np.asarray(real / scale + zero), scale, zero]


def _unrounded(node: ir.Node, call: Call) -> Any:
    x, grid = call.inputs[0], call.inputs[1:] or call.outputs[1:]
    scale, zero = (_spread(node, parameter, x) for parameter in (*grid, None)[:2])
    return x / scale + zero


def _spread(node: ir.Node, parameter: Any, x: Any) -> Any:
    """A scale or a zero point for each element of `x`."""
    axis, block = walk.attribute(node, "axis", 1), walk.attribute(node, "block_size", 0)
    if block and parameter is not None and parameter.size > 1:
        parameter = parameter.take(np.arange(x.shape[axis]) // block, axis)
    return _along(parameter, x, axis)


def _along(parameter: Any, x: Any, axis: int) -> Any:
    wide = np.asarray(0 if parameter is None else parameter, _SMOOTH_CODES)
    if wide.size == 1 or wide.ndim > 1:
        return wide.squeeze() if wide.size == 1 else wide
    return wide.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
