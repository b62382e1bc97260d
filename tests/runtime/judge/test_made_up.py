"""Each fault here hides from tame data: masks of ones, small numbers and small sizes."""

import pytest
from judged import compared, statuses

TOKENS = "(int64[B, T] ids, int64[B, T] attention_mask) => (float[] y)"
EMBEDDED = "e = Gather(table, ids)  m = Cast<to = 1>({})  u = Unsqueeze(m, last)  y = Mul(e, u)"
VECTOR = "(float[B, 8] x) => (float[] y)"
IMAGE = "(float[B, 3, H, W] x) => (float[] y)"
SEQUENCE = "(float[B, T] x) => (float[] y)"
STORED = """int64[1] last = {-1}, int64[1] first = {0}, int64[1] one = {1}, int64[1] far = {400},
    int64 most = {990}, int64 none = {0}, float bright = {250}, float tiny = {1e-9},
    float top = {99}, uint8 byte = {200}, float zero = {0}"""

FAULTS = {
    "a dropped mask": (TOKENS, EMBEDDED.format("attention_mask"), "y = Gather(table, ids)"),
    "the first row's mask for all": (
        TOKENS,
        EMBEDDED.format("attention_mask"),
        "r = Slice(attention_mask, first, one)  " + EMBEDDED.format("r"),
    ),
    "a mask that only its use shows": (
        "(float[B, T] x, int64[B, T] keep) => (float[] y)",
        "b = Cast<to = 9>(keep)  y = Where(b, x, zero)",
        "y = Identity(x)",
    ),
    "the last ids": (TOKENS, "y = Gather(table, ids)", "c = Min(ids, most)  y = Gather(table, c)"),
    "bright pixels": (IMAGE, "y = Neg(x)", "c = Min(x, bright)  y = Neg(c)"),
    "bright bytes": (
        "(uint8[1, 8, 8, 3] x) => (float[] y)",
        "y = Cast<to = 1>(x)",
        "c = Clip(x, , byte)  y = Cast<to = 1>(c)",
    ),
    "large values": (VECTOR, "y = Neg(x)", "c = Min(x, top)  y = Neg(c)"),
    "silence": (
        VECTOR,
        "n = ReduceL2(x)  d = Add(n, tiny)  y = Div(x, d)",
        "n = ReduceL2(x)  y = Div(x, n)",
    ),
    "a long input": (SEQUENCE, "y = Neg(x)", "c = Slice(x, first, far, one)  y = Neg(c)"),
    "a wrong axis": (IMAGE, "y = Softmax<axis = 2>(x)", "y = Softmax<axis = 3>(x)"),
    "sizes of one name": (
        "(float[n, 2] a, float[n, 2] b) => (int64[] y)",
        "y = Shape(b)",
        "y = Shape(a)",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_shows(fault):
    signature, right, wrong = FAULTS[fault]
    assert statuses(compared(signature, right, wrong, STORED)) == ["failed"]
    assert compared(signature, right, right, STORED).agree


def branching(otherwise):
    return f"""y = If(c) <then_branch = a () => (p) {{ p = Neg(x) }},
        else_branch = b () => (q) {{ q = {otherwise}(x) }}>"""


@pytest.mark.parametrize(
    ("more", "condition"),
    [
        (", int64 rate", "u = Equal(rate, usual)  c = Not(u)"),
        (", int64 rate", "c = Equal(rate, usual)"),
        (", bool c", ""),
        (", float gain", "c = Less(gain, huge)"),
        ("", "n = Shape<start = 1>(x)  u = Equal(n, length)  c = Not(u)"),
    ],
)
def test_the_constants_of_a_condition_lead_into_both_branches(more, condition):
    signature = f"(float[B, T] x{more}) => (float[] y)"
    stored = "int64 usual = {16000}, float huge = {1e6}, int64[1] length = {13}"
    right, wrong = (f"{condition} {branching(op_type)}" for op_type in ("Sin", "Tanh"))
    assert statuses(compared(signature, right, wrong, stored)) == ["failed"]
    same = compared(signature, right, right, stored)
    assert same.agree and not same.warnings


def test_a_branch_that_no_input_reached_is_named():
    condition = "s = Sin(x)  m = ReduceMax<keepdims = 0>(s)  c = Less(m, top)  [gate] "
    found = compared(VECTOR, condition + branching("Sin"), condition + branching("Cos"), STORED)
    assert found.agree
    assert "No input reached the else-branch of If node 'gate'" in found.warnings[0]


def test_a_recurrent_state_gets_the_batch_on_its_second_axis():
    signature = "(float[?, ?] x, float[2, ?, 4] state) => (float[] y)"
    body = "m = ReduceMean(x, one)  s = Add(state, m)  y = {}"
    found = compared(signature, body.format("Neg(s)"), body.format("Abs(s)"), STORED)
    assert "x [3, 7], state [2, 3, 4]" in found.checks[0].detail


@pytest.mark.parametrize(
    ("right", "other"),
    [
        ("y = Log(x)", "a = Abs(x)  y = Log(a)"),
        ("e = Exp(x)  y = Log(e)", "y = Identity(x)"),
        ("y = Sin(x)", "h = Div(x, top)  w = Mul(h, top)  y = Sin(w)"),
        ("y = Div(x, x)", "z = Mul(x, zero)  y = Exp(z)"),
    ],
)
def test_where_the_original_is_unstable_or_not_finite_there_is_no_alarm(right, other):
    assert compared(VECTOR, right, other, STORED).agree
