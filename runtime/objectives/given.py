"""Arrays and batches, which hold their own targets."""

from acdc.ir.errors import Error
from acdc.passes.training.losses import CrossEntropy, Loss
from acdc.runtime.objectives.objective import BY_ROW, Head, Objective
from acdc.runtime.readers import Examples
from acdc.runtime.readers.examples import TARGET, Arrays
from acdc.runtime.readers.labels import Labels


class Given(Objective):
    task = "fit the given arrays"
    architecture = BY_ROW
    usual_loss = None
    other_losses = (Loss,)

    def settle(self, data: Examples | Arrays | None) -> None:
        assert not isinstance(data, Examples)
        wanted = self.spec.head
        self.loss = loss = self.chosen_loss(CrossEntropy if wanted else None)
        if wanted is None:
            return
        count, classes = None if isinstance(wanted, str) else wanted, []
        targets = None if data is None else data.get(TARGET)
        if targets is not None and targets.dtype.kind == "U":
            count = len(classes := Labels.of(targets).classes(count))
        elif count is None:
            if targets is None or not isinstance(loss, Loss):
                raise Error("--head auto cannot count the classes of such data. Give their number.")
            width = targets.shape[-1] if targets.ndim > 1 else 1
            are_classes = loss.target_type is not None and targets.dtype.kind in "iu"
            count = int(targets.max()) + 1 if are_classes else width
        self.head = Head(count, tuple(classes), self.spec.declared_pooling)
