"""scikit-learn's linear models, whose ops hold their weights in attributes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.ops import key_of
from acdc.passes.decompositions.rules import classical

_CLASSIFIER, _REGRESSOR = ("ai.onnx.ml", "LinearClassifier"), ("ai.onnx.ml", "LinearRegressor")
_PARTS = ("coefficients", "intercepts")


@dataclass(frozen=True)
class LinearModel:
    node: ir.Node
    rows: int
    is_mirrored: bool
    """Whether the rows of two classes are one row with both signs, which is then the weight."""

    def name(self, part: str) -> str:
        return f"{scope_of(self.node)}.{part}"

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """The weights by attribute, in the shapes of scikit-learn's `coef_` and `intercept_`."""
        first = int(self.is_mirrored)
        return {part: x[first:] for part, x in _attributes(self.node, self.rows).items()}

    def write(self, part: str, array: NDArray[Any]) -> None:
        whole = np.concatenate([-array, array]) if self.is_mirrored else array
        self.node.attributes.add(ir.AttrFloat32s(part, whole.ravel().tolist()))

    def decompose(self, op: Builder, matrix: ir.Value, bias: ir.Value | None = None) -> None:
        """Replace the op by standard ones, which take its weights from these values."""
        op.scope = scope_of(self.node)
        scores = classical.scores(op, op(self.node.inputs[0]), matrix, bias)
        if key_of(self.node) == _REGRESSOR:
            op.replace(self.node, scores)
            return
        settings = labels_of(self.node), _transform(self.node), self.is_mirrored or self.rows == 1
        op.replace(self.node, *classical.classified(op, scores, *settings))


def linear_model(node: ir.Node) -> LinearModel | None:
    """Wraps a linear model's node, unless onnxruntime treats its scores in a way of its own."""
    if key_of(node) == _REGRESSOR:
        rows, classes = walk.attribute(node, "targets", 1), None
    elif key_of(node) == _CLASSIFIER and (labels := labels_of(node)) is not None:
        rows, classes = len(walk.attribute(node, "intercepts", ())), len(labels)
    else:
        return None
    count = len(walk.attribute(node, "coefficients", ()))
    if (
        not classical.is_plain(rows, classes, _transform(node))
        or not 0 < rows <= count
        or count % rows
    ):
        return None
    is_pair = key_of(node) == _CLASSIFIER and rows == 2
    is_mirrored = is_pair and all((x[0] == -x[1]).all() for x in _attributes(node, rows).values())
    return LinearModel(node, rows, is_mirrored)


def labels_of(node: ir.Node) -> NDArray[Any] | None:
    """The classes that a classifier or a ZipMap names, in the order of its scores."""
    for name, attribute in node.attributes.items():
        if name.startswith("classlabels_") and len(attribute.value):
            return np.array(attribute.value)
    return None


def _transform(node: ir.Node) -> str:
    return str(walk.attribute(node, "post_transform", "NONE"))


def _attributes(node: ir.Node, rows: int) -> dict[str, NDArray[np.float32]]:
    matrix, bias = (np.array(walk.attribute(node, part, ()), np.float32) for part in _PARTS)
    found = {"coefficients": matrix.reshape(rows, -1)}
    return found | {"intercepts": bias} if len(bias) == rows else found
