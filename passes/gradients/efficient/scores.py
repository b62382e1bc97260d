"""An output layer and its cross-entropy, in blocks of the rows that have a label.

A row's slope for the layer's input is known as soon as its scores are, so these are not kept.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import calls, idioms, regions
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.ops import key_of
from acdc.ir.schemas import ROW_LOSSES
from acdc.ir.shapes import Fact, Size
from acdc.passes.decompositions.rules.quantization import BlockedWeights
from acdc.passes.gradients.efficient.chains import Chain
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp

BLOCK, _EQUAL_BLOCKS = 256, 4
MANY_CLASSES = 4096
_PACKED = ("com.microsoft", "MatMulNBits")


def fuse(op: Builder, logs: ir.Node, path: Container[object], pinned: Container[ir.Value]) -> bool:
    """Fuses `Where(is_ignored, 0, -GatherElements(LogSoftmax(x @ w), classes))` into one op."""
    chain, y = Chain(op, pinned), op(logs.inputs[0])
    layer, shape = y.value.producer(), y.fact.shape or (0,)
    if layer is None or key_of(layer) not in (("", "MatMul"), _PACKED) or y.value in pinned:
        return False
    x, weights, *others = map(op, walk.inputs(layer))
    is_large = isinstance(shape[-1], int) and shape[-1] >= MANY_CLASSES
    is_matrix = key_of(layer) == _PACKED or len(weights.fact.shape or ()) == 2
    picking = chain.user(logs.outputs[0], "GatherElements")
    negation = picking and chain.user(picking.outputs[0], "Neg")
    choice = negation and chain.user(negation.outputs[0], "Where")
    if not (is_large and is_matrix and y.dtype == ir.DataType.FLOAT and picking and choice):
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
    trained = []
    if any(value.value in path for value in (weights, *others)):
        # The matrix's slope is summed over the rows, so they must all weigh the same.
        total = chain.user(choice.outputs[0], "ReduceSum")
        if key_of(layer) == _PACKED or not total or op(total.outputs[0]).fact.shape != ():
            return False
        matrix, is_flipped = _matrix(op, layer)
        is_seen = y.value.is_graph_output() or (is_flipped and weights.value in pinned)
        if is_seen or idioms.tuned_for(op) != "cpu":
            return False
        trained.append(matrix)
    found = op["acdc::RowLosses"](x, y, classes, is_ignored, *trained, outputs=2 + len(trained))
    op.replace(choice, found[0])
    return True


def judge_in_blocks(op: Builder, scores: ir.Value) -> None:
    """Computes the losses and the likeliest classes of the rows that have a label, and no slope."""
    users = sorted(Chain(op, ()).users(scores), key=key_of)
    if [node.op_type for node in users] != ["ArgMax", "LogSoftmax"]:
        return
    op.scope = scope_of(users[1])
    if fuse(op, users[1], (), ()):
        (fused,) = (node for node in scores.consumers() if key_of(node) == ROW_LOSSES)
        losses, tops = expanded(op, fused, is_judged=True)
        tops = op.Cast(op.Squeeze(tops, [-1]), to=idioms.INT64)
        op.replace(fused, losses, keep=[tops])
        op.replace(users[0], tops)


@vjp("acdc::RowLosses")
def row_losses(op: Builder, g: list[Expr], y: Outputs, *inputs: Expr) -> Gradients:
    if len(g) == 2:
        return g[0] * y[1]
    of_any_row = op.ReduceSum(op.Slice(op.Reshape(g[0], [-1]), [0], [1]), keepdims=0)
    return g[0] * y[1], None, None, None, of_any_row * y[2]


class _Matrix(NamedTuple):
    weights: Expr
    has_row_for_each_class: bool


def expanded(op: Builder, node: ir.Node, is_judged: bool = False) -> list[Expr]:
    """With `is_judged`, each row's likeliest class takes the place of its slope."""
    x, y, classes, is_ignored, *trained = map(op, walk.inputs(node))
    layer = y.value.producer()
    assert layer is not None
    matrix, is_flipped = _matrix(op, layer)
    if trained:  # its slope must have the shape of the value that was differentiated
        matrix, is_flipped = trained[0], trained[0].value is not layer.inputs[1]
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

    def block(chosen: Expr, *so_far: Expr) -> list[Expr]:
        """The losses of these rows, their slopes, and a trained matrix's slope with `so_far`."""
        scores, wanted = scores_of(chosen), op.Gather(classes, chosen)
        shares = op.Softmax(scores)
        # The share of the wanted class may round to zero, and the largest cannot.
        gap = op.ReduceMax(scores, [1]) - op.GatherElements(scores, wanted, axis=1)
        losses = gap - op.Log(op.ReduceMax(shares, [1]))
        if is_judged:
            return [losses, idioms.cast(op, op.ArgMax(scores, axis=1), scores)]
        if not so_far:  # this spares a copy of the shares
            own = op.Gather(matrix, op.Reshape(wanted, [-1]), axis=0 if is_flipped else 1)
            mean = op.Gemm(shares, matrix, transB=not is_flipped)
            return [losses, mean - (own if is_flipped else op.Transpose(own))]
        errors = op.ScatterElements(
            shares, wanted, op.GatherElements(shares, wanted, axis=1) - 1, axis=1
        )
        factors = [errors, op.Gather(inputs, chosen)][:: 1 if is_flipped else -1]
        slope = op.Gemm(errors, matrix, transB=not is_flipped)
        return [losses, slope, op.Gemm(*factors, *so_far, transA=1)]

    if idioms.tuned_for(op) == "cuda":
        count = op.Gather(op.Shape(counts), 0)  # onnxruntime would wait for a Size
        columns = _in_equal_blocks(op, block, count)
        shaped = (idioms.reshape(op, one, [*idioms.extents(op, x)[:-1], -1]) for one in columns)
        return [op.Where(is_ignored, 0, one) for one in shaped]
    rows = op.Reshape(op.NonZero(counts), [-1])
    # Even blocks take the least memory. A trained matrix needs one also where there is no row.
    blocks = op.Max((op.Size(rows) + (BLOCK - 1)) / BLOCK, int(bool(trained)))
    length = op(BLOCK) if trained else (op.Size(rows) + blocks - 1) / op.Max(blocks, 1)

    def step(number: Expr, *done: Expr) -> list[Expr]:
        start = op.Reshape(number, [1]) * length
        found = block(op.Slice(rows, start, start + length), *done[2:])
        return [*(op.Concat(done[n], found[n], axis=0) for n in (0, 1)), *found[2:]]

    def open_rows(z: Expr, width: Size) -> Fact:
        return replace(z.fact, shape=(op.shapes.symbols.fresh(), width), contents=None)

    # Each begins with a row of zeros, which the ignored rows take.
    widths = 1, 1 if is_judged else idioms.extent(op, x, -1)
    zeros = [idioms.filled(op, [1, width], 0, x) for width in widths]
    growing = [open_rows(z, z.shape[1]) for z in zeros]
    if trained:  # its slope starts as a single zero, which the first block broadcasts
        growing.append(open_rows(zeros[0], op.shapes.symbols.fresh()))
        zeros.append(zeros[0])
    found = regions.repeat(op, blocks, step, zeros, growing)
    ones = idioms.cast(op, counts, idioms.INT64)
    places = idioms.reshape(op, op.CumSum(ones, 0) * ones, idioms.extents(op, x)[:-1])
    for_rows = [op.Gather(table, places) for table in found[:2]]
    return [*for_rows, *(idioms.reshape_like(op, slope, matrix) for slope in found[2:])]


def _in_equal_blocks(op: Builder, block: Callable[[Expr], list[Expr]], count: Expr) -> list[Expr]:
    """Applies `block` to all rows, in blocks of one size. The last overlap, so none is empty."""
    length, found = (count + (_EQUAL_BLOCKS - 1)) / _EQUAL_BLOCKS, []
    for number in range(_EQUAL_BLOCKS):
        start = op.Min(length * number, count - length)
        done = op.Reshape(length * number - start, [1])
        results = block(op.Range(start, start + length, 1))
        found.append([op.Slice(one, done, [idioms.END]) for one in results])
    return [op.Concat(*column, axis=0) for column in zip(*found, strict=True)]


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
