"""Whatever onnxruntime loads comes through, also where onnx.checker objects."""

import kit
import numpy as np
import oddities
import onnx
import pytest
from click.testing import CliRunner
from oddities import ODDITIES, X, oracle, plain
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import compose, decomposition, ensemble, linear_model, preprocessing, svm
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import acdc
from acdc.cli.main import main
from acdc.ir.files import load

every_oddity = pytest.mark.parametrize("name", ODDITIES)


def interface(model):
    opened = kit.session(model)
    sides = opened.get_inputs(), opened.get_overridable_initializers(), opened.get_outputs()
    return [[(value.name, value.type, value.shape) for value in side] for side in sides]


def comes_through(model, feeds, reference=None, declared=None, **flags):
    reference = reference or model
    once = acdc.rewrite(model, **flags).to_proto()
    assert interface(once) == interface(declared or reference)
    results = (kit.session(m).run(None, feeds) for m in (once, reference))
    for got, wanted in zip(*results, strict=True):
        if flags and isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-5, strict=True)
        else:
            np.testing.assert_equal(got, wanted)
    assert acdc.rewrite(once, **flags).to_proto().SerializeToString() == once.SerializeToString()


@every_oddity
def test_results_and_interface_stay_and_a_second_rewrite_changes_no_byte(name):
    comes_through(ODDITIES[name](), {"x": X}, oracle(name))


@every_oddity
def test_an_op_can_be_replaced(name):
    corrected = plain() if name == "stale_value_infos" else None
    comes_through(ODDITIES[name](), {"x": X}, oracle(name), corrected, deny="Softsign")


@every_oddity
def test_the_gradient_agrees_with_differences_of_the_original(name):
    model = oracle(name)
    result = acdc.rewrite(ODDITIES[name](), grad="y", wrt="x")
    seed, direction = np.random.default_rng(0).normal(size=(2, 2, 3)).astype(np.float32)
    outputs = kit.run(result, x=X, y_grad=seed)
    ahead, behind = (kit.run(model, x=X + step * direction)["y"] for step in (2e-3, -2e-3))
    np.testing.assert_allclose(outputs["y"], kit.run(model, x=X)["y"], rtol=1e-5)
    slope = np.vdot(outputs[result.report.gradients["x"]], direction)
    assert slope == pytest.approx(np.vdot(ahead - behind, seed) / 4e-3, rel=0.01, abs=1e-3)


@every_oddity
def test_the_commands_take_it_under_any_file_name(name, tmp_path):
    (folder := tmp_path / "模型 é [1]").mkdir()
    path, page = str(folder / "модель.onnx"), str(folder / "page.html")
    onnx.save(ODDITIES[name](), path)
    np.save(folder / "x.npy", X)
    for command in (
        ["rewrite", "--verify", "--grad", "y", "--wrt", "x"],
        ["rewrite", "--format", "json"],
        ["run", "--input", f"x={folder / 'x.npy'}"],
        ["check"],
        ["show"],
        ["show", "--html", page],
    ):
        finished = CliRunner().invoke(main, [*command, path], catch_exceptions=False)
        assert finished.exit_code == 0, finished.output


def serialized(model):
    """A field that is empty means the same as one that is left out."""
    return [line for line in str(model).splitlines() if not line.endswith(': ""')]


def test_notes_and_metadata_stay_wherever_they_stand():
    for model in (oddities.notes_everywhere(), oddities.notes_that_are_not_utf8()):
        result = acdc.rewrite(model).to_proto()
        del result.graph.value_info[0]  # onnx-ir declares the initializer's type
        assert serialized(result) == serialized(model)


def test_sparse_weights_stay_sparse_until_a_caller_may_feed_them():
    model = oddities.sparse_initializers()
    assert kit.names(t.values for t in acdc.rewrite(model).to_proto().graph.sparse_initializer) == [
        "flat",
        "square",
        "none",
    ]
    result = acdc.rewrite(model, grad="y", wrt="flat", seed="ones", verify=True).to_proto()
    assert len(result.graph.sparse_initializer) == 2
    assert not any(tensor.metadata_props for tensor in result.graph.initializer)


def test_large_sparse_weights_need_not_be_read(tmp_path):
    model = oddities.plain()
    model.graph.sparse_initializer.append(oddities.sparse("s", [1] * 999, range(999), [5000]))
    onnx.save(model, tmp_path / "model.onnx")
    assert load.load(tmp_path / "model.onnx", weights=False).graph.initializers["s"].shape == [5000]


def test_a_name_that_runtimes_read_differently_is_refused():
    def shadowing(values):
        then = f"(float[2, 3] r) <float[3] w = {{{values}}}> {{ r = Mul(x, w) }}"
        return oddities.model(oddities.branches(then, "(float[2, 3] s) { s = Add(x, w) }"))

    assert np.array_equal(kit.run(shadowing("4, 5, 6"), x=X)["y"], X * [1, 2, 3])
    with pytest.raises(acdc.Error, match="has its own 'w'"):
        acdc.rewrite(shadowing("4, 5, 6"))
    comes_through(shadowing("1, 2, 3"), {"x": X})


NUMBERS = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
TEXTS = np.array(["a café au lait", "good tea", "naïve bad tea"] * 10)
LABELS = np.array(["été", "spring", "冬"] * 10)
PIPELINES = {
    "linear": (preprocessing.StandardScaler(), linear_model.LogisticRegression()),
    "forest": (decomposition.PCA(2), ensemble.RandomForestClassifier(3, random_state=0)),
    "boosting": (preprocessing.Normalizer(), ensemble.GradientBoostingClassifier(n_estimators=2)),
    "svm": (preprocessing.PolynomialFeatures(), svm.SVC()),
    "neighbours": (preprocessing.KBinsDiscretizer(2, encode="ordinal"), KNeighborsClassifier(3)),
    "columns": (
        compose.make_column_transformer(
            (preprocessing.MinMaxScaler(), [0, 1]), ("passthrough", [3])
        ),
        linear_model.RidgeClassifier(),
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_scikit_learn_pipelines_come_through(name):
    model = to_onnx(make_pipeline(*PIPELINES[name]).fit(NUMBERS, LABELS), NUMBERS)
    comes_through(model, {"X": NUMBERS})


def test_scikit_learn_pipelines_on_text_and_dictionaries_come_through():
    classifier = linear_model.LogisticRegression()
    pipeline = make_pipeline(TfidfVectorizer(lowercase=False), classifier).fit(TEXTS, LABELS)
    comes_through(to_onnx(pipeline, TEXTS), {"X": TEXTS})
    rows = [{"größe": float(a), "b": float(b)} for a, b, *_ in NUMBERS]
    pipeline = make_pipeline(DictVectorizer(), classifier).fit(rows, LABELS)
    keys, values = data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    model = to_onnx(pipeline, initial_types=[("X", data_types.DictionaryType(keys, values))])
    comes_through(model, {"X": rows[0]})
