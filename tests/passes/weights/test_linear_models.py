"""scikit-learn's pipelines train, and keep their interface."""

import kit
import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.datasets import load_wine
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import acdc

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, CLASSES = load_wine(return_X_y=True)
X = X.astype(np.float32)
LABELS = {
    "three": CLASSES,
    "two": CLASSES % 2,
    "from one": CLASSES + 1,
    "signs": CLASSES % 2 * 2 - 1,
    "words": np.array(["red", "white", "pink"])[CLASSES],
}


def exported(last, y, **options):
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), last).fit(X, y)
    return pipeline, to_onnx(pipeline, X[:1], options=options or None)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize(
    "last", [LogisticRegression(C=1e-3), MLPClassifier(5, max_iter=3, random_state=0)], ids=repr
)
def test_a_classifier_trains(last, labels, zipmap, tmp_path):
    y, path = LABELS[labels], tmp_path / "tuned.onnx"
    pipeline, model = exported(last, y, zipmap=zipmap)
    data = {"X": X, "target": y}
    flags = {"loss": "cross-entropy", "optimizer": "adam", "lr": 0.05, "validation": data}
    history = acdc.train(model, data, path, epochs=2, **flags)
    first, last = history.epochs[0], history.epochs[-1]
    np.testing.assert_allclose(first.validation_loss, log_loss(y, pipeline.predict_proba(X)), 1e-4)
    assert last.validation_loss < first.validation_loss / 2

    tuned = onnx.load(path)
    assert (tuned.graph.input, tuned.graph.output) == (model.graph.input, model.graph.output)
    assert [n.op_type for n in tuned.graph.node] == [n.op_type for n in model.graph.node]
    found, scores = kit.run(tuned, X=X).values()
    scores = [[row[c] for c in pipeline.classes_] for row in scores] if zipmap else scores
    np.testing.assert_allclose(last.validation_loss, log_loss(y, scores), 1e-3)
    assert last.validation_accuracy == np.mean(found == y)


@pytest.mark.parametrize("labels", ["two", "words"])
@pytest.mark.parametrize("flags", [{}, {"wrt": "X"}, {"loss": "cross-entropy", "optimizer": "sgd"}])
def test_a_gradient_sees_through_zipmap(labels, flags):
    _, model = exported(LogisticRegression(C=1e-2), LABELS[labels])
    result = acdc.rewrite(
        model, grad="output_probability", verify=True, inputs={"X": X[::40]}, **flags
    )
    assert {check.status for check in result.report.checks} == {"passed"}


def test_a_regressor_trains(tmp_path):
    pipeline, model = exported(Ridge(1e3), CLASSES)
    data, path = {"X": X, "target": CLASSES}, tmp_path / "tuned.onnx"
    history = acdc.train(model, data, path, loss="mse", optimizer="sgd", lr=0.05, validation=data)
    before = mean_squared_error(CLASSES, pipeline.predict(X))
    after = mean_squared_error(CLASSES, *kit.run(onnx.load(path), X=X).values())
    np.testing.assert_allclose([e.validation_loss for e in history.epochs], [before, after], 1e-4)
    assert after < before


def test_a_label_that_the_model_lacks_is_refused(tmp_path):
    _, model = exported(LogisticRegression(), CLASSES + 1)
    flags = {"loss": "cross-entropy", "optimizer": "sgd"}
    with pytest.raises(acdc.Error, match="holds 0 in row 0, but the model's classes are 1, 2, 3"):
        acdc.train(model, {"X": X, "target": CLASSES}, tmp_path / "tuned.onnx", **flags)
