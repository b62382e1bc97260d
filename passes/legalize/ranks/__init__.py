"""Brings values under the limit on ranks, by merging the axes that an op treats alike."""

from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.constants import recast, stored_tensor
from acdc.ir.errors import Error
from acdc.ir.extraction import is_constant
from acdc.passes.context import Context
from acdc.passes.legalize.conversion import Conversion, convert, offences
from acdc.passes.legalize.ranks import axes, broadcasts, views  # noqa: F401  (they register)
from acdc.passes.legalize.ranks.flat import RULES, Flat, Merger
from acdc.passes.optimize import constants


def lower_ranks(model: ir.Model, context: Context) -> bool:
    if not offences(model, context, "rank"):
        return False
    has_helped = convert(model, context, "rank", _Ranks)
    for side, flag in ((model.graph.inputs, "--cut"), (model.graph.outputs, "--outputs")):
        context.obstacles["rank"] += (
            f"{value.name!r} is part of the interface, which keeps its shapes. See {flag}"
            for value in side
            if len(value.shape or ()) > (context.options.max_rank or 0)
        )
    return has_helped


class _Ranks(Conversion):
    def __init__(self, op: Builder, context: Context) -> None:
        super().__init__(op, context)
        self._merger = Merger(op, context.options.max_rank or 0)
        self._flats: dict[ir.Value, Flat] = {}
        self._built: dict[ir.Value, Flat] = {}

    def concerns(self, node: ir.Node) -> bool:
        return not is_constant(node) and any(
            map(self._is_high, (*walk.inputs(node), *node.outputs))
        )

    def build(self, node: ir.Node) -> Sequence[Expr | None]:
        op, self._built = self.op, {}
        if node.domain or node.op_type not in RULES:
            raise Error("acdc knows no way to merge its axes")
        calls.refuse_novelty(rule := RULES[node.op_type], node)
        inputs, attributes = calls.arguments(op, node)
        flats = [None if x is None else self._flat(x) for x in inputs]
        given = {name: x for name, x in attributes.items() if name != "num_outputs"}
        results = rule(self._merger, node, *flats, **given)
        made = results if isinstance(results, list) else [results]
        return [self._border(flat, old) for flat, old in zip(made, node.outputs, strict=False)]

    def commit(self, node: ir.Node) -> None:
        self._flats |= self._built
        is_border = node.op_type == "Reshape" and not self._is_high(walk.inputs(node)[0])
        self.context.report.merged_axes += not is_border

    def _is_high(self, value: ir.Value) -> bool:
        return len(self.op.shapes[value].shape or ()) > self._merger.limit

    def _flat(self, x: Expr) -> Flat:
        if known := self._flats.get(x.value):
            return known
        flat, tensor = Flat.of(self.op, x), stored_tensor(x.value)
        if tensor is None or not self._is_high(x.value) or tensor.dtype.is_string():
            return flat
        vector = recast(tensor, tensor.dtype, [tensor.size], lambda array: array)
        return flat._replace(data=constants.derived(self.op, vector, constants.origin([x.value])))

    def _border(self, flat: Flat, old: ir.Value) -> Expr:
        shape = self.op(old).shape
        sizes = [
            n if isinstance(n, int) else size for n, size in zip(shape, flat.sizes, strict=True)
        ]
        if not self._is_high(old):
            return self._merger.shaped(flat.data, sizes)
        border = idioms.reshape(self.op, flat.data, sizes)
        self.op.shapes.assume(border.value, self.op(old).fact)
        self._built[border.value] = Flat(flat.data, sizes, shape)
        return border
