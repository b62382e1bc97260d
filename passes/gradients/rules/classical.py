"""Gradients of the `ai.onnx.ml` ops: scalers, linear models and support vector machines."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.gradients.rules.layout import by_position


def _like(op: Builder, g: Expr, x: Expr) -> Expr:
    """Gives `g` the type and shape of `x`, since these ops give float32, and most a matrix."""
    return idioms.reshape_like(op, idioms.cast(op, g, x), x)


@vjp("ai.onnx.ml::ArrayFeatureExtractor")
def extract_features(op: Builder, g: Expr, y: Expr, x: Expr, indices: Expr) -> Gradients:
    return by_position(op, g, x, lambda at: op.Gather(at, indices, axis=-1))


@vjp("ai.onnx.ml::FeatureVectorizer")
def join_features(
    op: Builder, g: Expr, y: Expr, *parts: Expr, inputdimensions: Sequence[int]
) -> Gradients:
    def cut_or_padded(piece: Expr, width: int, x: Expr) -> Expr:
        given = idioms.extent(op, op.Flatten(x, axis=min(x.rank - 1, 1)), 1)
        return _like(op, idioms.pad_axis(op, piece, 1, 0, given - width), x)

    pieces = op.Split(g, list(inputdimensions), axis=1, outputs=len(parts))
    return tuple(map(cut_or_padded, pieces, inputdimensions, parts))


@vjp("ai.onnx.ml::Imputer")
def impute(op: Builder, g: Expr, y: Expr, x: Expr, *, replaced_value_float: float) -> Gradients:
    missing = op.IsNaN(x) if math.isnan(replaced_value_float) else op.Equal(x, replaced_value_float)
    return op.Where(missing, 0, g)


@vjp("ai.onnx.ml::Scaler")
def scaler(op: Builder, g: Expr, y: Expr, x: Expr, *, scale: Sequence[float]) -> Gradients:
    return _like(op, op.Reshape(g, [-1, len(scale)]) * list(scale), x)


@vjp("ai.onnx.ml::Normalizer")
def normalizer(op: Builder, g: Expr, y: Expr, x: Expr, *, norm: str) -> Gradients:
    rows = idioms.cast(op, x, g)
    if norm == "MAX":
        size = op.ReduceMax(rows, [-1])
        winners = idioms.cast(op, op.Equal(rows, size), g)
        slope = winners / op.ReduceSum(winners, [-1])
    elif norm == "L1":
        size, slope = op.ReduceL1(rows, [-1]), op.Sign(rows)
    else:
        size, slope = op.ReduceL2(rows, [-1]), y
    to_x = (g - slope * op.ReduceSum(g * y, [-1])) / size
    return _like(op, op.Where(op.Equal(size, 0), g, to_x), x)  # such a row passes unchanged


@vjp("ai.onnx.ml::LinearRegressor")
def linear_regressor(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    *,
    coefficients: Sequence[float],
    targets: int,
    post_transform: str,
) -> Gradients:
    if targets == 1 and post_transform != "PROBIT":  # onnxruntime leaves a single score as it is
        post_transform = "NONE"
    to_scores = _before_transform(op, g, y, post_transform)
    return _like(op, to_scores @ np.reshape(coefficients, (targets, -1)), x)


@vjp("ai.onnx.ml::LinearClassifier")
def linear_classifier(
    op: Builder,
    g: Sequence[Expr],
    y: Outputs,
    x: Expr,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    classlabels_ints: Sequence[int] | None,
    classlabels_strings: Sequence[str] | None,
    post_transform: str,
) -> Gradients:
    matrix = np.reshape(coefficients, (len(intercepts), -1))
    if len(matrix) == 1:
        has_two_classes = len(classlabels_ints or classlabels_strings or ()) == 2
        matrix = np.concatenate([-matrix, matrix]) if has_two_classes else matrix
        if post_transform != "PROBIT" and not (has_two_classes and post_transform == "LOGISTIC"):
            post_transform = "NONE"
    return _like(op, _before_transform(op, g[1], y[1], post_transform) @ matrix, x)


def _before_transform(op: Builder, g: Expr, y: Expr, post_transform: str) -> Expr:
    if post_transform == "PROBIT":
        raise Error("onnxruntime only approximates PROBIT, and acdc has no rule for that.")
    if post_transform == "LOGISTIC":
        return g * y * (1 - y)
    return g if post_transform == "NONE" else y * (g - op.ReduceSum(g * y, [-1]))


@vjp("ai.onnx.ml::SVMRegressor")
def svm_regressor(
    op: Builder,
    g: Expr,
    y: Expr,
    x: Expr,
    *,
    coefficients: Sequence[float],
    support_vectors: Sequence[float],
    n_supports: int,
    kernel_type: str,
    kernel_params: Sequence[float] | None,
    one_class: int,
) -> Gradients:
    if one_class:  # it gives only the sign
        return (None,)
    pull = op.Reshape(g, [-1, 1]) * list(coefficients)
    if not n_supports:
        return _like(op, pull, x)
    supports = np.reshape(support_vectors, (n_supports, -1))
    return _through_kernel(op, pull, x, supports, kernel_type, kernel_params)


@vjp("ai.onnx.ml::SVMClassifier")
def svm_classifier(
    op: Builder,
    g: Sequence[Expr],
    y: Outputs,
    x: Expr,
    *,
    coefficients: Sequence[float],
    support_vectors: Sequence[float],
    vectors_per_class: Sequence[int] | None,
    kernel_type: str,
    kernel_params: Sequence[float] | None,
    prob_a: Sequence[float] | None,
    classlabels_ints: Sequence[int] | None,
    classlabels_strings: Sequence[str] | None,
    post_transform: str,
) -> Gradients:
    classes = len(classlabels_strings or classlabels_ints or ())
    if not vectors_per_class or not sum(vectors_per_class):
        to_scores = _before_transform(op, g[1], y[1], post_transform if classes > 1 else "NONE")
        return _like(op, to_scores @ np.reshape(coefficients, (classes, -1)), x)
    if prob_a:
        raise Error("its probabilities come from a solver that stops early. Export raw scores.")
    owners = np.repeat(np.arange(classes), vectors_per_class)
    weights = np.reshape(coefficients, (classes - 1, -1))
    pairs = itertools.combinations(range(classes), 2)
    duels = [weights[j - 1] * (owners == i) + weights[i] * (owners == j) for i, j in pairs]
    if classes == 2:  # onnxruntime gives the one score with both signs, and takes no softmax of it
        duels = [-duels[0], duels[0]]
        post_transform = "NONE" if post_transform.startswith("SOFTMAX") else post_transform
    pull = _before_transform(op, g[1], y[1], post_transform) @ np.stack(duels)
    supports = np.reshape(support_vectors, (len(owners), -1))
    return _through_kernel(op, pull, x, supports, kernel_type, kernel_params)


def _through_kernel(
    op: Builder,
    pull: Expr,
    x: Expr,
    supports: NDArray[np.float64],
    kernel_type: str,
    kernel_params: Sequence[float] | None,
) -> Expr:
    """The input's gradient from `pull`, that of the kernel for each row and support vector."""
    gamma, offset, degree = kernel_params or (0, 0, 0)
    rows = op.Flatten(idioms.cast(op, x, pull), axis=-1)
    if kernel_type == "RBF":
        gaps = op.Unsqueeze(rows, [1]) - supports
        pull *= op.Exp(op.ReduceSumSquare(gaps, [2], keepdims=0) * -gamma) * (-2 * gamma)
        return _like(op, op.Unsqueeze(pull, [1]) @ gaps, x)
    inner = rows @ supports.T * gamma + offset
    if kernel_type == "POLY":
        pull *= op.Pow(inner, degree - 1) * (degree * gamma)
    elif kernel_type == "SIGMOID":
        pull *= (1 - op.Pow(op.Tanh(inner), 2)) * gamma
    return _like(op, pull @ supports, x)
