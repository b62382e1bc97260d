"""The shapes of the `ai.onnx.ml` ops that ONNX infers none for. Their rows are the examples."""

import onnx_ir as ir

from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.fused import FUSED_RULES
from acdc.ir.shapes.sizes import Size, Symbols
from acdc.ir.walk import attribute

_FLOAT = ir.TensorType(ir.DataType.FLOAT)


def _rows(symbols: Symbols, x: Fact) -> Size:
    """The number of examples in an input. A vector is one example."""
    return symbols.fresh() if not x.shape else x.shape[0] if len(x.shape) > 1 else 1


def _unchanged(symbols: Symbols, node: ir.Node, x: Fact) -> list[Fact]:
    return [Fact(x.type, x.shape)]


def _in_floats(symbols: Symbols, node: ir.Node, x: Fact) -> list[Fact]:
    return [Fact(_FLOAT, x.shape)]


def _regressor(symbols: Symbols, node: ir.Node, x: Fact) -> list[Fact]:
    return [Fact(_FLOAT, (_rows(symbols, x), attribute(node, "targets", 1)))]


def _classifier(symbols: Symbols, node: ir.Node, x: Fact) -> list[Fact]:
    label = ir.DataType.STRING if attribute(node, "classlabels_strings") else ir.DataType.INT64
    rows, classes = _rows(symbols, x), len(attribute(node, "intercepts", ()))
    scores = Fact(_FLOAT, (rows, classes if classes > 1 else symbols.fresh()))
    return [Fact(ir.TensorType(label), (rows,)), scores]


def _features(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact) -> list[Fact]:
    return [Fact(_FLOAT, (_rows(symbols, x), sum(attribute(node, "inputdimensions"))))]


FUSED_RULES.update(
    (("ai.onnx.ml", op_type), rule)
    for rule, op_types in (
        (_unchanged, ("Binarizer", "Imputer")),
        (_in_floats, ("Normalizer", "Scaler")),
        (_regressor, ("LinearRegressor", "SVMRegressor")),
        (_classifier, ("LinearClassifier", "SVMClassifier")),
        (_features, ("FeatureVectorizer",)),
    )
    for op_type in op_types
)
