"""Evens out the channels of a layer's input, and scales the weights on both sides to match.

The float model's results stay the same. One range then suits all channels.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import families, names, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.shapes import Shapes
from acdc.passes.quantize.layers import Array, Kind, Layer, floats
from acdc.passes.quantize.rounding import PAIRED_BYTES
from acdc.passes.quantize.sensitivity import Sensitivity
from acdc.passes.weights.roles import RESCALED

_LINEAR = {"Add", "Identity", "LeakyRelu", "Relu"}
"""The ops through which a positive factor passes. It passes pooling too, if it is per map."""
_POOLING = {"AveragePool", "GlobalAveragePool", "MaxPool"}
_NORMS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_POWERS = ((0, 0), (0.25, 0), (0.5, 0), (0.75, 0), (0.5, 0.5), (0.75, 0.25))
"""The exponents to try, of each channel's peak in the input and of its peak in the weights."""
_LEFT_BY_COMPENSATION = 0.5
_LEAST_GAIN = 0.9


class _Stored(NamedTuple):
    """A tensor along one of whose axes the channels lie."""

    value: ir.Value
    axis: int


class _Region(NamedTuple):
    """Values whose channels must all be scaled alike, given by what makes and takes them."""

    sources: list[_Stored]
    sinks: list[Layer]


def equalize(model: ir.Model, measured: Sequence[Sensitivity], worthwhile: float) -> None:
    """Equalizes each layer's input, by a Mul of its own if that saves a `worthwhile` error."""
    own = {
        one.weight.layers[0].node: one
        for one in measured
        if one.is_felt and len(one.weight.layers) == len(one.weight.layers[0].stored.uses()) == 1
        if one.weight.layers[0].stored in one.weight.layers[0].node.inputs
        if one.weight.kinds <= {Kind.PRODUCT, Kind.CONVOLUTION}
    }
    layers = {node: one.weight.layers[0] for node, one in own.items()}
    op, done = Builder(model), set[Layer]()
    factors: dict[ir.Value, list[Array]] = defaultdict(list)
    for layer in (layer for layer in layers.values() if layer not in done):
        x, channels = walk.inputs(layer.node)[0], len(own[layer.node].peaks)
        region = _region(x, layer.kind, channels, layers, op.shapes)
        alike = [
            layers[n] for n, i in x.uses() if n in layers and not i and n.graph is layer.node.graph
        ]
        sinks = region.sinks if region else alike
        done.update(sinks)
        if region is None and any(sink.kind != Kind.PRODUCT for sink in sinks):
            continue
        scales, before, after = _best([own[sink.node] for sink in sinks])
        if after > _LEAST_GAIN * before or (region is None and before - after < worthwhile):
            continue
        for value, axis in region.sources if region else ():
            factors[value].append(_along(1 / scales, axis, _array(value).ndim))
        for sink in sinks:
            factors[sink.stored].append(_for_inputs(sink, scales))
        if region is None:
            _divide(op, x, scales, [sink.node for sink in sinks])
    for value, found in factors.items():
        array = _array(value)
        for factor in found:
            array = array * factor.astype(np.float32)
        value.name = f"{value.name}{RESCALED}"
        value.const_value = ir.Tensor(array, name=value.name)
    names.settle(model)


def _region(
    start: ir.Value, kind: Kind, channels: int, layers: dict[ir.Node, Layer], shapes: Shapes
) -> _Region | None:
    passing = _LINEAR | _POOLING if kind == Kind.CONVOLUTION else _LINEAR
    axis = 1 - len(shapes[start].shape or ()) if kind == Kind.CONVOLUTION else -1
    region = _Region([], [])

    def has_channels(value: ir.Value) -> bool:
        shape = shapes[value].shape or ()
        return len(shape) >= -axis and shape[axis] == channels

    def scaled_with(node: ir.Node) -> Iterator[ir.Value | _Stored | None]:
        """Yields what must take the factor so that the node's result does, or None."""
        inputs = walk.inputs(node)
        if (layer := layers.get(node)) is not None and layer.kind == kind:
            yield _Stored(layer.stored, int(layer.is_transposed))
            yield from (_Stored(bias, -1) for bias in inputs[2:])
        elif not node.domain and node.op_type in passing:
            yield from inputs
        elif not node.domain and node.op_type in _NORMS and axis == -1:
            yield from inputs[1:]
        elif not node.domain and node.op_type == "Mul":
            stored = (x for x in inputs if floats(x) is not None and has_channels(x))
            made = (x for x in inputs if x.producer() in layers and len(x.uses()) == 1)
            yield next(stored, next(made, None))
        else:
            yield None

    followed = set[tuple[ir.Node, ir.Value]]()
    for value in (queue := [start]):
        if (maker := value.producer()) is None or value.is_graph_output() or value.index():
            return None
        if not has_channels(value):
            return None
        for one in scaled_with(maker):
            if isinstance(one, ir.Value) and floats(one) is None:
                followed.add((maker, one))
                queue += [one] * (one not in queue)
            elif (found := _Stored(one, axis) if isinstance(one, ir.Value) else one) is None:
                return None
            else:
                array = floats(found.value)
                if array is None or len(found.value.uses()) > 1 or array.ndim < -found.axis:
                    return None
                if array.shape[found.axis] != channels:
                    return None
                region.sources.append(found)
        for node, index in value.uses():
            if node in layers and not index and layers[node].kind == kind:
                region.sinks.append(layers[node])
            elif not node.domain and node.op_type in passing:
                queue += [node.outputs[0]] * (node.outputs[0] not in queue)
            elif (node, value) not in followed and node.op_type not in families.MEASURING:
                return None
    return region


def _best(sinks: Sequence[Sensitivity]) -> tuple[Array, float, float]:
    """What to divide each channel by, with the expected error before and after."""
    peaks = _floored(np.max([one.peaks for one in sinks], 0))
    filters = [_by_channel(one.weight.matrix, one) for one in sinks]
    rows = [one.rows.reshape(w.shape[:2]) for one, w in zip(sinks, filters, strict=True)]
    largest = [abs(w).max(-1) for w in filters]
    slopes = sum(
        np.einsum("gr,grck->gc", g, w * w).ravel() for g, w in zip(rows, filters, strict=True)
    )
    width = 2 if any(one.is_signed for one in sinks) else 1

    def error(scales: Array) -> float:
        total = (width * (peaks / scales).max() / 255) ** 2 * (slopes @ scales**2)
        for one, g, w in zip(sinks, rows, largest, strict=True):
            own = scales.reshape(len(g), 1, -1)
            squares = one.squares.reshape(len(g), own.shape[2], -1).sum(-1) / own[:, 0] ** 2
            steps = (w * own).max(-1) / PAIRED_BYTES.high
            share = (g * steps**2).sum(1) / (g.sum(1) + 1e-30)
            total += _LEFT_BY_COMPENSATION * share @ squares.sum(1)
        return float(total / 12)

    weights = _floored(np.max([w.max(1).ravel() for w in largest], 0))
    tried = [peaks**a / weights**b for a, b in _POWERS]
    errors = list(map(error, tried))
    best = tried[np.argmin(errors)]
    return best / np.median(best), errors[0], min(errors)


def _floored(peaks: Array) -> Array:
    """Raises small peaks, since a channel that the examples hardly reach may be reached later."""
    return np.asarray(np.maximum(peaks, max(np.median(peaks) / 4, peaks.max() * 1e-4, 1e-20)))


def _by_channel(matrix: Array, one: Sensitivity) -> Array:
    """Reshapes a matrix into groups, their rows, their channels, and the places of a filter."""
    groups = one.weight.layers[0].groups
    return matrix.reshape(groups, len(matrix) // groups, len(one.peaks) // groups, -1)


def _for_inputs(layer: Layer, scales: Array) -> Array:
    shape = layer.shape
    if layer.kind == Kind.PRODUCT:
        return _along(scales, int(not layer.is_transposed), 2)
    by_row = scales.reshape(layer.groups, -1).repeat(shape[0] // layer.groups, 0)
    return by_row.reshape(*shape[:2], *[1] * (len(shape) - 2))


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _array(value: ir.Value) -> Array:
    array = floats(value)
    assert array is not None
    return array


def _divide(op: Builder, x: ir.Value, scales: Array, users: Sequence[ir.Node]) -> None:
    first = next(node for node in walk.graph_of(users[0]) if node in users)
    op.scope = scope_of(first)
    op.insert_before(first, even := op(x) * (1 / scales).astype(np.float32))
    for node in users:
        node.replace_input_with(0, even.value)
