"""`--teacher`: a second model, which runs on each batch to give its targets."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acdc.ir.errors import Error, in_file
from acdc.passes.config.options import Options
from acdc.runtime import objectives
from acdc.runtime.engine import Engine
from acdc.runtime.folders.export import Export
from acdc.runtime.objectives.distillation import OF_TOKENS, Distillation, compared
from acdc.runtime.objectives.unlabelled import Unlabelled
from acdc.runtime.readers import DataPaths, arrays
from acdc.runtime.readers.arrays import Arrays, Data
from acdc.runtime.training import task_setup
from acdc.runtime.training.batches import Collated
from acdc.runtime.training.data import Dataset
from acdc.runtime.training.evaluation import Predictor
from acdc.runtime.training.settings import Goal
from acdc.runtime.training.signature import Prediction, Signature


class Teacher:
    def __init__(self, goal: Goal, engine: Engine) -> None:
        assert goal.teacher is not None
        self.export = export = Export(goal.teacher)
        self.spec = spec = task_setup.task_spec(export, Goal(reading=goal.reading))
        with in_file(export.path):
            view = partial(compared, spec=spec)
            model, y = task_setup.judged(export.model, spec.model.output, view)
            self.predictor = Predictor(model, y, Options(), engine)
        self._signature = Signature(model, None, lambda: spec.model.config)
        self._signature.is_taught = True

    def teaching(
        self,
        objective: Distillation,
        student: Dataset | Collated,
        data: DataPaths | Data,
        target: str,
        wanted: Prediction,
    ) -> "Taught":
        """Returns the student's rows with the teacher's targets. `wanted` is its own trial."""
        own = self._rows(objective, student, data)
        with in_file(self.export.path):
            found = self.predictor.trial(own if isinstance(own, Dataset) else own.sample())
            if own.fixed_batch not in (None, student.fixed_batch) or own.rows != student.rows:
                raise Error("it cannot take the student's batches. Export it with a dynamic batch.")
            if found.shape[-1:] != wanted.shape[-1:] or len(found.shape) != len(wanted.shape):
                raise Error(
                    f"it gives the shape {list(found.shape)}, and the student "
                    f"{list(wanted.shape)}. --head auto gives the student as many outputs."
                )
        return Taught(student, own, self, objective, target, wanted.dtype)

    def _rows(
        self, objective: Distillation, student: Dataset | Collated, data: DataPaths | Data
    ) -> Dataset | Collated:
        """Returns the teacher's rows, read with its own tokenizer or image settings if any."""
        if isinstance(student, Dataset):
            return Dataset(arrays.read(data), self._signature)  # type: ignore[arg-type]
        ours, theirs = objective.request, replace(self.spec.request, processor=self._folder)
        if not theirs.has_processor:
            return Collated(student.examples, objective, self._signature)
        if self.spec.model.kind in OF_TOKENS:
            if ours.tokenizer.get_vocab() != theirs.tokenizer.get_vocab():
                raise Error(
                    "the teacher has other tokens, so its scores for each cannot be learnt."
                )
            return Collated(student.examples, objective, self._signature)
        reading = replace(self.spec.reading, processor=self._folder)
        reader = Unlabelled(replace(self.spec, reading=reading))
        assert isinstance(data, DataPaths)
        return Collated(objectives.read(reader, data), reader, self._signature)

    @property
    def _folder(self) -> str:
        return str(self.export.folder.root if self.export.folder else "")


class Taught:
    """The student's rows, with what the teacher gives for them."""

    def __init__(
        self,
        student: Dataset | Collated,
        own: Dataset | Collated,
        teacher: Teacher,
        objective: Distillation,
        target: str,
        dtype: np.dtype[Any],
    ) -> None:
        self.rows, self.fixed_batch, self.lengths = (
            student.rows,
            student.fixed_batch,
            student.lengths,
        )
        self._student, self._own, self._teacher, self._objective = student, own, teacher, objective
        self._target, self._dtype = target, dtype

    def batch(self, rows: NDArray[Any], training: bool) -> Arrays:
        student, feeds = self._student, self._student.batch(rows, training)
        y = self._teacher.predictor(self._own.batch(rows, training=False))
        read = student.examples.arrays(rows.tolist()) if isinstance(student, Collated) else feeds
        return feeds | {self._target: self._objective.taught(y, read).astype(self._dtype)}

    def digest(self) -> str:
        return self._student.digest() + self._teacher.export.digest
