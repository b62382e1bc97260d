"""The scalers and linear models of `ai.onnx.ml`, as onnxruntime runs them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import (
    is_nan,
    require_float,
)

_FLOAT = ir.DataType.FLOAT


@decomposition("ai.onnx.ml::Scaler")
def scaler(op: Builder, x: Expr, *, offset: Sequence[float], scale: Sequence[float]) -> Results:
    real = x if x.dtype == ir.DataType.DOUBLE else idioms.cast(op, x, _FLOAT)
    rows = real if x.rank <= 2 else op.Reshape(real, [-1, len(scale)])
    return idioms.cast(op, idioms.reshape_like(op, (rows - list(offset)) * list(scale), x), _FLOAT)


@decomposition("ai.onnx.ml::Normalizer")
def normalizer(op: Builder, x: Expr, *, norm: str) -> Results:
    rows = idioms.cast(op, x, _FLOAT)
    size = op[{"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}[norm]](rows, [-1])
    return rows / op.Where(op.Equal(size, 0), 1, size)


@decomposition("ai.onnx.ml::Binarizer")
def binarizer(op: Builder, x: Expr, *, threshold: float) -> Results:
    require_float(x)
    return idioms.cast(op, x > threshold, x)


@decomposition("ai.onnx.ml::Imputer")
def imputer(
    op: Builder,
    x: Expr,
    *,
    imputed_value_floats: Sequence[float] | None,
    replaced_value_float: float,
) -> Results:
    if not imputed_value_floats or x.rank > 2:
        raise Error("that is for rows of floats")
    is_missing = (
        is_nan(op, x) if math.isnan(replaced_value_float) else op.Equal(x, replaced_value_float)
    )
    return op.Where(is_missing, list(imputed_value_floats), x)


@decomposition("ai.onnx.ml::ArrayFeatureExtractor")
def extract_features(op: Builder, x: Expr, indices: Expr) -> Results:
    picked = op.Gather(x, op.Reshape(indices, [-1]), axis=-1)
    return op.Unsqueeze(picked, [0]) if x.rank == 1 else picked


def is_plain(rows: int, classes: int | None, transform: str) -> bool:
    """Whether a linear model follows the standard, where onnxruntime has no rules of its own."""
    if classes is None:
        return transform == "NONE"
    is_binary = (rows, classes, transform) == (1, 2, "LOGISTIC")
    return is_binary or (1 < rows == classes and transform in ("NONE", "LOGISTIC", "SOFTMAX"))


def scores(op: Builder, x: Expr, matrix: Any, bias: Any) -> Expr:
    real = idioms.cast(op, x, _FLOAT)
    rows = real if len(real.fact.shape or ()) == 2 else op.Flatten(real, axis=-1)
    return op.Gemm(rows, matrix, bias, transB=1)


def classified(
    op: Builder, s: Expr, labels: Any, transform: str, is_binary: bool
) -> tuple[Expr, Expr]:
    """Labels and probabilities from scores, which are the second class's if `is_binary`."""
    every = op.Concat(-s, s, axis=1) if is_binary else s
    label = op.Gather(labels, op.ArgMax(every, axis=1, keepdims=0))
    match transform:
        case "LOGISTIC" if is_binary:
            return label, op.Concat(1 - (p := op.Sigmoid(s)), p, axis=1)
        case "LOGISTIC":
            return label, op.Sigmoid(every)
        case "SOFTMAX":
            return label, op.Softmax(every, axis=1)
    return label, every


@decomposition("ai.onnx.ml::LinearRegressor", "ai.onnx.ml::LinearClassifier")
def linear_model(
    op: Builder,
    x: Expr,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] | None,
    post_transform: str,
    **settings: Any,
) -> Results:
    labels = settings.get("classlabels_ints") or settings.get("classlabels_strings")
    rows = settings.get("targets", len(intercepts or ()))
    if not is_plain(rows, None if "targets" in settings else len(labels or ()), post_transform):
        raise Error(f"onnxruntime treats its scores under {post_transform} in a way of its own")
    bias = list(intercepts or ()) if len(intercepts or ()) == rows else None
    s = scores(op, x, np.reshape(coefficients, (rows, -1)), bias)
    return classified(op, s, np.array(labels), post_transform, rows == 1) if labels else s
