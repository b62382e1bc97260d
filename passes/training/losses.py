"""The losses. Each says how it is computed in the graph, and what it asks of its targets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error, did_you_mean
from acdc.passes.config.keys import flag
from acdc.passes.config.parts import DERIVED, check_positive
from acdc.passes.training.pooling import pooled, unit

IGNORED = -100
"""The class index that counts for nothing, as in PyTorch."""

Batch = Mapping[str, tuple[ir.DataType, ir.Shape]]
_Size = TypeVar("_Size")


class Demand(NamedTuple):
    """A condition that every target must meet, and its wording."""

    is_broken: Callable[[NDArray[Any]], Any]
    text: str


class Terms(NamedTuple):
    values: Expr
    counts: Expr | None = None
    """What each adds to the divisor of the mean, where that is not 1."""
    fault: Expr | None = None
    """Zero, or infinite if a target is out of range."""


class Hits(NamedTuple):
    """For each prediction, whether it is right, and whether it counts."""

    right: Expr
    counted: Expr | None = None


@dataclass(frozen=True)
class Loss(ABC):
    """A mean of terms. Unless a subclass says otherwise, each element of the prediction has one.

    Its fields are the flags that it takes.
    """

    sample_weights: bool = False

    title: ClassVar[str] = ""
    """Its name, if `--loss` has none for it."""
    squashing: ClassVar[str | None] = None
    """The op that makes probabilities of the logits which this loss takes."""
    compares_rows: ClassVar[bool] = False
    """Whether it judges embeddings by the others in their batch."""

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        for name in sorted(flags.keys() - {one.name for one in fields(cls)}):
            raise _not_for(name, cls().name)
        return cls(**flags)

    @property
    def name(self) -> str:
        return next((name for name, kind in LOSSES.items() if kind is type(self)), self.title)

    @property
    def predicts_next_token(self) -> bool:
        return False

    @property
    def target_type(self) -> ir.DataType | None:
        """The targets' type, or None if it is the prediction's."""
        return None

    @abstractmethod
    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms: ...

    def hits(self, op: Builder, y: Expr, target: Expr) -> Hits | None:
        """Returns which predictions are right, or None if this loss has no accuracy."""
        return None

    def target_sizes(self, predicted: Sequence[_Size]) -> list[_Size]:
        return list(predicted)

    def target_shape(self, op: Builder, y: Expr) -> Expr | list[idioms.Extent]:
        return op.Shape(y) if y.fact.shape is None else self.target_sizes(idioms.extents(op, y))

    def demand(self, shape: Sequence[int], name: str) -> Demand | None:
        """Returns the condition on the targets of a prediction of that shape and name."""
        return None


class MeanSquaredError(Loss):
    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        return Terms(op.Pow(y - idioms.widened(op, target), 2.0))


class BinaryCrossEntropy(Loss):
    squashing = "Sigmoid"

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        return Terms(op.Softplus(y) - y * idioms.widened(op, target))

    def hits(self, op: Builder, y: Expr, target: Expr) -> Hits:
        """Returns which predictions are right. A row of labels is right if all of them are."""
        is_wrong = op.Xor(y > 0, idioms.widened(op, target) > 0.5)
        if len(y.fact.shape or ()) != 2:
            return Hits(op.Not(is_wrong))
        return Hits(op.ReduceSum(idioms.cast(op, is_wrong, y), [1]) < 1)

    def demand(self, shape: Sequence[int], name: str) -> Demand:
        return Demand(
            lambda x: (x < 0) | (x > 1), "bce needs targets from 0 to 1. For others, use --loss mse"
        )


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Cross-entropy, with class weights and label smoothing as in PyTorch."""

    class_axis: int | None = None
    class_weights: str | None = None
    label_smoothing: float = 0.0
    shift: bool = False
    soft_targets: bool = False

    squashing = "Softmax"

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing < 1:
            raise Error("--label-smoothing must be from 0 to below 1.")
        if self.shift and self.soft_targets:
            raise Error("--shift is for --loss cross-entropy, not for one with soft targets.")

    @property
    def axis(self) -> int:
        return -1 if self.class_axis is None else self.class_axis

    @property
    def predicts_next_token(self) -> bool:
        return self.shift

    @property
    def target_type(self) -> ir.DataType | None:
        return None if self.soft_targets else idioms.INT64

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        axis = self.axis
        if self.soft_targets:
            logs = self._logs(op, y)
            picked = op.ReduceSum(logs * idioms.widened(op, target), [axis])
            return Terms(-self._smoothed(op, picked, logs))
        classes = op.Unsqueeze(self._aligned(op, target), [axis])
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

    def hits(self, op: Builder, y: Expr, target: Expr) -> Hits:
        def top(x: Expr) -> Expr:
            return op.ArgMax(idioms.widened(op, x), axis=self.axis, keepdims=0)

        classes = top(target) if self.soft_targets else self._aligned(op, target)
        return Hits(op.Equal(top(y), classes), op.Not(op.Equal(classes, IGNORED)))

    def target_sizes(self, predicted: Sequence[_Size]) -> list[_Size]:
        if self.soft_targets:
            return list(predicted)
        return [*predicted[: self.axis], *predicted[self.axis :][1:]]

    def target_shape(self, op: Builder, y: Expr) -> Expr | list[idioms.Extent]:
        if y.fact.shape is not None or self.soft_targets:
            return super().target_shape(op, y)
        shape = op.Shape(y)
        after = op.Slice(op.Slice(shape, [self.axis], [idioms.END]), [1], [idioms.END])
        return op.Concat(op.Slice(shape, [0], [self.axis]), after, axis=0)

    def labels(self, target: NDArray[Any]) -> NDArray[Any]:
        """Returns the labels that count towards the loss, flattened."""
        judged = target[..., int(self.shift) :]
        return np.extract(judged != IGNORED, judged)

    def demand(self, shape: Sequence[int], name: str) -> Demand:
        if (count := shape[self.axis]) == 1:
            raise Error(
                f"{name!r} has the shape {list(shape)}, which is one class. "
                "For one logit, use --loss bce."
            )
        if self.soft_targets:
            return Demand(
                lambda x: (x < 0) | (abs(x.sum(self.axis, keepdims=True) - 1) > 0.02),
                "soft targets are probabilities that add up to 1. For several labels, use "
                "--loss bce",
            )
        return Demand(
            lambda x: ((x < 0) | (x >= count)) & (x != IGNORED),
            f"{name!r} has {count} classes: a label is 0 to {count - 1}, or {IGNORED}",
        )

    def _aligned(self, op: Builder, target: Expr) -> Expr:
        """Shifts the targets left for `--shift`, which spares a sliced copy of the logits."""
        if not self.shift:
            return target
        later = op.Slice(target, [1], [idioms.END], [-1])
        padded = op.Pad(later, [*[0] * (2 * target.rank - 1), 1], IGNORED)
        return idioms.reshape(op, padded, idioms.extents(op, target))  # which proves its sizes

    def _logs(self, op: Builder, y: Expr) -> Expr:
        """Returns the log-probabilities, each times the weight of its class."""
        logs = op.LogSoftmax(y, axis=None if self.axis == -1 else self.axis)
        if self.class_weights is None:
            return logs
        after = y.rank - 1 - self.axis % y.rank
        return logs * op.Reshape(self._weights(op, y), [-1, *[1] * after])

    def _weights(self, op: Builder, y: Expr) -> Expr:
        try:
            weights = np.array(str(self.class_weights).split(","), np.float64)
        except ValueError:
            raise Error("--class-weights takes a number for each class, as in 1,2.5.") from None
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise Error("--class-weights must be finite, and not below zero.")
        if isinstance(count := y.shape[self.axis], int) and count != len(weights):
            raise Error(f"there are {count} classes, but {len(weights)} --class-weights.")
        return op(weights, y)

    def _smoothed(self, op: Builder, picked: Expr, logs: Expr) -> Expr:
        if not (share := self.label_smoothing):
            return picked
        return picked * (1 - share) + op.ReduceMean(logs, [self.axis]) * share


@dataclass(frozen=True)
class OfEmbeddings(Loss):
    """A loss that compares embeddings by their cosines, with one target for each."""

    temperature: float | None = None

    compares_rows = True

    def __post_init__(self) -> None:
        check_positive(self, "temperature")

    @property
    def scale(self) -> float:
        return 1 / (self.temperature or 0.05)

    def target_sizes(self, predicted: Sequence[_Size]) -> list[_Size]:
        return list(predicted[:1])


class Contrastive(OfEmbeddings):
    """Among the other rows of its batch, each embedding must find those with its own target."""

    @property
    def target_type(self) -> ir.DataType:
        return idioms.INT64

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        vectors = unit(op, pooled(op, y))
        numbers = idioms.positions(op, idioms.extent(op, target, 0))
        is_self, is_match = (op.Equal(op.Unsqueeze(x, [1]), x) for x in (numbers, target))
        scores = op.Gemm(vectors, vectors, transB=1, alpha=self.scale)
        logs = op.LogSoftmax(op.Where(is_self, -1e9, scores))
        wanted = idioms.cast(op, op.Xor(is_match, is_self), y)
        partners = op.ReduceSum(wanted, [1])
        return Terms(-op.ReduceSum(logs * wanted, [1]) / op.Max(partners, 1), op.Min(partners, 1))


LOSSES: dict[str, type[Loss]] = {
    "cross-entropy": CrossEntropy,
    "mse": MeanSquaredError,
    "bce": BinaryCrossEntropy,
    "contrastive": Contrastive,
}


@dataclass(frozen=True)
class Traced:
    """A loss that is a Python function of the outputs and the batch."""

    name: str = field(metadata=DERIVED)
    trace: Callable[[ir.Model, Batch], tuple[ir.Value, dict[str, str]]] = field(metadata=DERIVED)
    """Adds it to a model. Returns it, and the input that it added for each array that it reads."""
    batch: Batch = field(default_factory=dict, metadata=DERIVED)
    """The arrays that it may read, beside the model's inputs."""

    predicts_next_token = False


@dataclass(frozen=True)
class Asked:
    """What the flags say of the loss."""

    loss: str | Traced | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    """The settings that were given."""

    @property
    def kind(self) -> type[Loss] | None:
        """The class that `--loss` names."""
        if isinstance(name := self.loss, str) and name not in LOSSES:
            raise Error(f"the loss must be one of {tuple(LOSSES)}.{did_you_mean(name, LOSSES)}")
        return LOSSES[name] if isinstance(name, str) else None

    def make(self, usual: type[Loss] | None = None, **implied: Any) -> Loss | Traced | None:
        """Returns the loss, or None for the model's own. `implied` are the data's settings."""
        if (kind := self.kind or usual) is not None and not isinstance(self.loss, Traced):
            return kind.of(implied | dict(self.flags))
        for name in self.flags:
            if not isinstance(self.loss, Traced):
                raise Error(f"{flag(name)} needs --loss too.")
            if name == "sample_weights":
                raise Error("a loss function weighs the rows itself. Leave --sample-weights out.")
            raise _not_for(name, self.loss.name)
        return self.loss if isinstance(self.loss, Traced) else None


def settings_among(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that some loss takes, and that are not at their defaults."""
    defaults = {one.name: one.default for kind in LOSSES.values() for one in fields(kind)}
    return {n: x for n, x in given.items() if n in defaults and x not in (None, defaults[n])}


def _not_for(setting: str, loss: str) -> Error:
    owners = (name for name, kind in LOSSES.items() if setting in kind.__dataclass_fields__)
    return Error(f"{flag(setting)} is for --loss {next(owners)}, not for {loss}.")
