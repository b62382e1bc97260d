"""Keeps a model quantized where the policy only objects to how its codes are expressed."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import edits, families, ops, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.constants import Unread, stored_tensor
from acdc.ir.schemas import OpKey
from acdc.passes.context import Context
from acdc.passes.decompositions import qdq
from acdc.passes.decompositions.registry import Decomposition
from acdc.passes.decompositions.rules.integer_layers import AS_GROUPS
from acdc.passes.decompositions.search import results
from acdc.passes.policy import Policy, Unwanted
from acdc.passes.policy.lists import lists_of
from acdc.passes.policy.traits import grouping, traits

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
_QUANTIZE, _DEQUANTIZE = (("", op_type) for op_type in qdq.QUANTIZERS)
_CARRYING = {*families.VIEWS, "Gather", "MaxPool", "Slice", "Transpose"}
"""The ops that give the same on codes as on the numbers that those stand for."""
_OF_THE_GRID = {"int8", "uint8", "asymmetric", "centered"}
_OF_THE_GRID |= {"without=x_zero_point", "without=y_zero_point"}
"""The traits that a quantizer may lose by another grid, which always has its zero point."""

Step = Callable[["_Requantizer", ir.Node], bool]


class Grid(NamedTuple):
    """The numbers that codes stand for. Both arrays have the shape of the node's scale."""

    dtype: ir.DataType
    scale: NDArray[Any]
    zero: NDArray[Any]

    @property
    def ends(self) -> list[NDArray[Any]]:
        return [(code - self.zero) * self.scale for code in (self.dtype.min, self.dtype.max)]

    def operands(self, op: Builder) -> tuple[Expr, Expr]:
        return op(self.scale), op(self.zero.astype(self.dtype.numpy()))

    def with_other_sign(self) -> "Grid":
        other = _INT8 if self.dtype == _UINT8 else _UINT8
        return Grid(other, self.scale, self.zero + int(other.min - self.dtype.min))

    @property
    def is_centered(self) -> bool:
        return bool((self.zero == qdq.MIDDLE_CODES.get(self.dtype)).all())

    def off_center(self, codes: NDArray[Any]) -> "Grid":
        """Moves the zero point by one code, towards the end at which fewer codes are lost."""
        at_bottom, at_top = ((codes == end).sum() for end in (self.dtype.min, self.dtype.max))
        return self._replace(zero=self.zero + (-1 if at_bottom <= at_top else 1))

    def symmetric(self) -> "Grid":
        """The symmetric int8 grid that covers this range, with steps of up to twice the size."""
        reach = np.maximum(*map(np.abs, self.ends))
        return Grid(_INT8, np.asarray(reach / 127, self.scale.dtype), 0 * self.zero)


def requantize(model: ir.Model, context: Context) -> bool:
    options = context.options
    if not (options.deny or options.runtimes or options.types):
        return False
    has_codes = not options.types or _INT8 in options.types or _UINT8 in options.types
    if not (has_codes and Policy(options).takes_quantizers):
        return False
    steps: dict[Step, Collection[OpKey]] = {
        _Requantizer.expand_to_group: AS_GROUPS.keys() if options.runtimes else (),
        _Requantizer.lift: [_DEQUANTIZE],
        _Requantizer.convert_codes: [_DEQUANTIZE],
    }
    done = 0
    for step, keys in steps.items():
        if nodes := [node for node in walk.nodes(model.graph) if ops.key_of(node) in keys]:
            own = _Requantizer(Builder(model), context, has_new_groups=bool(done))
            done += sum(step(own, node) for node in nodes if node.graph is not None)
    return bool(done)


class _Requantizer:
    def __init__(self, op: Builder, context: Context, has_new_groups: bool) -> None:
        self._op, self._context, self._options = op, context, context.options
        self._has_new_groups = has_new_groups
        self._is_denied, self._policy = Unwanted(self._options, op.shapes), Policy(self._options)

    def expand_to_group(self, node: ir.Node) -> bool:
        """Expands an op on codes, such as QLinearConv, into a QDQ group if the target lacks it."""
        # Parameters for each row, which the standard's QLinearMatMul allows, have no such form.
        scales = (x for x in walk.inputs(node) if self._op.shapes[x].dtype == ir.DataType.FLOAT)
        is_plain = all(len(self._op.shapes[x].shape or ()) < 2 for x in scales)
        is_plain &= self._op.shapes[walk.inputs(node)[1]].shape in ((), (1,))
        is_avoided = lists_of(self._options.avoided, ()).objection(ops.key_of(node))
        if is_denied := is_plain and bool(is_avoided or self._is_denied(node)):
            self._op.scope, rule = scope_of(node), Decomposition(AS_GROUPS[ops.key_of(node)])
            self._op.replace(node, *results(self._op, node, rule))
            self._context.note_replaced(ops.name_of(node))
        return is_denied

    def convert_codes(self, reader: ir.Node) -> bool:
        self._op.scope, codes = scope_of(reader), walk.inputs(reader)[0]
        if (stored := _array(codes)) is not None:
            return self._is_unwanted(reader) and self._convert_stored(reader, stored)
        if (maker := codes.producer()) is None or ops.key_of(maker) != _QUANTIZE:
            return False
        group = [maker, *codes.consumers()]
        return any(map(self._is_unwanted, group)) and self._convert_computed(group)

    def _is_unwanted(self, node: ir.Node) -> bool:
        codes = node.outputs[0] if ops.key_of(node) == _QUANTIZE else walk.inputs(node)[0]
        types = self._options.types
        return self._is_denied(node) or bool(types and self._op.shapes[codes].dtype not in types)

    def lift(self, reader: ir.Node) -> bool:
        """Puts unwanted nodes that work on codes between quantizers of their own."""
        op, codes, chain = self._op, walk.inputs(reader)[0], []
        while (node := codes.producer()) and not node.domain and node.op_type in _CARRYING:
            chain.append(node)
            codes = walk.inputs(node)[0]
        if not chain or (grid := _grid(op, reader)) is None or grid.scale.size > 1:
            return False
        is_asked = self._has_new_groups or self._is_unwanted(reader)
        # A stored table is smaller as it is, and only its few rows need another way.
        if not ((is_asked and node is not None) or any(map(self._is_unwanted, chain))):
            return False
        for node in (node for node in chain if len(node.outputs) == 1):
            op.scope, x = scope_of(node), walk.inputs(node)[0]
            copies: Substitution = {x: op.DequantizeLinear(op(x), *grid.operands(op)).value}
            op.replay([node], copies)
            y = op(copies[node.outputs[0]])
            op.replace(node, op.QuantizeLinear(y, *grid.operands(op)))
        return any(node.graph is None for node in chain)

    def _convert_stored(self, reader: ir.Node, codes: NDArray[Any]) -> bool:
        op, grid = self._op, _grid(self._op, reader)
        if grid is None:
            return False
        axis = walk.attribute(reader, "axis", 1)

        def spread(x: NDArray[Any]) -> NDArray[Any]:
            return x.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim)) if x.size > 1 else x

        real = (codes - spread(grid.zero)) * spread(grid.scale).astype(float)
        if grid.dtype == ir.DataType.INT32:  # a bias, which the runtime then quantizes itself
            op.replace(reader, op(real.astype(grid.scale.dtype).reshape(codes.shape)))
        elif (new := self._accepted(grid, [reader], codes)) is not None:
            steps = np.rint(real / spread(new.scale)).reshape(codes.shape) + spread(new.zero)
            if ((kept := steps.clip(new.dtype.min, new.dtype.max)) != steps).any():
                if not self._options.approximate:
                    return False
                self._context.report.approximated[ops.name_of(reader)] = None
            stored = op(kept.astype(new.dtype.numpy()))
            op.replace(reader, op(op.DequantizeLinear(stored, *new.operands(op), **_axis(reader))))
        else:
            return False
        self._context.report.requantized += 1
        return True

    def _convert_computed(self, group: Sequence[ir.Node]) -> bool:
        """Moves a quantizer, which comes first in `group`, and its readers to an accepted grid."""
        op, (maker, *readers) = self._op, group
        grid, x = _grid(op, maker), op(walk.inputs(maker)[0])
        if grid is None or grid.scale.size > 1 or maker.outputs[0].is_graph_output():
            return False
        if any(ops.key_of(n) != _DEQUANTIZE or not _is_same(grid, _grid(op, n)) for n in readers):
            return False
        offset = 0 * grid.scale
        if (new := self._accepted(grid, group)) is None:
            # Exact, but no runtime joins the sums around these codes into an integer kernel.
            signed = grid if grid.dtype == _INT8 else grid.with_other_sign()
            new, offset = signed._replace(zero=0 * grid.zero), signed.zero * grid.scale
            may_break = self._options.break_qdq or not any(map(qdq.is_in_group, group))
            if not (may_break and grid.dtype in (_INT8, _UINT8) and self._takes(new, group)):
                return False
        elif new.scale != grid.scale:  # the end of the old range may stand for a Relu or a Clip
            low, high = (end.item() for end in grid.ends)
            x = op.Relu(x) if low == 0 else op.Clip(x, low, high)
        codes = op.QuantizeLinear(x + offset.item() if offset else x, *new.operands(op))
        op.insert_before(maker, codes)
        for reader in readers:
            y = op.DequantizeLinear(codes, *new.operands(op))
            op.replace(reader, y - offset.item() if offset else y)
        edits.remove([maker])
        self._context.report.requantized += 1
        return True

    def _accepted(
        self, grid: Grid, nodes: Sequence[ir.Node], stored: NDArray[Any] | None = None
    ) -> Grid | None:
        lacks_zero = any(walk.input_at(node, 2) is None for node in nodes)
        for new in (*[grid] * lacks_zero, *self._others(grid, stored)):
            if self._takes(new, nodes):
                if (new.scale != grid.scale).any():
                    self._context.report.approximated[qdq.QUANTIZERS[0]] = None
                return new
        return None

    def _others(self, grid: Grid, stored: NDArray[Any] | None) -> Iterator[Grid]:
        if grid.dtype in (_INT8, _UINT8):
            yield grid.with_other_sign()
            if stored is not None and grid.is_centered:
                yield grid.off_center(stored)
            yield from [grid.symmetric()] * self._options.approximate

    def _takes(self, grid: Grid, nodes: Sequence[ir.Node]) -> bool:
        own = {grid.dtype.name.lower(), *["asymmetric"] * bool(grid.zero.any())}
        for node in nodes:
            kept = traits(node, self._op.shapes) - _OF_THE_GRID
            kept |= {"centered"} if grid.is_centered and "constant=x" in kept else set()
            if self._policy.denies_form(ops.key_of(node), kept | own | grouping(node)):
                return False
        return not self._options.types or grid.dtype in self._options.types


def _grid(op: Builder, node: ir.Node) -> Grid | None:
    """A quantizer's grid, if it is stored and holds for a whole tensor or for each channel."""
    x, *parameters = walk.inputs(node)
    dtype = op.shapes[node.outputs[0] if ops.key_of(node) == _QUANTIZE else x].dtype
    scale, *zero = map(_array, parameters)
    if scale is None or any(one is None for one in zero) or walk.attribute(node, "block_size", 0):
        return None
    if dtype is None or not dtype.is_integer() or not (scale > 0).all():
        return None
    zeros = np.reshape(zero[0], scale.shape) if zero else np.zeros(scale.shape)  # type: ignore[arg-type]
    return Grid(dtype, scale, zeros.astype(np.int64))


def _is_same(a: Grid, b: Grid | None) -> bool:
    return b is not None and b.scale.size == 1 and bool(a.scale == b.scale and a.zero == b.zero)


def _axis(node: ir.Node) -> dict[str, int]:
    return {"axis": walk.attribute(node, "axis", 1)} if "axis" in node.attributes else {}


def _array(value: ir.Value) -> NDArray[Any] | None:
    tensor = stored_tensor(value)
    return None if tensor is None or isinstance(tensor, Unread) else tensor.numpy()
