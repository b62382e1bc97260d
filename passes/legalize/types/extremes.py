"""Constants too large or too small for a narrower float. Each use decides what they become.

They keep their old type here, so that what retypes them later has only to round.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import families, ops, origins, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.constants import Unread
from acdc.ir.element_types import idle_signs, least_positive
from acdc.ir.errors import Error, PolicyError
from acdc.ir.extraction import is_constant
from acdc.passes.context import Context
from acdc.passes.legalize.types import uses
from acdc.passes.legalize.types.hiding import Hiding, levels_of
from acdc.passes.legalize.types.stand_ins import StandIns
from acdc.passes.optimize import constants
from acdc.passes.policy import Unwanted

Array = NDArray[Any]
Narrower = Callable[[ir.DataType], ir.DataType | None]

_ADDING = ("Add", "Sub", "Sum")
_TAKE_EPSILONS = families.COMPARING | {*_ADDING, "Clip", "Max", "Min", "Where"}
_SCALING = ("Conv", "ConvTranspose", "DequantizeLinear", "Div", "Einsum", "Gemm", "MatMul", "Mul")
_DIVIDING = (("Div", 1), ("Mod", 1), ("QuantizeLinear", 1))
_WORST_ROUNDING = 2.0**-5
"""The largest relative error allowed in a factor. The smallest floats have few digits."""


def fit_extremes(model: ir.Model, context: Context, stand_ins: StandIns) -> None:
    found = _extremes(
        model, context, lambda old: stand_ins[old] if stand_ins.narrows(old) else None
    )
    for constant, fitted in [(constant, constant.fitted()) for constant in found]:
        constant.store(fitted)


def fit_masks(model: ir.Model, context: Context) -> bool:
    """Shrinks masks for a runtime that computes in float16, where a masked row would be NaN."""
    if not any(runtime.float16 for runtime in context.options.runtimes):
        return False
    narrower, changes = {ir.DataType.FLOAT: ir.DataType.FLOAT16}, []
    for constant in filter(_Constant.is_large, _extremes(model, context, narrower.get)):
        with suppress(PolicyError):  # what is no mask stays as it is
            changes.append((constant, constant.fitted()))
    for constant, fitted in changes:
        constant.store(fitted)
    return bool(changes)


def _extremes(model: ir.Model, context: Context, narrower: Narrower) -> list["_Constant"]:
    """Each use of a constant that does not fit, with the tests for a mask after the masks."""
    op = Builder(model)
    hiding, policy = Hiding(op.shapes), Unwanted(context.options, op.shapes)
    found = [
        _Constant(op, hiding, value, tensor, dtype, use)
        for value, tensor in _stored(model)
        if (dtype := narrower(tensor.dtype)) and _has_extremes(tensor.numpy(), dtype)
        for use in _uses(value)
        if not policy.is_waived("element-type", use[0])
    ]
    return sorted(found, key=lambda constant: constant.node.op_type == "Equal")


def _stored(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for value in (v for graph in walk.graphs(model.graph) for v in walk.values(graph)):
        node, tensor = value.producer(), constants.readable(value) or value.const_value
        if node is not None and ops.key_of(node) == ("", "ConstantOfShape"):
            tensor = walk.attribute(node, "value")
        if tensor and not isinstance(tensor, Unread):
            yield value, tensor


def _is_fill(value: ir.Value) -> bool:
    return value.producer() is not None and not is_constant(value.producer())


def _uses(value: ir.Value) -> list[uses.Use]:
    node = value.producer()
    return [(node, 0)] if node is not None and _is_fill(value) else list(value.uses())


def _sizes(array: Array) -> Array:
    sizes = np.abs(array, dtype=np.promote_types(array.dtype, np.float32))
    return np.where(np.isfinite(sizes), sizes, 0)


def _has_extremes(array: Array, dtype: ir.DataType) -> bool:
    sizes, least = _sizes(array), least_positive(dtype) / _WORST_ROUNDING
    return bool(((sizes > dtype.max) | ((sizes > 0) & (sizes < least))).any())


class _Constant:
    """One node's use of a constant that does not fit a narrower float."""

    def __init__(
        self,
        op: Builder,
        hiding: Hiding,
        value: ir.Value,
        tensor: ir.TensorProtocol,
        dtype: ir.DataType,
        use: uses.Use,
    ) -> None:
        self._op, self._hiding, self._value, self._dtype = op, hiding, value, dtype
        self._array, (self.node, self._index) = tensor.numpy(), use
        self._level = float(dtype.max) / 2
        """A mask's magnitude. Half of the range is left for the scores, lest a row overflow."""
        self._is_split = False

    def is_large(self) -> bool:
        return bool((_sizes(self._array) > self._dtype.max).any())

    def fitted(self) -> Array:
        return self._without_large(self._without_small())

    def store(self, array: Array) -> None:
        op, node, value = self._op, self.node, self._value
        op.scope = scope_of(node)
        if self._is_split:
            self._multiply_in_steps()
        elif array is self._array:
            return
        elif _is_fill(value):
            node.attributes.add(ir.AttrTensor("value", ir.Tensor(array)))
        elif value.is_graph_input():
            value.const_value = ir.Tensor(array)
        elif node.graph is not None:
            new = constants.derived(op, array, constants.origin([value]))
            op.insert_before(node, new)
            node.replace_input_with(self._index, new.value)

    def _refusal(self, number: float, why: object) -> PolicyError:
        return PolicyError(
            f"the constant {number:g} of {origins.blame(self.node)} does not fit "
            f"{self._dtype.name.lower()}, and {why}. Allow a wider float."
        )

    def _takers(self) -> list[uses.Use]:
        return list(self._value.uses()) if _is_fill(self._value) else [(self.node, self._index)]

    def _without_small(self) -> Array:
        """Raises a tiny epsilon to the least positive number, and leaves weights to round."""
        array, least = self._array, least_positive(self._dtype)
        sizes, ends = _sizes(array), [end for use in self._takers() for end in uses.ends(use)]
        for node, index in ends:
            divides = (node.op_type, index) in _DIVIDING
            if divides or (node.op_type in _SCALING and index < 2):
                small = np.minimum(sizes if divides else sizes.max(), 1).ravel()
                errors = abs(small.astype(self._dtype.numpy()).astype(small.dtype) - small)
                for size in small[errors > small * _WORST_ROUNDING]:
                    raise self._refusal(size, "what it scales would change with it")
        adding = [use for use in ends if use[0].op_type in _TAKE_EPSILONS]
        if not adding or not (is_lost := (sizes > 0) & (sizes < least)).any():
            return array
        if self.node.op_type == "Gather" and not is_lost.all():
            return array
        for node in filter(None, map(uses.magnifier, adding)):
            raise self._refusal(array[is_lost][0], f"its size matters to {origins.blame(node)}")
        return np.where(is_lost, np.sign(array) * least, array).astype(array.dtype)

    def _without_large(self, array: Array) -> Array:
        """Shrinks a bound to the largest number and a mask to a large one, or else raises."""
        sizes = _sizes(array)
        if not (large := array[sizes > self._dtype.max].astype(np.float64)).size:
            return array
        limit = float(self._dtype.max)
        if not self._is_bound(large):
            limit = self._level
            try:
                self._require_mask(np.where(sizes > limit, array, 0).astype(np.float64))
            except Error as error:
                raise self._refusal(large[0], f"is no mask, since {error}") from None
        return np.where(sizes > limit, np.sign(array) * limit, array).astype(array.dtype)

    def _is_bound(self, large: Array) -> bool:
        def holds(node: ir.Node, index: int) -> bool:
            is_order = node.op_type in families.COMPARING - {"Equal"}
            is_idle = set(np.unique(np.sign(large))) <= set(idle_signs(ops.key_of(node), index))
            return is_order or is_idle or _replaces_infinity(node)

        return not self._value.is_graph_output() and all(holds(*use) for use in self._takers())

    def _require_mask(self, large: Array) -> None:
        """Raises unless the constant acts as a mask. `large` is 0 where it hides nothing."""
        node, hiding, distinct = self.node, self._hiding, np.unique(large[large != 0])
        levels = levels_of((np.sign(distinct) * self._level).tolist())
        if len(distinct) > 1 and (distinct.max() > 0 or large.all(axis=-1).any()):
            raise Error("its large elements differ")
        if node.op_type == "Equal":
            if not all((self._value, level) in hiding.equated for level in levels):
                raise Error("it is compared with none")
        elif node.op_type == "Mul" and not _is_fill(self._value):
            span = hiding.spans.of(walk.inputs(node)[1 - self._index])
            if span is None or span.low < -1 or span.high > 1:
                self._require_added()
            self._is_split = span is None
            if span is not None:
                hiding.require([(node, self._index)], levels)
            elif self._value.is_graph_input() or (large != self._array).any():
                raise Error("it scales numbers of any size")
            else:
                hiding.require(hiding.uses(node.outputs[0]), levels_of([-self._level]))
        else:
            hiding.require([(node, self._index)], levels)

    def _require_added(self) -> None:
        """Raises unless the product is added to scores, as a mask is and a temperature is not."""
        for use in self._hiding.uses(self.node.outputs[0]):
            for node, _ in uses.ends(use, lambda n, i: uses.moves(n, i) or n.op_type == "Cast"):
                if node.op_type not in (*_ADDING, "Shape") and "Attention" not in node.op_type:
                    raise Error(f"it reaches {origins.blame(node)}")

    def _multiply_in_steps(self) -> None:
        """Multiplies by several factors that fit, and clamps the product, which may be small."""
        op, dtype = self._op, self._dtype
        enough = self._level / least_positive(dtype)
        factor = self._array.astype(np.float64).clip(-enough, enough)
        product, step = op(self.node.inputs[1 - self._index]), 2.0 ** int(math.log2(dtype.max))
        while abs(factor).max() > dtype.max:
            product, factor = product * step, factor / step
        op.replace(self.node, op.Max(product * factor, -self._level))


def _replaces_infinity(node: ir.Node) -> bool:
    """As `nan_to_num` does, with the largest number of whatever type it has."""
    tests = [node.inputs[0].producer()] if node.op_type == "Where" and node.inputs[0] else []
    for test in tests:
        if test is not None and test.op_type in ("And", "Cast"):
            tests += (value.producer() for value in walk.inputs(test))
    return any(test is not None and test.op_type == "IsInf" for test in tests)
