"""Estimates how many multiplications and other operations a node takes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations

import onnx_ir as ir

from acdc.ir import families, walk
from acdc.ir.control_flow import is_if
from acdc.ir.errors import Error
from acdc.ir.ops import key_of
from acdc.ir.shapes import Shapes, einsum

_OPEN_SIZE = 16
"""The size that is assumed for an axis of unknown length."""
_MOST_TURNS = 1024
"""Caps a Loop's trip count, which is often the largest integer if a condition ends it."""
_FILTERS_AT = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "FusedConv": 1, "QLinearConv": 3}
_RECURRENT = ("GRU", "LSTM", "RNN")
_PAST_KEYS_AT = {
    ("", "Attention"): 4,
    ("com.microsoft", "Attention"): 4,
    ("com.microsoft", "GroupQueryAttention"): 3,
    ("com.microsoft", "MultiHeadAttention"): 6,
    ("com.microsoft", "QAttention"): 8,
}


def operations(node: ir.Node, shapes: Shapes, seen: Mapping[str, Sequence[int]] = {}) -> int:
    """Estimates a node's operations. `seen` has the shapes that some values had in a run."""

    def sizes(value: ir.Value | None) -> list[int]:
        shape = value and (seen.get(walk.name(value)) or shapes[value].shape)
        return [n if isinstance(n, int) else _OPEN_SIZE for n in shape or ()]

    if bodies := walk.bodies(node):
        once = sum(operations(inner, shapes) for body in bodies for inner in body)
        return once * iterations(node, shapes)
    if node.op_type in (*families.VIEWS, *families.MEASURING) or not walk.inputs(node):
        return 0
    x, y = sizes(node.inputs[0]), sizes(next(iter(node.outputs), None))
    if node.op_type in _FILTERS_AT:
        filters = sizes(walk.input_at(node, _FILTERS_AT[node.op_type]))
        return math.prod(x if node.op_type == "ConvTranspose" else y) * math.prod(filters[1:])
    if "MatMul" in node.op_type or node.op_type.endswith("Gemm"):
        return math.prod(y) * math.prod(x[:1] if walk.attribute(node, "transA", 0) else x[-1:])
    if counts_products(node):
        with suppress(Error, IndexError, ValueError):  # a rank is unknown, or does not fit
            count = _einsum if node.op_type == "Einsum" else _attention
            return count(node, list(map(sizes, node.inputs)))
    if node.op_type in _RECURRENT:
        return math.prod(x[:2]) * sum(math.prod(sizes(w)) for w in node.inputs[1:3])
    return math.prod(y if node.op_type in families.MOVING else max(x, y, key=math.prod))


def counts_products(node: ir.Node) -> bool:
    """Whether a node is an Einsum or an attention whose inner products `operations` counts."""
    return key_of(node) in _PAST_KEYS_AT or key_of(node) == ("", "Einsum")


def _einsum(node: ir.Node, operands: Sequence[list[int]]) -> int:
    """Multiplies two operands at a time, the cheapest pair first."""
    equation, ranks = walk.attribute(node, "equation", ""), list(map(len, operands))
    letters, result = einsum.expand_equation(equation, ranks)
    extents: dict[str, int] = {}
    for term, shape in zip(letters, operands, strict=True):
        for letter, size in zip(term, shape, strict=True):
            extents[letter] = max(extents.get(letter, 0), size)

    def volume(axes: set[str]) -> int:
        return math.prod(extents.get(letter, 1) for letter in axes)

    terms = [set(term) for term in letters]
    work = volume(terms[0]) if len(terms) == 1 else 0
    while len(terms) > 1:
        a, b = min(combinations(terms, 2), key=lambda pair: volume(pair[0] | pair[1]))
        terms.remove(a)
        terms.remove(b)
        kept = (a | b) & set(result).union(*terms)
        work += volume(kept | (a & b))  # an axis of one operand alone is summed beforehand
        terms.append(kept)
    return work


def _attention(node: ir.Node, inputs: Sequence[list[int]]) -> int:
    """Each element of the queries and of the result meets each key once, also a masked one."""
    q, k, v, *_ = padded = [*inputs, *[[]] * 8]
    past = padded[_PAST_KEYS_AT[key_of(node)]]
    cached = past[-2] if past else 0
    if node.domain and node.op_type in ("Attention", "QAttention"):  # `k` is its projection
        widths: Sequence[int] = walk.attribute(node, "qkv_hidden_sizes") or [k[1] // 3] * 3
        return q[0] * q[1] * (math.prod(k) + (cached + q[1]) * (widths[0] + widths[2]))
    queries = math.prod(q)
    if not k:  # packed with the keys and values
        heads = walk.attribute(node, "num_heads", 1)
        queries = queries * heads // max(heads + 2 * walk.attribute(node, "kv_num_heads", heads), 1)
    results = queries * v[-1] // k[-1] if v and k[-1] else queries
    return (queries + results) * (cached + (k[-2] if len(k) == 4 else (k or q)[1]))


def iterations(node: ir.Node, shapes: Shapes) -> int:
    """About how often a node runs its subgraph."""
    count = node.inputs[0] if node.op_type == "Loop" else None
    (turns,) = (count and shapes[count].integers) or [1 if is_if(node) else _OPEN_SIZE]
    return min(turns, _MOST_TURNS)
