"""The losses. Each says how it is computed in the graph, and what it asks of its targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error, did_you_mean
from acdc.passes.config.options import Options

IGNORED = -100
"""The class index that counts for nothing, as in PyTorch."""

_Size = TypeVar("_Size")


class Demand(NamedTuple):
    """What every target must be."""

    is_broken: Callable[[NDArray[Any]], Any]
    text: str


@dataclass(frozen=True)
class Loss(ABC):
    """A mean of terms. Unless a subclass says otherwise, each element of the prediction has one."""

    shift: bool = False
    axis: int = -1
    """That of the classes."""

    squashing: ClassVar[str | None] = None
    """The op that makes probabilities of the logits which this loss takes."""
    target_type: ClassVar[ir.DataType | None] = None
    """Where it is not the prediction's."""
    has_classes: ClassVar[bool] = False

    @abstractmethod
    def mean(self, op: Builder, y: Expr, target: Expr) -> Expr: ...

    def check_rank(self, y: Expr) -> None:
        if y.fact.shape is not None and y.rank < self.has_classes + self.shift:
            wanted = "an axis of positions and one" if self.shift else "an axis"
            raise Error(f"this loss needs {y.value.name!r} to have {wanted} of classes.")

    def target_sizes(self, predicted: Sequence[_Size]) -> list[_Size]:
        return list(predicted)

    def target_shape(self, op: Builder, y: Expr) -> Expr | list[idioms.Extent]:
        if y.fact.shape is not None:
            return self.target_sizes(idioms.extents(op, y))
        if not self.has_classes:
            return op.Shape(y)
        shape = op.Shape(y)
        after = op.Slice(op.Slice(shape, [self.axis], [idioms.END]), [1], [idioms.END])
        return op.Concat(op.Slice(shape, [0], [self.axis]), after, axis=0)

    def aligned(self, op: Builder, target: Expr) -> Expr:
        """Each target in the place of the prediction that it judges."""
        return target

    def terms(self, op: Builder, target: Expr) -> Expr:
        """How many numbers the loss is the mean of."""
        return op.Size(target)

    def weight(self, target: NDArray[Any]) -> int:
        """That of a batch's loss in a mean over batches."""
        return len(target)

    def hits(self, y: NDArray[Any], target: NDArray[Any]) -> int:
        """How many predictions are right, where there are classes."""
        return 0

    def demand(self, shape: Sequence[int], name: str) -> Demand | None:
        """For the prediction of that shape and name."""
        return None


class MeanSquaredError(Loss):
    def mean(self, op: Builder, y: Expr, target: Expr) -> Expr:
        return op.ReduceMean(op.Pow(y - idioms.widened(op, target), 2.0), keepdims=0)


class BinaryCrossEntropy(Loss):
    squashing = "Sigmoid"

    def mean(self, op: Builder, y: Expr, target: Expr) -> Expr:
        return op.ReduceMean(op.Softplus(y) - y * idioms.widened(op, target), keepdims=0)

    def demand(self, shape: Sequence[int], name: str) -> Demand:
        return Demand(lambda x: (x < 0) | (x > 1), "bce needs targets from 0 to 1")


class CrossEntropy(Loss):
    squashing, target_type, has_classes = "Softmax", idioms.INT64, True

    def mean(self, op: Builder, y: Expr, target: Expr) -> Expr:
        classes = op.Unsqueeze(target, [self.axis])
        is_ignored = op.Equal(classes, IGNORED)
        # Another negative index would count from the end. Past the end, it fails the run.
        end = idioms.extent(op, y, self.axis)
        places = op.Where(is_ignored, 0, op.Where(classes < 0, end, classes))
        logs = op.LogSoftmax(y, axis=None if self.axis == -1 else self.axis)
        picked = op.GatherElements(logs, places, axis=self.axis)
        count = op.ReduceSum(idioms.cast(op, op.Not(is_ignored), y), keepdims=0)
        total = op.ReduceSum(op.Where(is_ignored, 0, picked), keepdims=0)
        # A GPU checks no bounds, so there the loss becomes infinite.
        strays = op.ReduceSum(idioms.cast(op, op.Not(places < end), y), keepdims=0)
        return strays / op.Relu(1 - strays) - total / op.Max(count, 1)

    def target_sizes(self, predicted: Sequence[_Size]) -> list[_Size]:
        return [*predicted[: self.axis], *predicted[self.axis :][1:]]

    def aligned(self, op: Builder, target: Expr) -> Expr:
        """Moving the targets spares a copy of the logits."""
        if not self.shift:
            return target
        later = op.Slice(target, [1], [idioms.END], [-1])
        return op.Pad(later, [*[0] * (2 * target.rank - 1), 1], IGNORED)

    def terms(self, op: Builder, target: Expr) -> Expr:
        counts = op.Not(op.Equal(self.aligned(op, target), IGNORED))
        return op.ReduceSum(op.Cast(counts, to=idioms.INT64), keepdims=0)

    def weight(self, target: NDArray[Any]) -> int:
        return int(np.count_nonzero(target[..., int(self.shift) :] != IGNORED))

    def hits(self, y: NDArray[Any], target: NDArray[Any]) -> int:
        guesses = y.argmax(self.axis)
        if self.shift:
            target, guesses = target[..., 1:], guesses[..., :-1]
        return int(np.count_nonzero(target == guesses))

    def demand(self, shape: Sequence[int], name: str) -> Demand:
        if (count := shape[self.axis]) == 1:
            raise Error(
                f"{name!r} has the shape {list(shape)}, which is one class. "
                "For one logit, use --loss bce."
            )
        return Demand(
            lambda x: ((x < 0) | (x >= count)) & (x != IGNORED),
            f"{name!r} has {count} classes: a label is 0 to {count - 1}, or {IGNORED}",
        )


LOSSES: dict[str, type[Loss]] = {
    "cross-entropy": CrossEntropy,
    "mse": MeanSquaredError,
    "bce": BinaryCrossEntropy,
}


def chosen(options: Options) -> Loss:
    if (kind := LOSSES.get(name := str(options.loss))) is None:
        raise Error(f"the loss must be one of {tuple(LOSSES)}.{did_you_mean(name, LOSSES)}")
    if options.shift and not kind.has_classes:
        raise Error("--shift is for --loss cross-entropy.")
    if options.class_axis is not None and not kind.has_classes:
        raise Error("--class-axis is for --loss cross-entropy.")
    return kind(options.shift, -1 if options.class_axis is None else int(options.class_axis))
