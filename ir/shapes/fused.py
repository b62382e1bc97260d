"""Types and shapes of the fused ops: the standard's attention, and onnxruntime's own.

A rule takes the symbols, the node and its inputs' facts, and returns the facts of its outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from acdc.ir import ops
from acdc.ir.schemas import OpKey
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.rules import RULES, Shape
from acdc.ir.shapes.sizes import Symbols, product
from acdc.ir.walk import attribute

Rule = Callable[..., Sequence[Fact]]

FUSED_RULES: dict[OpKey, Rule] = {}

_FLOAT, _INT32 = ir.TensorType(ir.DataType.FLOAT), ir.TensorType(ir.DataType.INT32)


def _rule(*op_names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        FUSED_RULES.update(dict.fromkeys(map(ops.parse, op_names), rule))
        return rule

    return register


def _contrib(*op_types: str) -> Callable[[Rule], Rule]:
    return _rule(*(f"com.microsoft::{op_type}" for op_type in op_types))


def _shape(x: Fact) -> Shape:
    if x.shape is None:
        raise ValueError("nothing follows from an unknown rank")
    return x.shape


def _of_rank(symbols: Symbols, x: Fact, rank: int) -> Fact:
    return Fact(x.type, tuple(symbols.fresh() for _ in range(rank)))


@_rule("RotaryEmbedding", "TensorScatter")
@_contrib("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding")
def _unchanged(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact | None) -> list[Fact]:
    return [Fact(x.type, x.shape)]


@_rule("SimplifiedLayerNormalization")
def _simplified_norm(symbols: Symbols, node: ir.Node, x: Fact, scale: Fact) -> list[Fact]:
    return [Fact(scale.type, x.shape), Fact(_FLOAT)]


@_contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_norm(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact | None) -> list[Fact]:
    return [Fact(x.type, x.shape), Fact(_FLOAT), Fact(_FLOAT), Fact(x.type, x.shape)]


@_contrib("EmbedLayerNormalization")
def _embed_norm(
    symbols: Symbols, node: ir.Node, ids: Fact, segments: Fact | None, words: Fact, *others: Fact
) -> list[Fact]:
    embedded = Fact(words.type, (*_shape(ids), _shape(words)[1]))
    return [embedded, Fact(_INT32, _shape(ids)[:1]), embedded]


@_contrib("FusedMatMul")
def _fused_matmul(symbols: Symbols, node: ir.Node, a: Fact, b: Fact) -> list[Fact]:
    def arranged(x: Fact, side: str) -> Fact:
        flags = attribute(node, f"trans{side}"), attribute(node, f"transBatch{side}")
        return replace(x, shape=tuple(_shape(x)[i] for i in operand_axes(len(_shape(x)), *flags)))

    return [Fact(a.type, RULES["MatMul"](symbols, node, arranged(a, "A"), arranged(b, "B")))]


def operand_axes(rank: int, transposed: int, batch_transposed: int) -> list[int]:
    """The order in which FusedMatMul reads the axes of an operand."""
    axes = list(range(rank))
    if batch_transposed and rank > 2:
        axes = [*axes[1:-1], 0, rank - 1]
    return [*axes[:-2], *reversed(axes[-2:])] if transposed else axes


@_contrib("FusedGemm")
def _fused_gemm(symbols: Symbols, node: ir.Node, a: Fact, b: Fact, *c: Fact | None) -> list[Fact]:
    rows = _shape(a)[1 if attribute(node, "transA") else 0]
    return [Fact(a.type, (rows, _shape(b)[0 if attribute(node, "transB") else 1]))]


@_contrib("FusedConv")
def _fused_conv(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact | None) -> list[Fact]:
    return [Fact(x.type, RULES["Conv"](symbols, node, x, *others))]


@_contrib("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
def _scaled_matmul(
    symbols: Symbols, node: ir.Node, a: Fact, b: Fact, scale: Fact, *others: Fact | None
) -> list[Fact]:
    return [Fact(scale.type, RULES["MatMul"](symbols, node, a, b))]


@_contrib("MatMulNBits", "MatMulBnb4")
def _packed_matmul(symbols: Symbols, node: ir.Node, a: Fact, *others: Fact | None) -> list[Fact]:
    return [Fact(a.type, (*_shape(a)[:-1], attribute(node, "N")))]


@_contrib("QuantizeLinear")
def _quantize(
    symbols: Symbols, node: ir.Node, x: Fact, scale: Fact, zero: Fact | None = None
) -> list[Fact]:
    return [Fact(ir.TensorType(ir.DataType.UINT8) if zero is None else zero.type, x.shape)]


@_contrib("DequantizeLinear")
def _dequantize(symbols: Symbols, node: ir.Node, x: Fact, scale: Fact, *zero: Fact) -> list[Fact]:
    return [Fact(scale.type, x.shape)]


@_contrib("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax")
def _of_codes(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact | None) -> list[Fact]:
    return [Fact(x.type, x.shape)]


@_contrib("QLinearAdd", "QLinearMul")
def _of_two_codes(symbols: Symbols, node: ir.Node, *inputs: Fact) -> list[Fact]:
    return [Fact(inputs[0].type, RULES["Add"](symbols, node, inputs[0], inputs[3]))]


@_contrib("QLinearConcat")
def _joined_codes(
    symbols: Symbols, node: ir.Node, scale: Fact, zero: Fact, *parts: Fact
) -> list[Fact]:
    return [Fact(zero.type, RULES["Concat"](symbols, node, *parts[::3]))]


@_contrib("QLinearGlobalAveragePool")
def _pooled_codes(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact) -> list[Fact]:
    kept = (0, len(_shape(x)) - 1 if attribute(node, "channels_last") else 1)
    return [Fact(x.type, tuple(n if axis in kept else 1 for axis, n in enumerate(_shape(x))))]


@_contrib("QGemm")
def _gemm_of_codes(symbols: Symbols, node: ir.Node, *inputs: Fact) -> list[Fact]:
    (y,), zero = _fused_gemm(symbols, node, inputs[0], inputs[3]), (*inputs, None, None, None)[8]
    return [Fact(_FLOAT if zero is None else zero.type, y.shape)]


@_contrib("GatherBlockQuantized")
def _gather_blocks(
    symbols: Symbols, node: ir.Node, table: Fact, indices: Fact, scales: Fact, *zeros: Fact | None
) -> list[Fact]:
    sizes = list(_shape(table))
    if table.dtype == ir.DataType.UINT8:  # several codes to a byte
        sizes[-1] = product([sizes[-1], 8 // attribute(node, "bits", 4)])
    axis = attribute(node, "gather_axis", 0) % len(sizes)
    return [Fact(scales.type, (*sizes[:axis], *_shape(indices), *sizes[axis + 1 :]))]


@_rule("Attention")
def _attention(
    symbols: Symbols, node: ir.Node, q: Fact, k: Fact, v: Fact, *others: Fact | None
) -> list[Fact]:
    *outer, _ = _shape(q)
    width = _shape(v)[-1]
    if len(outer) == 2:
        head = symbols.ratio(width, attribute(node, "kv_num_heads", 0))
        width = product([head, attribute(node, "q_num_heads", 0)])
    return [Fact(q.type, (*outer, width)), *(_of_rank(symbols, x, 4) for x in (k, v, q))]


@_contrib("Attention")
def _projecting_attention(
    symbols: Symbols, node: ir.Node, x: Fact, weights: Fact, *others: Fact | None
) -> list[Fact]:
    widths = attribute(node, "qkv_hidden_sizes")
    width = widths[2] if widths else symbols.ratio(_shape(weights)[1], 3)
    return [Fact(x.type, (*_shape(x)[:2], width)), _of_rank(symbols, x, 5)]


@_contrib("MultiHeadAttention")
def _multi_head_attention(
    symbols: Symbols, node: ir.Node, q: Fact, *others: Fact | None
) -> list[Fact]:
    v = others[1] if len(others) > 1 else None
    width = v.shape[2] if v and v.shape and len(v.shape) == 3 else symbols.fresh()
    return [Fact(q.type, (*_shape(q)[:2], width)), *(_of_rank(symbols, q, 4) for _ in range(3))]


@_contrib("GroupQueryAttention")
def _group_query_attention(
    symbols: Symbols, node: ir.Node, q: Fact, k: Fact | None, v: Fact | None, *others: Fact | None
) -> list[Fact]:
    batch, length, width = _shape(q)
    if k is None:  # packed with the keys and values
        heads, shared = attribute(node, "num_heads", 0), attribute(node, "kv_num_heads", 0)
        width = product([symbols.ratio(width, heads + 2 * shared), heads])
    caches = [_of_rank(symbols, past or q, 4) for past in others[:2]]
    return [Fact(q.type, (batch, length, width)), *caches, _of_rank(symbols, q, 4)]


@_rule("acdc::Attend")
def _attend(
    symbols: Symbols, node: ir.Node, q: Fact, k: Fact, v: Fact, *others: Fact
) -> list[Fact]:
    return [Fact(q.type, (*_shape(q)[:-1], _shape(v)[-1]))]


@_rule("acdc::Normalize")
def _normalize(symbols: Symbols, node: ir.Node, x: Fact, epsilon: Fact) -> list[Fact]:
    return [Fact(x.type, x.shape), Fact(x.type, (*_shape(x)[:-1], 1))]


@_rule("acdc::SiLU")
def _silu(symbols: Symbols, node: ir.Node, x: Fact) -> list[Fact]:
    return [Fact(x.type, x.shape)] * 2


@_rule("acdc::Pack")
def _pack(symbols: Symbols, node: ir.Node, x: Fact, kept: Fact, *others: Fact) -> list[Fact]:
    return [Fact(x.type, (_shape(kept)[0], _shape(x)[-1]))]


@_rule("acdc::Unpack")
def _unpack(
    symbols: Symbols, node: ir.Node, x: Fact, kept: Fact, places: Fact, *others: Fact
) -> list[Fact]:
    return [Fact(x.type, (*_shape(places), _shape(x)[-1]))]


@_rule("acdc::RowLosses")
def _row_losses(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact) -> list[Fact]:
    return [Fact(x.type, (*_shape(x)[:-1], 1)), *(Fact(v.type, v.shape) for v in (x, *others[3:]))]
