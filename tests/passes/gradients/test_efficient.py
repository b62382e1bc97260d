"""A language model's step in blocks, beside PyTorch and beside the same step without them."""

import copy
from itertools import product

import kit
import language
import numpy as np
import onnx
import pytest
import torch
from equivalence import with_weights
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import acdc
from acdc.passes.config.options import Options
from acdc.passes.default_pipeline import default_pipeline
from acdc.passes.gradients.efficient import DEMANDS, attention, scores
from acdc.passes.result import compile_model, stages_of
from acdc.passes.training.losses import MeanSquaredError
from acdc.runtime import engine

RANDOM = np.random.default_rng(0)
WHOLE = {"deny": "Loop"}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 4)
    monkeypatch.setattr(scores, "BLOCK", 3)
    monkeypatch.setattr(scores, "MANY_CLASSES", 32)


def draw(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def agree(model, feeds, loops, **flags):
    ways = ({}, WHOLE, {"target": "cuda"})
    efficient, whole, for_gpu = (acdc.rewrite(model, grad="y", **flags, **more) for more in ways)
    assert kit.op_types(efficient).count("Loop") == loops and "Loop" not in kit.op_types(whole)
    assert {"Loop", "NonZero"}.isdisjoint(kit.op_types(for_gpu))
    kit.check_model(efficient)
    for batch, result in product(feeds, (efficient, for_gpu)):
        found, wanted = kit.run(result, **batch), kit.run(whole, **batch)
        assert found.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_allclose(found[name], wanted[name], 1e-4, 1e-5, False, name)


@pytest.mark.parametrize("more", [{}, {"recompute": True}, {"target": "cuda"}], ids=str)
def test_a_llama_with_padding_on_either_side_has_pytorchs_gradients(tmp_path, more):
    network = copy.deepcopy(language.llama(tmp_path))
    flags = {"loss": "cross-entropy", "shift": True, "wrt": "model.layers.*", "outputs": "loss"}
    result = acdc.rewrite(tmp_path / "model.onnx", grad="logits", **more, **flags)
    made = kit.op_types(result)
    assert made.count("Loop") == (0 if "target" in more else 5) and "LogSoftmax" not in made
    assert made.count("Pow") == 1  # the first norm, which needs no gradient
    ids, mask = torch.randint(3, 259, (2, 11)), torch.ones(2, 11, dtype=torch.int64)
    mask[0, :5], mask[1, 9:] = 0, 0
    labels, places = (
        ids.masked_fill(mask * mask.roll(1, 1) == 0, -100),
        torch.arange(11).repeat(2, 1),
    )
    feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": places}
    (loss := network(**feeds, labels=labels).loss).backward()
    found = kit.run(result, target=labels.numpy(), **{n: x.numpy() for n, x in feeds.items()})
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5) and "logits" not in found
    norms = {n: p.grad for n, p in network.named_parameters() if f"{n}_grad" in found}
    assert len(norms) == 4
    for name, wanted in norms.items():
        np.testing.assert_allclose(found[f"{name}_grad"], wanted, 1e-3, 1e-6)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4, -3.0])
def test_any_bias_is_right(hidden):
    cleaned = "n = IsNaN(p) c = Where(n, zero, p)" if hidden == -np.inf else "c = Identity(p)"
    model = kit.parse(
        f"""g (float[B, 2, T, 3] q, float[B, 2, 3, S] k, float[B, 2, S, 5] v,
        float[B, 1, t, s] bias) => (float[B, 2, T, 5] y) <float zero = {{0}}, float two = {{2}}> {{
        m = MatMul(q, k) d = Div(m, two) a = Add(d, bias) p = Softmax(a)
        {cleaned} y = MatMul(c, v) }}"""
    )

    def batch(is_hidden):
        bias = np.where(is_hidden, hidden, 0).astype(np.float32) + np.zeros(
            (2, 1, 1, 1), np.float32
        )
        given = {"q": draw(2, 2, 9, 3), "k": draw(2, 2, 3, 10), "v": draw(2, 2, 10, 5)}
        return given | {"bias": bias, "target": draw(2, 2, 9, 5)}

    rows, keys = np.arange(9)[:, None], np.arange(10)
    masks = [
        keys > rows + 1,
        keys > rows - 2,
        keys < rows,
        keys > 6,
        RANDOM.random((2, 1, 9, 10)) < 0.8,
    ]
    agree(model, map(batch, masks), 2, loss="mse", wrt=["q", "k", "v"], recompute=True)


def test_operands_of_one_batch_name_may_broadcast():
    model = kit.parse(
        """g (float[B, 2, T, 3] q, float[B, 2, 3, T] k, float[B, 2, T, 5] v, float[B, 1, T, T] bias)
        => (float[B, 2, T, 5] y) {
        m = MatMul(q, k) a = Add(m, bias) p = Softmax(a) y = MatMul(p, v) }"""
    )
    whole = {"q": (2, 2, 6, 3), "k": (2, 2, 3, 7), "v": (2, 2, 7, 5), "bias": (2, 1, 6, 7)}
    given = {name: draw(*shape) for name, shape in whole.items()}
    changes = [{name: x[:1]} for name, x in given.items()]
    changes += [{name: x[:1] for name, x in given.items() if name != kept} for kept in given]
    changes += [{"q": given["q"][:, :, :1]}]
    batches = [given | change | {"target": draw(2, 2, 6, 5)} for change in changes]
    agree(model, batches, 2, loss="mse", wrt=["q", "k", "v"], recompute=True)


@pytest.mark.parametrize("window", [-1, 3])
def test_onnxruntimes_fused_attention_with_and_without_a_past(window):
    model = kit.parse(
        f"""g (float[B, T, 32] q, float[B, T, 16] k, float[B, T, 16] v, float[B, 2, P, 8] past_k,
        float[B, 2, P, 8] past_v, int32[B] last, int32 longest) => (float[B, T, 32] y) {{
        y, a, b = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2,
            local_window_size = {window}>(q, k, v, past_k, past_v, last, longest) }}"""
    )

    def batch(new, stored, totals):
        given = {
            name: draw(len(totals), new, width) for name, width in (("q", 32), ("k", 16), ("v", 16))
        }
        given |= {name: draw(len(totals), 2, stored, 8) for name in ("past_k", "past_v")}
        return given | {"last": np.int32(totals) - 1, "longest": np.array(max(totals), np.int32)}

    batches = [batch(9, 0, [9, 9]), batch(6, 3, [9]), batch(1, 7, [3, 8])]
    flags = {"loss": "mse", "wrt": ["q", "k", "v", "past_v"]}
    agree(model, [x | {"target": draw(*x["q"].shape)} for x in batches], 2, **flags)
    efficient = acdc.rewrite(model, grad="y", **flags)
    for x in batches:
        found = kit.run(efficient, **x, target=x["q"])["y"]
        np.testing.assert_allclose(found, kit.run(model, **x)["y"], atol=1e-5)


@pytest.mark.parametrize("outputs", [(), "loss"])
@pytest.mark.parametrize("layer", ["plain", "tied", "packed"])
def test_the_output_layer_takes_only_the_rows_that_have_a_label(layer, outputs):
    body = "t = Transpose(w) y = MatMul(x, t)" if layer == "tied" else "[head] y = MatMul(x, w)"
    model = kit.parse(f"g (float[B, T, 32] x) => (float[B, T, 40] y) {{ {body} }}", 21)
    model = with_weights(model, w=(40, 32) if layer == "tied" else (32, 40))
    if layer == "packed":
        (quantizer := MatMulNBitsQuantizer(model, block_size=32)).process()
        model = quantizer.model.model
    labels = RANDOM.integers(0, 40, (2, 7))
    targets = [labels, np.where(labels % 3, labels, -100), labels * 0 - 100]
    feeds = [{"x": draw(2, 7, 32) * size, "target": t} for t in targets for size in (1, 30)]
    agree(model, feeds, 1, loss="cross-entropy", shift=True, wrt="x", outputs=outputs)


@pytest.mark.parametrize("flags", [{"stop_gradient": "t"}, {"wrt": ["t", "k"]}, {"wrt": "p"}])
def test_a_value_inside_the_attention_can_be_named(flags):
    model = kit.parse(
        """g (float[1, 2, 6, 3] k, float[6, 6] bias) => (float[1, 2, 6, 3] y) {
        t = Transpose<perm = [0, 1, 3, 2]>(k) m = MatMul(k, t) a = Add(m, bias) p = Softmax(a)
        y = MatMul(p, k) }"""
    )
    feeds = {"k": draw(1, 2, 6, 3), "bias": draw(6, 6), "target": np.zeros((1, 2, 6), int)}
    loops = 0 if flags.get("wrt") == "p" else 2
    agree(model, [feeds], loops, loss="cross-entropy", shift=True, **{"wrt": "k"} | flags)


@pytest.mark.parametrize(
    "matrix", ["t = Identity(w)", "t = Transpose(w)", "f = Transpose(w) t = Cast<to = 1>(f)"]
)
def test_a_trained_output_layer_runs_in_blocks_if_all_rows_weigh_the_same(matrix):
    model = kit.parse(
        f"g (float[B, T, 4] x) => (float[B, T, 40] y) {{ {matrix} y = MatMul(x, t) }}"
    )
    model = with_weights(model, w=(40, 4) if "Transpose" in matrix else (4, 40))
    labels = RANDOM.integers(0, 40, (2, 7))
    targets = [labels, np.where(labels % 3, labels, -100), labels * 0 - 100]
    feeds = [{"x": draw(2, 7, 4) * size, "target": t} for t in targets for size in (1, 30)]
    flags = {"loss": "cross-entropy", "shift": True, "wrt": ["x", "w"]}
    agree(model, feeds, 1, outputs="loss", **flags)
    agree(model, feeds[:1], 0, **flags)
    weighed = [feeds[0] | {"sample_weight": np.float32([1, 3])}]
    agree(model, weighed, 0, outputs="loss", sample_weights=True, **flags)


def test_an_adapter_that_the_prediction_lacks_is_left_out(tmp_path):
    text = """g (int64[B, T] input_ids) => (float[B, T, 16] logits, float[B, T, 2] value) {
        h = Gather(e, input_ids) logits = MatMul(h, w) value = MatMul(h, u) }"""
    model, ids = with_weights(kit.parse(text), e=(16, 8), w=(8, 16), u=(8, 2)), np.eye(4, dtype=int)
    flags = {"optimizer": "sgd", "loss": "cross-entropy", "shift": True, "lora": "*"}
    history = acdc.train(model, {"input_ids": ids, "target": ids}, tmp_path / "o.onnx", **flags)
    assert history.trained == ["w.lora_A", "w.lora_B"]


def test_a_replicas_step_keeps_the_count_of_its_terms():
    flags = {"grad": ("y",), "loss": MeanSquaredError(), "optimizer": "sgd", "recompute": True}
    step = compile_model(deep(), Options().with_flags(replicated=True, **flags), default_pipeline())
    assert len(stages_of(step)) == 2 and "acdc.terms" not in {
        x.name for x in step.model.graph.outputs
    }


def deep(width=128):
    text = f"""g (float[n, {width}] x) => (float[n, {width}] y) {{
        [first] a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) d = Tanh(c)
        y = Gemm<transB = 1>(d, w, bias) }}"""
    return with_weights(
        kit.parse(text), bias=width, **{name: draw(width, width) / 12 for name in "uvw"}
    )


def test_a_session_that_borrows_its_weights_outlives_their_model_and_file(tmp_path, monkeypatch):
    onnx.save(deep(256), path := tmp_path / "model.onnx")
    flags = {"grad": "y", "loss": "mse", "optimizer": "adam", "lora": "first"}
    batch = {"x": draw(3, 256), "target": draw(3, 256)}
    plain = acdc.Session(acdc.rewrite(path, **flags))
    monkeypatch.setattr(engine, "_LARGE_BYTES", 0)
    borrowing = acdc.Session(acdc.rewrite(path, **flags))
    assert len(borrowing._session.lent) == 3
    path.write_bytes(b"")
    for _ in range(3):
        assert borrowing.run(batch)["loss"] == pytest.approx(plain.run(batch)["loss"], rel=1e-5)


@pytest.mark.parametrize("lora", ["first", None])
def test_a_session_borrows_weights_beside_those_in_data_files(tmp_path, monkeypatch, lora):
    model = deep(256)
    flags = {"grad": "y", "loss": "mse", "optimizer": "adam", "lora": lora}
    flags |= {} if lora else {"wrt": "u"}
    batch = {"x": draw(3, 256), "target": draw(3, 256)}
    plain = acdc.Session(acdc.rewrite(model, **flags))
    (tmp_path / "parts").mkdir()
    for tensor in model.graph.initializer:
        if location := {"u": "parts/u.bin", "bias": "rest.bin", "w": "rest.bin"}.get(tensor.name):
            onnx.external_data_helper.set_external_data(tensor, location)
    onnx.save(model, path := tmp_path / "model.onnx")
    monkeypatch.setattr(engine, "_LARGE_BYTES", 0)
    borrowing = acdc.Session(acdc.rewrite(path, **flags))
    assert borrowing._session.lent
    for _ in range(3):
        assert borrowing.run(batch)["loss"] == pytest.approx(plain.run(batch)["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("outlier", "narrowed", "least"), [(10, 5, 0.99), (30, 5, 0.98), (1e4, 4, 0.99)]
)
def test_eight_bits_keep_the_gradient_and_spare_only_extreme_outliers(
    tmp_path, outlier, narrowed, least
):
    model, data = deep(), {"x": draw(64, 128), "target": draw(64, 128) / 2}
    (first,) = (tensor for tensor in model.graph.initializer if tensor.name == "u")
    data["x"][:, 0] *= outlier
    first.CopyFrom(
        onnx.numpy_helper.from_array(draw(128, 128) / 12 * (np.arange(128) > 0)[:, None], "u")
    )
    flags = {"loss": "mse", "optimizer": "momentum", "lora": "first", "lr": 0}
    exact = acdc.rewrite(model, grad="y", **flags)
    narrow = acdc.rewrite(model, grad="y", precision="int8", inputs=data, **flags)
    assert (narrow.report.narrowing.products, narrow.report.narrowing.candidates) == (narrowed, 5)
    assert kit.op_types(narrow).count("MatMulIntegerToFloat") == narrowed
    a, b = (
        acdc.Session(s).run(data, "u.lora_B.velocity.next").popitem()[1].ravel()
        for s in (exact, narrow)
    )
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    assert least < cosine < 1 - 1e-5
    assert narrow.report.narrowing.cosine == pytest.approx(cosine, abs=1e-5)
    assert np.linalg.norm(b) == pytest.approx(np.linalg.norm(a), rel=0.05)
    history = acdc.train(model, data, tmp_path / "out.onnx", precision="int8", **flags)
    assert history.narrowing.products == narrowed
    with pytest.raises(acdc.Error, match="Give --input"):
        acdc.rewrite(model, grad="y", precision="int8", **flags)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"lr_for": {"*.1.*": 0.1}, "clip_norm": 0.1},
        {"accumulate": 2, "optimizer": "adamax"},
    ],
)
@pytest.mark.parametrize("target", [None, "cuda"])
def test_adapters_that_share_an_update_move_as_they_do_alone(tmp_path, flags, target):
    language.llama(tmp_path)
    flags = {"loss": "cross-entropy", "shift": True, "optimizer": "momentum", "lr": 0.01} | flags
    joined, alone = (
        acdc.rewrite(tmp_path / "model.onnx", grad="logits", lora="*_proj", **flags, **more)
        for more in ({"target": target}, WHOLE)
    )
    updates = (
        sum("/update/Sub" in node.name for node in one.model.graph.all_nodes())
        for one in (joined, alone)
    )
    assert next(updates) < next(updates)
    ids, states = RANDOM.integers(3, 259, (2, 7)), []
    batch = {"input_ids": ids, "target": ids, "attention_mask": np.ones_like(ids)}
    for session in map(acdc.Session, (joined, alone)):
        for _ in range(4):
            session.run(batch | {"position_ids": np.tile(np.arange(7), (2, 1))})
        states.append(session.get_state())
    assert states[0].keys() == states[1].keys()
    for name, wanted in states[1].items():
        np.testing.assert_allclose(states[0][name], wanted, 1e-2, 1e-4, err_msg=name)


def test_only_a_policy_against_its_own_ops_keeps_the_plain_form(tmp_path):
    language.llama(tmp_path)
    flags = {"loss": "cross-entropy", "shift": True, "lora": "*_proj", "outputs": "loss"}

    def op_types(**policy):
        model = acdc.rewrite(tmp_path / "model.onnx", grad="logits", **flags, **policy).model
        return {node.op_type for node in model.graph.all_nodes()}

    blocked = op_types(deny="Det")
    assert "Loop" in blocked and blocked - op_types(**WHOLE) <= set(DEMANDS.op_types)


@pytest.mark.parametrize("other", ["past", "window"])
def test_caches_whose_sizes_have_one_name_must_be_alike(other):
    model = kit.parse(
        f"""g (float[B, T, 4] x, float[B, past, 4] past_key, float[B, {other}, 4] past_value)
        => (float[B, T, 4] y, float[B, S, 4] k, float[B, R, 4] v) <int64[1] one = {{1}}> {{
        k = Concat<axis = 1>(past_key, x) v = Concat<axis = 1>(past_value, x)
        a = ReduceMean(k, one) b = ReduceMax(v, one) c = Mul(a, b) y = Mul(x, c) }}"""
    )

    def batch(keys, values):
        caches = {"past_key": draw(2, keys, 4), "past_value": draw(2, values, 4)}
        return {"x": draw(2, 3, 4), "target": draw(2, 3, 4), **caches}

    flags = {"loss": "mse", "wrt": ["x", "past_value"]}
    agree(model, [batch(0, 0), batch(5, 5), *[batch(5, 2)] * (other != "past")], 0, **flags)
    if other == "past":
        with pytest.raises(acdc.Error, match="past_value"):
            acdc.Session(acdc.rewrite(model, grad="y", **flags)).run(batch(5, 2))


def test_an_embedding_that_is_stored_as_the_output_layers_matrix_is_not_copied():
    text = """g (int64[B, T] input_ids) => (float[B, T, 40] y) {
        e = Transpose(w) h = Gather(e, input_ids) x = MatMul(h, u) y = MatMul(x, w) }"""
    model = with_weights(kit.parse(text), w=(8, 40), u=(8, 8))
    feeds = [{name: RANDOM.integers(0, 40, (2, 7)) for name in ("input_ids", "target")}]
    flags = {"loss": "cross-entropy", "shift": True, "outputs": "loss"}
    agree(model, feeds, 1, wrt="u", **flags)
    agree(model, feeds, 1, wrt=["u", "w"], **flags)
    step = acdc.rewrite(model, grad="y", wrt="u", **flags).model.graph
    assert "Transpose" not in {n.op_type for n in step.initializers["w"].consumers() if n in step}


def test_a_small_weight_is_no_constant_once_it_is_trained():
    """Its floor makes a count, which the loss's inference takes for known."""
    text = """g (float[B, T, 40] x) => (float[B, T, 40] y) <float[1] w = {1.5}> {
        f = Floor(w) n = Cast<to = 7>(f) m = Cast<to = 1>(n) s = Add(w, m) y = Mul(x, s) }"""
    feeds = {"x": draw(2, 3, 40), "target": RANDOM.integers(0, 40, (2, 3)), "w": kit.floats(3.5)}
    agree(kit.parse(text), [feeds], 0, loss="cross-entropy", shift=True, wrt="w")


@pytest.mark.parametrize("target", [None, "cuda"])
def test_large_scores_keep_their_gradient_where_onnxruntime_moves_their_factor(target):
    """As in Pythia, all keys share a large part, which only an exact zero sum cancels."""
    model = kit.parse(
        """g (float[B, 2, T, 8] q, float[B, 2, 8, T] k, float[B, 2, T, 8] v, float[T, T] bias)
        => (float[B, 2, T, 8] y) <float c = {0.3}> {
        m = MatMul(q, k) d = Mul(m, c) a = Add(d, bias) p = Softmax(a) y = MatMul(p, v) }"""
    )
    feeds = {name: draw(1, 2, 9, 8) for name in ("q", "v", "target")}
    feeds |= {"k": draw(1, 2, 8, 9) + 3000, "bias": np.zeros((9, 9), np.float32)}
    q, k, v, wanted = (torch.tensor(feeds[n]).double() for n in ("q", "k", "v", "target"))
    y = torch.softmax(q.requires_grad_() @ k * 0.3, -1) @ v
    (exact,) = torch.autograd.grad((y - wanted).square().mean(), q)
    step = acdc.rewrite(model, grad="y", loss="mse", wrt="q", recompute=True, target=target)
    found = torch.tensor(kit.run(step, **feeds)["q_grad"])
    assert (found - exact).norm() < 0.01 * exact.norm()
