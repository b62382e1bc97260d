"""The attributes and inputs of each op that acdc's rules were written for.

A later onnx or onnxruntime may give an op a new attribute or input, which a rule would ignore.
"""

from functools import cache

import onnx_ir as ir

from acdc.ir import schemas, walk

AUDITED = 29
"""The last opset whose changes are listed. An op of a later version is neither raised to it nor
lowered from it. To move this on, compare each new version's text with the one before."""

_VERSIONS = {"": AUDITED, "ai.onnx.ml": 5}

# onnxruntime changes its own ops without a new version. These are their numbers of inputs and
# their attributes in 1.32.
_CONTRIBUTED: dict[str, tuple[int | None, str]] = {
    "Affine": (1, "alpha beta"),
    "Attention": (
        7,
        "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes "
        "rotary_embedding_dim scale unidirectional",
    ),
    "BiasAdd": (3, ""),
    "BiasGelu": (2, ""),
    "BiasSplitGelu": (2, ""),
    "BranchwiseRMSNorm": (2, "epsilon num_branches"),
    "CausalConvWithState": (
        4,
        "activation channels_last dilation input_channel_offset input_channels ndim "
        "state_channels_last state_length state_update_capacity state_window",
    ),
    "DequantizeLinear": (3, "axis"),
    "DynamicQuantizeLSTM": (
        12,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
    ),
    "DynamicQuantizeMatMul": (5, ""),
    "EmbedLayerNormalization": (9, "epsilon mask_index_type"),
    "ExpandDims": (2, ""),
    "FastGelu": (2, ""),
    "FusedConv": (
        4,
        "activation activation_params auto_pad dilations group kernel_shape pads strides",
    ),
    "FusedGemm": (
        3,
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
    ),
    "FusedMatMul": (2, "alpha transA transB transBatchA transBatchB"),
    "GatedAdd": (4, ""),
    "GatedRMSNorm": (3, "activation epsilon"),
    "GatherBlockQuantized": (4, "bits block_size gather_axis quantize_axis"),
    "Gelu": (1, ""),
    "GemmFastGelu": (3, ""),
    "GridSample": (2, "align_corners mode padding_mode"),
    "GroupQueryAttention": (
        17,
        "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads "
        "local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output "
        "rotary_interleaved scale sliding_window_cache smooth_softmax softcap v_quant_type",
    ),
    "LinearAttention": (6, "chunk_size kv_num_heads q_num_heads scale state_window update_rule"),
    "LinearAttentionGate": (4, ""),
    "MatMulBnb4": (3, "K N block_size quant_type training_mode transB"),
    "MatMulIntegerToFloat": (7, ""),
    "MatMulNBits": (6, "K N accuracy_level bits block_size weight_prepacked"),
    "MultiHeadAttention": (10, "mask_filter_value num_heads scale unidirectional"),
    "ParametricSoftplus": (1, "alpha beta"),
    "QGemm": (9, "alpha transA transB"),
    "QLinearAdd": (8, ""),
    "QLinearAveragePool": (
        5,
        "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
    ),
    "QLinearConcat": (None, "axis"),
    "QLinearConv": (9, "auto_pad channels_last dilations group kernel_shape pads strides"),
    "QLinearGlobalAveragePool": (5, "channels_last"),
    "QLinearLeakyRelu": (5, "alpha"),
    "QLinearMul": (8, ""),
    "QLinearSigmoid": (5, ""),
    "QLinearSoftmax": (5, "axis opset"),
    "QLinearWhere": (9, ""),
    "QuantizeLinear": (3, "axis"),
    "QuickGelu": (1, "alpha"),
    "RotaryEmbedding": (4, "interleaved is_packed_batching num_heads rotary_embedding_dim scale"),
    "ScaledSiLU": (2, "alpha"),
    "ScaledTanh": (1, "alpha beta"),
    "SimplifiedLayerNormalization": (2, "axis epsilon stash_type"),
    "SkipLayerNormalization": (5, "epsilon"),
    "SkipSimplifiedLayerNormalization": (4, "epsilon"),
    "TransposeMatMul": (2, "alpha transA transB"),
    "Trilu": (2, "upper"),
}


def novelty(node: ir.Node) -> str | None:
    """Names an attribute or input of the node that the rules do not know, if it has one."""
    if (form := _form((node.domain, node.op_type))) is None:
        return None
    inputs, attributes = form
    for name, attribute in node.attributes.data.items():
        # ONNX leaves the names that start with two underscores to tools, for their notes.
        if (
            name not in attributes
            and not name.startswith("__")
            and not _is_default(node, attribute)
        ):
            return f"attribute {name!r}"
    extra = [value for value in node.inputs[inputs:] if value] if inputs is not None else []
    return f"input {walk.name(extra[0])!r}" if extra else None


@cache
def _form(key: schemas.OpKey) -> tuple[int | None, set[str]] | None:
    """An op's audited number of inputs, or None if any will do, and its audited attributes."""
    history = schemas.history(key)
    if history and history[0].standard is None:
        inputs, attributes = _CONTRIBUTED.get(key[1], (None, None))
        return None if attributes is None else (inputs, set(attributes.split()))
    known = [schema for schema in history if schema.since <= _VERSIONS.get(key[0], 0)]
    if not known:
        return None
    is_variadic = any(parameter.variadic for parameter in known[-1].inputs)
    inputs = None if is_variadic else max(len(schema.inputs) for schema in known)
    return inputs, {name for schema in known for name in schema.attributes}


def _is_default(node: ir.Node, attribute: ir.Attr) -> bool:
    """Whether an attribute has its default, which for a new one is what the op did before."""
    declared = schemas.history((node.domain, node.op_type))[-1].attributes.get(attribute.name)
    return declared is not None and declared.default == attribute.value
