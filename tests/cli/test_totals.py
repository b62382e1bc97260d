"""The totals at the end of `acdc show`."""

import json
from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from torch.utils.flop_counter import FlopCounterMode

from acdc.cli.main import main

LAYER = """g (float[batch, tokens, 300] x) => (float[batch, tokens, 4] y)
    <int64[3] same = {0, 0, -1}> { h = MatMul(x, w)  r = Relu(h)  y = Reshape(r, same) }"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(text, apart=False, **weights):
    model = kit.parse(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    onnx.save(model, "m.onnx", save_as_external_data=apart, location="m.data")


def show(*flags):
    return CliRunner().invoke(main, ["show", "m.onnx", *flags], catch_exceptions=False)


def totals(*flags):
    return json.loads(show("--format", "json", *flags).stdout)["totals"]


def test_it_counts_weights_the_data_file_and_one_example():
    save(LAYER, apart=True, w=np.ones((300, 4), np.float32))
    found = totals()
    assert found["parameters"] == {"float": 1200}
    assert found["bytes"] == Path("m.onnx").stat().st_size + 4800
    assert found["assumed_shapes"] == {"x": [1, 128, 300]}
    assert [" ".join(line.split()) for line in show().stdout.splitlines()[-5:]] == [
        "# arithmetic: about 154 k operations, with a multiply-add as one",
        "# MatMul 1 node 154 k 99.7%",
        "# Relu 1 node 512 0.3%",
        "# Reshape 1 node 0 0.0%",
        "# Open sizes were taken as in 'x=1,128,300'. Set others with --shape.",
    ]


def test_shape_sets_the_open_sizes_and_no_others():
    save(LAYER, w=np.ones((300, 4), np.float32))
    found = totals("--shape", "x=2,5,300")
    assert found["ops"]["MatMul"] == {"nodes": 1, "operations": 12000}
    assert not found["assumed_shapes"]
    assert "only open sizes" in show("--shape", "x=2,5,7").stderr
    assert "needs --html" in show("--shape", "batch=2", "--weights").stderr


def test_packed_weights_count_by_their_numbers_and_scales_not_at_all():
    node = "y = com.microsoft.MatMulNBits<K = 32, N = 8, bits = 4, block_size = 32>(x, w, s)"
    packed, scales = np.ones((8, 1, 16), np.uint8), np.ones(8, np.float32)
    save(f"g (float[1, 32] x) => (float[1, 8] y) {{ {node} }}", w=packed, s=scales)
    assert totals()["parameters"] == {"uint4": 256}


def test_a_loop_counts_each_iteration_and_an_if_its_costlier_branch():
    save("""g (float[10] x, bool c) => (float[10] y) <int64 n = {3}> {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[10] v) => (bool on, float[10] z) {
            on = Identity(go)
            z = If(c) <then_branch = t () => (float[10] p) { p = Neg(v) },
                       else_branch = e () => (float[10] q) { a = Exp(v)  q = Exp(a) }> }> }""")
    work = {op: row["operations"] for op, row in totals()["ops"].items()}
    assert (work["Exp"], work["Neg"], work["Loop"]) == (60, 0, 0)


def test_it_says_what_it_could_not_count():
    body = "e = my.OwnAttention(x)  y = NonZero(x)"
    save(f"g (float[2, 2] x) => (int64[2, n] y) {{ {body} }}")
    assert show().stdout.splitlines()[-2:] == [
        "# For 2 of the nodes, sizes are unknown and were guessed.",
        "# The matrix products inside 'my::OwnAttention' are not counted.",
    ]


def counted(call, **shapes):
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    onnx.save(kit.parse(f"g ({inputs}) => (y) {{ y = {call} }}", opset=23), "m.onnx")
    (row,) = totals()["ops"].values()
    return row["operations"]


def multiply_adds(function, *shapes):
    with FlopCounterMode(display=False) as counter:
        function(*map(torch.ones, shapes))
    return counter.get_total_flops() // 2


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 5)]),
        ("...qd,...kd->...qk", [(2, 3, 5, 7), (2, 3, 11, 7)]),
        ("ijl,jk->ik", [(2, 3, 7), (3, 5)]),
        ("ij,jk,kl->il", [(2, 3), (3, 5), (5, 7)]),
    ],
)
def test_an_einsum_counts_as_in_pytorch(equation, shapes):
    operands = dict(zip("abc", shapes, strict=False))
    found = counted(f'Einsum<equation = "{equation}">({", ".join(operands)})', **operands)
    assert found == multiply_adds(lambda *x: torch.einsum(equation, *x), *shapes)


STANDARD = "Attention<q_num_heads = 4, kv_num_heads = 2>"
MULTI_HEAD = "com.microsoft.MultiHeadAttention<num_heads = 4>"
GROUPED = "com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>"
PAST = (2, 2, 6, 8)


@pytest.mark.parametrize(
    ("call", "shapes", "keys", "width"),
    [
        ("Attention(q, k, v)", {"q": (2, 4, 3, 8), "k": (2, 2, 5, 8), "v": (2, 2, 5, 7)}, 5, 7),
        (f"{STANDARD}(q, k, k, , p, p)", {"q": (2, 3, 32), "k": (2, 5, 16), "p": PAST}, 11, 8),
        (f"{MULTI_HEAD}(q, k, v)", {"q": (2, 3, 32), "k": (2, 5, 32), "v": (2, 5, 28)}, 5, 7),
        (f"{MULTI_HEAD}(q, k)", {"q": (2, 3, 32), "k": (2, 5, 4, 2, 8)}, 5, 8),
        (f"{MULTI_HEAD}(q)", {"q": (2, 3, 4, 3, 8)}, 3, 8),
        (f"{GROUPED}(q, , , p, p, n, n)", {"q": (2, 3, 64), "p": PAST, "n": (2,)}, 9, 8),
        ("com.microsoft.Attention<num_heads = 4>(x, w)", {"x": (2, 3, 9), "w": (9, 96)}, 3, 8),
    ],
)
def test_an_attention_counts_its_products_as_pytorch_does(call, shapes, keys, width):
    heads = (2, 4, 3, 8), (2, 4, keys, 8), (2, 4, keys, width)
    expected = multiply_adds(lambda q, k, v: q @ k.mT @ v, *heads)
    projection = multiply_adds(torch.matmul, *shapes.values()) if "w" in shapes else 0
    assert counted(call, **shapes) == expected + projection
