"""onnxruntime's attention ops, as its CPU kernels compute them."""

from functools import reduce
from typing import Any

import numpy as np

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import INT64
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules import heads
from acdc.passes.decompositions.rules.heads import FEATURES, HEADS, POSITIONS

_PADDING_BIAS = -10000.0


def _refuse(**options: object) -> None:
    """Raises for the first of these inputs and attributes that is set."""
    for name, option in options.items():
        if isinstance(option, Expr) or option:
            raise Error(f"it uses {name}")


@decomposition("com.microsoft::Attention")
def projecting_attention(
    op: Builder,
    x: Expr,
    weights: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    past: Expr | None = None,
    score_bias: Expr | None = None,
    past_length: Expr | None = None,
    *,
    qkv_hidden_sizes: list[int] | None,
    rotary_embedding_dim: int | None,
    do_rotary: int | None,
    past_present_share_buffer: int | None,
    **settings: Any,
) -> Results:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    third = idioms.divided(idioms.extent(op, weights, 1), 3)
    projected = x @ weights if bias is None else x @ weights + bias
    q, k, v = op.Split(projected, qkv_hidden_sizes or (third,) * 3, axis=-1, outputs=3)
    pasts = [] if past is None else [op.Gather(past, index) for index in (0, 1)]
    y, *present, _ = multi_head_attention(op, q, k, v, None, mask, score_bias, *pasts, **settings)
    return y, op.Concat(*(op.Unsqueeze(part, [0]) for part in present), axis=0)


@decomposition("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    op: Builder,
    query: Expr,
    key: Expr | None = None,
    value: Expr | None = None,
    bias: Expr | None = None,
    mask: Expr | None = None,
    score_bias: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    past_length: Expr | None = None,
    beams: Expr | None = None,
    *,
    num_heads: int,
    scale: float | None,
    unidirectional: int,
    mask_filter_value: float | None,
) -> tuple[Expr, ...]:
    _refuse(past_sequence_length=past_length, cache_indirection=beams)
    if key is None or value is None:
        raise Error("its keys and values are packed")
    if bias is not None:
        width = idioms.extent(op, query, -1)
        sizes = [width, width, idioms.extent(op, bias, 0) - width * 2]
        to_query, to_key, to_value = op.Split(bias, sizes, outputs=3)
        query += to_query
        if key.rank == 3:  # split into heads, they have their bias already
            key, value = key + to_key, value + to_value
    q = heads.split_heads(op, query, num_heads)
    k = heads.after(op, past_key, heads.split_heads(op, key, num_heads))
    v = heads.after(op, past_value, heads.split_heads(op, value, num_heads))
    biases = [] if score_bias is None else [idioms.widened(op, score_bias)]
    if mask is not None:
        fill = _PADDING_BIAS if mask_filter_value is None else mask_filter_value
        biases.append(heads.hiding(op, _is_padding(op, mask, k), q, fill))
    if unidirectional:
        rows = op.Unsqueeze(heads.places(op, q), [1])
        queries = rows if past_key is None else rows + idioms.extent(op, past_key, POSITIONS)
        has_next = rows < idioms.extent(op, q, POSITIONS) - 1  # the last query sees every key
        is_later = op.And(heads.places(op, k) > queries, has_next)
        biases.append(heads.hiding(op, is_later, q, float(np.finfo(np.float32).min)))
    found = heads.attend(op, q, k, v, reduce(Expr.__add__, biases) if biases else None, scale)
    return heads.merge_heads(op, found.y), k, v, idioms.cast(op, found.biased, q)


def _is_padding(op: Builder, mask: Expr, k: Expr) -> Expr:
    if mask.rank > 3:
        raise Error("its mask has four axes")
    if mask.rank > 1:
        return op.Unsqueeze(mask < 1, [1] if mask.rank == 3 else [1, 2])
    # Where each entry's keys end. If there are twice as many numbers, where they start follows.
    batch, numbers = op([idioms.extent(op, k, 0)]), idioms.cast(op, mask, INT64)
    ends = op.Slice(numbers, [0], batch)
    following = op.Slice(op.Concat(numbers, ends, axis=0), batch, batch * 2)
    starts = op.Where(op.Equal(op.Shape(mask), batch * 2), following, 0)
    keys = heads.places(op, k)
    return op.Or(keys < heads.per_batch(op, starts), keys > heads.per_batch(op, ends - 1))


@decomposition("com.microsoft::GroupQueryAttention")
def group_query_attention(
    op: Builder,
    query: Expr,
    key: Expr | None,
    value: Expr | None,
    past_key: Expr | None,
    past_value: Expr | None,
    last_places: Expr,
    longest: Expr,
    cos: Expr | None = None,
    sin: Expr | None = None,
    positions: Expr | None = None,
    score_bias: Expr | None = None,
    sinks: Expr | None = None,
    k_scale: Expr | None = None,
    v_scale: Expr | None = None,
    q_norm: Expr | None = None,
    k_norm: Expr | None = None,
    query_counts: Expr | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None,
    softcap: float | None,
    causal: int = 1,
    local_window_size: int,
    do_rotary: int | None,
    rotary_interleaved: int | None,
    smooth_softmax: int,
    qk_output: int,
    sliding_window_cache: int = 0,
) -> Results:
    _refuse(k_scale=k_scale, v_scale=v_scale, q_norm_weight=q_norm, k_norm_weight=k_norm)
    if sliding_window_cache and (past_key is None or score_bias is not None or qk_output):
        raise Error("it uses sliding_window_cache with a bias, with its scores or without a past")
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = op.Split(heads.split_heads(op, query, sum(counts)), counts, axis=HEADS, outputs=3)
    else:
        q = heads.split_heads(op, query, num_heads)
        k, v = (heads.split_heads(op, x, kv_num_heads) for x in (key, value))
    totals = op.Reshape(idioms.cast(op, last_places, INT64), [-1, 1]) + 1
    longest = op.Reshape(idioms.cast(op, longest, INT64), [1])

    def first_place(x: Expr) -> Expr:
        """The first position of `x` in each batch entry. A padded prompt starts at zero."""
        if past_key is None:
            return totals * 0
        if query_counts is None:
            return op.Max(totals - idioms.extent(op, x, POSITIONS), 0)
        return totals - op.Unsqueeze(idioms.cast(op, query_counts, INT64), [1])

    places = first_place(q) + heads.places(op, q)
    if do_rotary and cos is not None and sin is not None:
        if positions is None:
            positions = op.Min(places, op([idioms.extent(op, cos, 0) - 1]))  # padding may overrun
        elif query_counts is None:  # a first prompt counts on from the very first one
            is_first = op.Equal(longest, op([idioms.extent(op, q, POSITIONS)]))
            counted = op.Slice(positions, [0, 0], [1, 1]) + heads.places(op, q)
            positions = op.Where(is_first, counted, positions)
        angles = [op.Gather(table, positions) for table in (cos, sin)]
        q = heads.rotate(op, q, angles[0], angles[1], rotary_interleaved)
        # A layer that shares another's cache has no new keys.
        angles = [op.Slice(a, [0], [idioms.extent(op, k, POSITIONS)], [1]) for a in angles]
        k = heads.rotate(op, k, angles[0], angles[1], rotary_interleaved)
    if query_counts is not None:  # padding stays out of the cache, and sees no key
        is_padding = op.Unsqueeze(heads.places(op, q), [1]) > heads.per_batch(op, query_counts) - 1
        k, v = op.Where(is_padding, 0, k), op.Where(is_padding, 0, v)
    kept, last_seen = first_place(k), op.Min(places, totals - 1) if causal else totals - 1
    if sliding_window_cache and past_key is not None and past_value is not None:
        # From here on, places count from the first row of the cache.
        gone, going = (_evicted(op, n, past_key, local_window_size) for n in (kept, totals))
        kept, last_seen = kept - gone, last_seen - gone
        present_key, present_value = (
            _slid(op, *pair, kept, going - gone, totals - going)
            for pair in ((past_key, k), (past_value, v))
        )
    else:
        present_key = _cached(op, past_key, k, kept, longest)
        present_value = _cached(op, past_value, v, kept, longest)
    last_seen = op.Unsqueeze(last_seen, [HEADS, -1])
    if past_key is None or past_value is None or score_bias is not None or qk_output:
        k, v = (op.Slice(x, [0], longest, [POSITIONS]) for x in (present_key, present_value))
        key_places = heads.places(op, k)
    else:  # the keys need not stand in their places, so no gradient goes through the cache
        (k, key_places), (v, _) = (
            _joined(op, *pair, kept) for pair in ((past_key, k), (past_value, v))
        )
    hidden = key_places > last_seen
    if local_window_size >= 0:
        hidden = op.Or(hidden, key_places < last_seen - (local_window_size - 1))
    if query_counts is not None:
        hidden = op.Or(hidden, is_padding)
    bias = heads.hiding(op, hidden, q)
    if score_bias is not None:
        bias += idioms.widened(op, op.Slice(score_bias, [0], longest, [FEATURES]))
    if sinks is None and smooth_softmax == 1:
        sinks = op([0.0], q)
    found = heads.attend(op, q, k, v, bias, scale, softcap, sinks)
    shown = op.Where(hidden, 0, found.biased) if qk_output == 1 else found.weights
    return heads.merge_heads(op, found.y), present_key, present_value, idioms.cast(op, shown, q)


def _joined(op: Builder, past: Expr, new: Expr, kept: Expr) -> tuple[Expr, Expr]:
    """Joins the past and new keys or values, with their positions. Unkept ones are masked."""
    batch, groups, count, width = idioms.extents(op, new)
    stored = op.ReduceMax(kept, [0, 1], keepdims=0)
    earlier = op.Range(0, stored, 1)
    places = op.Concat(
        op.Where(earlier < kept, earlier, idioms.END), kept + heads.places(op, new), axis=1
    )
    length = op.Reshape(stored, [1])
    past = op.Slice(past, [0], length, [POSITIONS])
    past = op.Where(op.Unsqueeze(earlier < kept, [HEADS, -1]), past, 0)
    # The Reshapes tell later passes the sizes.
    joined = idioms.reshape(op, heads.after(op, past, new), [batch, groups, length + count, width])
    return joined, idioms.reshape(op, places, [batch, 1, 1, length + count])


def _cached(op: Builder, past: Expr | None, new: Expr, kept: Expr, longest: Expr) -> Expr:
    """The first `kept` positions of the past, the new ones, and zeros to the cache's full size."""
    count = idioms.extent(op, new, POSITIONS)
    if past is None:
        return op.Pad(new, [*[0] * 6, longest - count, 0])
    stored = idioms.extent(op, past, POSITIONS)
    capacity = op.Max(longest, op([stored]))
    past = op.Where(op.Unsqueeze(heads.places(op, past) < kept, [HEADS, -1]), past, 0)
    roomy = op.Pad(past, [*[0] * 6, capacity - stored + count, 0])  # padding may overrun
    written = heads.write_rows(op, roomy, new, kept + heads.places(op, new), POSITIONS)
    return op.Slice(written, [0], capacity, [POSITIONS])


def _evicted(op: Builder, total: Expr, cache: Expr, window: int) -> Expr:
    """How many of `total` positions a windowed cache has dropped.

    When full, it keeps one window.
    """
    capacity = op([idioms.extent(op, cache, POSITIONS)], INT64)
    at_once = op.Max(capacity - (window - 1), 1)
    return op.Div(op.Max(total - capacity, 0) + at_once - 1, at_once) * at_once


def _slid(op: Builder, past: Expr, new: Expr, kept: Expr, dropped: Expr, left: Expr) -> Expr:
    """Appends `new` to a windowed cache and removes the first `dropped`, keeping its size."""
    room = idioms.extent(op, past, POSITIONS) + idioms.extent(op, new, POSITIONS)
    whole, rows = _cached(op, past, new, kept, op([room], INT64)), heads.places(op, past)
    is_used = rows < left
    sources = op.Unsqueeze(op.Where(is_used, rows + dropped, 0), [HEADS, -1])
    moved = op.GatherElements(whole, op.Expand(sources, op.Shape(past)), axis=POSITIONS)
    return op.Where(op.Unsqueeze(is_used, [HEADS, -1]), moved, 0)


@decomposition("com.microsoft::RotaryEmbedding")
def fused_rotary_embedding(
    op: Builder,
    x: Expr,
    positions: Expr,
    cos: Expr,
    sin: Expr,
    *,
    num_heads: int | None,
    rotary_embedding_dim: int | None,
    interleaved: int | None,
    is_packed_batching: int | None,
) -> Results:
    _refuse(is_packed_batching=is_packed_batching)
    head_size = idioms.extent(op, cos, 1) * 2
    count = num_heads if rotary_embedding_dim else None
    split = heads.split_heads(op, x, count or idioms.divided(idioms.extent(op, x, -1), head_size))
    if positions.rank < 2:  # only the first is given
        positions = op.Reshape(positions, [1, 1]) + heads.places(op, split)
    if rotary_embedding_dim:  # the kernel takes this for the tables' width, whatever that is
        cos, sin = (op.Reshape(table, [-1, rotary_embedding_dim // 2]) for table in (cos, sin))
    y = heads.rotate(op, split, op.Gather(cos, positions), op.Gather(sin, positions), interleaved)
    return y if x.rank == 4 else heads.merge_heads(op, y)
