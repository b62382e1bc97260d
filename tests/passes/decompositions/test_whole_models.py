"""Decompositions that need constants or neighbours, which the node tests do not give them."""

import kit
import numpy as np
import pytest
from equivalence import rewritten, with_weights
from single_ops import agrees, call, normal, replaced, run

import acdc

BOARD = {"max_rank": 4, "types": "float,int32", "static_shapes": True}


@pytest.mark.parametrize("flags", [{}, BOARD])
@pytest.mark.parametrize("length", [16, 25])
def test_stft_is_numpys(length, flags):
    signal, window = normal(2, 100, 1), np.hanning(length).astype(np.float32)
    model, feeds = call("STFT", [signal, np.int64(7), window, np.int64(length)], stored=(1, 2, 3))
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], length, 1)[:, ::7]
    (found,) = replaced(model, feeds, **flags)
    np.testing.assert_allclose(found @ [1, 1j], np.fft.rfft(frames * window), atol=1e-5)


@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("length", [5, 12, 401])
def test_dft_is_numpys(length, inverse):
    x = normal(2, 12, 2)
    model, feeds = call("DFT", [x, np.int64(length)], {"inverse": inverse}, stored=[1])
    wanted = (np.fft.ifft if inverse else np.fft.fft)(x @ [1, 1j], length)
    np.testing.assert_allclose(replaced(model, feeds)[0] @ [1, 1j], wanted, atol=1e-5)


def test_sequences_of_static_length_become_tensors():
    model = kit.parse(
        """g (float[3, n] x) => (float[] y) <int64 last = {-1}, int64 first = {0}> {
        parts = SplitToSequence(x) end = SequenceAt(parts, last) e = Exp(end)
        more = SequenceInsert(parts, e, first) fewer = SequenceErase(more)
        y = ConcatFromSequence<axis = 0>(fewer) }"""
    )
    assert not any("Sequence" in name for name in kit.op_types(rewritten(model, deny="*Sequence*")))


def test_an_assigned_slice_needs_no_scatter():
    indices = np.stack(np.meshgrid(range(2), range(1, 4), indexing="ij"), -1)
    model, feeds = call("ScatterND", [normal(2, 5, 3), indices, normal(2, 3, 3)], stored=[1])
    agrees(model, feeds, also=["Scatter*", "Gather*", "Where"])


@pytest.mark.parametrize("which", [False, True])
def test_an_if_of_pure_branches_holds_back_the_nans_of_the_other(which):
    model = kit.parse(
        """g (float[2] x, bool which) => (float[] y) {
        y = If(which) <then_branch = t () => (float[2] p) { p = Log(x) },
                       else_branch = f () => (float[2] q) { q = Neg(x) }> }"""
    )
    result = rewritten(model, {"x": kit.floats(-1, 2), "which": np.array(which)}, deny="If")
    assert "If" not in kit.op_types(result)


def test_an_if_whose_branch_may_fail_stays():
    model = kit.parse(
        """g (float[2] x, int64[2] i, bool which) => (float[] y) {
        y = If(which) <then_branch = t () => (float[2] p) { p = Gather(x, i) },
                       else_branch = f () => (float[2] q) { q = Neg(x) }> }"""
    )
    feeds = {"x": kit.floats(1, 2), "i": np.array([0, 7]), "which": np.array(False)}
    with pytest.raises(acdc.PolicyError, match="If"):
        rewritten(model, feeds, deny="If")


@pytest.mark.parametrize(
    ("op_type", "settings", "outputs"),
    [
        ("Scaler", {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}, 1),
        ("Normalizer", {"norm": "L2"}, 1),
        ("Binarizer", {"threshold": 0.2}, 1),
        ("LinearRegressor", {"coefficients": normal(6), "intercepts": [1.0, 2.0], "targets": 2}, 1),
        *(
            ("LinearClassifier", {"coefficients": normal(9), "intercepts": normal(3)} | more, 2)
            for transform in ("NONE", "SOFTMAX", "LOGISTIC")
            for more in [{"classlabels_ints": [4, 7, 9], "post_transform": transform}]
        ),
    ],
)
def test_classical_models(op_type, settings, outputs):
    agrees(*call(f"ai.onnx.ml::{op_type}", [normal(5, 3)], settings, outputs))


@pytest.mark.parametrize("opset", [13, 17])
def test_four_bit_weights_stay_packed_in_an_old_opset(opset):
    codes = np.random.default_rng(0).integers(0, 256, (48, 4, 16), np.uint8)
    settings = {"K": 128, "N": 48, "bits": 4, "block_size": 32}
    arrays = [normal(3, 128), codes, normal(48 * 4) / 8]
    model, feeds = call("com.microsoft::MatMulNBits", arrays, settings, stored=(1, 2))
    result = acdc.rewrite(model, deny="MatMulNBits", max_opset=opset).to_proto()
    np.testing.assert_allclose(run(result, feeds), run(model, feeds), 1e-4, 1e-4)
    assert max(entry.version for entry in result.opset_import) == opset
    assert sum(len(x.raw_data) for x in result.graph.initializer) < 2 * codes.nbytes


def test_a_limit_on_the_opset_lowers_the_ir_version_too():
    model = with_weights(kit.parse("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", 13), w=2)
    model.ir_version = 11
    assert rewritten(model, max_opset=13).to_proto().ir_version == 7


def test_four_bit_weights_meet_a_limit_on_types():
    codes = np.random.default_rng(0).integers(0, 256, (48, 4, 16), np.uint8)
    settings = {"K": 128, "N": 48, "bits": 4, "block_size": 32}
    arrays = [normal(3, 128), codes, normal(48 * 4) / 8]
    model, feeds = call("com.microsoft::MatMulNBits", arrays, settings, stored=(1, 2))
    np.testing.assert_allclose(
        run(acdc.rewrite(model, **BOARD), feeds), run(model, feeds), atol=1e-4
    )


@pytest.mark.parametrize("channels", [4, 600])
def test_a_gradient_passes_straight_through_a_qlinear_conv(channels):
    model = kit.parse(
        f"""g (float[1, {channels}, 1, 1] x) => (float[] y)
        <float fine = {{0.01}}, float coarse = {{50}}, uint8 z = {{128}}, int32[1] b = {{7}}> {{
        q = QuantizeLinear(x, fine, z) c = QLinearConv(q, fine, z, w, fine, z, coarse, z, b)
        y = DequantizeLinear(c, coarse, z) }}"""
    )
    codes = np.random.default_rng(0).choice([1, 250], (1, channels, 1, 1)).astype(np.uint8)
    result = acdc.rewrite(with_weights(model, w=codes), grad="y", wrt="x", seed="ones")
    found = kit.run(result, x=normal(*codes.shape) / 8)["x_grad"]
    np.testing.assert_allclose(found, (codes - 128.0) * 0.01, 1e-5)


@pytest.mark.parametrize(
    ("op_type", "sizes"),
    [("MatMulInteger", [(2, 900), (900, 2)]), ("ConvInteger", [(1, 900, 1, 1)] * 2)],
)
def test_long_integer_sums_are_rounded_in_floats_only_if_that_is_asked_for(op_type, sizes):
    arrays = [np.random.default_rng(0).integers(0, 256, size, np.uint8) for size in sizes]
    model, feeds = call(op_type, arrays, stored=[1])
    no_integers = ["MatMul:int32", "Einsum", "ReduceSum"]
    with pytest.raises(acdc.PolicyError, match="--approximate"):
        replaced(model, feeds, no_integers)
    found = replaced(model, feeds, no_integers, approximate=True)
    np.testing.assert_allclose(found, run(model, feeds), 1e-5)


@pytest.mark.parametrize("also", [[], ["MatMul"]])
@pytest.mark.parametrize(("op_type", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_an_unrolled_layer_stores_its_weights_once(op_type, gates, also):
    model = kit.parse(
        f"g (float[8, 1, 2] x) => (float[] y) {{ y = {op_type}<hidden_size = 128>(x, w, r) }}"
    )
    with_weights(model, w=(1, gates * 128, 2), r=(1, gates * 128, 128))
    result = rewritten(model, tolerance=1e-4, deny=[op_type, "Loop", *also])
    assert result.to_proto().ByteSize() < 1.2 * model.ByteSize()


def test_an_unrolled_loop_stores_the_constants_of_its_body_once():
    weights = ", ".join(["0.01"] * 64 * 64)
    model = kit.parse(
        f"""g (float[1, 64] x) => (float[] y) <int64 count = {{8}}, bool yes = {{1}}> {{
        y = Loop(count, yes, x) <
          body = b (int64 i, bool on, float[1, 64] v) => (bool on, float[1, 64] u) {{
            w = Constant<value = float[64, 64] {{{weights}}}>() u = MatMul(v, w) }}> }}"""
    )
    assert rewritten(model, deny="Loop").to_proto().ByteSize() < 1.2 * model.ByteSize()


def test_names_do_not_grow_with_each_replacement():
    model = kit.parse("g (float[3] x) => (float[] y) { [act] y = Mish(x) }")
    result = rewritten(model, deny=["Mish", "Softplus", "Max", "Abs"])
    assert {node.name.rpartition("/")[0] for node in result.model.graph} == {"act"}
