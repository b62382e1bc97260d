"""`--teacher`: another model's outputs are the targets."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir import exporters
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error, some
from acdc.passes.config.parts import PER_TOKEN, check_positive
from acdc.passes.training import predictions
from acdc.passes.training.losses import CrossEntropy, Hits, Loss, MeanSquaredError, Terms
from acdc.runtime.folders.description import Description, Kind
from acdc.runtime.objectives import embeddings
from acdc.runtime.objectives.objective import BY_ROW, BY_TOKEN, Head
from acdc.runtime.objectives.spans import both_ends
from acdc.runtime.objectives.task_spec import TaskSpec
from acdc.runtime.objectives.unlabelled import Unlabelled
from acdc.runtime.readers import Examples
from acdc.runtime.readers.examples import TARGET, Arrays

OF_TOKENS = (Kind.NEXT_TOKEN, Kind.MASKED, Kind.TAGGER, Kind.TRANSLATOR, Kind.SPANS)
_UNNAMED = re.compile(r"(LABEL_)?\d+")


@dataclass(frozen=True)
class Divergence(Loss):
    """The KL divergence times the squared temperature. A row of zeros is ignored."""

    temperature: float | None = None

    title = "KL divergence"

    def __post_init__(self) -> None:
        check_positive(self, "temperature")

    def terms(self, op: Builder, y: Expr, target: Expr) -> Terms:
        shares, heat = idioms.widened(op, target), self.temperature or 1
        gaps = op.Log(op.Max(shares, 1e-30)) - op.LogSoftmax(idioms.scaled(y, 1 / heat))
        terms = idioms.scaled(op.ReduceSum(shares * gaps, [-1]), heat**2)
        return Terms(terms, op.Round(op.ReduceSum(shares, [-1])))

    def hits(self, op: Builder, y: Expr, target: Expr) -> Hits:
        shares = idioms.widened(op, target)
        ours, theirs = (op.ArgMax(x, axis=-1, keepdims=0) for x in (y, shares))
        return Hits(op.Equal(ours, theirs), op.ReduceSum(shares, [-1], keepdims=0) > 0)


class Distillation(Unlabelled):
    """Learns a teacher's outputs: scores as distributions, and all else by its squared error."""

    task = "give what the teacher gives"
    architecture = BY_ROW
    usual_loss = Divergence
    other_losses = (CrossEntropy, MeanSquaredError)

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        assert spec.teacher is not None
        self.teacher = teacher = spec.teacher
        self.batch_size = 4 if teacher.kind in (Kind.NEXT_TOKEN, Kind.MASKED) else 32
        self.architecture = BY_TOKEN if teacher.kind == Kind.TAGGER else self.architecture
        kinds = {spec.model.kind, teacher.kind} - {Kind.UNKNOWN}
        if len(kinds) > 1 and not spec.head:
            hint = " Give --head auto." * (teacher.kind not in (*OF_TOKENS, Kind.ENCODER))
            raise Error(
                f"it is {spec.model.kind.value}, and the teacher {teacher.kind.value}.{hint}"
            )

    def settle(self, data: Examples | Arrays | None) -> None:
        teacher, asked = self.teacher, self.spec.loss
        has_classes = teacher.kind in OF_TOKENS or (teacher.kind, teacher.rank) == (
            Kind.CLASSIFIER,
            2,
        )
        is_one_of = has_classes and teacher.problem_type in (None, "single_label_classification")
        if asked.kind is not None and issubclass(asked.kind, CrossEntropy):
            self.loss = Divergence.of(asked.flags)
        else:
            self.loss = self.chosen_loss(Divergence if is_one_of else MeanSquaredError)
        if not isinstance(self.loss, Loss):
            raise Error("--teacher has a loss of its own. Leave the function out.")
        if self.spec.head:
            if not (size := teacher.width) or self.spec.head not in ("auto", size):
                raise Error(
                    f"the teacher has {size or 'an unknown number of'} classes, not that head."
                )
            pooling = (
                PER_TOKEN if teacher.kind == Kind.TAGGER else self.spec.declared_pooling or "mean"
            )
            self.head = Head(size, tuple(teacher.classes) * (len(teacher.classes) == size), pooling)
        self._order = _order(list(self.classes), teacher)

    def prediction(self, op: Builder, y: Expr) -> Expr:
        return compared(op, y, self.spec)

    @property
    def embeds(self) -> bool:
        return _embeds(self.spec)

    def taught(self, y: NDArray[Any], batch: Arrays) -> NDArray[Any]:
        """The target, from what the teacher gave for that batch."""
        y = y[..., self._order]
        if not isinstance(self.loss, Divergence):
            return y
        logs = y.astype(np.float32) / np.float32(self.loss.temperature or 1)
        if self.teacher.kind == Kind.SPANS:
            logs = np.where(batch.get(exporters.MASK, np.ones((1, 1)))[:, None], logs, -np.inf)
        shares = np.exp(logs - logs.max(-1, keepdims=True))
        shares /= shares.sum(-1, keepdims=True)
        if y.ndim == 3 and self.teacher.kind != Kind.SPANS:
            shares *= self._counted(batch, y.shape[:2])[..., None]
        return np.asarray(shares)

    def marks(self, batch: Arrays) -> dict[int, str]:
        if self.teacher.kind == Kind.NEXT_TOKEN and TARGET in batch:
            return dict.fromkeys((np.flatnonzero(batch[TARGET][0, 1:] >= 0) + 1).tolist(), "")
        return {}

    @property
    def problem_type(self) -> str | None:
        return self.teacher.problem_type

    def _counted(self, batch: Arrays, shape: tuple[int, ...]) -> NDArray[Any]:
        if TARGET not in batch:
            return batch.get(exporters.MASK, np.ones(shape)) > 0
        is_wanted = batch[TARGET] >= 0
        if self.teacher.kind == Kind.TRANSLATOR:
            return np.asarray(is_wanted)
        return np.pad(is_wanted[:, 1:], ((0, 0), (0, 1)))


def compared(op: Builder, y: Expr, spec: TaskSpec) -> Expr:
    """What of a student's output, or of a teacher's, the loss reads."""
    if spec.model.kind == Kind.SPANS:
        return both_ends(op, y)
    if _embeds(spec):
        return embeddings.embedding(op, y, spec)
    found = predictions.logits(op, y, "Softmax") or predictions.logits(op, y, "Sigmoid")
    return y if found is None else found.value


def _embeds(spec: TaskSpec) -> bool:
    return spec.model.kind == Kind.ENCODER and not spec.head and spec.request.takes_tokens


def _order(classes: list[str], teacher: Description) -> list[int] | slice:
    """Where the teacher has each of the student's classes."""
    ours, theirs = ([name.casefold() for name in one] for one in (classes, teacher.classes))
    is_named = all(
        one and not all(map(_UNNAMED.fullmatch, one)) for one in (classes, teacher.classes)
    )
    if not is_named or ours == theirs or teacher.kind not in (Kind.CLASSIFIER, Kind.TAGGER):
        return slice(None)
    if sorted(ours) != sorted(theirs):
        raise Error(
            f"its classes are {some(classes, 4)}, and the teacher's {some(teacher.classes, 4)}. "
            "Give --head auto."
        )
    return list(map(theirs.index, ours))
