"""`--shape` on sizes that a model fixes, and `--pin`."""

import kit
import numpy as np
import pytest
from click.testing import CliRunner
from equivalence import with_weights

import acdc
from acdc.cli.main import main
from acdc.passes.batching import signatures

RANDOM = np.random.default_rng(0)
BRANCHES = """then_branch = a () => (float[1, 4, 6] p) { p = Neg(x) },
    else_branch = b () => (float[1, 4, 6] q) { q = Exp(x) }"""
UNLOOPED = {
    "flattened": "y = Reshape(x, flat)",
    "heads in the batch": "h = Reshape(x, heads) p = Softmax(h) y = Reshape(p, whole)",
    "a class token": "c = Concat<axis = 1>(token, x) y = Softmax<axis = 1>(c)",
    "time first": """t = Transpose<perm = [1, 0, 2]>(x) u = Reshape(t, steps)
        o, h = GRU<hidden_size = 2>(u, w, r, "", "", state) y = Transpose<perm = [1, 0, 2]>(h)""",
    "a mean of everything": "m = ReduceMean(x) y = Sub(x, m)",
    "a peak of everything": "m = ReduceMax<keepdims = 0>(x) y = Div(x, m)",
    "a constant index into the batch": "g = GatherND(x, first) y = Mul(x, g)",
    "squeezed": "s = Squeeze(x, zero) n = Softmax<axis = 0>(s) y = Unsqueeze(n, zero)",
    "merged behind the tokens": """t = Transpose<perm = [1, 0, 2]>(x) f = Reshape(t, rows)
        h = Relu(f) u = Reshape(h, steps) y = Transpose<perm = [1, 0, 2]>(u)""",
    "its own size": "s = Size(x) f = Cast<to = 1>(s) y = Div(x, f)",
    "picked by its own top": "i = ArgMax<axis = 2, keepdims = 0>(x) y = Gather<axis = 2>(x, i)",
    "a loop of fixed length": """y = Loop(three, "", x) <body =
        b (int64 i, bool c, float[1, 4, 6] v) =>
        (bool d, float[1, 4, 6] u) { d = Identity(c) m = ReduceMax(v) u = Sub(x, m) }>""",
}
LOOPED = {
    "If": f"m = ReduceMean<keepdims = 0>(x) c = Less(m, nothing) y = If(c) <{BRANCHES}>",
    "NonZero": """c = Less(x, nothing) i = NonZero(c) f = Cast<to = 1>(i) s = ReduceSum(f, one)
        y = Transpose(s)""",
}


def model_of(body, batch=1):
    sizes = {"flat": [batch, 24], "heads": [2 * batch, 2, 6], "whole": [batch, 4, 6]}
    sizes |= {"steps": [4, batch, 6], "rows": [4 * batch, 6], "first": [[0, 1]], "zero": [0]}
    weights = {"token": np.ones((batch, 1, 6), np.float32), "w": (1, 6, 6), "r": (1, 6, 2)}
    weights |= {"state": np.ones((1, batch, 2), np.float32), "nothing": np.array(0, np.float32)}
    stored = weights | {n: np.array(x) for n, x in (sizes | {"one": [1], "three": 3}).items()}
    model = kit.parse(f"g (float[{batch}, 4, 6] x) => (float[] y) {{ {body} }}")
    return with_weights(model, **stored)


def draw(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("size", [5, "N"])
@pytest.mark.parametrize("name", UNLOOPED | LOOPED)
def test_each_row_is_what_it_is_alone(name, size):
    model, x = model_of((UNLOOPED | LOOPED)[name]), draw(5, 4, 6)
    result = acdc.rewrite(model, shape={"batch": size}, verify=True)
    assert (name in result.report.batching.looped) == (name in LOOPED)
    assert bool(result.report.batching.looped) == (name in LOOPED)
    alone = np.concatenate([kit.run(model, x=row[None])["y"] for row in x])
    np.testing.assert_allclose(kit.run(result, x=x)["y"], alone, 1e-5, 1e-6, strict=True)


def test_rows_of_different_shapes_are_refused_unless_they_are_cut_off():
    model = model_of("h = Relu(x) [picks] i = NonZero(h) y = Cast<to = 1>(i)")
    with pytest.raises(acdc.Error, match=r"because of NonZero node 'picks'\. With --outputs"):
        acdc.rewrite(model, shape="batch=N")
    assert kit.run(acdc.rewrite(model, shape="batch=N", outputs="h"), x=draw(2, 4, 6))["h"].any()


def test_each_row_draws_its_own_noise():
    result = acdc.rewrite(model_of("n = RandomNormalLike(token) y = Add(x, n)"), shape="batch=2")
    first, second = kit.run(result, x=np.zeros((2, 4, 6), np.float32))["y"]
    assert (first != second).all()


def test_verify_does_not_trust_the_transform(monkeypatch):
    monkeypatch.setitem(
        signatures.SIGNATURES, ("", "ReduceMean"), lambda op, x: signatures._first()
    )
    with pytest.raises(acdc.VerificationError, match="each row alone"):
        acdc.rewrite(model_of(UNLOOPED["a mean of everything"]), shape="batch=3", verify=True)


def test_the_summary_names_loops_and_other_axes(tmp_path):
    text = f"""<ir_version: 10, opset_import: ["": 18]> g (float[1, 4, 6] x) => (float[] y, float m)
        <float nothing = {{0}}> {{ {LOOPED["If"]} }}"""
    (path := tmp_path / "m.onnxtxt").write_text(text)
    printed = CliRunner().invoke(main, ["rewrite", str(path), "--shape", "x=N,4,6"]).output
    assert "from 1 to N" in printed and "'m' has it on a new first axis" in printed
    assert "once for each row: If" in printed


@pytest.mark.parametrize("size", [1, "N"])
@pytest.mark.parametrize("name", list(UNLOOPED)[:4])
def test_a_batch_of_ten_changes_where_its_rows_do_not_mix(name, size):
    model, x, count = model_of(UNLOOPED[name], 10), draw(10, 4, 6), 3 if size == "N" else size
    result = acdc.rewrite(model, shape=f"batch={size}", verify=True)
    wanted = kit.run(model, x=x)["y"][:count]
    np.testing.assert_allclose(kit.run(result, x=x[:count])["y"], wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "y = GatherND(x, own)",
        "f = Reshape(x, rows) y = Gather(f, merged)",
        "e = Gather(table, zeros) y = Add(x, e)",
    ],
)
def test_constants_that_lead_each_row_to_its_own_do_not_mix_them(body):
    own = np.stack(np.meshgrid(range(10), [3, 1], indexing="ij"), -1)
    stored = {"own": own, "merged": own @ [4, 1], "zeros": np.zeros((10, 4), int), "table": (2, 6)}
    model, x = with_weights(model_of(body, 10), **stored), draw(10, 4, 6)
    result = acdc.rewrite(model, shape="batch=N")
    np.testing.assert_array_equal(kit.run(result, x=x[:3])["y"], kit.run(model, x=x)["y"][:3])


@pytest.mark.parametrize(
    "body",
    [
        "[mixes] y = Gather(x, turned)",
        "[mixes] m = ReduceMean(x) y = Sub(x, m)",
        "[mixes] y = Softmax<axis = 0>(x)",
        "[mixes] y = Add(x, each)",
        "t = Transpose<perm = [1, 0, 2]>(x) [mixes] y = Flatten<axis = 2>(t)",
    ],
)
def test_a_batch_whose_rows_may_mix_is_refused(body):
    model = with_weights(model_of(body, 10), each=(10, 1, 1), turned=np.arange(10)[::-1])
    with pytest.raises(acdc.Error, match=r"rows may mix at .*'mixes'"):
        acdc.rewrite(model, shape="batch=1")


def image_model(body, side=8):
    sizes = {"open": [1, 2, -1], "all": [1, 2, side * side], "doubled": [1, 2, 2 * side, 2 * side]}
    sizes |= {"half": [side // 2], "one": [1], "last": [-1], "spatial": [2, 3]}
    sizes |= {"ends": [0, 0, 0, 0, 0, 0, 2, 2]}
    model = kit.parse(
        f"""g (float[1, 3, {side}, {side}] x) => (float[] y) <float area = {{{side * side}}},
        float[4] twice = {{1, 1, 2, 2}}> {{ h = Conv<pads = [1, 1, 1, 1]>(x, filters) {body} }}"""
    )
    stored = {name: np.array(x) for name, x in sizes.items()}
    filters = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype(np.float32)
    return with_weights(model, filters=filters, places=(1, 2, side, side), **stored)


@pytest.mark.parametrize("shape", ["x=1,3,12,12", "x=1,3,H,W", "x=N,3,12,12"])
@pytest.mark.parametrize(
    "body",
    [
        "p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(h) y = GlobalAveragePool(p)",
        'y = Resize(h, "", twice)',
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 0, 0]>(h)",
        "f = Reshape(h, open) y = Softmax(f)",
        "s = Shape(h) r = Relu(h) y = Reshape(r, s)",
        "y = Slice(h, one, last, last)",
    ],
)
def test_another_size_gives_what_an_export_of_that_size_gives(body, shape):
    x = draw(1, 3, 12, 12)
    result = acdc.rewrite(image_model(body), shape=shape)
    wanted = kit.run(image_model(body, 12), x=x)["y"]
    np.testing.assert_allclose(kit.run(result, x=x)["y"], wanted, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("shape", ["x=1,3,16,16", "x=1,3,H,W"])
@pytest.mark.parametrize(
    "body",
    [
        "[fixes] y = Add(h, places)",
        "[fixes] y = Reshape(h, all)",
        '[fixes] y = Resize(h, "", "", doubled)',
        "[fixes] y = AveragePool<kernel_shape = [8, 8]>(h)",
        "[fixes] y = Slice(h, one, half, last)",
        "s = ReduceSum(h, spatial) [fixes] y = Div(s, area)",
        "[fixes] y = MaxPool<kernel_shape = [4, 4], strides = [3, 3], pads = [0, 0, 2, 2]>(h)",
        "p = Pad(h, ends) [fixes] y = MaxPool<kernel_shape = [4, 4], strides = [3, 3]>(p)",
    ],
)
def test_a_node_that_depends_on_the_size_is_named(body, shape):
    with pytest.raises(acdc.Error, match=r"cannot change, since .*'fixes' depends on it"):
        acdc.rewrite(image_model(body), shape=shape)


SWITCHED = f"""g (float[1, 4, 6] x, int64 sr) => (float[1, 4, 6] y) <int64 rate = {{16000}}> {{
    c = Equal(sr, rate) y = If(c) <{BRANCHES}> }}"""


@pytest.mark.parametrize(("pin", "kept"), [("sr=16000", "Neg"), ({"sr": 8000}, "Exp")])
def test_a_pinned_input_goes_with_the_branch_that_it_rules_out(pin, kept):
    result = acdc.rewrite(kit.parse(SWITCHED), pin=pin, verify=True)
    assert kit.op_types(result) == [kept]
    assert [value.name for value in result.model.graph.inputs] == ["x"]


@pytest.mark.parametrize(
    ("declared", "text", "wanted"),
    [
        ("bool[1]", "True", [True]),
        ("float[2, 2]", "0.5", [[0.5, 0.5], [0.5, 0.5]]),
        ("float[3]", "0.5,1,2", [0.5, 1, 2]),
        ("int64[N, 2]", "[[1, 2], [3, 4]]", [[1, 2], [3, 4]]),
    ],
)
def test_a_pinned_value_takes_the_inputs_type_and_shape(declared, text, wanted):
    model = kit.parse(f"g ({declared} v) => ({declared} y) {{ y = Identity(v) }}")
    assert kit.run(acdc.rewrite(model, pin=f"v={text}"))["y"].tolist() == wanted


@pytest.mark.parametrize(
    ("pin", "message"),
    [("rate=1", "The inputs are"), ("sr=0.5", "cannot make 'sr'"), ("x=1,2", "cannot make 'x'")],
)
def test_a_wrong_pin_is_refused(pin, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(kit.parse(SWITCHED), pin=pin)


def test_an_if_that_cannot_be_replaced_suggests_a_pin():
    model = kit.parse(SWITCHED.replace("q = Exp(x)", "q = RandomNormalLike(x)"))
    with pytest.raises(acdc.PolicyError, match="--pin sr=VALUE"):
        acdc.rewrite(model, deny="If")
    assert kit.op_types(acdc.rewrite(model, deny="If", pin="sr=16000")) == ["Neg"]


def test_each_row_is_quantized_by_its_own_range():
    body = """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, codes, z) f = Cast<to = 1>(p)
        y = Mul(f, s)"""
    model = with_weights(model_of(body), codes=RANDOM.integers(-60, 60, (6, 2), np.int8))
    x = draw(3, 4, 6) * kit.floats(1, 30, 0)[:, None, None]
    result = acdc.rewrite(model, shape="batch=N")
    alone = np.concatenate([kit.run(model, x=row[None])["y"] for row in x])
    np.testing.assert_allclose(kit.run(result, x=x)["y"], alone, 1e-6, strict=True)
    assert not result.report.batching.looped


@pytest.mark.parametrize(
    "body",
    [
        """a = com.microsoft.QLinearAdd(q, s, z, q, s, z, s, z)
        g = com.microsoft.QLinearSigmoid(a, s, z, s, z)
        c = com.microsoft.QLinearGlobalAveragePool(g, s, z, s, z) y = DequantizeLinear(c, s, z)""",
        """f = Flatten(q) c = com.microsoft.QGemm(f, s, z, codes, s, z) y = Softmax(c)""",
        """m = ArgMax<axis = 1, keepdims = 0>(x) e = Cast<to = 6>(m)
        n = ReduceMax<keepdims = 0>(e, one)
        y = com.microsoft.Attention<num_heads = 2>(x, qkv, bias, n)""",
    ],
)
def test_the_ops_of_onnxruntime_take_a_batch_as_they_are(body):
    stored = {"s": np.array(0.05, np.float32), "z": np.array(128, np.uint8), "bias": (18,)}
    stored |= {"codes": RANDOM.integers(0, 256, (24, 3), np.uint8), "qkv": (6, 18)}
    model, x = (
        with_weights(model_of(f"q = QuantizeLinear(x, s, z) {body}"), **stored),
        draw(3, 4, 6),
    )
    result = acdc.rewrite(model, shape="batch=N")
    alone = np.concatenate([kit.run(model, x=row[None])["y"] for row in x])
    np.testing.assert_allclose(kit.run(result, x=x)["y"], alone, 1e-5, 1e-6, strict=True)
    assert not result.report.batching.looped
    assert set(kit.op_types(result)) >= {n.op_type for n in model.graph.node if n.domain}
