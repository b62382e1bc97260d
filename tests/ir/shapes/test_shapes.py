"""What must, and what must not, be proven. test_node_cases.py checks proofs against runs."""

import kit
import pytest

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
        ("float[N] a, float[N] b", "y = Add(a, b)", ["N"]),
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


def test_twins_share_what_is_proven_but_no_size_that_is_not():
    model = kit.loaded("""g (float[n] x, float[n] z) => (a, b, c, d) {
        a = NonZero(x)  b = NonZero(z)  c = Neg(x)  d = Neg(z) }""")
    with remembering(model):
        first, second = Shapes(model), Shapes(model)
        a, b, c, d = (first[value] for value in model.graph.outputs)
        assert c is d and a.shape != b.shape
        assert second[model.graph.outputs[0]] is a
        model.graph[2].replace_input_with(0, model.graph.outputs[0])
        assert Shapes(model)[model.graph.outputs[2]].shape == a.shape
