"""LinearAttention, as a Loop over the tokens."""

from acdc.ir.build import idioms, regions
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.build.idioms import Extent, divided
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules import heads


@decomposition("LinearAttention", "com.microsoft::LinearAttention")
def linear_attention(
    op: Builder,
    query: Expr,
    key: Expr,
    value: Expr,
    past: Expr | None = None,
    decay: Expr | None = None,
    beta: Expr | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float,
    update_rule: str,
    v_num_heads: int = 0,
    state_window: int = 0,
) -> Results:
    if state_window:
        raise Error("it uses state_window")
    batch, length, _ = idioms.extents(op, query)
    count = v_num_heads or kv_num_heads
    key_size = divided(idioms.extent(op, query, -1), q_num_heads)
    value_size = divided(idioms.extent(op, value, -1), count)
    readers = max(q_num_heads // count, 1)

    def by_token(x: Expr, *sizes: Extent) -> Expr:
        """A matrix for each token, batch entry and state. Adjacent states may share one."""
        matrices = idioms.reshape(op, idioms.widened(op, x), [batch, length, *sizes])
        if sizes[0] != count:
            owners = idioms.positions(op, count) * sizes[0] / count
            matrices = op.Gather(matrices, owners, axis=2)
        return idioms.swap_axes(op, matrices, 0, 1)

    q = by_token(query, min(q_num_heads, count), readers, key_size)
    k = by_token(key, divided(idioms.extent(op, key, -1), key_size), 1, key_size)
    v = by_token(value, count, 1, value_size)
    gates = rates = None
    if decay is not None and update_rule.startswith("gated"):
        gates = op.Exp(by_token(decay, count, divided(idioms.extent(op, decay, -1), count), 1))
    if beta is not None and update_rule.endswith("delta"):
        rates = by_token(beta, idioms.extent(op, beta, -1), 1, 1)
    shape = [batch, count, key_size, value_size]

    def advanced(token: Expr, state: Expr) -> Expr:
        row, update = op.Gather(k, token), op.Gather(v, token)
        if gates is not None:
            state *= op.Gather(gates, token)
        if rates is not None:
            update = (update - row @ state) * op.Gather(rates, token)
        return state + idioms.swap_axes(op, row, -1, -2) @ update

    def step(token: Expr, state: Expr) -> list[Expr]:
        state = advanced(token, state)
        return [state, op.Gather(q, token) @ state]

    def by_batch(stack: Expr, *sizes: Extent) -> Expr:
        return idioms.swap_axes(op, idioms.reshape(op, stack, [length, batch, *sizes]), 0, 1)

    start = idioms.filled(op, shape, 0, q) if past is None else idioms.cast(op, past, q)
    start, trips = idioms.reshape(op, start, shape), op.Squeeze([length], [0])
    present, read = regions.repeat(op, trips, step, [start])
    # A Loop of its own, which is dropped unless the node has this output.
    _, stack = regions.repeat(op, trips, lambda *now: [advanced(*now)] * 2, [start])
    states = by_batch(stack, *shape[1:])
    y = by_batch(read, value_size * (count * readers)) * (
        scale or heads.inverse_root(op, key_size, q)
    )
    like = query if past is None else past
    return idioms.cast(op, y, query), idioms.cast(op, present, like), idioms.cast(op, states, like)
