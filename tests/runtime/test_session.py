import kit
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import acdc
from acdc.ir.effects.in_place import safe_variables

COUNTER = """g (float x) => (float y) <float v = {1}, float zero = {0}> {
    y = acdc.AssignAdd(v, x)  ok = Greater(x, zero)  = acdc.Assert<message = "positive">(ok) }"""
ROWS = 256
HALF = "c = Constant<value = float {0.5}>()"
IF = """k = If(ok) <then_branch = a () => (k1) {{ {} k1 = Identity(i) }},
    else_branch = b () => (k2) {{ k2 = Identity(i) }}>"""


def counter():
    return acdc.Session(acdc.rewrite(kit.parse(COUNTER)))


def with_table(body, **options):
    """A model with a variable `v` that is large enough to be updated in place."""
    model = kit.parse(
        f"g (int64[1] i, float[1, {ROWS}] x, bool ok) => (float[?, ?] y) {{ {body} }}"
    )
    table = np.arange(ROWS * ROWS, dtype=np.float32).reshape(ROWS, ROWS) % 7
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "v"))
    return acdc.rewrite(model, **options)


def test_state_is_carried_read_set_and_reset():
    session = counter()
    assert [session.run({"x": 2}) for _ in range(2)] == [{"y": 3}, {"y": 5}]
    assert session.get_state() == {"v": 5}
    session.set_state({"v": 10})
    assert session.run({"x": 2}, outputs=["v.next"]) == {"v.next": 12}
    assert session.run({"x": 2, "v": 0}) == {"y": 2}
    session.reset()
    assert session.get_state() == {"v": 1}


def test_state_is_saved_and_restored(tmp_path):
    first, second = counter(), counter()
    first.run({"x": 4})
    first.save_state(tmp_path / "state.safetensors")
    second.restore_state(tmp_path / "state.safetensors")
    assert second.run({"x": 1}) == {"y": 6}
    (tmp_path / "other").write_text("no state")
    with pytest.raises(acdc.Error, match="other: cannot read it as saved state"):
        second.restore_state(tmp_path / "other")


def test_a_saved_model_finds_its_init_model_or_says_what_is_missing(tmp_path):
    init, step = acdc.rewrite(kit.parse(COUNTER)).save(tmp_path / "step.onnx")
    assert acdc.Session(step).run({"x": 1}) == {"y": 2}
    init.unlink()
    with pytest.raises(acdc.Error, match=r"no value was given for 'v'.*init model"):
        acdc.Session(step).run({"x": 1})


def test_a_failed_step_leaves_the_state_as_it_was():
    session = counter()
    session.run({"x": 2})
    with pytest.raises(acdc.RunError, match="positive"):
        session.run({"x": -1})
    assert session.run({"x": 2}) == {"y": 5}


def test_a_step_that_fails_in_place_says_so_and_refuses_to_go_on():
    result = with_table("y = Gather(v, i)  = acdc.ScatterUpdate(v, i, x)  = acdc.Assert(ok)")
    session, feeds = acdc.Session(result), {"i": [3], "x": np.ones((1, ROWS)), "ok": True}
    with pytest.raises(acdc.Error, match="must be bool"):
        session.run(feeds | {"ok": [True]})  # refused before anything ran
    session.run(feeds)
    with pytest.raises(acdc.RunError, match="updates 'v' in place"):
        session.run(feeds | {"ok": False})
    for attempt in (lambda: session.run(feeds), session.get_state):
        with pytest.raises(acdc.RunError, match="an earlier step failed"):
            attempt()
    session.reset()
    assert session.run(feeds)["y"][0, :2].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("body", "in_place"),
    [
        ("y = Gather(v, i)  = acdc.ScatterUpdate(v, i, x)", True),
        ("y = MatMul(x, v)  = acdc.ScatterAdd(v, i, x)", True),
        ("= acdc.ScatterAdd(v, i, x)  y = Gather(v, i)", True),
        ("= acdc.AssignAdd(v, x)  y = Gather(v, i)", True),
        ("old = acdc.Read(v)  = acdc.ScatterUpdate(v, i, x)  y = Gather(old, i)", False),
        ("y = acdc.Read(v)  = acdc.ScatterUpdate(v, i, x)", False),
        ("t = Transpose(v)  = acdc.ScatterUpdate(v, i, x)  y = MatMul(x, t)", False),
        ("t = Transpose(v)  = acdc.AssignAdd(v, t)  y = Gather(v, i)", False),
        ("p = MatMul(v, v)  = acdc.AssignAdd(v, p)  y = Gather(v, i)", False),
        (f"{HALF} p = Mul(v, c)  s = Add(p, x)  = acdc.Assign(v, s)  y = Gather(v, i)", True),
        ("p = Mul(v, x)  t = Transpose(p)  = acdc.AssignSub(v, t)  y = Gather(v, i)", True),
        ("p = MatMul(v, v)  = acdc.AssignSub(v, p)  y = Gather(v, i)", True),
        (
            f"{HALF} t = Transpose(v)  p = Mul(t, c)  = acdc.AssignAdd(v, p)  y = Gather(v, i)",
            False,
        ),
        (
            f"{HALF} m = MatMul(v, v)  p = Mul(m, c)  = acdc.AssignAdd(v, p)  y = Gather(v, i)",
            False,
        ),
        ("y = MatMul(x, v)  = acdc.AssignAdd(v, x)", False),
        (f"{IF.format('= acdc.AssignAdd(v, x)')}  y = Gather(v, i)", True),
        (f"{IF.format('t = Transpose(v) = acdc.AssignAdd(v, t)')}  y = Gather(v, i)", False),
        (f"{IF.format('t = MatMul(v, v) = acdc.AssignAdd(v, t)')}  y = Gather(v, i)", False),
    ],
)
def test_state_is_updated_in_place_only_where_that_gives_the_same_numbers(body, in_place):
    result = with_table(body)
    assert ("v" in safe_variables(result.model)) == in_place
    assert acdc.rewrite(result.to_proto()).to_proto() == result.to_proto()
    session, state, steps = acdc.Session(result), kit.run(result.init_proto()), []
    for row in (3, 3, 4):
        feeds = {
            "i": np.array([row]),
            "x": np.full((1, ROWS), row, np.float32),
            "ok": np.array(row == 3),
        }
        plain = kit.run(result, **feeds, **state)
        state = {"v": plain["v.next"]}
        steps.append((session.run(feeds, ["y", "v.next"]), plain))
    for ours, plain in steps:  # afterwards, so that a result that shares the buffer shows
        assert np.array_equal(ours["y"], plain["y"])
        assert np.array_equal(ours["v.next"], plain["v.next"])


def test_a_state_whose_update_onnxruntime_fuses_has_a_buffer_of_its_own():
    model = kit.parse(
        """g (float[128, 128] v) => (float[128, 128] gelu)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        d = Div(v, root) e = Erf(d) p = Add(e, one) m = Mul(v, p) gelu = Mul(m, half) }"""
    )
    start = np.linspace(-3, 3, 128**2, dtype=np.float32).reshape(128, 128)
    (session := acdc.Session(acdc.rewrite(model, state="v=gelu"))).set_state({"v": start})
    session.run()
    np.testing.assert_allclose(session.get_state()["v"], kit.run(model, v=start)["gelu"], atol=1e-6)


def test_the_callers_array_is_never_the_buffer():
    session = acdc.Session(with_table("= acdc.AssignAdd(v, x)  y = Gather(v, i)"))
    mine = np.zeros((ROWS, ROWS), np.float32)
    session.run({"i": [0], "x": np.ones((1, ROWS)), "ok": True, "v": mine})
    assert not mine.any()
    assert session.get_state()["v"].all()


def test_strings_can_be_state():
    text = """g (string[1] x) => (string[1] y) <string[1] v = {"é"}> {
        y = acdc.Read(v)  = acdc.Assign(v, x) }"""
    session = acdc.Session(acdc.rewrite(kit.parse(text)))
    assert [session.run({"x": [word]})["y"][0] for word in "ab"] == ["é", "a"]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "no value was given for 'x'"),
        ({"xx": 1}, "Did you mean 'x'"),
        ({"x": "a"}, "cannot hold"),
    ],
)
def test_wrong_inputs_are_refused(feeds, message):
    with pytest.raises(acdc.Error, match=message):
        counter().run(feeds)


def test_cuda_runs_there_or_says_what_to_install():
    result = acdc.rewrite(kit.parse(COUNTER))
    if "CUDAExecutionProvider" in ort.get_available_providers():
        session = acdc.Session(result, provider="cuda")
        assert [session.run({"x": 2}) for _ in range(2)] == [{"y": 3}, {"y": 5}]
    else:
        with pytest.raises(acdc.Error, match="onnxruntime-gpu"):
            acdc.Session(result, provider="cuda")


def test_a_cuda_package_that_was_overwritten_is_recognised(tmp_path, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    (record := tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.32.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(acdc.Error, match=r"overwritten.*uninstall -y onnxruntime onnxruntime-gpu"):
        acdc.Session(acdc.rewrite(kit.parse(COUNTER)), provider="cuda")
