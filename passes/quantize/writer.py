"""Makes a narrow copy of a float model, by a plan."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import edits, families, names, opsets, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.passes.context import Context
from acdc.passes.optimize import constants
from acdc.passes.optimize.simplify import tidy
from acdc.passes.quantize.choice import Plan
from acdc.passes.quantize.eligibility import Operands
from acdc.passes.quantize.layers import Array, Layer, floats, result_of
from acdc.passes.quantize.ranges import Grid
from acdc.passes.quantize.rounding import Codes
from acdc.passes.quantize.schemes import Arithmetic, Kernels, Scheme
from acdc.passes.quantize.sensitivity import Sensitivity
from acdc.passes.quantize.storage import Storage, store
from acdc.passes.quantize.threads import in_parallel

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_LARGEST_BIAS = 2.0**30
"""The largest bias, in steps of a layer's sums, which have 32 bits."""

Offsets = Mapping[str, Array]
"""What tuning has found for some scales and biases, in units of a small change of each."""


class Written(NamedTuple):
    model: ir.Model
    tunable: list[str]
    """The initializers for the offsets, if they were asked for."""


def write(
    model: ir.Model, plan: Plan, kernels: Kernels, offsets: Offsets, for_tuning: bool = False
) -> Written:
    writer = _Writer(model.clone(), plan, kernels, offsets, for_tuning)
    return Written(writer.finished(), writer.tunable)


class _Writer:
    def __init__(
        self, model: ir.Model, plan: Plan, kernels: Kernels, offsets: Offsets, for_tuning: bool
    ) -> None:
        self._op, self._plan, self._kernels = Builder(model), plan, kernels
        self._offsets, self._for_tuning = offsets, for_tuning
        self._nodes = {result_of(node): node for node in walk.nodes(model.graph)}
        self._stored: dict[object, Expr] = {}
        self._made: dict[ir.Value, ir.Value] = {}
        """The narrow version of each value that a narrow node gives."""
        self._entered: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
        self.tunable: list[str] = []

    def finished(self) -> ir.Model:
        op, plan, model = self._op, self._plan, self._op.model
        narrowed = {one: scheme for one, scheme in plan.schemes.items() if not scheme.is_float32}
        weights = {(layer.y, layer.index) for one in narrowed for layer in one.weight.layers}
        for one, scheme in narrowed.items():
            for layer in one.weight.layers if scheme.codes else ():
                self._tune_bias(layer, one, scheme)
        for name, node in self._nodes.items():
            if (operands := plan.narrow.get(name)) is not None:
                own = tuple(n for n in operands.inputs if (name, n) not in weights)
                self._narrow(node, operands._replace(inputs=own))
        for (one, scheme), codes in zip(
            narrowed.items(), in_parallel(self._codes, narrowed), strict=True
        ):
            storage = Storage(op, one.weight, scheme, codes, self._tunable)
            for layer in one.weight.layers:
                storage.install(layer, self._nodes[layer.y])
        opsets.harmonize(model)
        names.settle(model)
        tidy(model, context := Context())
        constants.lift(model, effects := context.effects(model))
        constants.merge_equal(model.graph, effects, {})
        tidy(model, context)
        names.settle(model)
        return model

    def _narrow(self, node: ir.Node, operands: Operands) -> None:
        self._op.scope = scope_of(node)
        for index in operands.inputs:
            x = node.inputs[index]
            assert x is not None
            if x not in self._made and (key := (x, walk.graph_of(node))) not in self._entered:
                self._op.insert_before(node, narrow := self._narrowed(x))
                self._entered[key] = narrow.value
            node.replace_input_with(index, self._made.get(x) or self._entered[key])
        for y in (node.outputs[index] for index in operands.outputs):
            if self._kernels.type == "float16":
                wide = self._follow(y, self._op.Cast(y, to=_FLOAT))
                self._made[wide], y.type = y, ir.TensorType(_HALF)
            elif (grid := self._plan.grids.get(walk.name(y))) is not None:
                wide = self._follow(y, self._rounded(self._op(y), grid))
                self._made[wide] = wide

    def _follow(self, y: ir.Value, new: Expr) -> ir.Value:
        """Puts what is built of `y` in its place. A shape is read from the narrow value."""
        node, name = y.producer(), y.name
        assert node is not None
        placed = self._op.insert_after(node, new)
        edits.succeed(y, new.value)
        names.propose(y, f"{name}/narrow")
        narrow = walk.inputs(placed[-1])[0]
        for user, index in list(new.value.uses()):
            if user in placed:
                user.replace_input_with(index, y)
            elif user.op_type in families.MEASURING:
                user.replace_input_with(index, y if narrow is new.value else narrow)
        return new.value

    def _narrowed(self, x: ir.Value) -> Expr:
        op, array = self._op, floats(x)
        if self._kernels.type == "float16":
            if array is None:
                return op.Cast(x, to=_HALF)
            if x not in self._stored:
                self._stored[x] = store(op, f"{x.name}_float16", array.astype(np.float16))
            return self._stored[x]
        if array is None:
            return self._rounded(op(x), self._plan.grids[walk.name(x)])
        scale, zero = self._parameters(_grid_of(array, self._kernels.is_symmetric))
        codes = (np.rint(array / scale) + zero).clip(
            np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max
        )
        stored = store(op, f"{x.name}_quantized", np.asarray(codes, zero.dtype))
        return op.DequantizeLinear(stored, scale, zero)

    def _rounded(self, x: Expr, grid: Grid) -> Expr:
        scale, zero = self._parameters(grid)
        return self._op.DequantizeLinear(self._op.QuantizeLinear(x, scale, zero), scale, zero)

    def _parameters(self, grid: Grid) -> tuple[Array, Array]:
        dtype = np.int8 if self._kernels.is_symmetric else np.uint8
        return np.array(grid.scale, np.float32), np.array(grid.zero, dtype)

    def _codes(self, one: Sensitivity) -> Codes | None:
        """Quantizes a weight, with scales at which a static layer's bias fits its sums."""
        scheme, least = self._plan.schemes[one], np.zeros(1)
        for layer in one.weight.layers if scheme.arithmetic == Arithmetic.STATIC else ():
            if (bias := floats(walk.input_at(layer.node, 2))) is not None and bias.ndim == 1:
                least = np.maximum(
                    least, abs(bias) / self._plan.grids[layer.x].scale / _LARGEST_BIAS
                )
        return scheme.codes and one.codes(scheme.codes, least)

    def _tune_bias(self, layer: Layer, one: Sensitivity, scheme: Scheme) -> None:
        if layer.bias is None or scheme.codes is None or not (self._for_tuning or self._offsets):
            return
        node, index = self._nodes[result_of(layer.bias[0])], layer.bias[1]
        bias = node.inputs[index]
        if bias is None or (array := floats(bias)) is None or len(bias.uses()) > 1:
            return
        if array.size != len(one.rows) or (result_of(node) in self._plan.narrow and index < 2):
            return
        unit = one.spread / scheme.codes.resolution
        self._op.insert_before(node, tuned := self._tunable(walk.name(bias), array, unit))
        node.replace_input_with(index, tuned.value)
        if not self._for_tuning:
            name = bias.name
            edits.remove_unused(bias)
            tuned.value.name = name

    def _tunable(self, name: str, array: Array, unit: Array) -> Expr:
        op, offset = self._op, f"{name}/offset"
        if name not in self._stored:
            if offset in self._offsets:
                array = (array + unit * self._offsets[offset]).astype(array.dtype)
            self._stored[name] = store(op, name, array)
            if self._for_tuning:
                self._stored[offset] = store(op, offset, np.zeros(array.shape, np.float32))
                self._stored[name, "unit"] = store(op, f"{name}/unit", unit.astype(np.float32))
                self.tunable.append(offset)
        stored = self._stored[name]
        if self._for_tuning:
            return stored + self._stored[name, "unit"] * self._stored[offset]
        return stored


def _grid_of(array: Array, is_symmetric: bool) -> Grid:
    """The grid for a stored operand, on which a single number is exact."""
    low, high = min(float(array.min()), 0), max(float(array.max()), 0)
    if is_symmetric:
        return Grid(max(high, -low) / 127 or 1.0, 0, 0)
    scale = (high - low) / 255 or 1.0
    return Grid(scale, round(-low / scale), 0)
