import itertools

import kit
import numpy as np
import onnx
import pytest
from equivalence import inferred, rewritten, with_weights

import acdc

EXTREMES = kit.floats(0, 1, -1, 1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan)
HALF = {"types": "float16,int32", "approximate": True}


def types_in(result):
    return {onnx.TensorProto.DataType.Name(x.elem_type).lower() for x in inferred(result)}


def test_ids_become_int32_and_axes_stay_as_the_standard_wants_them():
    model = kit.parse(
        """g (int64[2, 3] ids) => (float[] y)
        <int64[1] one = {1}, int64[1] end = {9223372036854775807}> {
        next = Add(ids, one) e = Gather(table, next) s = Slice(e, one, end, one)
        y = ReduceSum(s, one) }"""
    )
    result = rewritten(with_weights(model, table=(4, 5)), types="float,int32", verify=True)
    assert types_in(result) == {"float", "int32"}
    assert result.report.retyped == {"ids": ("int64", "int32")}


def test_a_sequence_that_is_only_read_gets_the_new_type():
    model = kit.parse(
        """g (int64[2] a, int64[2] b, int64 n) => (int64[2] y) {
        s = SequenceConstruct(a, b) y = SequenceAt(s, n) }"""
    )
    feeds = {"a": [1, 2], "b": [3, 4], "n": 1}
    y = acdc.Session(acdc.rewrite(model, types="int32")).run(feeds)["y"]
    assert y.dtype == np.int32 and y.tolist() == [3, 4]


@pytest.mark.parametrize("body", ["y = SequenceConstruct(x, x)", "y = SplitToSequence(x)"])
def test_a_sequence_that_leaves_the_model_is_not_retyped_behind_its_declaration(body):
    model = kit.parse(f"g (int64[2] x) => (seq(int64[n]) y) {{ {body} }}")
    with pytest.raises(acdc.PolicyError, match="passed on keeps its type"):
        acdc.rewrite(model, types="int32")


def test_a_constant_that_does_not_fit_is_refused():
    model = kit.parse(
        "g (int64[2] x) => (int64[] y) <int64 big = {5000000000}> { [sum] y = Add(x, big) }"
    )
    with pytest.raises(acdc.PolicyError, match=r"'sum'.*int32"):
        acdc.rewrite(model, types="int32")


def test_less_precision_must_be_asked_for():
    model = kit.parse("g (double[n] x) => (double[] y) <double c = {0.1}> { y = Mul(x, c) }")
    with pytest.raises(acdc.PolicyError, match="--approximate"):
        acdc.rewrite(model, types="float")
    result = rewritten(model, types="float", approximate=True, verify=True)
    assert types_in(result) == {"float"}
    assert result.report.converted == {"double": "float"}


MASKS = [
    *(
        f"y = {name}(a, b)"
        for name in ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    ),
    *(f"p = Less(a, b) q = Cast<to = 9>(a) y = {name}(p, q)" for name in ("And", "Or", "Xor")),
    "p = IsNaN(a) y = Not(p)",
    "y = IsInf(a)",
    "p = Less(a, b) y = Where(p, a, b)",
    "p = Less(a, b) y = Where(p, a, least)",
]


@pytest.mark.parametrize("types", ["float", "float,int32"])
@pytest.mark.parametrize("body", MASKS)
def test_masks_in_floats_are_exact_at_the_extremes(body, types):
    a, b = np.array(list(itertools.product(EXTREMES, EXTREMES))).T
    kind = "float" if "Where" in body else "bool"
    model = kit.parse(f"g (float[81] a, float[81] b) => ({kind}[81] y) {{ {body} }}")
    with_weights(model, least=kit.floats(-np.inf))
    result = rewritten(model, {"a": a, "b": b}, tolerance=0, types=types)
    assert types_in(result) <= set(types.split(","))
    quick = rewritten(model, types=types, assume_finite=True)
    assert len(kit.op_types(quick)) <= len(kit.op_types(result))


@pytest.mark.parametrize(
    "body",
    [
        "q = Mul(x, x) v = ReduceMean(q, last) e = Add(v, tiny) r = Sqrt(e) y = Div(x, r)",
        "q = Pow(x, two) v = ReduceSum(q, last) r = Sqrt(v) y = Div(x, r)",
        "r = ReduceL2(x, last) y = Div(x, r)",
        "a = Abs(x) s = ReduceSum(a, last) y = Div(s, count)",
        "t = Transpose(x) p = MatMul(x, t) y = Div(p, many)",
        "y = LayerNormalization(x, scale)",
    ],
)
def test_sums_and_norms_do_not_overflow_in_float16(body):
    numbers = "int64[1] last = {-1}, float tiny = {1e-6}, float two = {2}, float count = {512}"
    model = kit.parse(
        f"g (float[1, 512] x) => (float[] y) <{numbers}, float many = {{4096}}> {{ {body} }}"
    )
    x = np.random.default_rng(0).normal(0, 400, (1, 512)).astype(np.float32)
    result = rewritten(with_weights(model, scale=512), {"x": x}, 5e-3, **HALF)
    assert types_in(result) == {"float16"}
    # onnxruntime's CPU kernels keep floats between nodes, so the values have to be looked at.
    proto = onnx.shape_inference.infer_shapes(result.to_proto())
    proto.graph.output.extend(proto.graph.value_info)
    assert all(np.isfinite(y).all() for y in kit.run(proto, x=x.astype(np.float16)).values())


def test_types_change_inside_loops_and_branches():
    model = kit.parse(
        """g (double[2] x, bool which) => (double[] y) <int64 count = {3}, bool yes = {1}> {
        y = Loop(count, yes, x) <
          body = b (int64 i, bool on, double[2] v) => (bool on, double[2] w) {
            w = If(which) <then_branch = t () => (double[2] p) { p = Mul(v, x) },
                           else_branch = f () => (double[2] q) { q = Neg(v) }> }> }"""
    )
    result = rewritten(model, types="float,int64,bool", approximate=True)
    assert result.report.retyped == dict.fromkeys("xy", ("double", "float"))


def test_an_op_can_be_denied_for_one_type():
    model = kit.parse(
        """g (bool[n] p, bool[n] q, float[n] x) => (bool[n] y, bool[n] z) {
        y = Equal(p, q) z = Equal(x, x) }"""
    )
    result = rewritten(model, deny="Equal:bool")
    assert result.report.decomposed == {"Equal": 1}
    assert acdc.rewrite(result.to_proto(), deny="Equal:bool").report.decomposed == {}


def test_a_type_that_the_standard_demands_is_refused_with_its_node():
    model = kit.parse(
        "g (float[n, 4] x) => (float[] y) { [size] s = Shape(x) y = ConstantOfShape(s) }"
    )
    with pytest.raises(acdc.PolicyError, match=r"'size'.*--shape"):
        acdc.rewrite(model, types="float,int32")


def test_a_training_step_keeps_to_the_types():
    model = kit.parse("g (int64[4] ids) => (float[] y) { e = Gather(table, ids) y = Relu(e) }")
    flags = {
        "grad": "y",
        "loss": "mse",
        "optimizer": "adam",
        "types": "float,int32",
        "verify": True,
    }
    result = acdc.rewrite(with_weights(model, table=(5, 3)), approximate=True, **flags)
    assert types_in(result) == {"float", "int32"}


def test_the_sums_of_an_integer_layer_are_refused_in_float16():
    model = kit.parse(
        """g (uint8[1, 64] x) => (float[] y) {
        [layer] s = MatMulInteger(x, w) f = Cast<to = 1>(s) y = Mul(f, scale) }"""
    )
    with_weights(model, w=np.full((64, 2), 255, np.uint8), scale=kit.floats(1e-4))
    with pytest.raises(acdc.PolicyError, match="'layer' do not fit float16"):
        acdc.rewrite(model, types="float16,int32,uint8", approximate=True)


def test_a_type_is_no_reason_for_a_late_opset():
    model = kit.parse("g (float[2, 3] x, int64[4, 2] i) => (float[] y) { y = GatherND(x, i) }")
    result = rewritten(model, types="float,int32")
    assert result.model.opset_imports == {"": 18}


def test_repairs_that_would_undo_each_other_find_a_way_or_end():
    model = kit.parse("g (float[9] a) => (float[] y) { p = IsNaN(a) y = Where(p, one, a) }")
    with_weights(model, one=kit.floats(1))
    rewritten(model, {"a": EXTREMES}, types="float,int32", deny="Sign")
    with pytest.raises(acdc.PolicyError):
        acdc.rewrite(model, types="float,int32", deny=["Sign", "Floor", "Ceil", "Round", "Cast"])


@pytest.mark.parametrize("flags", [{"deny": ["Where"]}, {"types": ["float"], "deny": []}])
@pytest.mark.parametrize("op_type", ["Tanh", "Elu", "Asinh"])
def test_assuming_finite_values_spares_the_guards_in_a_decomposition(op_type, flags):
    model = kit.parse(f"g (float[5] x) => (float[] y) {{ y = {op_type}(x) }}")
    flags = flags | {"deny": [op_type, *flags["deny"]], "assume_finite": True}
    rewritten(model, {"x": kit.floats(-200, -1e-3, 0, 0.7, 200)}, **flags)


@pytest.mark.parametrize("types", ["float,int32", "float,int32,bool"])
@pytest.mark.parametrize("op_type", ["ArgMin", "ArgMax"])
@pytest.mark.parametrize("settings", ["axis = 1, keepdims = 0", "axis = -2, select_last_index = 1"])
def test_the_place_of_an_extreme_comes_in_int32(op_type, settings, types):
    model = kit.parse(f"g (float[3, 4] x) => (int64[] y) {{ y = {op_type}<{settings}>(x) }}")
    x = kit.floats([3, 1, 1, 3], [3, -np.inf, 2, np.inf], [-2, 1, 2, np.inf])
    assert rewritten(model, {"x": x}, types=types).report.retyped == {"y": ("int64", "int32")}


LIMITS = f"int64 zero = {{0}}, int64 most = {{{2**63 - 1}}}, int64 least = {{{-(2**63) + 1}}}"


@pytest.mark.parametrize(
    "flags", [{"types": "int32"}, {"deny": ["Clip:int64", "Min:int64", "Max:int64"]}]
)
@pytest.mark.parametrize(
    "call", ["Clip(x, zero, most)", "Clip(x, least, zero)", "Min(x, most)", "Max(least, x)"]
)
def test_a_bound_beyond_int32_still_bounds_nothing(call, flags):
    model = kit.parse(f"g (int64[3] x) => (int64[3] y) <{LIMITS}> {{ y = {call} }}")
    rewritten(model, {"x": np.array([-7, 5, 2**31 - 1])}, 0, **flags)


@pytest.mark.parametrize("call", ["Max(x, most)", "Clip(x, most)", "Min(least, x)"])
def test_a_bound_that_would_be_the_result_must_fit(call):
    model = kit.parse(f"g (int64[3] x) => (int64[3] y) <{LIMITS}> {{ y = {call} }}")
    with pytest.raises(acdc.PolicyError, match="does not fit int32"):
        acdc.rewrite(model, types="int32")


@pytest.mark.parametrize(
    "body",
    [
        "n = Cast<to = 6>(x) m = Mul(n, factor)",
        "n = Cast<to = 6>(x) s = Add(n, factor) t = Add(s, factor) m = Div(t, three)",
        "m = Cast<to = 6>(x)",
        "m = Cast<to = 12>(x)",
    ],
)
def test_a_widened_integer_still_wraps(body):
    model = kit.parse(
        f"""g (int64[4] x) => (int64[4] y)
        <int32 factor = {{1664525000}}, int32 three = {{3}}> {{
        {body} y = Cast<to = 7>(m) }}"""
    )
    result = rewritten(model, {"x": np.array([7, -3, 2**31, 2**33 + 1])}, 0, types="float,int64")
    assert types_in(result) == {"int64"}


def test_what_is_proven_to_fit_needs_no_wrapping():
    model = kit.parse(
        """g (bool[n] p) => (int32[n] y) <int32 step = {1000}> {
        n = Cast<to = 6>(p) y = Mul(n, step) }"""
    )
    assert kit.op_types(rewritten(model, types="int64,bool")) == ["Cast", "Mul"]


def test_a_cast_to_an_unsigned_type_is_not_dropped():
    model = kit.parse(
        "g (int32[2] x) => (float[2] y) { [bits] u = Cast<to = 12>(x) y = Cast<to = 1>(u) }"
    )
    with pytest.raises(acdc.PolicyError, match="'bits': no allowed type rounds or wraps"):
        acdc.rewrite(model, types="float,int32")


@pytest.mark.parametrize("narrow", [10, 16])
@pytest.mark.parametrize("between", ["t = Identity(h)", "t = Transpose(h)"])
def test_a_cast_that_is_there_to_round_is_not_dropped_unasked(narrow, between):
    model = kit.parse(
        f"""g (float[2, 3] x) => (float[] y) {{
        [rounding] h = Cast<to = {narrow}>(x) {between} y = Cast<to = 1>(t) }}"""
    )
    with pytest.raises(acdc.PolicyError, match=r"'rounding'.*--approximate"):
        acdc.rewrite(model, types="float")
    rewritten(model, tolerance=1e-2, types="float", approximate=True)


def test_casts_that_only_pick_a_precision_need_no_permission():
    model = kit.parse(
        """g (float[2, 3] x) => (float[] y) {
        h = Cast<to = 10>(x) a = ReduceL2<keepdims = 1>(h) b = ReduceL1(a) y = Cast<to = 1>(b) }"""
    )
    rewritten(model, tolerance=2e-3, types="float", deny=["ReduceL2", "ReduceL1"])


def test_a_missing_kernel_is_given_as_the_reason_and_with_the_users_node():
    model = kit.parse("g (float[1, 3] x) => (float[] y) { y = Gemm(x, w) }")
    with pytest.raises(acdc.PolicyError, match=r"Gemm node that makes 'y': .* no kernel.*bfloat16"):
        acdc.rewrite(with_weights(model, w=(3, 2)), types="bfloat16", approximate=True)


@pytest.mark.parametrize(
    "flags", [{"types": "float,int32"}, {"types": "float,int64", "deny": "TopK"}]
)
def test_assuming_finite_values_keeps_the_indices_of_a_sort_in_range(flags):
    model = kit.parse(
        """g (float[2, 11] x, float[2, 11] boxes) => (float[] y) <int64[1] k = {4}> {
        best, places = TopK(x, k) y = GatherElements<axis = 1>(boxes, places) }"""
    )
    rewritten(model, assume_finite=True, **flags)


@pytest.mark.parametrize("flags", [{"types": "float,int32"}, {"deny": "Where"}])
def test_assuming_finite_values_does_not_cover_padding_with_infinity(flags):
    model = kit.parse(
        """g (float[3] x, float[4] other) => (float[4] y) <int64[2] pads = {1, 0}> {
        p = Pad(x, pads, low) above = Greater(p, other) y = Where(above, p, other) }"""
    )
    rewritten(with_weights(model, low=np.array(-np.inf, np.float32)), assume_finite=True, **flags)
