"""The standard's attention ops."""

import math
from functools import reduce

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules import heads
from acdc.passes.decompositions.rules.heads import POSITIONS


@decomposition("Attention")
def attention(
    op: Builder,
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    key_counts: Expr | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float | None,
    softcap: float,
    is_causal: int,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int,
) -> Results:
    q = heads.split_heads(op, query, q_num_heads)
    k = heads.after(op, past_key, heads.split_heads(op, key, kv_num_heads))
    v = heads.after(op, past_value, heads.split_heads(op, value, kv_num_heads))
    keys, queries = heads.places(op, k), op.Unsqueeze(heads.places(op, q), [1])
    hidden = []
    if past_key is not None:
        queries += idioms.extent(op, past_key, POSITIONS)
    elif key_counts is not None:
        counts = heads.per_batch(op, key_counts)
        queries += counts - idioms.extent(op, q, POSITIONS)
        hidden.append(keys > counts - 1)
    if is_causal or right_window_size >= 0:
        hidden.append(keys > queries + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        hidden.append(keys < queries - left_window_size)
    floor = _hidden_score(op, q)
    bias = None if mask is None else _as_bias(op, mask, k, floor)
    if hidden:
        bias = op.Where(
            reduce(op.Or, hidden), floor, heads.no_bias(op, q) if bias is None else bias
        )
    y, *stages = heads.attend(op, q, k, v, bias, scale, softcap, floor=floor)
    shown = idioms.cast(op, stages[qk_matmul_output_mode], q)
    return y if query.rank == 4 else heads.merge_heads(op, y), k, v, shown


def _hidden_score(op: Builder, q: Expr) -> float:
    """The score of a masked key: minus infinity, or the lowest number for onnxruntime's kernels."""
    has_kernel = op.opset < 25 and q.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    return float(q.dtype.min) if has_kernel and q.dtype else -math.inf


def _as_bias(op: Builder, mask: Expr, k: Expr, floor: float) -> Expr:
    """Turns a mask into an additive bias, which hides the keys past the end of a short mask."""
    if mask.dtype == ir.DataType.BOOL:
        bias = heads.hiding(op, op.Not(mask), k, floor)
    else:
        bias = idioms.cast(op, mask, idioms.widened(op, k))
    if mask.shape[-1] == k.shape[POSITIONS]:
        return bias
    missing = idioms.extent(op, k, POSITIONS) - idioms.extent(op, mask, -1)
    return op.Pad(bias, [*[0] * (2 * mask.rank - 1), missing], floor)


@decomposition("RotaryEmbedding")
def rotary_embedding(
    op: Builder,
    x: Expr,
    cos: Expr,
    sin: Expr,
    positions: Expr | None = None,
    *,
    num_heads: int,
    interleaved: int,
) -> Results:
    if positions is not None:
        cos, sin = op.Gather(cos, positions), op.Gather(sin, positions)
    y = heads.rotate(op, heads.split_heads(op, x, num_heads), cos, sin, interleaved)
    return y if x.rank == 4 else heads.merge_heads(op, y)


@decomposition("TensorScatter")
def tensor_scatter(
    op: Builder, cache: Expr, update: Expr, starts: Expr | None = None, *, axis: int, mode: str
) -> Results:
    axis %= cache.rank
    rows = op.Unsqueeze(idioms.positions(op, idioms.extent(op, update, axis)), [0])
    if starts is not None:
        rows += op.Unsqueeze(starts, [1])
    if mode == "circular":
        rows = op.Mod(rows, op([idioms.extent(op, cache, axis)]))
    return heads.write_rows(op, cache, update, rows, axis)
