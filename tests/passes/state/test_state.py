"""Resource serialization, and the state that models hide."""

import json

import kit
import numpy as np
import onnx
import pytest
import torch

import acdc

COUNTER = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}, float[2] w = {5, 5}> {
    old = acdc.Read(v)  = acdc.AssignAdd(v, x)  fixed = acdc.Read(w)  y = Mul(old, fixed) }"""


def steps(model, *inputs, **options):
    session = acdc.Session(acdc.rewrite(model, **options))
    return [{k: v.tolist() for k, v in session.run({"x": x}).items()} for x in inputs], session


def test_a_written_variable_becomes_a_required_input_a_next_output_and_an_init_model(tmp_path):
    files = acdc.rewrite(kit.parse(COUNTER)).save(tmp_path / "step.onnx")
    assert [file.name for file in files] == ["step.init.onnx", "step.onnx"]
    init, step = map(onnx.load, files)
    for model in (init, step):
        onnx.checker.check_model(model, full_check=True)
    assert kit.names(kit.session(step).get_inputs()) == ["x", "v"]
    assert [opset.domain for opset in step.opset_import] == [""]
    metadata = {entry.key: json.loads(entry.value) for entry in step.metadata_props}
    assert (metadata["acdc.format"], metadata["acdc.state"]) == (1, {"v": "v.next"})
    outputs = kit.run(step, x=kit.floats(1, 1), **kit.run(init))
    assert {name: x.tolist() for name, x in outputs.items()} == {"y": [5, 10], "v.next": [2, 3]}


def test_rewriting_a_saved_result_changes_no_byte_of_either_file(tmp_path):
    first = acdc.rewrite(kit.parse(COUNTER)).save(tmp_path / "a.onnx")
    second = acdc.rewrite(tmp_path / "a.onnx").save(tmp_path / "b.onnx")
    assert [file.read_bytes() for file in first] == [file.read_bytes() for file in second]


def test_embed_state_keeps_the_initial_value_as_a_default():
    result = acdc.rewrite(kit.parse(COUNTER), embed_state=True)
    assert result.init_proto() is None
    assert kit.run(result, x=kit.floats(1, 1))["v.next"].tolist() == [2, 3]
    assert acdc.rewrite(result.to_proto()).to_proto() == result.to_proto()


def test_identity_passes_the_handle_and_an_output_gives_the_final_value():
    model = kit.parse("""g (float x) => (float h, float seen) <float v = {1}> {
        h = Identity(v)  = acdc.Assign(v, x)  seen = Neg(h)  = acdc.AssignAdd(h, x) }""")
    assert steps(model, 5)[0] == [{"h": 10, "seen": -5}]


def test_a_variable_that_is_an_output_keeps_that_name_there():
    model = kit.parse("g (float x) => (float v) <float v = {1}> { = acdc.AssignAdd(v, x) }")
    outputs, session = steps(model, 5, 5)
    assert outputs == [{"v": 6}, {"v": 11}]
    assert session.variables == ["v_2"]


def test_new_names_push_inner_values_aside_and_yield_to_the_interface():
    model = kit.parse("""g (float x) => (float "u.next") <float u = {1}, float v = {2}> {
        "v.next" = Neg(x)  = acdc.Assign(v, x)  = acdc.Assign(u, x)  "u.next" = Abs("v.next") }""")
    result = acdc.rewrite(model)
    assert result.report.state == {"v": "v.next", "u": "u.next_2"}
    assert kit.run(result, x=np.float32([3])[0, ...], **kit.run(result.init_proto())) == {
        "u.next": 3,
        "v.next": 3,
        "u.next_2": 3,
    }


def test_a_variable_declared_in_a_branch_keeps_its_value_between_steps():
    model = kit.parse("""g (bool x) => (float y) {
        y = If(x) <
            then_branch = t () => (float p) <float n = {0}, float one = {1}> {
                p = acdc.AssignAdd(n, one) },
            else_branch = e () => (float q) { q = Constant<value = float {-1}>() }> }""")
    assert [step["y"] for step in steps(model, True, False, True)[0]] == [1, -1, 2]


def test_a_variable_keeps_its_rank_when_a_loop_writes_a_value_of_unproven_rank():
    model = kit.parse("""g (float[N] x) => (float[2] y) <float[2] v = {1, 2}, int64 n = {1}> {
        vague = Squeeze(x)
        z = Loop(n, "", x) <body = each (int64 i, bool go, float[N] a) => (bool on, float[N] b) {
            on = Identity(go)  b = Squeeze(a)  = acdc.Assign(v, vague) }>
        rows = Constant<value_ints = [1, -1]>()
        y = acdc.ScatterAdd(v, rows, x) }""")
    assert steps(model, [10, 20])[0] == [{"y": [10, 50]}]


def test_scatter_add_loses_no_repeated_row_on_several_threads():
    model = kit.parse("""g (float[3, 384] v, int64[N] rows, float[N, 384] x) => () {
        = acdc.ScatterAdd(v, rows, x) }""")
    feeds = {
        "v": np.zeros((3, 384), np.float32),
        "rows": np.tile([2, -1], 4096),
        "x": np.ones((8192, 384), np.float32),
    }
    opened = kit.session(acdc.rewrite(model), threads=2)
    for _ in range(3):
        assert np.unique(opened.run(None, feeds)[0], axis=1).tolist() == [[0], [0], [8192]]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("= acdc.Assign(v, i)", r"writes int64\[2\] to the variable 'v', which needs float\[2\]"),
        ("= acdc.Assign(v, wide)", r"writes float\[3,2\] to the variable 'v'"),
        ("= acdc.AssignAdd(v, wide)", r"writes float\[3,2\] to the variable 'v'"),
        ("= acdc.ScatterAdd(v, x, x)", "needs integer row indices"),
        ("n = Neg(v) = acdc.Assign(n, x)", "needs a variable, but 'n' comes from Neg"),
        ("= acdc.Asign(v, x)", "Did you mean 'Assign'"),
    ],
)
def test_a_write_that_cannot_be_right_is_refused(statement, message):
    text = "g (float[2] x, int64[2] i, float[3, 2] wide) => (float[2] y) <float[2] v = {0, 0}>"
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(kit.parse(f"{text} {{ y = Abs(x) [write] {statement} }}"))


CACHE = """g (float[batch, 1] x, float[batch, past] "past.0")
    => (float[batch, 1] y, float[batch, total] "present.0") <int64[1] axis = {1}> {
    "present.0" = Concat<axis = 1>("past.0", x)  y = ReduceSum("present.0", axis) }"""


def test_a_growing_state_starts_empty_and_takes_the_batch_size_of_the_inputs():
    result = acdc.rewrite(kit.parse(CACHE), state="past.*=present.*", verify=True)
    assert kit.names(result.model.graph.outputs) == ["y", "present.0"]
    assert kit.run(result.init_proto())["past.0"].shape == (1, 0)
    session = acdc.Session(result)
    sums = [session.run({"x": [[n], [-n]]})["y"].tolist() for n in (1, 2, 3)]
    assert sums == [[[1], [-1]], [[3], [-3]], [[6], [-6]]]
    assert acdc.rewrite(result.to_proto()).to_proto() == result.to_proto()


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("pasts.*=present.*", "matches no input"),
        ("past.*=presents.*", "Did you mean 'present.0'"),
        ("past.0", "is not INPUT=OUTPUT"),
    ],
)
def test_a_state_that_pairs_nothing_is_refused(request_, message):
    with pytest.raises(acdc.Error, match=message):
        acdc.rewrite(kit.parse(CACHE), state=request_)


NORM = "y, m, s = BatchNormalization<training_mode = 1, momentum = 0.75>(x, one, one, mean, var)"


def test_training_batch_norm_updates_its_statistics_as_variables():
    model = kit.parse(f"""g (float[N, 2] x) => (float[N, 2] y)
        <float[2] one = {{1, 1}}, float[2] mean = {{0, 0}}, float[2] var = {{1, 1}}>
        {{ {NORM} }}""")
    x = np.float32([[1, 2], [3, 10]])
    outputs, session = steps(model, x, x, verify=True)
    one = torch.ones(2)
    expected = torch.nn.functional.batch_norm(torch.tensor(x), None, None, one, one, training=True)
    np.testing.assert_allclose(outputs[1]["y"], expected, atol=1e-5)
    state = session.get_state()
    np.testing.assert_allclose(state["mean"], x.mean(0) * (1 - 0.75**2))
    np.testing.assert_allclose(state["var"], 0.75**2 + x.var(0) * (1 - 0.75**2))


def test_training_batch_norm_leaves_the_callers_arrays_alone():
    model = kit.parse(f"""g (float[N, 2] x, float[2] mean, float[2] var) => (float[N, 2] y)
        <float[2] one = {{1, 1}}> {{ {NORM} }}""")
    feeds = {"x": np.float32([[1, 2], [3, 10]]), "mean": kit.floats(0, 0), "var": kit.floats(1, 1)}
    outputs = kit.run(acdc.rewrite(model), **feeds)
    assert (feeds["mean"].tolist(), outputs["mean.next"].tolist()) == ([0, 0], [0.5, 1.5])
