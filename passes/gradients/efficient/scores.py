"""A frozen output layer and its cross-entropy, in blocks of the rows that have a label.

A row's slope for the layer's input is known as soon as its scores are, so these are not kept.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import calls, idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.ops import key_of
from acdc.passes.decompositions.rules.quantization import BlockedWeights
from acdc.passes.gradients.efficient.chains import Chain
from acdc.passes.gradients.path import Path
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp

BLOCK, _EQUAL_BLOCKS = 256, 4
MANY_CLASSES = 4096
_PACKED = ("com.microsoft", "MatMulNBits")


def fuse(op: Builder, logs: ir.Node, path: Path, pinned: Container[ir.Value]) -> bool:
    """The loss computes `Where(is_ignored, 0, -GatherElements(LogSoftmax(x @ w), classes))`."""
    chain, y = Chain(op, pinned), op(logs.inputs[0])
    layer, shape = y.value.producer(), y.fact.shape or (0,)
    if layer is None or key_of(layer) not in (("", "MatMul"), _PACKED) or y.value in pinned:
        return False
    x, weights, *others = map(op, walk.inputs(layer))
    is_large = isinstance(shape[-1], int) and shape[-1] >= MANY_CLASSES
    is_frozen = not any(value.value in path for value in (weights, *others))
    is_matrix = key_of(layer) == _PACKED or len(weights.fact.shape or ()) == 2
    picking = chain.user(logs.outputs[0], "GatherElements")
    negation = picking and chain.user(picking.outputs[0], "Neg")
    choice = negation and chain.user(negation.outputs[0], "Where")
    if not (
        is_large and is_frozen and is_matrix and y.dtype == ir.DataType.FLOAT and picking and choice
    ):
        return False
    is_ignored, fill, _ = map(op, walk.inputs(choice))
    classes, rows = op(picking.inputs[1]), (*shape[:-1], 1)
    are_last = all(
        walk.attribute(n, "axis", d) in (-1, y.rank - 1) for n, d in ((logs, -1), (picking, 0))
    )
    if not are_last or fill.constant is None or fill.constant.any():
        return False
    if not classes.fact.shape == is_ignored.fact.shape == rows:
        return False
    op.replace(choice, op["acdc::RowLosses"](x, y, classes, is_ignored, outputs=2)[0])
    return True


@vjp("acdc::RowLosses")
def row_losses(op: Builder, g: list[Expr], y: Outputs, *inputs: Expr) -> Gradients:
    return g[0] * y[1]


class _Matrix(NamedTuple):
    weights: Expr
    has_row_for_each_class: bool


def expanded(op: Builder, node: ir.Node) -> list[Expr]:
    x, y, classes, is_ignored = map(op, walk.inputs(node))
    layer = y.value.producer()
    assert layer is not None
    matrix, is_flipped = _matrix(op, layer)
    inputs, classes = op.Flatten(x, axis=-1), op.Reshape(classes, [-1, 1])
    counts = op.Not(op.Reshape(is_ignored, [-1]))

    def scores_of(chosen: Expr) -> Expr:
        if y.value.is_graph_output():  # they are there anyway
            return op.Gather(op.Flatten(y, axis=-1), chosen)
        if key_of(layer) != _PACKED:
            return op.Gemm(op.Gather(inputs, chosen), matrix, transB=is_flipped)
        values: Substitution = {x.value: op.Gather(inputs, chosen).value}
        op.replay([layer], values)
        (scores := op(values[layer.outputs[0]])).value.shape = None
        return scores

    def block(chosen: Expr) -> list[Expr]:
        """The losses of these rows, and their slopes."""
        scores, wanted = scores_of(chosen), op.Gather(classes, chosen)
        shares = op.Softmax(scores)
        # The share of the wanted class may round to zero, and the largest cannot.
        gap = op.ReduceMax(scores, [1]) - op.GatherElements(scores, wanted, axis=1)
        own = op.Gather(matrix, op.Reshape(wanted, [-1]), axis=0 if is_flipped else 1)
        slope = op.Gemm(shares, matrix, transB=not is_flipped) - (
            own if is_flipped else op.Transpose(own)
        )
        return [gap - op.Log(op.ReduceMax(shares, [1])), slope]

    if idioms.tuned_for(op) == "cuda":
        count = op.Gather(op.Shape(counts), 0)  # onnxruntime would wait for a Size
        columns = _in_equal_blocks(op, block, count)
        shaped = (idioms.reshape(op, one, [*idioms.extents(op, x)[:-1], -1]) for one in columns)
        return [op.Where(is_ignored, 0, one) for one in shaped]
    rows = op.Reshape(op.NonZero(counts), [-1])

    def step(number: Expr, *done: Expr) -> list[Expr]:
        start = op.Reshape(number, [1]) * BLOCK
        found = block(op.Slice(rows, start, start + BLOCK))
        return [op.Concat(*pair, axis=0) for pair in zip(done, found, strict=True)]

    # Each begins with a row of zeros, which the ignored rows take.
    zeros = [idioms.filled(op, [1, width], 0, x) for width in (1, idioms.extent(op, x, -1))]
    growing = [
        replace(z.fact, shape=(op.shapes.symbols.fresh(), z.shape[1]), contents=None) for z in zeros
    ]
    found = regions.repeat(op, (op.Size(rows) + (BLOCK - 1)) / BLOCK, step, zeros, growing)
    ones = idioms.cast(op, counts, idioms.INT64)
    places = idioms.reshape(op, op.CumSum(ones, 0) * ones, idioms.extents(op, x)[:-1])
    return [op.Gather(table, places) for table in found]


def _in_equal_blocks(op: Builder, block: Callable[[Expr], list[Expr]], count: Expr) -> list[Expr]:
    """Of all rows. The last blocks overlap, so that none is empty."""
    length, found = (count + (_EQUAL_BLOCKS - 1)) / _EQUAL_BLOCKS, []
    for number in range(_EQUAL_BLOCKS):
        start = op.Min(length * number, count - length)
        done = op.Reshape(length * number - start, [1])
        results = block(op.Range(start, start + length, 1))
        found.append([op.Slice(one, done, [idioms.END]) for one in results])
    return [op.Concat(*column, axis=0) for column in zip(*found, strict=True)]


def spare_transposed_copy(op: Builder, layer: ir.Node) -> None:
    """For scores that stay an output, onnxruntime would keep a tied embedding twice."""
    if key_of(layer) == _PACKED or not layer.outputs[0].is_graph_output():
        return
    x, (matrix, is_flipped) = op(layer.inputs[0]), _matrix(op, layer)
    if is_flipped:
        sizes = [*idioms.extents(op, x)[:-1], idioms.extent(op, matrix, 0)]
        op.replace(
            layer, idioms.reshape(op, op.Gemm(op.Flatten(x, axis=-1), matrix, transB=1), sizes)
        )


def _matrix(op: Builder, layer: ir.Node) -> _Matrix:
    if key_of(layer) == _PACKED:
        return _Matrix(calls.call_rule(_unpacked, op, layer), True)
    weights = op(layer.inputs[1])
    node = weights.value.producer()
    if node and key_of(node) == ("", "Transpose") and walk.attribute(node, "perm", (1, 0))[0]:
        return _Matrix(op(node.inputs[0]), True)  # as it is for a tied embedding
    return _Matrix(weights, False)


def _unpacked(
    op: Builder,
    x: Expr,
    packed: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    groups: Expr | None = None,
    bias: Expr | None = None,
    **settings: Any,
) -> Expr:
    return BlockedWeights.of(op, packed, zeros, groups, settings).dequantized(scales)
