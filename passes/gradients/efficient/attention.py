"""Attention for a block of queries at a time, without the keys that the whole block cannot see.

The backward pass computes each block's weights again. The bias decides at run time which keys are
hidden, so any mask is right. A query that sees no key at all gets zeros.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.shapes import Fact, Size
from acdc.ir.shapes.sizes import product
from acdc.passes.decompositions.rules.heads import FEATURES, HEADS, POSITIONS
from acdc.passes.gradients.efficient.chains import Chain
from acdc.passes.gradients.path import Path
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp

BLOCK = 128
SHORT = 256
"""Up to this length, one piece is faster than blocks."""
_NORMAL = np.finfo(np.float32)
_HIDDEN = -1e30
"""Beside a key that is visible, one with such a bias has a weight of exactly zero."""


class _Found(NamedTuple):
    """`Softmax(scale * q @ keys + bias) @ v`, which `last` yields."""

    last: ir.Node
    q: Expr
    keys: Expr
    v: Expr
    bias: Expr
    scale: float


class _Mask(NamedTuple):
    bias: Expr
    reach: Expr
    """How many keys each query needs."""
    last_row: Expr
    """Of the bias, where one row may serve all queries."""
    blocks: Expr


def fuse(
    op: Builder, softmax: ir.Node, path: Path, pinned: Container[ir.Value], in_blocks: bool
) -> bool:
    chain = Chain(op, pinned)
    if (found := _find(op, chain, softmax, path)) is None:
        return False
    (q, to_q), (keys, to_k) = chain.unscaled(found.q), chain.unscaled(found.keys)
    if not float(_NORMAL.tiny) <= abs(scale := found.scale * to_q * to_k) <= float(_NORMAL.max):
        return False  # the factors together would underflow or overflow
    k, v = _transposed(op, chain, keys), found.v
    shared = [_before_repeating(op, chain, x) for x in (k, v)]
    if shared[0].shape[HEADS] == shared[1].shape[HEADS]:
        k, v = shared
    bias, peaks, sees = _without_blind_rows(op, found.bias)
    # The products and the sum broadcast, and the blocks do not.
    batch, heads = _joint(op, 0, q, k, v, bias), op(found.last.outputs[0]).shape[HEADS]
    q = _stretched(op, q, [batch, heads, _joint(op, POSITIONS, q, bias), 1])
    k, v = (_stretched(op, x, [batch, 1, 1, 1]) for x in (k, v))
    mask = _surveyed(op, bias, peaks, q, v) if in_blocks else [bias]
    y = op["acdc::Attend"](idioms.scaled(q, scale), k, v, *mask)
    op.replace(found.last, y * sees)
    return True


def _find(op: Builder, chain: Chain, softmax: ir.Node, path: Path) -> _Found | None:
    """Matches attention around a Softmax, also where Reshapes stack heads that share keys."""
    scores, is_last_axis = op(softmax.inputs[0]), walk.attribute(softmax, "axis", -1) in (-1, 3)
    terms = sorted(chain.maker(scores, "Add"), key=lambda x: x.value not in path)
    if not (is_last_axis and terms and scores.dtype == ir.DataType.FLOAT):
        return None
    (products, scale), bias = chain.unscaled(terms[0]), terms[1]
    stacked = chain.before(products, "Reshape")
    is_stacked, factors = stacked is not products, chain.maker(stacked, "MatMul")
    mixing = _after_weights(op, chain, softmax.outputs[0], is_stacked)
    if not factors or mixing is None or bias.value in path or bias.fact.shape is None:
        return None
    q = chain.before(factors[0], "Reshape") if is_stacked else factors[0]
    found = _Found(mixing[0], q, factors[1], mixing[1], bias, scale)
    y = op(found.last.outputs[0])
    if scores.fact.shape is None or not _fits(found, y):
        return None
    return found if not is_stacked or _only_stacks(found, factors[0], products, scores, y) else None


def _without_blind_rows(op: Builder, bias: Expr) -> tuple[Expr, Expr, Expr]:
    """The bias with zeros for the queries that see no key, its peaks, and which queries see any."""
    bias = op.Unsqueeze(bias, list(range(4 - bias.rank))) if bias.rank < 4 else bias
    peaks = op.ReduceMax(bias, [FEATURES])
    sees = peaks > -math.inf
    return op.Max(bias, op.Where(sees, op(-math.inf, bias), 0)), peaks, idioms.cast(op, sees, bias)


def _surveyed(op: Builder, bias: Expr, peaks: Expr, q: Expr, v: Expr) -> _Mask:
    """It depends on nothing but the bias and the lengths, so all layers come to share it."""
    # Where a query has only hidden keys, each of them may count.
    is_needed = idioms.cast(op, op.Or(bias > _HIDDEN, peaks < _HIDDEN / 2), bias)
    from_the_end = idioms.flip(op, op.ReduceMax(is_needed, [0, HEADS], keepdims=0), 1)
    queries, keys, rows = (op([idioms.extent(op, x, POSITIONS)]) for x in (q, v, bias))
    reach = op.Expand(keys - op.ArgMax(from_the_end, axis=1, keepdims=0), queries)
    return _Mask(bias, reach, rows - 1, (op.Squeeze(queries, [0]) + (BLOCK - 1)) / BLOCK)


def _after_weights(
    op: Builder, chain: Chain, weights: ir.Value, is_stacked: bool
) -> tuple[ir.Node, Expr] | None:
    """Returns the attention's last node and its values, from the uses of its weights."""
    users = {node.op_type: node for node in chain.users(weights)}
    if users.keys() == {"IsNaN", "Where"} and len(weights.uses()) == 2:
        condition, fill, _ = map(op, walk.inputs(users["Where"]))
        is_zero = fill.constant is not None and not fill.constant.any()
        if not is_zero or condition.value.producer() is not users["IsNaN"]:
            return None
        weights = users["Where"].outputs[0]
    while copy := chain.user(weights, "Cast", "Identity"):
        if op(weights := copy.outputs[0]).dtype != ir.DataType.FLOAT:
            return None
    if is_stacked:
        if (stacking := chain.user(weights, "Reshape")) is None:
            return None
        weights = stacking.outputs[0]
    if (product := chain.user(weights, "MatMul")) is None or product.inputs[0] is not weights:
        return None
    last = chain.user(product.outputs[0], "Reshape") if is_stacked else product
    return None if last is None else (last, op(product.inputs[1]))


def _fits(found: _Found, y: Expr) -> bool:
    """Whether the ranks and heads suit blocks. Adjacent query heads may share a key head."""
    q, keys, v = found.q, found.keys, found.v
    if any(len(x.fact.shape or ()) != 4 for x in (q, keys, v, y)):
        return False
    heads, groups = y.shape[HEADS], keys.shape[HEADS]
    if not (isinstance(heads, int) and isinstance(groups, int) and groups and not heads % groups):
        return False
    return v.shape[HEADS] == groups and all(isinstance(x.shape[FEATURES], int) for x in (q, v))


def _only_stacks(found: _Found, stacked: Expr, products: Expr, scores: Expr, y: Expr) -> bool:
    """Whether the Reshapes around the products move rows between heads, and nothing else."""
    q, keys, v = found.q, found.keys, found.v
    return (
        (stacked.fact.shape or ())[:POSITIONS] == (q.shape[0], keys.shape[HEADS])
        and products.fact.shape == (*q.shape[:FEATURES], keys.shape[FEATURES])
        and y.shape == (*scores.shape[:FEATURES], v.shape[FEATURES])
    )


def _joint(op: Builder, axis: int, *operands: Expr) -> Expr:
    """Returns the size to which the operands broadcast along an axis."""
    sizes = [op([idioms.extent(op, x, axis)]) for x in operands]
    for x, size in zip(operands, sizes, strict=True):
        if all(op.shapes.symbols.absorbs(x.shape[axis], y.shape[axis]) for y in operands):
            return size
    return op.Shape(op.Sum(*map(op.ConstantOfShape, sizes)))


def _stretched(op: Builder, x: Expr, sizes: Sequence[Expr | Size]) -> Expr:
    wide = op.Expand(x, sizes)
    return x if idioms.same_shape(x, wide) else wide


def _transposed(op: Builder, chain: Chain, keys: Expr) -> Expr:
    node, k = keys.value.producer(), chain.before(keys, "Transpose")
    if node and k is not keys and list(walk.attribute(node, "perm", ())) == [0, 1, 3, 2]:
        return k
    return _flipped(op, keys)


def _before_repeating(op: Builder, chain: Chain, x: Expr) -> Expr:
    """Returns keys or values as they were before the exporter repeated them for each head."""
    spread = chain.before(x, "Reshape")
    wide = chain.before(spread, "Expand")
    own = chain.before(wide, "Unsqueeze")
    if [len(one.fact.shape or ()) for one in (own, wide, spread)] != [4, 5, 5]:
        return x
    batch, heads, length, width = own.shape
    groups, copies = spread.shape[HEADS:FEATURES]
    is_repeated = wide.shape == (batch, heads, 1, length, width)
    is_kept = (spread.shape[0], *spread.shape[FEATURES:]) == (batch, length, width)
    is_merged = (x.shape[HEADS], x.shape[FEATURES]) == (product([groups, copies]), width)
    if not (is_repeated and is_kept and is_merged and isinstance(groups, int)):
        return x
    # Then the Reshape moves nothing between the batch and the positions.
    if x.shape[0] != batch and x.shape[POSITIONS] != length:
        return x
    return _stretched(op, own, [1, groups, 1, 1])


class _Whole:
    """Attention in one piece. Queries are stacked, so that each key head has one product."""

    def __init__(self, op: Builder, q: Expr, k: Expr, bias: Expr) -> None:
        self._op, self._heads, self._groups = op, q.shape[HEADS], k.shape[HEADS]
        self._bias = bias

    def rows(self, x: Expr) -> Expr:
        return self._regrouped(x, self._groups)

    def by_heads(self, rows: Expr) -> Expr:
        return self._regrouped(rows, self._heads)

    def weights(self, queries: Expr, keys: Expr) -> Expr:
        scores = self.by_heads(queries @ _flipped(self._op, keys))
        return self._regrouped(self._op.Softmax(scores + self._bias), self._groups)

    def gradients(self, g: Expr, q: Expr, keys: Expr, values: Expr) -> list[Expr]:
        op, queries, to_y = self._op, self.rows(q), self.rows(g)
        weights, to_weights = self.weights(queries, keys), to_y @ _flipped(op, values)
        # Not from the forward pass's result: with large scores, its weights may round otherwise.
        to_scores = weights * (to_weights - op.ReduceSum(weights * to_weights, [FEATURES]))
        to_q = self.by_heads(to_scores @ keys)
        return [to_q, _flipped(op, to_scores) @ queries, _flipped(op, weights) @ to_y]

    def _regrouped(self, x: Expr, heads: Size) -> Expr:
        return x if self._heads == self._groups else self._op.Reshape(x, [0, heads, -1, 0])


class _Block(_Whole):
    def __init__(self, op: Builder, number: Expr, q: Expr, k: Expr, mask: _Mask) -> None:
        self._start = number * op([BLOCK])
        self._end = self._start + op([BLOCK])
        # With the blocks before it, so that the gradient of the keys only grows.
        self.length = op.ReduceMax(op.Slice(mask.reach, [0], self._end))
        first = op.Min(self._start, mask.last_row)
        own = op.Slice(mask.bias, [first, 0], [self._end, self.length], [POSITIONS, FEATURES])
        super().__init__(op, q, k, own)

    def rows(self, x: Expr) -> Expr:
        return super().rows(self._op.Slice(x, self._start, self._end, [POSITIONS]))

    def keys(self, x: Expr) -> Expr:
        return self._op.Slice(x, [0], self.length, [POSITIONS])


def expanded(op: Builder, node: ir.Node) -> list[Expr]:
    q, k, v, bias, *others = map(op, walk.inputs(node))

    def step(number: Expr, done: Expr) -> list[Expr]:
        block = _Block(op, number, q, k, mask)
        rows = block.weights(block.rows(q), block.keys(k)) @ block.keys(v)
        return [op.Concat(done, block.by_heads(rows), axis=POSITIONS)]

    *outer, length, _ = idioms.extents(op, q)
    width = idioms.extent(op, v, FEATURES)
    if not others:
        whole = _Whole(op, q, k, bias)
        y = whole.weights(whole.rows(q), k) @ v
        return [idioms.reshape(op, y, [*outer, length, width])]
    mask, empty = _Mask(bias, *others), idioms.filled(op, [*outer, 0, width], 0, q)
    fact = _growing(op, op(node.outputs[0]))
    (y,) = regions.repeat(op, mask.blocks, step, [empty], [fact], shares_constants=True)
    return [idioms.reshape(op, y, [*outer, length, width])]


@vjp("acdc::Attend")
def attend(
    op: Builder, g: Expr, y: Expr, q: Expr, k: Expr, v: Expr, bias: Expr, *others: Expr
) -> Gradients:
    def step(number: Expr, to_q: Expr, to_k: Expr, to_v: Expr) -> list[Expr]:
        block = _Block(op, number, q, k, mask)
        rows, *own = block.gradients(g, q, block.keys(k), block.keys(v))
        sums = map(Expr.__add__, _padded(op, block.length, to_k, to_v), own)
        return [op.Concat(to_q, rows, axis=POSITIONS), *sums]

    if not others:
        # The zero keeps onnxruntime from taking the forward pass's weights, and keeping them.
        found = _Whole(op, q, k, bias).gradients(g, q + op.ReduceSum(g, [FEATURES]) * 0, k, v)
    else:
        empty = [op.Slice(x, [0], [0], [POSITIONS]) for x in (q, k, v)]
        mask, facts = _Mask(bias, *others), [_growing(op, x) for x in (q, k, v)]
        to_q, *sums = regions.repeat(op, mask.blocks, step, empty, facts, shares_constants=True)
        found = [to_q, *_padded(op, idioms.extent(op, k, POSITIONS), *sums)]
    # So that later passes know the sizes.
    return tuple(
        idioms.reshape(op, part, op.Shape(x)) for part, x in zip(found, (q, k, v), strict=True)
    )


def _growing(op: Builder, x: Expr) -> Fact:
    batch, heads, _, width = x.shape
    return replace(x.fact, shape=(batch, heads, op.shapes.symbols.fresh(), width))


def _padded(op: Builder, length: idioms.Extent, *parts: Expr) -> list[Expr]:
    missing = length - op.Gather(op.Shape(parts[0]), [POSITIONS])
    pads = op.Concat([0] * 6, missing, [0], axis=0)
    return [op.Pad(x, pads) for x in parts]


def _flipped(op: Builder, x: Expr) -> Expr:
    return op.Transpose(x, perm=[0, 1, 3, 2])
