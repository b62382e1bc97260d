"""`--partition`, by a policy."""

import json

import kit
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from click.testing import CliRunner
from equivalence import with_weights

import acdc
from acdc.cli.main import main

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
NO_WAY = ["Erf", "NonZero"]


def model_of(body, outputs="float[] y"):
    model = kit.parse(f"g (float[4, 6] x) => ({outputs}) {{ {body} }}")
    return with_weights(model, small=(6, 6), wide=(6, 99), back=(99, 6), first=np.array([0]))


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ("e = Erf(x) m = MatMul(e, small) y = Erf(m)", ["Erf", "MatMul", "Erf"]),
        ("a = MatMul(x, small) e = Erf(a) y = MatMul(e, wide)", ["MatMul Erf", "MatMul", ""]),
        ("a = MatMul(x, wide) e = Erf(a) y = Neg(e)", ["", "MatMul", "Erf Neg"]),
        ("a = MatMul(x, small) e = Erf(x) y = Add(a, e)", ["Erf", "MatMul Add", ""]),
        (
            "n = Neg(x) e = Erf(n) a = MatMul(e, wide) b = MatMul(a, back) "
            "f = Erf(b) y = Add(f, n)",
            ["Neg Erf", "MatMul MatMul", "Erf Add"],
        ),
    ],
)
def test_the_target_gets_the_most_arithmetic(body, parts):
    result = acdc.rewrite(model_of(body), deny=NO_WAY, partition=True)
    found = (result.before, result, result.after)
    assert [" ".join(kit.op_types(part)) if part else "" for part in found] == parts


def test_a_model_that_the_target_takes_stays_whole():
    result = acdc.rewrite(model_of("y = Softplus(x)"), deny=["Softplus"], partition=True)
    assert (result.before, result.after, result.report.partition) == (None, None, None)


def test_a_host_feeds_the_files_by_name_and_needs_no_cast(tmp_path):
    body = """e = Erf(x) m = MatMul(e, wide) i = ArgMax<axis = 1>(m) n = NonZero(i)
        g = GatherElements<axis = 1>(m, i) y = Add(g, x)"""
    onnx.save(model := model_of(body, "float[] y, int64[] n"), path := tmp_path / "m.onnx")
    flags = [
        "--deny",
        "Erf",
        "--static-shapes",
        "--types",
        "float,int32",
        "--partition",
        "--format",
        "json",
    ]
    finished = CliRunner().invoke(main, ["rewrite", str(path), *flags])
    assert json.loads(finished.stdout)["partition"]["excluded"] == ["Erf", "NonZero"]
    known = {"x": X}
    for name in ("m.acdc.before.onnx", "m.acdc.onnx", "m.acdc.after.onnx"):
        session = ort.InferenceSession(tmp_path / name)
        known |= kit.outputs(session, {x.name: known[x.name] for x in session.get_inputs()})
    for name, y in kit.run(model, x=X).items():
        np.testing.assert_allclose(known[name], y, 1e-6, strict=True)


def test_a_chain_that_differs_is_refused(monkeypatch):
    def spoil(model, types):
        for node in model.graph:
            node.op_type = node.op_type.replace("Erf", "Tanh")

    monkeypatch.setattr("acdc.runtime.fitting.chain.retype_interface", spoil)
    with pytest.raises(acdc.VerificationError):
        acdc.rewrite(model_of("m = MatMul(x, small) y = Erf(m)"), deny=NO_WAY, partition=True)


def test_a_target_that_runs_nothing_of_it_says_so():
    with pytest.raises(acdc.PolicyError, match="found no part"):
        acdc.rewrite(model_of("y = Erf(x)"), deny=NO_WAY, partition=True)


def test_no_stale_part_stays_and_no_file_of_the_user_goes(tmp_path):
    both, path = model_of("e = Erf(x) m = MatMul(e, small) y = Erf(m)"), tmp_path / "out.onnx"
    acdc.rewrite(both, deny=NO_WAY, partition=True).save(path)
    acdc.rewrite(both).save(path)
    assert [file.name for file in tmp_path.iterdir()] == ["out.onnx"]
    onnx.save(both, own := tmp_path / "out.before.onnx")
    with pytest.raises(acdc.Error, match="is in the way"):
        acdc.rewrite(both, deny=NO_WAY, partition=True).save(path)
    acdc.rewrite(both).save(path)
    assert onnx.load(own) == both
