"""The losses. Each says how it is computed in the graph, and what it asks of its targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error, did_you_mean
from acdc.passes.config.keys import flag
from acdc.passes.config.options import Options
from acdc.passes.training.pooling import pooled

IGNORED = -100
"""The class index that counts for nothing, as in PyTorch."""

_Size = TypeVar("_Size")


class Demand(NamedTuple):
    """What every target must be."""

    is_broken: Callable[[NDArray[Any]], Any]
    text: str


class Terms(NamedTuple):
    values: Expr
    counts: Expr | None = None
    """What each adds to the divisor of the mean, where that is not 1."""
    fault: Expr | None = None
    """Zero, or infinite if a target is out of range."""


@dataclass(frozen=True)
class Loss(ABC):
    """A mean of terms. Unless a subclass says otherwise, each element of the prediction has one.

    Its fields are the options that it takes.
    """

    squashing: ClassVar[str | None] = None
    """The op that makes probabilities of the logits which this loss takes."""
    target_type: ClassVar[ir.DataType | None] = None
    """Where it is not the prediction's."""

    @abstractmethod
    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms: ...

    def target_sizes(self, predicted: Sequence[_Size]) -> list[_Size]:
        return list(predicted)

    def target_shape(self, op: Builder, y: Expr) -> Expr | list[idioms.Extent]:
        return op.Shape(y) if y.fact.shape is None else self.target_sizes(idioms.extents(op, y))

    def demand(self, shape: Sequence[int], name: str) -> Demand | None:
        """For the prediction of that shape and name."""
        return None


class MeanSquaredError(Loss):
    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        return Terms(op.Pow(y - idioms.widened(op, target), 2.0))


class BinaryCrossEntropy(Loss):
    squashing = "Sigmoid"

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        return Terms(op.Softplus(y) - y * idioms.widened(op, target))

    def demand(self, shape: Sequence[int], name: str) -> Demand:
        return Demand(lambda x: (x < 0) | (x > 1), "bce needs targets from 0 to 1")


@dataclass(frozen=True)
class OfClasses(Loss):
    """The cross-entropies, which weigh and smooth as PyTorch's does."""

    class_axis: int = -1
    class_weights: str | None = None
    label_smoothing: float = 0.0

    squashing = "Softmax"

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing < 1:
            raise Error("--label-smoothing must be from 0 to below 1.")

    @abstractmethod
    def hits(self, y: NDArray[Any], target: NDArray[Any]) -> tuple[int, int]:
        """How many predictions are right, and of how many."""

    def _logs(self, op: Builder, y: Expr) -> Expr:
        """Of the probabilities, each times the weight of its class."""
        logs = op.LogSoftmax(y, axis=None if self.class_axis == -1 else self.class_axis)
        if self.class_weights is None:
            return logs
        after = y.rank - 1 - self.class_axis % y.rank
        return logs * op.Reshape(self._weights(op, y), [-1, *[1] * after])

    def _weights(self, op: Builder, y: Expr) -> Expr:
        try:
            weights = np.array(str(self.class_weights).split(","), np.float64)
        except ValueError:
            raise Error("--class-weights takes a number for each class, as in 1,2.5.") from None
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise Error("--class-weights must be finite, and not below zero.")
        if isinstance(count := y.shape[self.class_axis], int) and count != len(weights):
            raise Error(f"there are {count} classes, but {len(weights)} --class-weights.")
        return op(weights, y)

    def _smoothed(self, op: Builder, picked: Expr, logs: Expr) -> Expr:
        if not (share := self.label_smoothing):
            return picked
        return picked * (1 - share) + op.ReduceMean(logs, [self.class_axis]) * share

    def _count(self, shape: Sequence[int], name: str) -> int:
        if (count := shape[self.class_axis]) == 1:
            raise Error(
                f"{name!r} has the shape {list(shape)}, which is one class. "
                "For one logit, use --loss bce."
            )
        return count


@dataclass(frozen=True)
class CrossEntropy(OfClasses):
    shift: bool = False

    target_type = idioms.INT64

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        axis = self.class_axis
        classes = op.Unsqueeze(self.aligned(op, target), [axis])
        is_ignored = op.Equal(classes, IGNORED)
        # Another negative index would count from the end. Past the end, it fails the run.
        end = idioms.extent(op, y, axis)
        places = op.Where(is_ignored, 0, op.Where(classes < 0, end, classes))
        logs = self._logs(op, y)
        picked = self._smoothed(op, op.GatherElements(logs, places, axis=axis), logs)
        counts = idioms.cast(op, op.Not(is_ignored), y)
        if self.class_weights is not None:
            counts *= op.Gather(self._weights(op, y), places)
        # A GPU checks no bounds, so there the loss becomes infinite.
        strays = op.ReduceSum(idioms.cast(op, op.Not(places < end), y), keepdims=0)
        return Terms(op.Where(is_ignored, 0, -picked), counts, strays / op.Relu(1 - strays))

    def target_sizes(self, predicted: Sequence[_Size]) -> list[_Size]:
        return [*predicted[: self.class_axis], *predicted[self.class_axis :][1:]]

    def target_shape(self, op: Builder, y: Expr) -> Expr | list[idioms.Extent]:
        if y.fact.shape is not None:
            return super().target_shape(op, y)
        shape = op.Shape(y)
        after = op.Slice(op.Slice(shape, [self.class_axis], [idioms.END]), [1], [idioms.END])
        return op.Concat(op.Slice(shape, [0], [self.class_axis]), after, axis=0)

    def aligned(self, op: Builder, target: Expr) -> Expr:
        """Each target moves to the prediction that it judges, which spares a copy of those."""
        if not self.shift:
            return target
        later = op.Slice(target, [1], [idioms.END], [-1])
        padded = op.Pad(later, [*[0] * (2 * target.rank - 1), 1], IGNORED)
        return idioms.reshape(op, padded, idioms.extents(op, target))  # which proves its sizes

    def labels(self, target: NDArray[Any]) -> NDArray[Any]:
        """Those that count."""
        judged = target[..., int(self.shift) :]
        return np.extract(judged != IGNORED, judged)

    def hits(self, y: NDArray[Any], target: NDArray[Any]) -> tuple[int, int]:
        guesses, count = y.argmax(self.class_axis), self.labels(target).size
        if self.shift:
            target, guesses = target[..., 1:], guesses[..., :-1]
        return int(np.count_nonzero(target == guesses)), count

    def demand(self, shape: Sequence[int], name: str) -> Demand:
        count = self._count(shape, name)
        return Demand(
            lambda x: ((x < 0) | (x >= count)) & (x != IGNORED),
            f"{name!r} has {count} classes: a label is 0 to {count - 1}, or {IGNORED}",
        )


@dataclass(frozen=True)
class SoftCrossEntropy(OfClasses):
    soft_targets: bool = True

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        logs = self._logs(op, y)
        picked = op.ReduceSum(logs * idioms.widened(op, target), [self.class_axis])
        return Terms(-self._smoothed(op, picked, logs))

    def hits(self, y: NDArray[Any], target: NDArray[Any]) -> tuple[int, int]:
        are_right = y.argmax(self.class_axis) == target.argmax(self.class_axis)
        return int(are_right.sum()), are_right.size

    def demand(self, shape: Sequence[int], name: str) -> Demand:
        self._count(shape, name)
        return Demand(
            lambda x: (x < 0) | (abs(x.sum(self.class_axis, keepdims=True) - 1) > 0.02),
            "soft targets are probabilities that add up to 1. For several labels, use --loss bce",
        )


@dataclass(frozen=True)
class Contrastive(Loss):
    """Among the other rows of its batch, each embedding must find those with its own target."""

    temperature: float = 0.05

    target_type = idioms.INT64

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        vectors = pooled(op, y)
        unit = vectors / op.Sqrt(op.Max(op.ReduceSum(vectors * vectors, [1]), 1e-24))
        numbers = idioms.positions(op, idioms.extent(op, target, 0))
        is_self, is_match = (op.Equal(op.Unsqueeze(x, [1]), x) for x in (numbers, target))
        scores = op.Gemm(unit, unit, transB=1, alpha=1 / self.temperature)
        logs = op.LogSoftmax(op.Where(is_self, -1e9, scores))
        wanted = idioms.cast(op, op.Xor(is_match, is_self), y)
        partners = op.ReduceSum(wanted, [1])
        return Terms(-op.ReduceSum(logs * wanted, [1]) / op.Max(partners, 1), op.Min(partners, 1))

    def target_sizes(self, predicted: Sequence[_Size]) -> list[_Size]:
        return list(predicted[:1])


LOSSES: dict[str, type[Loss]] = {
    "cross-entropy": CrossEntropy,
    "mse": MeanSquaredError,
    "bce": BinaryCrossEntropy,
    "contrastive": Contrastive,
}
_SETTINGS = {
    f.name for f in (*fields(CrossEntropy), *fields(SoftCrossEntropy), *fields(Contrastive))
}


def chosen(options: Options) -> Loss | None:
    """None for the model's own loss, and for a Python function."""
    name, kind = options.loss, None
    if name and not options.traced_loss and (kind := LOSSES.get(name)) is None:
        raise Error(f"the loss must be one of {tuple(LOSSES)}.{did_you_mean(name, LOSSES)}")
    if kind is CrossEntropy and options.soft_targets:
        kind, name = SoftCrossEntropy, f"{name} with soft targets"
    given = {n: x for n in sorted(_SETTINGS) if (x := getattr(options, n)) != getattr(Options, n)}
    for setting in sorted(given.keys() - {f.name for f in (fields(kind) if kind else ())}):
        owner = "contrastive" if setting == "temperature" else "cross-entropy"
        raise Error(f"{flag(setting)} is for --loss {owner}, not for {name}.")
    return None if kind is None else kind(**given)
