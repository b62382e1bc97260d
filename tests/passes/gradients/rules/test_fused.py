"""Attention and onnxruntime's fused ops: values against its kernels, gradients against slopes."""

import kit
import numpy as np
import onnx
import pytest
import torch
from derivatives import draw, match, model_of
from differences import Differences
from onnx.reference import ReferenceEvaluator
from torch.nn.attention import SDPBackend, sdpa_kernel

import acdc
from acdc.ir.ops import key_of


def i32(*values):
    return np.array(values, np.int32)


def case(call, outputs="y", opset=18, **feeds):
    """A tuple stands for random floats of that shape."""
    drawn = {n: draw(*x, seed=i) for i, (n, x) in enumerate(feeds.items()) if isinstance(x, tuple)}
    return f"{outputs} = {call}", opset, feeds | drawn


def ms(call, outputs="y", **feeds):
    return case(f"com.microsoft.{call}", outputs, **feeds)


def build(text, opset, feeds, dtype=np.float32, sizes="open"):
    feeds = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}
    sizes = "fixed" if "EmbedLayer" in text else sizes  # or onnxruntime will not load it
    model = model_of(text, feeds, opset, sizes=sizes)
    outputs = [name for name in model.graph.node[0].output if name]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs[1:])
    if "qk" in outputs:  # onnxruntime cannot infer its type
        model.graph.output[-1].type.tensor_type.elem_type = model.graph.input[
            0
        ].type.tensor_type.elem_type
    return model, feeds


X, QKV = (2, 3, 8), {"q": (2, 3, 8), "k": (2, 4, 8), "v": (2, 4, 12)}
NORM = {"x": X, "skip": X, "scale": (8,)}
IDS = {"ids": i32([4, 0, 4], [1, 2, 3]), "words": (5, 8), "places": (4, 8), "g": (8,), "b": (8,)}
PROJECTED = {"x": X, "w": draw(8, 24) / 3, "b": (24,)}
PADDING = i32([1, 1, 1, 0], [0, 1, 1, 1])
HEADS = {"q": (2, 4, 3, 4), "k": (2, 2, 5, 4), "v": (2, 2, 5, 6)}
BLIND = np.array([[0, 1, 1, 0, 1], [0] * 5, [1, 0, 1, 1, 1]], bool)
ANGLES = {"cos": (9, 8), "sin": (9, 8)}


def gqa(settings="", more="", outputs="y, pk, pv", *, new=3, past=0, last=(2, 2), **feeds):
    batch, longest = len(last), feeds.pop("longest", max(last) + 1)
    tensors = {"q": (batch, new, 64), "k": (batch, new, 32), "v": (batch, new, 32)}
    tensors |= dict.fromkeys(["ck", "cv"] if past else [], (batch, 2, past, 16))
    inputs = f"q, k, v, {'ck, cv' if past else ', '}, last, longest {more}"
    call = f"GroupQueryAttention<num_heads=4, kv_num_heads=2 {settings}>({inputs})"
    return ms(
        call, outputs, **tensors, last=i32(*last), longest=np.array(longest, np.int32), **feeds
    )


def linear(rule, heads=(4, 2, 2), **feeds):
    inputs = ", ".join(name * (name in feeds) for name in ("past", "decay", "beta"))
    settings = f'q_num_heads={heads[0]}, kv_num_heads={heads[2]}, update_rule="{rule}"'
    call = f"LinearAttention<{settings}>(q, k, v, {inputs}".rstrip(", ") + ")"
    q, k, v = (draw(2, 3, n * width, seed=n) / 2 for n, width in zip(heads, (4, 4, 3), strict=True))
    return ms(call, "y, state", q=q, k=k[:, ::-1].copy(), v=v, **feeds)


WINDOWED = ", local_window_size=2, sliding_window_cache=1"
CASES = {
    "matmul": ms("FusedMatMul<alpha=0.5, transB=1>(a, b)", a=(2, 3, 4), b=(5, 4)),
    "matmul of a vector": ms("FusedMatMul<transA=1, transB=1>(a, b)", a=(4,), b=(2, 5, 4)),
    "matmul with batches inside": ms(
        "FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(a, b)", a=(4, 2, 6, 3), b=(4, 2, 6, 5)
    ),
    "gemm": ms(
        'FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1, beta=2.0>(a, b, c)',
        a=(3, 4),
        b=(5, 4),
        c=(5,),
    ),
    "gemm with two numbers": ms(
        'FusedGemm<activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.4>(a, b)',
        a=(3, 4),
        b=(4, 5),
    ),
    "conv": ms(
        'FusedConv<activation="Clip", activation_params=[-1.0,2.0], pads=[1,0,1,0]>(x, w, b, z)',
        x=(2, 2, 3, 3),
        w=(3, 2, 2, 2),
        b=(3,),
        z=(2, 3, 4, 2),
    ),
    "gelu": ms("Gelu(x)", x=X),
    "bias gelu": ms("BiasGelu(x, b)", x=X, b=(8,)),
    "fast gelu": ms("FastGelu(x)", x=X),
    "fast gelu with bias": ms("FastGelu(x, b)", x=X, b=(8,)),
    "quick gelu": ms("QuickGelu<alpha=1.3>(x)", x=X),
    "early layer norm": case(
        "LayerNormalization<axis=1>(x, g, b)", opset=11, x=X, g=(3, 8), b=(3, 8)
    ),
    "simplified norm": case(
        "SimplifiedLayerNormalization<axis=1>(x, g)", "y, inverse", x=X, g=(3, 8)
    ),
    "skip norm": ms(
        "SkipLayerNormalization<epsilon=0.1>(x, skip, scale, shift, bias)",
        "y, , , total",
        **NORM,
        shift=(8,),
        bias=(8,),
    ),
    "skip norm's statistics": ms(
        "SkipLayerNormalization(x, skip, scale)", "y, mean, inverse", **NORM
    ),
    "shared skip": ms("SkipLayerNormalization(x, skip, scale)", **NORM | {"skip": (3, 8)}),
    "simplified skip norm": ms(
        "SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, scale, bias)",
        "y, mean, inverse, total",
        **NORM,
        bias=(8,),
    ),
    "embedding": ms("EmbedLayerNormalization(ids, , words, places, , g, b)", "y, lengths", **IDS),
    "embedding with gaps in its mask": ms(
        "EmbedLayerNormalization<mask_index_type=0>(ids, , words, places, , g, b, mask)",
        "y, lengths",
        **IDS,
        mask=i32([0, 1, 1], [1, 0, 1]),
    ),
    "embedding with everything": ms(
        "EmbedLayerNormalization<epsilon=0.1>(ids, kind, words, places, kinds, g, b, mask, at)",
        "y, lengths, total",
        **IDS,
        kind=i32([0, 1, 1], [1, 0, 0]),
        kinds=(2, 8),
        mask=i32([1, 1, 0], [1, 1, 1]),
        at=i32([3, 1, 1]),
    ),
    **{
        f"projection with {name}": ms("Attention<num_heads=2>(x, w, b, m)", **PROJECTED, m=mask)
        for name, mask in {
            "ends": i32(2, 3),
            "ends and starts": i32(2, 3, 0, 1),
            "an empty entry": i32(0, 3),
            "a padding mask": PADDING[:, 1:],
            "one flag for each entry": i32([1], [1]),
            "a mask for each query": np.tril(np.ones((2, 3, 3), np.int32)),
        }.items()
    },
    "causal projection": ms(
        "Attention<num_heads=2, unidirectional=1, scale=0.3, mask_filter_value=-2.0>(x,w,b,m,p)",
        "y, present",
        **PROJECTED,
        m=PADDING,
        p=(2, 2, 2, 1, 4),
    ),
    "uneven projection": ms(
        "Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 12]>(x, w, b, , , s)",
        **PROJECTED,
        s=(1, 2, 3, 3),
    ),
    "heads": ms("MultiHeadAttention<num_heads=2>(q, k, v)", **QKV),
    "heads with biases": ms(
        "MultiHeadAttention<num_heads=2, scale=0.3>(q, k, v, b, m, s)",
        "y, pk, pv, qk",
        **QKV,
        b=(28,),
        m=PADDING,
        s=(2, 1, 3, 4),
    ),
    "heads with lengths": ms("MultiHeadAttention<num_heads=2>(q, k, v, , m)", **QKV, m=i32(2, 4)),
    "heads with split lengths": ms(
        "MultiHeadAttention<num_heads=2>(q, k, v, , m)", **QKV, m=i32(2, 4, 0, 3, 6, 0, 4, 8)
    ),
    "heads that are split": ms(
        "MultiHeadAttention<num_heads=2>(q, k, v, b)", q=X, k=(2, 2, 4, 4), v=(2, 2, 4, 4), b=(24,)
    ),
    "causal heads": ms(
        "MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, , m, , ck, cv)",
        "y, pk, pv",
        q=X,
        k=X,
        v=X,
        m=i32([1, 1, 1, 0], [0, 0, 1, 1]),
        ck=(2, 2, 1, 4),
        cv=(2, 2, 1, 4),
    ),
    "causal heads with more keys": ms(
        "MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)", **QKV
    ),
    "causal heads with one query": ms(
        "MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)", **QKV | {"q": (2, 1, 8)}
    ),
    "prompt": gqa(),
    "padded prompt": gqa(last=(2, 1)),
    "prompt after an empty past": ms(
        "GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, v, ck, cv, last, n)",
        "y, pk, pv",
        q=(2, 3, 16),
        k=X,
        v=X,
        ck=(2, 1, 0, 8),
        cv=(2, 1, 0, 8),
        last=i32([2], [2]),
        n=i32(3),
    ),
    "cache of another layer": ms(
        "GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, v, ck, cv, last, n)",
        "y, pk, pv",
        q=(1, 2, 16),
        k=(1, 0, 8),
        v=(1, 0, 8),
        ck=(1, 1, 4, 8),
        cv=(1, 1, 4, 8),
        last=i32(3),
        n=i32(4),
    ),
    "prompt into a buffer": gqa(past=6),
    "token": gqa(", scale=0.1, softcap=1.5", new=1, past=4, last=(4, 2)),
    "token into a buffer": gqa(new=1, past=7, last=(4, 2)),
    "second chunk": gqa(", local_window_size=2", past=2, last=(4,)),
    "prompt into a window": gqa(WINDOWED, new=5, past=3, last=(4, 4)),
    "token into a window": gqa(WINDOWED, new=1, past=4, last=(6, 3)),
    "chunk into a window": gqa(WINDOWED, past=3, last=(8,)),
    "both directions": gqa(", causal=0", last=(2, 1)),
    "smooth softmax": gqa(", smooth_softmax=1"),
    "sinks and bias": gqa("", ", , , , s, sinks", s=(1, 4, 3, 3), sinks=(4,)),
    "scores": gqa(", qk_output=1, softcap=2.0", ", , , , s", "y, pk, pv, qk", s=(2, 1, 3, 3)),
    "weights": gqa(", qk_output=2", outputs="y, pk, pv, qk", new=1, past=4, last=(4, 2)),
    "turned prompt": gqa(", do_rotary=1", ", cos, sin", last=(2, 1), **ANGLES),
    "turned token": gqa(
        ", do_rotary=1, rotary_interleaved=1", ", cos, sin", new=1, past=4, last=(4, 2), **ANGLES
    ),
    "prompt turned as told": gqa(
        ", do_rotary=1", ", cos, sin, at", **ANGLES, at=np.array([[2, 5, 1], [0, 7, 3]])
    ),
    "token turned as told": gqa(
        ", do_rotary=1",
        ", cos, sin, at",
        new=1,
        past=4,
        last=(4, 2),
        **ANGLES,
        at=np.array([[7], [1]]),
    ),
    "second chunk turned as told": gqa(
        ", do_rotary=1", ", cos, sin, at", past=2, last=(4,), **ANGLES, at=np.array([[2, 5, 1]])
    ),
    "counted chunk": gqa(
        ", do_rotary=1",
        ", cos, sin, , , , , , , , n",
        past=8,
        last=(4, 2),
        longest=8,
        **ANGLES,
        n=i32(3, 3),
    ),
    "packed groups": ms(
        "GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(q,,,,, last, n, cos, sin)",
        "y, pk, pv",
        q=(2, 3, 128),
        last=i32(2, 2),
        n=i32(3),
        **ANGLES,
    ),
    "rotation": ms("RotaryEmbedding(x, at, cos, sin)", x=(2, 3, 32), at=np.array([2]), **ANGLES),
    "rotation of heads": ms(
        "RotaryEmbedding<interleaved=1>(x, at, cos, sin)",
        x=(1, 2, 3, 16),
        at=np.array([[4, 0, 4]]),
        **ANGLES,
    ),
    "partial rotation": ms(
        "RotaryEmbedding<num_heads=2, rotary_embedding_dim=16, scale=2.0>(x, at, cos, sin)",
        x=(1, 3, 48),
        at=np.array([[4, 0, 4]]),
        **ANGLES,
    ),
    "partial rotation with wide tables": ms(
        "RotaryEmbedding<num_heads=2, rotary_embedding_dim=8>(x, at, cos, sin)",
        x=(1, 3, 32),
        at=np.array([[4, 0, 4]]),
        **ANGLES,
    ),
    "linear": linear("linear"),
    "linear with gates": linear("gated", past=(2, 2, 4, 3), decay=-abs(draw(2, 3, 8))),
    "linear with corrections": linear("delta", (2, 2, 4), beta=(2, 3, 1)),
    "linear with a shared key": linear(
        "gated_delta", (2, 1, 2), decay=-abs(draw(2, 3, 2)), beta=(2, 3, 2)
    ),
    **{
        f"blind queries by {name} at {opset}": case(
            "Attention<is_causal=1, qk_matmul_output_mode=3>(q, k, v, m)",
            "y, , , weights",
            opset,
            **HEADS,
            m=mask,
        )
        for opset in (23, 25)
        for name, mask in {"flags": BLIND, "bias": np.where(BLIND, draw(3, 5), -np.inf)}.items()
    },
}


@pytest.mark.parametrize(("dtype", "sizes"), [(np.float32, "open"), (np.float16, "fixed")])
@pytest.mark.parametrize("name", CASES)
def test_a_denied_op_gives_the_values_of_its_kernel(name, dtype, sizes):
    model, feeds = build(*CASES[name], dtype, sizes)
    (node,), slack = model.graph.node, 1e-4 if dtype == np.float32 else 2e-2
    result = acdc.rewrite(model, deny=f"{node.domain}::{node.op_type}".lstrip(":"))
    assert (node.domain, node.op_type) not in map(key_of, result.model.graph)
    actual = kit.run(result, **feeds)
    for output, expected in kit.run(model, optimize=False, **feeds).items():
        np.testing.assert_allclose(
            actual[output], expected, slack, slack, strict=True, err_msg=output
        )


@pytest.mark.parametrize(("dtype", "sizes"), [(np.float32, "open"), (np.float16, "fixed")])
@pytest.mark.parametrize("name", CASES)
def test_gradients_agree_with_the_slopes_of_the_kernel(name, dtype, sizes):
    model, feeds = build(*CASES[name], dtype, sizes)
    sources = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    seeds = {
        name: np.where(np.abs(y) < 1e3, draw(*y.shape), 0).astype(y.dtype)
        for name, y in kit.run(model, optimize=False, **feeds).items()
        if y.dtype.kind == "f"
    }
    result = acdc.rewrite(model, grad=list(seeds), wrt=sources, allow_unused=True)
    outputs = kit.run(result, **feeds, **{f"{name}_grad": seed for name, seed in seeds.items()})
    differences = Differences(model, feeds, seeds)
    for source in (name for name in sources if feeds[name].size):
        assert outputs[f"{source}_grad"].dtype == dtype
        differences.assert_gradient(source, outputs[f"{source}_grad"])


def test_a_padded_chunk_gives_the_values_of_the_kernel_where_those_are_specified():
    sizes = {"past": 8, "last": (4, 2), "longest": 8}
    model, feeds = build(
        *gqa(", do_rotary=1", ", cos, sin,,,,,,,, n", **sizes, **ANGLES, n=i32(2, 1))
    )
    expected = kit.run(model, **feeds)
    expected["y"][np.arange(3) >= feeds["n"][:, None]] = 0
    for name, actual in kit.run(acdc.rewrite(model, deny="com.microsoft::*"), **feeds).items():
        np.testing.assert_allclose(actual, expected[name], 1e-4, 1e-4)


@pytest.mark.parametrize(("opset", "dtype"), [(23, np.float16), (24, np.float32), (25, np.float32)])
def test_a_mask_of_the_lowest_number_hides_what_it_does_on_onnxruntime(opset, dtype):
    mask = np.where(BLIND, 0, np.finfo(dtype).min)
    call = case("Attention<is_causal=1>(q, k, v, m)", opset=opset, **HEADS, m=mask)
    model, feeds = build(*call, dtype)
    actual = kit.run(acdc.rewrite(model, deny="Attention"), **feeds)["y"]
    np.testing.assert_allclose(actual, kit.run(model, **feeds)["y"], 1e-2, 1e-2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_attention_has_pytorchs_first_and_second_derivatives_though_a_query_sees_nothing(dtype):
    def reference(q, k, v, m):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, m, enable_gqa=True)

    tensors = {name: draw(*shape) for name, shape in HEADS.items()}
    match("y = Attention(q, k, v, m)", reference, dtype=dtype, opset=23, **tensors, m=BLIND)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_a_fully_masked_row_that_the_model_drops_has_a_zero_gradient(op_type):
    def reference(x, sees):
        function = torch.softmax if op_type == "Softmax" else torch.log_softmax
        return function(x, -1) * sees

    body = f"z = Where(sees, zero, lowest) s = Add(x, z) p = {op_type}(s) y = Where(sees, p, zero)"
    stored = "float zero = {0}, float lowest = {-inf}"
    match(body, reference, order=1, stored=stored, x=draw(2, 3), sees=np.array([[True], [False]]))


@pytest.mark.parametrize("length", [3, 0])
def test_linear_attention_with_more_value_heads_gives_the_standards_states(length):
    call = "LinearAttention<q_num_heads=2, kv_num_heads=2, v_num_heads=4>(q, k, v, past, g, b)"
    widths = {"q": 6, "k": 6, "v": 8, "g": 12, "b": 4}
    tensors = {name: (2, length, width) for name, width in widths.items()}
    model, feeds = build(*case(call, "y, state, states", 29, **tensors, past=(2, 4, 3, 2)))
    result = acdc.rewrite(model, deny="LinearAttention").to_proto()
    result.opset_import[0].version = 25  # onnxruntime runs the same ops, but not yet that opset
    expected = ReferenceEvaluator(model).run(None, feeds)
    for actual, wanted in zip(kit.run(result, **feeds).values(), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4, strict=True)


REFUSED = {
    "do_rotary": ms("Attention<num_heads=2, do_rotary=1>(x, w, b)", **PROJECTED),
    "past_present_share_buffer": ms(
        "Attention<num_heads=2, past_present_share_buffer=1>(x, w, b)", **PROJECTED
    ),
    "four axes": ms(
        "Attention<num_heads=2>(x, w, b, m)", **PROJECTED, m=np.ones((2, 1, 3, 3), np.int32)
    ),
    "packed": ms("MultiHeadAttention<num_heads=2>(q)", q=(2, 3, 2, 3, 4)),
    "state_window": ms(
        "LinearAttention<q_num_heads=2, kv_num_heads=2, state_window=2>(q, q, q)", q=X
    ),
    "sliding_window_cache": gqa(WINDOWED + ", qk_output=1", outputs="y, pk, pv, qk", past=3),
    "k_scale": gqa("", ",,,,,, s, s", s=(1,)),
    "q_norm_weight": gqa("", ",,,,,,,, s, s", s=(16,)),
    "is_packed_batching": ms(
        "RotaryEmbedding<is_packed_batching=1>(x, at, cos, sin)",
        x=(2, 3, 32),
        at=np.array([2]),
        **ANGLES,
    ),
    "Snake": ms('FusedGemm<activation="Snake">(a, b)', a=(3, 4), b=(4, 5)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_decomposition_honours_is_refused_by_name(name):
    model, feeds = build(*REFUSED[name])
    for request in ({"deny": "com.microsoft::*"}, {"grad": "y", "wrt": next(iter(feeds))}):
        with pytest.raises(acdc.Error, match=name):
            acdc.rewrite(model, **request)
