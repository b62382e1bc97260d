import kit
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from equivalence import rewritten, with_weights

import acdc
from acdc.passes.lowering.safeguards import write_defaults
from acdc.passes.targets import shipped

MODEL = with_weights(
    kit.parse(
        """g (float[1, 2, 8, 8] x) => (float[] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Conv<pads = [0, 0, 1, 1]>(a, w, bias)
        s = Softmax(b) y = Softmax<axis = 1>(s) }"""
    ),
    w=(2, 2, 3, 3),
    bias=2,
)


@pytest.mark.parametrize(
    ("form", "replaced"),
    [
        ("Conv:uneven-pads", {"Conv": 1}),
        ("Conv:pads", {"Conv": 2}),
        ("Conv:with=B:rank=4", {"Conv": 1}),
        ("Conv:with=B:rank=3", {}),
        ("Conv:computed=W", {}),
        ("Softmax:axis=1", {"Softmax": 1}),
        ("ai.onnx::Soft*:negative-axis:float32", {"Softmax": 1}),
    ],
)
def test_a_form_denies_the_nodes_that_have_all_its_traits(form, replaced):
    assert rewritten(MODEL, deny=form).report.decomposed == replaced


@pytest.mark.parametrize(
    ("form", "hint"),
    [("Conv:dilation", "'dilations'"), ("Equal:boool", "'bool'"), ("Conv:with=bias", "'B'")],
)
def test_a_misspelt_trait_is_named(form, hint):
    with pytest.raises(acdc.Error, match=hint):
        acdc.rewrite(MODEL, deny=form)


@pytest.mark.parametrize("target", shipped())
def test_each_shipped_target_takes_a_small_network(target):
    rewritten(MODEL, target=target)


def test_a_list_that_was_not_measured_says_so():
    model = kit.parse("g (float[4] x) => (float[] y) { y = Unique(x) }")
    with pytest.raises(acdc.PolicyError, match="not measured"):
        acdc.rewrite(model, target="coreml")


@pytest.mark.parametrize("form", ["Mul:rank=1", "Mul:broadcast", "Mul:scalar=B"])
def test_an_elementwise_op_stays_on_plainer_shapes(form):
    model = kit.parse(
        """g (float[3] x, float[2, 1] z) => (float[] y) <float c = {2}> {
        a = Mul(x, c) y = Mul(a, z) }"""
    )
    result = rewritten(model, deny=form)
    assert result.report.decomposed == {"Mul": 1}
    assert kit.op_types(result).count("Mul") == 2


def test_a_body_keeps_its_types():
    model = kit.parse(
        """g (int64 n, int64[2] x) => (int64[] y) { y = Loop(n, "", x) <body = b (
        int64 i, bool c, int64[2] a) => (bool d, int64[2] z) { d = Identity(c) z = Add(a, a) }> }"""
    )
    with pytest.raises(acdc.PolicyError, match="trip count"):
        acdc.rewrite(model, deny="Loop:int64")


def test_a_scalar_gains_the_axes_of_the_other_operand():
    model = kit.parse("g (float[2, 3] x, float s) => (float[] y) { y = Max(x, s) }")
    assert kit.op_types(rewritten(model, deny="Max:scalar=data_0")) == ["Reshape", "Max"]


def test_arithmetic_on_constants_needs_no_decomposition():
    model = kit.parse("g (float[4, 100] x) => (float[] y) { y = GatherND(x, places) }")
    places = np.stack([np.arange(400) % 4, np.arange(400) % 7 - 3], axis=1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(places, "places"))
    result = rewritten(model, allow=["Gather", "Reshape"])
    assert set(kit.op_types(result)) == {"Gather", "Reshape"}


def test_what_a_runtime_avoids_goes_where_it_can_and_else_stays(tmp_path):
    (target := tmp_path / "board.toml").write_text(
        '[runtime]\nname = "board"\navoid = ["Softsign", "Erf", "NonZero"]'
    )
    model = kit.parse("g (float[4] x) => (int64[] y) { a = Softsign(x) b = Erf(a) y = NonZero(b) }")
    left = kit.op_types(acdc.rewrite(model, target=str(target), approximate=True))
    assert "Softsign" not in left and "Erf" in left


def test_many_copies_take_few_small_concats():
    model = kit.parse("g (float[2] x) => (float[] y) <int64[1] n = {5377}> { y = Tile(x, n) }")
    nodes = rewritten(model, deny=["Tile", "Expand"]).to_proto().graph.node
    assert sum(len(node.input) for node in nodes) < 40


@pytest.mark.parametrize(
    ("form", "nodes"),
    [
        ("Unsqueeze:several-axes", "y = Unsqueeze(x, open)"),
        ("Reshape:inferred-size", "y = Reshape(x, open)"),
        ("Add:leading-ones", "y = Add(x, row)"),
        ("Mul:leading-ones", "y = Mul(c, x)"),
        ("Sub:mixed-ranks", "v = ReduceMax<axes = [0], keepdims = 0>(x) y = Sub(x, v)"),
        ("Slice:backwards", "y = Slice(x, last, far, last, last)"),
        ("Slice:strided", "y = Slice(x, far, last, last, two)"),
        ("Tanh:after=Mul", "a = Tanh(x) b = Mul(a, c) y = Tanh(b)"),
    ],
)
def test_a_form_gives_way_to_a_plainer_one(form, nodes):
    stored = """int64[2] open = {-1, 2}, float[1, 3] row = {1, 2, 3}, float[1, 1] c = {3},
        int64[1] last = {-1}, int64[1] far = {-9}, int64[1] two = {2}"""
    model = kit.parse(f"g (float[2, 3] x) => (float[] y) <{stored}> {{ {nodes} }}", 17)
    assert rewritten(model, deny=form).report.decomposed == {form.partition(":")[0]: 1}


def test_a_longer_table_keeps_the_rows_from_the_end():
    model = kit.parse("g (int64[4] i) => (float[] y) { y = Gather(w, i) }")
    feeds = {"i": np.int64([0, 2, -1, -3])}
    result = rewritten(with_weights(model, w=(3, 40)), feeds, deny="Gather:small-table")
    (table,) = result.to_proto().graph.initializer
    assert kit.op_types(result) == ["Gather"] and table.dims == [18, 40]


def test_a_scalar_is_not_empty():
    model = kit.parse("g (float[1] x) => (float y) <int64[0] s = {}> { y = Reshape(x, s) }")
    assert not rewritten(model, deny="Reshape:empty").report.decomposed


def test_a_table_takes_the_closest_gelu():
    model = kit.parse("g (float[1, 1, 4001] x) => (float[] y) { y = Gelu(x) }", 20)
    x = np.linspace(-20, 20, 4001, dtype=np.float32)[None, None]
    result = acdc.rewrite(model, target="mnn", approximate=True)
    error = np.abs(kit.run(result, x=x)["y"] - kit.run(model, x=x)["y"]).max()
    assert error <= result.report.approximated["Gelu"] < 1e-5


def test_each_user_of_an_unpacked_weight_gets_its_part():
    model = kit.parse(
        """g (float[600] x) => (float[] y) <int64 a = {0}, int64 b = {1}> {
        u = Gather(w, a) v = Gather(w, b) h = MatMul(x, u) y = MatMul(h, v) }"""
    )
    result = rewritten(with_weights(model, w=(2, 600, 600)), simplify=True, unpack_weights=True)
    assert kit.op_types(result) == ["MatMul", "MatMul"]


@pytest.mark.parametrize("size", [6, 7])
@pytest.mark.parametrize(
    "bounds", [(0, 9, 2), (1, 9, 2), (2, 6, 3), (4, 9, 2), (-3, 9, 5), (3, 9, 3)]
)
def test_a_stride_becomes_a_view(size, bounds):
    a, b, c = (f"{{{n}, {m}}}" for n, m in zip(bounds, (1, 3, 1), strict=True))
    model = kit.parse(
        f"""g (float[2, {size}, 3] x) => (float[] y) <int64[2] a = {a}, int64[2] b = {b},
        int64[2] axes = {{-2, 2}}, int64[2] c = {c}> {{ y = Slice(x, a, b, axes, c) }}"""
    )
    rewritten(model, deny=["Slice:strided", "Gather"])


def test_a_maximum_goes_axis_by_axis():
    model = kit.parse(
        "g (float[2, 3, 4] x) => (float[] y) { y = ReduceMax<axes = [0, -1], keepdims = 0>(x) }", 17
    )
    assert kit.op_types(rewritten(model, deny="ReduceMax:several-axes")) == ["ReduceMax"] * 2


def test_quantized_ops_need_no_cast_where_their_codes_become_floats():
    model = kit.parse(
        """g (float[2, 4] x, int64[2] i) => (float[] y) <float s = {0.02}, uint8 z = {9},
        uint8[2, 4] w = {1, 2, 3, 4, 5, 6, 7, 250}> { rows = Gather(w, i)
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(rows, s, z)
        y = Add(a, b) }"""
    )
    feeds = {"x": kit.floats(-1, 0, 0.333, 9, 1, 2, 3, 4).reshape(2, 4), "i": np.int64([1, 0])}
    rewritten(model, feeds, deny=["*Linear", "Cast"], types="float,int64", break_qdq=True)


@pytest.mark.parametrize("shape", ["", "[1, 1]"])
def test_a_choice_of_one_element_is_made_twice(shape):
    model = kit.parse(
        f"""g (float{shape} x, float z) => (float[] y) <float c = {{0.5}}> {{
        m = Greater(x, c) y = Where(m, x, z) }}"""
    )
    left = kit.op_types(rewritten(model, deny="Where:one-element"))
    assert "Where" in left and "Slice" in left


def test_a_table_that_needs_defaults_gets_all_but_the_layout():
    model = kit.parse("g (float[3, 1, 4] x) => (float[] y) { y = LSTM<hidden_size = 2>(x, w, r) }")
    model = with_weights(model, w=(1, 8, 4), r=(1, 8, 2))
    assert write_defaults(written := ir.from_proto(model)) and not write_defaults(written)
    assert set(written.graph[0].attributes) == {"hidden_size", "direction", "input_forget"}


def test_a_target_finds_the_standard_opset_first():
    model = kit.parse("g (float[4] x) => (float[] y) { y = Tanh(x) }", 17)
    model.opset_import.insert(0, onnx.helper.make_opsetid("com.microsoft", 1))
    assert acdc.rewrite(model, target="rknn").to_proto().opset_import[0].domain == ""


def test_a_target_gets_no_name_for_sizes_that_are_not_the_same():
    model = kit.parse("g (float[n, h, w] x) => (float[] y) { y = Tanh(x) }")
    for size in model.graph.input[0].type.tensor_type.shape.dim[1:]:
        size.dim_param = "?"
    (x,) = acdc.rewrite(model, target="tensorrt").model.graph.inputs
    assert [size.value for size in x.shape] == ["n", None, None]
