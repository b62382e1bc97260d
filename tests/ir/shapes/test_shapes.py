"""What must, and what must not, be proven. test_node_cases.py checks proofs against runs."""

import itertools

import kit
import numpy as np
import pytest

from acdc.ir import walk
from acdc.ir.runtime_facts import RUNTIME_ERRORS
from acdc.ir.shapes import Shapes, remembering

STORED = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] limit = {512}, int64[1] rest = {-1},
    int64[1] four = {4}, int64[1] least = {-9223372036854775807}, float[4] table = {0, 0, 0, 0}"""


def proven(inputs, body):
    model = kit.loaded(f"g ({inputs}) => (float[7] y) <{STORED}> {{ {body} }}")
    shapes = Shapes(model)
    shape = shapes[model.graph.outputs[0]].shape
    return shape and [n if isinstance(n, int) else shapes.symbols.name(n) for n in shape]


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[N] a, float[M] b", "y = Add(a, b)", [None]),
        ("float[N] a", "b = Neg(a)  y = Add(a, b)", ["N"]),
        ("float[?] a, float[?] b", "y = Add(a, b)", [None]),
        ("float[N] a", "y = Slice(a, zero, limit)", [None]),
        ("float[N] a", "s = Shape(a)  p = Slice(table, zero, s)  y = Add(a, p)", ["N"]),
        ("float[N] a, int64[1] s = {3}", "y = Expand(a, s)", [None]),
        ("float[N] a", "y = my.Unknown(a)", [None]),
        (
            "float[B, S, 8] a",
            "s = Shape<end = 2>(a)  t = Concat<axis = 0>(s, rest, four)  y = Reshape(a, t)",
            ["B", "S", 2, 4],
        ),
        (
            "float[B, S, 8] a",
            "n = Mod(one, four)  s = Shape(a)  t = Slice(s, zero, n)  y = ConstantOfShape(t)",
            ["B"],
        ),
        (
            "float[B, S, 8] a",
            "s = Shape(a)  t = Slice(s, rest, least, zero, rest)  y = ConstantOfShape(t)",
            [8, "S", "B"],
        ),
        ("float[N] a", "y = Slice(a, rest, zero, zero, rest)", [None]),
        (
            "float[4, 2] a, float[N] b",  # where N is 0, Reshape copies the 4
            "s = Shape(b)  t = Concat<axis = 0>(s, rest)  y = Reshape(a, t)",
            [None, None],
        ),
    ],
)
def test_proven_shape(inputs, body, expected):
    assert proven(inputs, body) == expected


def test_equal_nodes_share_what_is_proven_but_no_size_that_is_not():
    model = kit.loaded("""g (float[n] x, float[n] z) => (a, b, c, d) {
        a = NonZero(x)  b = NonZero(z)  c = Neg(x)  d = Neg(x) }""")
    with remembering(model):
        first, second = Shapes(model), Shapes(model)
        a, b, c, d = (first[value] for value in model.graph.outputs)
        assert c is d and a.shape != b.shape
        assert second[model.graph.outputs[0]] is a
        model.graph[2].replace_input_with(0, model.graph.outputs[0])
        assert Shapes(model)[model.graph.outputs[2]].shape == a.shape


def test_one_name_is_not_one_size_until_a_product_needs_it():
    model = kit.loaded("""g (float[n, n] scores, float[n] mask, float[n, n] other) => (y, z) {
        masked = Add(scores, mask)  v = Transpose(scores)  y = MatMul(masked, v)
        z = Add(scores, other)  unused = MatMul(z, v) }""")
    shapes, value = Shapes(model), {v.name: v for v in walk.values(model.graph)}
    assert shapes[value["masked"]].shape != shapes[value["scores"]].shape
    shapes.learn_forced_sizes()
    assert shapes[value["masked"]].shape == shapes[value["scores"]].shape
    assert shapes[value["z"]].shape[1] != shapes[value["scores"]].shape[1]


@pytest.mark.parametrize(
    "body",
    [
        "c = Add(a, b)  d = Slice(c, zero, two)  e = Add(d, a)  y = Add(e, b)",
        "c = Slice(a, zero, one)  d = Add(c, a)  y = Add(c, b)",
        "s = Shape(b)  y = Reshape(a, s)",
        "s = Shape(a)  t = Gather(s, swap)  c = Reshape(a, t)  d = Transpose(c)  y = Add(d, a)",
        "n = Size(a)  m = Unsqueeze(n, zero)  t = Concat<axis = 0>(m, one)  y = Reshape(a, t)",
        "s = Shape<end = 1>(b)  t = Concat<axis = 0>(s, rest)  c = Reshape(a, t)  y = MatMul(c, b)",
        "c = Add(a, b)  d = Transpose(a)  e = MatMul(c, d)  y = Add(e, b)",
        "c = Concat<axis = 0>(a, a)  y = Add(c, b)",
    ],
)
def test_equal_symbols_are_equal_sizes_also_at_zero_and_one(body):
    stored = f"{STORED}, int64[1] two = {{2}}, int64[2] swap = {{1, 0}}"
    made = [statement.split()[0] for statement in body.split("  ")]
    text = "g ({0} a, {0} b) => ({1}) <{2}> {{ {3} }}"
    model = kit.loaded(text.format("float[n, n]", ", ".join(made), stored, body))
    session = kit.session(kit.parse(text.format("float[]", ", ".join(made), stored, body)), False)
    shapes, runs = Shapes(model), 0
    shapes.learn_forced_sizes()
    for lengths in itertools.product(range(4), repeat=4):
        feeds = {"a": np.ones(lengths[:2], np.float32), "b": np.ones(lengths[2:], np.float32)}
        try:
            arrays = [*feeds.values(), *session.run(None, feeds)]
        except RUNTIME_ERRORS:
            continue
        runs, seen = runs + 1, {}
        for value, array in zip([*model.graph.inputs, *model.graph.outputs], arrays, strict=True):
            for size, length in zip(shapes[value].shape, array.shape, strict=True):
                wanted = size if isinstance(size, int) else seen.setdefault(size, length)
                assert length == wanted, (value.name, lengths)
    assert runs > 10
