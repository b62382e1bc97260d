"""Stores a weight in its narrow scheme, and builds what its layers compute with it."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import names, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.passes.quantize.layers import Array, Kind, Layer, Weight
from acdc.passes.quantize.rounding import Codes
from acdc.passes.quantize.schemes import Arithmetic, Scheme

_FLOAT = ir.DataType.FLOAT
_IN_INTEGERS = 4
"""The accuracy level at which MatMulNBits rounds each block of its input to 8 bits."""
_TINY = 1e-30

Tunable = Callable[[str, Array, Array], Expr]
"""Stores numbers as float32, given their name and a small change of each for tuning."""


def store(op: Builder, name: str, array: Array) -> Expr:
    stored = op.model.graph.initializers
    name = names.Namer(stored).fresh(name) if name in stored else name
    tensor = ir.Tensor(np.require(array, requirements="C"), name=name)
    stored.add(value := ir.val(name, tensor.dtype, array.shape, const_value=tensor))
    return op(value)


class Storage:
    def __init__(
        self, op: Builder, weight: Weight, scheme: Scheme, codes: Codes | None, tunable: Tunable
    ) -> None:
        self._op, self._weight, self._scheme, self._tunable = op, weight, scheme, tunable
        self._codes = codes
        self._is_in_blocks = bool(scheme.codes and scheme.codes.block)
        self._is_transposed = not self._is_in_blocks and all(x.is_transposed for x in weight.layers)
        """Whether it is stored transposed. A table is not: its tied layer transposes on loading."""

    def install(self, layer: Layer, node: ir.Node) -> None:
        """Makes a layer use the narrow weight. `node` is the layer's in this copy of the model."""
        op, arithmetic = self._op, self._scheme.arithmetic
        op.scope = scope_of(node)
        if layer.kind == Kind.TABLE and arithmetic != Arithmetic.FLOAT16:
            self._replace(node, self._rows(op(node.inputs[1])), "Gather")
        elif layer.kind == Kind.PRODUCT and self._is_in_blocks:
            self._replace(node, self._product_in_blocks(node), "MatMulNBits")
        elif arithmetic in (Arithmetic.DYNAMIC, Arithmetic.BY_ROWS):
            self._replace(node, self._dynamic_product(node), "MatMulInteger")
        else:
            op.insert_before(node, operand := self._operand(layer))
            node.replace_input_with(layer.index, operand.value)

    def _replace(self, node: ir.Node, y: Expr, heir: str) -> None:
        """Replaces a layer. The new `heir` op takes its name, by which adapters find it."""
        name, notes = node.name, dict(node.metadata_props)
        made = next(one for one in self._op.replace(node, y) if one.op_type == heir)
        names.insist(made, name)
        made.metadata_props.update(notes)

    def _operand(self, layer: Layer) -> Expr:
        op, arithmetic = self._op, self._scheme.arithmetic
        if self._is_in_blocks:
            rows = self._from_blocks(self._stored, self._scales, self._zeros, 1)
            return op.Reshape(rows, layer.shape)
        stored, axis = self._turned(layer.is_transposed), int(layer.is_transposed)
        if arithmetic == Arithmetic.STATIC:
            zeros = np.zeros(len(self._weight.matrix), np.int8)
            return op.DequantizeLinear(stored, self._scales, zeros, axis=axis)
        if arithmetic == Arithmetic.FLOAT16:
            return stored
        # A runtime computes this once, on loading. It would run a DequantizeLinear each time.
        floats = op.Cast(stored, to=_FLOAT)
        return floats if self._codes is None else floats * self._spread_scales(layer)

    def _spread_scales(self, layer: Layer) -> Expr:
        if layer.is_transposed:
            return self._scales
        shape, width = layer.shape, self._weight.matrix.shape[1]
        own = next(n for n in range(1, len(shape)) if math.prod(shape[n:]) == width)
        return self._op.Reshape(self._scales, [*shape[:own], *[1] * (len(shape) - own)])

    def _rows(self, numbers: Expr) -> Expr:
        op = self._op
        rows = op.Gather(self._stored, numbers)
        if self._codes is None:
            return op.Cast(rows, to=_FLOAT)
        scales = op.Gather(self._scales, numbers)
        if self._is_in_blocks:
            return self._from_blocks(rows, scales, op.Gather(self._zeros, numbers), numbers.rank)
        return op.Cast(rows, to=_FLOAT) * op.Unsqueeze(scales, [-1])

    def _from_blocks(self, packed: Expr, scales: Expr, zeros: Expr, leading: int) -> Expr:
        """Dequantizes blocks of codes into rows of floats, behind so many `leading` axes."""
        assert self._scheme.codes is not None and self._codes is not None
        op, bits = self._op, self._scheme.codes.bits

        def unpacked(x: Expr, rank: int, length: int) -> Expr:
            x = op.Cast(x, to=_FLOAT)
            if bits == 4:
                high = op.Floor((x := op.Unsqueeze(x, [-1])) / 16)
                x = op.Reshape(op.Concat(x - high * 16, high, axis=-1), [*[0] * rank, -1])
            return op.Slice(x, [0], [length], [-1])

        zeros = op.Unsqueeze(unpacked(zeros, leading, self._codes.zeros.shape[1]), [-1])
        codes = unpacked(packed, leading + 1, self._scheme.codes.block or 0)
        rows = op.Reshape((codes - zeros) * op.Unsqueeze(scales, [-1]), [*[0] * leading, -1])
        return op.Slice(rows, [0], [self._weight.matrix.shape[1]], [-1])

    def _product_in_blocks(self, node: ir.Node) -> Expr:
        assert self._scheme.codes is not None
        (x, _, *bias), (rows, columns) = map(self._op, walk.inputs(node)), self._weight.matrix.shape
        y = self._op["com.microsoft::MatMulNBits"](
            *(x, self._stored, self._scales, self._zeros),
            K=columns,
            N=rows,
            bits=self._scheme.codes.bits,
            block_size=self._scheme.codes.block,
            accuracy_level=_IN_INTEGERS,
        )
        return sum(bias, y)

    def _dynamic_product(self, node: ir.Node) -> Expr:
        """Builds a dynamically quantized product, in the pattern that onnxruntime fuses."""
        op = self._op
        x, _, *bias = map(op, walk.inputs(node))
        peaks = None
        if self._scheme.arithmetic == Arithmetic.BY_ROWS:
            peaks = op.Max(op.ReduceMax(op.Abs(x), [-1]), _TINY)
            x = x * op.Reciprocal(peaks)
        codes, scale, zero = op.DynamicQuantizeLinear(x, outputs=3)
        sums = op.MatMulInteger(codes, self._turned(True), zero)
        y = op.Cast(sums, to=_FLOAT) * (scale * self._scales)
        return sum(bias, y if peaks is None else y * peaks)

    def _turned(self, is_transposed: bool) -> Expr:
        is_same = is_transposed == self._is_transposed
        return self._stored if is_same else self._op.Transpose(self._stored, perm=[1, 0])

    @cached_property
    def _stored(self) -> Expr:
        weight, first = self._weight, self._weight.layers[0]
        if self._codes is None:
            array, suffix = weight.matrix.astype(np.float16), ""
        else:
            array, suffix = self._codes.codes, "_quantized"
        if self._scheme.codes and (block := self._scheme.codes.block):
            padded = np.pad(array, [(0, 0), (0, -array.shape[1] % block)])
            array = self._packed(padded.reshape(len(array), -1, block))
        elif first.kind in (Kind.CONVOLUTION, Kind.OTHER):
            array = array.reshape(first.shape)
        name = weight.name + (suffix or "_float16")
        return store(self._op, name, array.T if self._is_transposed else array)

    @property
    def _scales(self) -> Expr:
        assert self._codes is not None and self._scheme.codes is not None
        scales = self._codes.scales
        # In float32: behind a Cast that is not folded, MatMulNBits would not see them.
        scales = scales if self._is_in_blocks else scales[:, 0]
        unit = scales / np.float32(self._scheme.codes.resolution / 2)
        return self._tunable(f"{self._weight.name}_scale", scales, unit)

    @cached_property
    def _zeros(self) -> Expr:
        assert self._codes is not None
        return store(self._op, f"{self._weight.name}_zero_point", self._packed(self._codes.zeros))

    def _packed(self, codes: Array) -> Any:
        if self._scheme.codes is None or self._scheme.codes.bits == 8:
            return codes
        even = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, codes.shape[-1] % 2)])
        return even[..., ::2] | even[..., 1::2] << 4
