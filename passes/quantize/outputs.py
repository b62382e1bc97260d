"""The error of a narrowed model: one relative figure for each part of its outputs.

It is written in ONNX, so that one definition is measured, differentiated and trained on.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, families, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.control_flow import is_if
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes
from acdc.passes.optimize.constants import readable
from acdc.passes.quantize.layers import Array

_DECIDING = {"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "NonZero", "TopK", "ZipMap"}
_DECIDING |= {"Binarizer", "Compress", "Round", "Sign"}
_LAYERS = ("Conv", "Gemm", "MatMul", "LSTM", "GRU")
_PASSING = {*families.VIEWS, "Cast", "Identity", "Transpose"}
_TINY = 1e-12


class Meaning(Enum):
    LOGITS = "probabilities"
    SCORES = "scores"
    VALUES = "values"


@dataclass(frozen=True)
class Part:
    """A value whose error counts. The parts of one output with one meaning count together."""

    name: str
    output: str
    meaning: Meaning
    axis: int = -1
    mask: str | None = None
    middle: float = 0
    usual: float = 1
    """The median square of a vector's elements. Smaller vectors are judged by it."""

    @property
    def group(self) -> str:
        return f"the {self.meaning.value} of {self.output!r}"

    def fitted(self, inputs: Sequence[Mapping[str, Array]], seen: Sequence[Array]) -> "Part | None":
        """Fits the part to its values for some examples. None if it cannot have that meaning."""
        if not (seen := [np.atleast_1d(y) for y in seen if y.size]):
            return None
        axis = 1 if seen[0].ndim > 3 else -1
        if self.meaning == Meaning.LOGITS and seen[0].shape[axis] == 1:
            return None
        masks = (name for name in inputs[0] if exporters.names_decoders_mask(name))
        mask = next((name for name in masks if _masks(inputs, name, seen)), None)
        if self.meaning != Meaning.VALUES:
            return replace(self, axis=axis, mask=mask)
        seen = [np.nan_to_num(y, posinf=0, neginf=0) for y in seen]
        middle = float(np.mean([y.mean(dtype=float) for y in seen]))
        squares = np.concatenate([np.square(y - middle).mean(axis).ravel() for y in seen])
        usual = max(np.median(squares), 1e-3 * squares.mean(), 1e-6 * middle**2) or 1.0
        return replace(self, axis=axis, mask=mask, middle=middle, usual=float(usual))

    def residuals(self, op: Builder, y: Expr, right: Expr, mask: Expr | None) -> tuple[Expr, Expr]:
        """The residuals and a count. The squared error is their squares' sum over the counts'."""
        y, right = (op.Reshape(x, [1]) if x.fact.shape == () else x for x in (y, right))
        if self.meaning == Meaning.VALUES:
            is_finite = op.Abs(right) < float(np.finfo(np.float32).max)  # a masked place is not
            y, right = (op.Where(is_finite, x, self.middle) for x in (y, right))
            centred = right - self.middle
            squares = op.Max(op.ReduceMean(centred * centred, [self.axis]), self.usual)
            width = idioms.cast(op, op.Size(right), y) / idioms.cast(op, op.Size(squares), y)
            found, counts = (y - right) / op.Sqrt(squares * width), squares * 0 + 1
        else:
            # Twice Hellinger's distance: each probability's relative error, weighted by itself.
            own, wanted = (self._roots(op, x) for x in (y, right))
            found, counts = 2 * (own - wanted), op.ReduceSumSquare(wanted, [self.axis])
        if mask is not None:
            latest = op.Slice(mask, -op.Slice(op.Shape(y), [1], [2]), [idioms.END], [1])
            kept = op.Unsqueeze(idioms.cast(op, latest, y), [2])
            found, counts = found * kept, counts * kept
        return found, op.ReduceSum(counts, keepdims=0)

    def _roots(self, op: Builder, x: Expr) -> Expr:
        if self.meaning == Meaning.LOGITS:
            return op.Exp(0.5 * op.LogSoftmax(x, axis=self.axis))
        return op.Sqrt(op.Abs(x) + _TINY)


def parts(model: ir.Model) -> list[Part]:
    """The parts of the outputs that are judged. A cache's errors show in the other outputs."""
    graph, shapes = model.graph, Shapes(model)
    decided, found = _decided(graph), dict[tuple[str, Meaning], Part]()
    outputs = [v for v in graph.outputs if not exporters.names_new_cache(walk.name(v))]
    for output in outputs or graph.outputs:
        for value, is_chosen_from in _pieces(output, decided, shapes):
            for meaning in _meanings(value, walk.name(output), is_chosen_from, shapes):
                part = Part(walk.name(value), walk.name(output), meaning)
                found.setdefault((part.name, meaning), part)
    if not found:
        raise Error("--quantize needs an output that is computed in float32, and there is none.")
    return list(found.values())


def _decided(graph: ir.Graph) -> set[ir.Value]:
    """The values that follow from a discrete choice, such as a label, and so change by leaps."""
    found, learned = set[ir.Value](), set[ir.Value]()
    for node in graph:
        if any(name in node.op_type for name in _LAYERS) or walk.bodies(node):
            learned.update(node.outputs)
        elif node.op_type not in families.MEASURING and learned.intersection(node.inputs):
            learned.update(node.outputs)
            if node.op_type in _DECIDING or found.intersection(node.inputs):
                found.update(node.outputs)
    return found


def _pieces(
    output: ir.Value, decided: set[ir.Value], shapes: Shapes
) -> Iterator[tuple[ir.Value, bool]]:
    """The floats that an output joins, or is chosen from, each with whether it is the latter."""
    pending = {output: False}
    for value in (queue := [output]):
        node = inner = value.producer()
        while inner and inner.op_type in _PASSING:
            inner = walk.inputs(inner)[0].producer()
        if node is None or node.op_type in families.MEASURING:
            continue
        is_float = shapes[value].type == ir.TensorType(ir.DataType.FLOAT)
        if value in decided or not is_float or (inner and inner.op_type == "Concat"):
            is_last = node.op_type in ("ArgMax", "TopK", "Hardmax")
            operands = walk.inputs(node)[: 1 if node.op_type in _PASSING else None]
            for operand in (x for x in operands if x not in pending):
                pending[operand] = is_last
                queue.append(operand)
        else:
            yield value, pending[value]


def _meanings(value: ir.Value, output: str, is_chosen_from: bool, shapes: Shapes) -> list[Meaning]:
    """What a value may be: logits, scores or plain values. Where there is doubt, both count."""
    source = _source(value)
    if source in ("Sigmoid", "Softmax"):
        return [Meaning.SCORES]
    is_whole = walk.name(value) == output
    if source == "LogSoftmax" or (is_whole and exporters.names_logits(output)):
        is_narrow = (shapes[value].shape or [None])[-1] in (1, None)
        return [Meaning.LOGITS, *[Meaning.VALUES] * is_narrow]
    may_be_logits = source in ("Gemm", "MatMul") or (source == "Conv" and _is_flat(value, shapes))
    may_be_logits &= is_whole and not exporters.names_features(output)
    return [Meaning.VALUES, *[Meaning.LOGITS] * (may_be_logits or is_chosen_from)]


def _is_flat(value: ir.Value, shapes: Shapes) -> bool:
    return sum(size != 1 for size in (shapes[value].shape or ())[1:]) == 1


def _source(value: ir.Value) -> str | None:
    """The op that computed a value, seen through moves, a bias, and the product of two scores."""
    while node := value.producer():
        computed = [x for x in walk.inputs(node) if readable(x) is None]
        if is_if(node):
            value = walk.bodies(node)[0].outputs[node.outputs.index(value)]
        elif node.op_type == "Mul" and set(map(_source, computed)) <= {"Sigmoid", "Softmax"}:
            return "Sigmoid" if len(computed) == 2 else "Mul"
        elif node.op_type in families.MOVING or node.op_type in ("Cast", "ReduceMax"):
            value = walk.inputs(node)[0]
        elif node.op_type == "Add" and len(computed) == 1:
            return source if (source := _source(computed[0])) in _LAYERS else "Add"
        else:
            return node.op_type
    return None


def _masks(inputs: Sequence[Mapping[str, Array]], name: str, seen: Sequence[Array]) -> bool:
    """Whether that input tells which of these vectors are padding."""
    masks = [batch[name] for batch in inputs]
    if any(x.ndim != 2 or x.dtype.kind not in "bi" for x in masks) or len(masks) != len(seen):
        return False
    is_cached = any(map(exporters.names_cache, inputs[0]))
    return all(
        y.ndim == 3 and (x.shape == y.shape[:2] or (is_cached and x.shape[1] > y.shape[1]))
        for x, y in zip(masks, seen, strict=True)
    )
