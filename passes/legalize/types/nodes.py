"""Rebuilds each node in the types that stand in for its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from acdc.ir import families, names, ops, schemas, walk
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.constants import stored_tensor
from acdc.ir.element_types import holds_all, idle_signs, narrowed
from acdc.ir.errors import Error
from acdc.ir.extraction import is_constant
from acdc.passes.context import Context
from acdc.passes.legalize.conversion import Conversion
from acdc.passes.legalize.types import borders
from acdc.passes.legalize.types.masks import Masks
from acdc.passes.legalize.types.spans import Spans
from acdc.passes.legalize.types.stand_ins import StandIns
from acdc.passes.legalize.types.widening import witness_of_rounding, wrapped
from acdc.passes.policy.kernels import missing_kernel
from acdc.passes.policy.rules import is_setting
from acdc.passes.targets import stock
from acdc.passes.weights import roles

_T = ir.DataType
_KEEP_VALUES = families.MOVING | families.COMPARING | families.CHOOSING
_TYPED_BY = {"ConstantOfShape": "value"} | dict.fromkeys(
    (
        "Bernoulli",
        "EyeLike",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    ),
    "dtype",
)
"""The ops whose result has the type that an attribute says."""
_READ_CONTAINERS = {
    "ConcatFromSequence",
    "OptionalGetElement",
    "OptionalHasElement",
    "SequenceAt",
    "SequenceLength",
}
_WIDELY_LOADED = 18
"""The latest opset that a retyped op may ask for, since a target may not load a later one."""

Stored = dict[tuple[ir.Value, tuple[int, ...]], ir.Value]
"""The retyped initializers, by their constant and the signs with which it may saturate."""


class Retyping(Conversion):
    def __init__(self, op: Builder, context: Context, stored: Stored) -> None:
        """Takes `stored`, to which it adds the initializer that stands for each constant."""
        super().__init__(op, context)
        self._types, self._stored = StandIns(context.options), stored
        self._masks, self._spans = Masks(op, context.options), Spans(op.shapes)
        every = (v for graph in walk.graphs(op.model.graph) for v in walk.values(graph))
        self._namer = names.Namer(value.name for value in every)

    def concerns(self, node: ir.Node) -> bool:
        if borders.is_border(node) or is_constant(node):
            return False
        return bool(self._forbidden(node))

    def _forbidden(self, node: ir.Node) -> set[ir.DataType]:
        taken = (v for index, v in enumerate(node.inputs) if v and not self._stays(node, index))
        given = (value for body in walk.bodies(node) for value in body.inputs)
        values = (*taken, *given, *(value for value in node.outputs if value.name))
        types = {self.op.shapes[value].dtype for value in values}
        return {dtype for dtype in types if dtype and self._types.forbids(dtype)}

    def _stays(self, node: ir.Node, index: int) -> bool:
        value, allowed = node.inputs[index], self.context.options.types
        if value is None or (stored_tensor(value) is None and self.op(value).constant is None):
            return False
        return is_setting(self.op.model, node, index, allowed)

    def build(self, node: ir.Node) -> Sequence[Expr | None]:
        forbidden = self._forbidden(node)
        if walk.bodies(node) or not schemas.history(ops.key_of(node)):
            raise Error(f"it needs {min(forbidden).name.lower()}")
        self._refuse_shared_containers(node)
        inputs = [self._input(node, index) for index in range(len(node.inputs))]
        if not node.domain and node.op_type in ("Cast", "CastLike"):
            results: Sequence[Expr | None] = [self._cast(node, inputs[0])]
        elif _T.BOOL in forbidden and (mask := self._masks.of(node, inputs)) is not None:
            results = [mask]
        else:
            results = self._same_op(node, inputs, forbidden)
        return [
            None if y is None else self._border(wrapped(self.op, self._spans, y, old), old)
            for y, old in zip(results, node.outputs, strict=True)
        ]

    def _refuse_shared_containers(self, node: ir.Node) -> None:
        """Raises for a sequence or an optional that is passed on, since no Cast can retype it."""

        def needs_change(value: ir.Value) -> bool:
            fact = self.op.shapes[value]
            return bool(fact.dtype is None and fact.type and self._types.forbids(fact.type.dtype))

        for made in filter(needs_change, node.outputs):
            users = {user.op_type for user, _ in made.uses()}  # a trial's are not known yet
            is_only_read = users and users <= _READ_CONTAINERS and not made.is_graph_output()
            if not is_only_read or any(map(needs_change, walk.inputs(node))):
                raise Error("a sequence or an optional that is passed on keeps its type")

    def commit(self, node: ir.Node) -> None:
        if self._masks.was_careful and not self.context.options.assume_finite:
            self.context.warn(
                "The masks are exact for NaN and infinity. --assume-finite is faster."
            )
        for dtype in self._forbidden(node):
            self.context.report.converted[dtype.name.lower()] = self._types[dtype].name.lower()

    def _input(self, node: ir.Node, index: int) -> Expr | None:
        if (value := node.inputs[index]) is None:
            return None
        x, maker = self.op(value), value.producer()
        if x.dtype is None or not self._types.forbids(x.dtype) or self._stays(node, index):
            return x
        if maker is not None and borders.is_border(maker):
            return self.op(maker.inputs[0])
        dtype, tensor = self._types[x.dtype], stored_tensor(value)
        is_judged_later = self.is_probing and x.dtype.is_floating_point()  # by its uses
        idle = (-1, 1) if is_judged_later else idle_signs(ops.key_of(node), index)
        if tensor is None and (known := x.constant) is not None:
            return self.op(narrowed(known, dtype, idle))
        if tensor is None:
            return self.op.Cast(x, to=dtype)
        key = value, idle
        if key not in self._stored:
            is_literal = not value.is_initializer() or not tensor.dtype.is_floating_point()
            mark = roles.LITERAL * (is_literal and dtype.is_floating_point())
            name = self._namer.fresh(f"{value.name}/{dtype.name.lower()}{mark}")
            held = borders.in_type(tensor, dtype, idle)
            self._stored[key] = ir.val(name, dtype, held.shape.numpy(), const_value=held)
            self.op.model.graph.register_initializer(self._stored[key])
        return self.op(self._stored[key])

    def _border(self, y: Expr, old: ir.Value) -> Expr:
        dtype = self.op(old).dtype
        if dtype is None or y.dtype == dtype:
            return y
        self.op.shapes.assume(y.value, replace(self.op(old).fact, type=y.fact.type))
        border = self.op.Cast(y, to=dtype)
        borders.mark(border.value)
        return border

    def _cast(self, node: ir.Node, x: Expr | None) -> Expr:
        op = self.op
        source, target = op(node.inputs[0]).dtype, op(node.outputs[0]).dtype
        if x is None or source is None or target is None:
            raise Error("its types are not known")
        if self._types.forbids(target) and not holds_all(target, source):
            if target == _T.BOOL:
                return self._masks.nonzero(x)
            self._refuse_lost_narrowing(node, source, target)
            if (
                target.is_integer()
                and source.is_floating_point()
                and not self._types[target].is_integer()
            ):
                x = op.Sign(x) * op.Floor(op.Abs(x))
        return idioms.cast(op, x, self._types[target])

    def _refuse_lost_narrowing(
        self, cast: ir.Node, source: ir.DataType, target: ir.DataType
    ) -> None:
        why, new = (
            f"no allowed type rounds or wraps as {target.name.lower()} does",
            self._types[target],
        )
        if target.bitwidth < (
            16 if target.is_floating_point() else 32 if source.is_integer() else 8
        ):
            raise Error(why)
        if target.is_integer():
            may_be_negative = source.is_integer() and source.is_signed()
            if may_be_negative and not target.is_signed() and not holds_all(new, target):
                span = self._spans.of(walk.inputs(cast)[0])
                if span is None or span.low < 0:
                    raise Error(why)
        elif not self.context.options.approximate and (witness := witness_of_rounding(cast)):
            raise Error(f"{why}, and {witness} shows it: pass --approximate to accept it")

    def _same_op(
        self, node: ir.Node, inputs: Sequence[Expr | None], forbidden: set[ir.DataType]
    ) -> list[Expr | None]:
        op = self.op
        for old in forbidden:
            if not _computes_alike(node, old, self._types[old]):
                raise Error(f"it computes in {old.name.lower()}, as no allowed type does")
        wanted = [
            self._types[dtype] if (dtype := op(y).dtype) and y.name else None for y in node.outputs
        ]
        version = self._version(node, [None if x is None else x.dtype for x in inputs], wanted)
        if version > (node.version or op.opset) and not node.domain:
            return self._in_newest_form(node, inputs)
        copies: Substitution = {}
        op.replay([node], copies)
        results = [op(copies[value]) if value.name else None for value in node.outputs]
        copy = op(copies[node.outputs[0]]).value.producer()
        assert copy is not None
        for value in copy.outputs:
            value.type = value.shape = None
        for index, x in enumerate(inputs):
            copy.replace_input_with(index, None if x is None else x.value)
        if node.name:
            names.propose(copy, node.name)
        if (setting := _TYPED_BY.get(node.op_type)) and wanted[0]:
            copy.attributes.add(_typed(node, setting, wanted[0]))
        copy.version = version
        if [None if y is None else y.dtype for y in results] != wanted:
            raise Error(f"the standard gives its result in no allowed type{_advice(node)}")
        if (lack := missing_kernel(stock(), copy, op.shapes)) and not missing_kernel(
            stock(), node, op.shapes
        ):
            raise Error(lack)
        return results

    def _in_newest_form(self, node: ir.Node, inputs: Sequence[Expr | None]) -> list[Expr | None]:
        """Rebuilds a node for a later opset, in which some of its attributes may be inputs."""
        every, settings = calls.arguments(self.op, node)
        former = (None if x is None else x.constant for x in every[len(inputs) :])
        return list(self.op[node.op_type](*inputs, *former, outputs=len(node.outputs), **settings))

    def _version(
        self,
        node: ir.Node,
        inputs: Sequence[ir.DataType | None],
        outputs: Sequence[ir.DataType | None],
    ) -> int:
        """The first opset, from the node's own on, in which the op takes these types."""
        own = schemas.of(node, self.op.model.opset_imports)
        history = schemas.history(ops.key_of(node))
        latest = max(self.op.opset, self.context.options.opset_limit or _WIDELY_LOADED)
        first, *later = history[history.index(own) if own else 0 :]
        for schema in (first, *(schema for schema in later if schema.since <= latest)):
            pairs = [
                *((schema.input(index), dtype) for index, dtype in enumerate(inputs)),
                *((schema.output(index), dtype) for index, dtype in enumerate(outputs)),
            ]
            unfit = [p for p, dtype in pairs if p and dtype and not p.allows(dtype)]
            if not unfit:
                return max(
                    schema.since, node.version or self.op.model.opset_imports.get(node.domain, 1)
                )
        raise Error(f"the standard takes no allowed type for its {unfit[0].name!r}{_advice(node)}")


def _computes_alike(node: ir.Node, old: ir.DataType, new: ir.DataType) -> bool:
    if node.op_type in (*_KEEP_VALUES, *_TYPED_BY, "Shape", "Size", "NonZero"):
        return True
    if node.op_type.startswith("Scatter") and walk.attribute(node, "reduction", "none") == "none":
        return True
    if old.is_floating_point():
        return old.bitwidth >= 16 and node.op_type != "BitCast"
    is_wide = old in (_T.INT32, _T.INT64) and node.op_type not in ("BitCast", "BitShift")
    return is_wide and (new.is_integer() or node.op_type in ("Add", "Mul", "ReduceSum", "Sub"))


def _typed(node: ir.Node, setting: str, dtype: ir.DataType) -> ir.Attr:
    if setting == "dtype":
        return ir.AttrInt64(setting, dtype)
    fill = walk.attribute(node, setting) or ir.Tensor(np.zeros(1, np.float32))
    return ir.AttrTensor(setting, borders.in_type(fill, dtype))


def _advice(node: ir.Node) -> str:
    is_about_sizes = node.op_type in ("ConstantOfShape", "Expand", "Reshape", "Shape", "Size")
    return ". Fix the inputs' sizes with --shape" * is_about_sizes
