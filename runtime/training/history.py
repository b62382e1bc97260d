"""What a run has done so far, and what `train` returns."""

from dataclasses import dataclass, field

from acdc.passes.report import Narrowing
from acdc.runtime.training.plan import Plan


@dataclass(frozen=True)
class Epoch:
    """The losses at the end of an epoch. Epoch 0 is the validation before the first step."""

    number: int
    step: int
    loss: float | None
    """The mean over the epoch's batches, each as it was before its update."""
    validation_loss: float | None = None
    validation_accuracy: float | None = None


@dataclass
class History:
    losses: list[float] = field(default_factory=list, repr=False)
    """One for each step."""
    epochs: list[Epoch] = field(default_factory=list)
    trained: list[str] = field(default_factory=list, repr=False)
    parameters: int = 0
    resumed_at: int | None = None
    """The number of steps that came from a checkpoint."""
    files: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list, repr=False)
    """Those of a new head, in the order of its outputs."""
    columns: dict[str, str] = field(default_factory=dict, repr=False)
    """The column of the data that was taken for each role."""
    features: list[str] = field(default_factory=list, repr=False)
    """The values that were computed once, and kept for all epochs."""
    plan: Plan | None = None
    sample_losses: tuple[float, float] | None = None
    """Without validation: before and after the run, on the same batches of the training data."""
    narrowing: Narrowing | None = None
    kept_epoch: int | None = None
    """The one whose weights were written, if that is not the last."""

    @property
    def best(self) -> Epoch | None:
        """The earliest epoch with the lowest validation loss, not counting epoch 0."""
        judged = (
            epoch for epoch in self.epochs if epoch.number and epoch.validation_loss is not None
        )
        return min(judged, key=lambda epoch: epoch.validation_loss or 0, default=None)
