"""`--head`: a new last layer for a classifier, or pooling and a layer for an encoder."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import edits, exporters, functions, interface, names, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.passes.config.parts import PER_TOKEN
from acdc.passes.context import Context
from acdc.passes.gradients.selection import Values, first_float_output
from acdc.passes.training import lora
from acdc.passes.training.pooling import pooled
from acdc.passes.training.predictions import class_labels

CLASSES = "acdc.classes"
"""The metadata that lists the names of a head's classes, as JSON."""
SCOPE = "head"

_SQUASHING = {"LogSoftmax", "Sigmoid", "Softmax"}
_AFTER_THE_LAYER = {
    *_SQUASHING,
    *("Cast", "DequantizeLinear", "Flatten", "GlobalAveragePool", "Identity", "QuantizeLinear"),
    *("Reshape", "Squeeze"),
}
_INTEGER_LAYERS = {"ConvInteger": 1, "MatMulInteger": 0}  # the axis of the weight that is summed
_DEVIATION = 0.01  # so that all classes start alike


class _Classifier(NamedTuple):
    features: ir.Value
    width: int
    squashing: str | None


def head(model: ir.Model, context: Context) -> None:
    """Adds the new head, whose scores become the first output."""
    options, wanted = context.options, context.options.preparation
    assert wanted.head is not None
    functions.inline(model)
    names.settle(model)
    graph, op = model.graph, Builder(model)
    op.scope = SCOPE
    named = [value for value in graph.outputs if value.name in options.gradient.grad[:1]]
    old = op(named[0] if named else Values(model).target(first_float_output(model)))
    name, classifier = walk.name(old.value), _classifier(old)
    if class_labels(model) is not None:
        raise Error(
            "it picks its own labels from its scores, so it can take no new head. Train it "
            "without --head, or fit it anew for other classes."
        )
    if classifier is None and exporters.names_scores(name):
        raise Error(
            f"{name!r} seems to hold scores, but no layer with a stored matrix makes them. "
            "Make the features the output first, with `acdc rewrite --outputs`."
        )
    x = op(classifier.features) if classifier else old
    keeps_shape = classifier and x.rank == old.rank and not wanted.pooling
    x = x if keeps_shape or wanted.pooling == PER_TOKEN else pooled(op, x, wanted.pooling)
    width = classifier.width if classifier else _width(old, x)
    matrix, bias = _new_weights(model, x, [wanted.head, width, *[1] * (x.rank - 2) * (x.rank > 3)])
    if x.rank > 3:
        y = op.Conv(x, matrix, bias)
    else:
        y = op.Gemm(x, matrix, bias, transB=1) if x.rank == 2 else x @ op.Transpose(matrix) + bias
    axis = 1 if x.rank > 3 else x.rank - 1
    if classifier and classifier.squashing:
        squash = op[classifier.squashing]
        y = squash(y) if classifier.squashing == "Sigmoid" else squash(y, axis=axis)
    op.append(graph, y)
    sizes = list(op.shapes.declaration(old.value) or [None] * old.rank)[: x.rank]
    sizes[axis] = wanted.head
    if classifier:
        graph.outputs[:] = [value for value in graph.outputs if value is not old.value]
        _remove_unused(old.value)
    scores = Interface(model).add_output(
        y.value, name if classifier else "logits", x.fact.type, ir.Shape(sizes)
    )
    graph.outputs[:] = [scores, *graph.outputs[:-1]]
    model.metadata_props.pop(CLASSES, None)
    if wanted.classes:
        model.metadata_props[CLASSES] = json.dumps(wanted.classes, ensure_ascii=False)
    context.added.head = context.report.head = [walk.name(matrix), walk.name(bias)]
    context.is_edited = True


def _classifier(y: Expr) -> _Classifier | None:
    """The layer that makes `y`, if only its bias, a Softmax and changes of shape follow it."""
    value, squashing = y.value, None
    while (node := value.producer()) is not None:
        inputs = walk.inputs(node)
        if layer := lora.layer_of(node):
            is_plain = not walk.attribute(node, "transA", 0)
            return _Classifier(layer.x, layer.inputs, squashing) if is_plain else None
        if node.op_type in _INTEGER_LAYERS and (codes := inputs[1].const_value):
            quantizer = inputs[0].producer()
            if quantizer is None or quantizer.op_type != "DynamicQuantizeLinear":
                return None
            is_plain = set(codes.shape[2:]) <= {1} and walk.attribute(node, "group", 1) == 1
            width = codes.shape.numpy()[_INTEGER_LAYERS[node.op_type]]
            return _Classifier(walk.inputs(quantizer)[0], width, squashing) if is_plain else None
        if node.op_type == "Conv" and (kernel := inputs[1].const_value):
            is_pointwise = set(kernel.shape[2:]) == {1} and walk.attribute(node, "group", 1) == 1
            return (
                _Classifier(inputs[0], kernel.shape.numpy()[1], squashing) if is_pointwise else None
            )
        if node.op_type == "Add":
            inputs = [x for x in inputs if not _is_stored(x)]
        if node.op_type == "Mul":  # by the scales
            inputs = list(filter(_is_integer_product, inputs))
        is_affine = node.op_type in ("Add", "Mul") and len(inputs) == 1
        if node.op_type not in _AFTER_THE_LAYER and not is_affine:
            return None
        value, squashing = inputs[0], node.op_type if node.op_type in _SQUASHING else squashing
    return None


def _is_integer_product(value: ir.Value) -> bool:
    cast = value.producer()
    layer = walk.inputs(cast)[0].producer() if cast and cast.op_type == "Cast" else None
    return layer is not None and layer.op_type in _INTEGER_LAYERS


def _is_stored(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type in _AFTER_THE_LAYER:
        return _is_stored(walk.inputs(node)[0])
    return (value.const_value or stored_tensor(value)) is not None


def _width(features: Expr, vectors: Expr) -> int:
    """Returns the features' width, as it is inferred or else as the exporter declared it."""
    declared = features.value.shape or [None] * features.rank
    for size in (vectors.shape[-1], declared[1 if features.rank > 3 else -1]):
        if isinstance(size, int) and size > 0:
            return size
    raise Error(f"the width of {features.value.name!r} is not known. Declare its shape.")


def _new_weights(model: ir.Model, like: Expr, shape: Sequence[int]) -> list[ir.Value]:
    assert like.dtype is not None
    interface.require_ir_version(model, 4)  # before that, each initializer is an input
    earlier = {walk.name(value) for value in walk.values(model.graph)}
    namer, noise, weights = names.Namer(earlier), np.random.default_rng(0), []
    for part, sizes in (("weight", shape), ("bias", shape[:1])):
        array = noise.normal(0, _DEVIATION, sizes).astype(like.dtype.numpy())
        tensor = ir.tensor(array, name=namer.fresh(f"head.{part}"))
        weights.append(ir.val(tensor.name, like.dtype, sizes, const_value=tensor))
        model.graph.register_initializer(weights[-1])
    return weights


def _remove_unused(scores: ir.Value) -> None:
    """Removes the old last layer with its weights. Refuses if its scores have other uses."""
    if scores.uses():
        users = [value.name for value in scores.graph.outputs] if scores.graph else []
        raise Error(
            f"the model computes more from {scores.name!r}, which a new head would leave behind, "
            f"for one of {users}. Keep that output alone first, with `acdc rewrite --outputs`."
        )
    edits.remove_unused(scores)
