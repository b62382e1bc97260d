"""What is to be learnt: the objective, the prepared model, and data that fits both."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters
from acdc.ir.errors import Error, in_file
from acdc.passes.config.options import Options
from acdc.passes.gradients import efficient
from acdc.passes.gradients.efficient import packing
from acdc.passes.pipeline import has_foreign_passes
from acdc.passes.training import loss_pass
from acdc.passes.training.loss_pass import SAMPLE_WEIGHT
from acdc.passes.training.losses import CrossEntropy, Loss, Traced
from acdc.runtime import objectives
from acdc.runtime.engine import Engine
from acdc.runtime.folders.description import Kind
from acdc.runtime.folders.export import Export
from acdc.runtime.objectives.distillation import Distillation
from acdc.runtime.objectives.given import Given
from acdc.runtime.objectives.next_token import NextToken
from acdc.runtime.readers import DataKind, DataPaths, Examples, arrays
from acdc.runtime.readers.arrays import Arrays, Data
from acdc.runtime.replicas.world import World
from acdc.runtime.training import causality, task_setup
from acdc.runtime.training.batches import Collated, Iterated, Rows, first_rows
from acdc.runtime.training.data import Dataset
from acdc.runtime.training.evaluation import Predictor
from acdc.runtime.training.prepared import Prepared
from acdc.runtime.training.settings import Settings
from acdc.runtime.training.signature import Prediction, Signature
from acdc.runtime.training.teacher import Teacher

Source = Dataset | Collated | Iterated
_Read = Arrays | Examples | Iterated
_BALANCED = "balanced"


class Task:
    def __init__(
        self,
        export: Export,
        data: Data,
        options: Options,
        settings: Settings,
        engine: Engine,
        world: World,
    ) -> None:
        goal, paths = settings.goal, DataPaths.of(data)
        self._world, self.warnings = world, list[str]()
        self._teacher = None if goal.teacher is None else Teacher(goal, engine)
        is_file = paths is not None and paths.kind != DataKind.ARRAYS
        taught = self._teacher.spec.model if self._teacher else None
        spec = task_setup.task_spec(export, goal, taught, has_own_targets=not is_file)
        with in_file(paths):
            self.objective = objective = objectives.choose(spec, paths if is_file else None)
            self.read = read = self._read(paths or data, repeats=settings.schedule.epochs > 1)
            if not is_file and goal.reading != type(goal.reading)():
                raise Error(
                    "--processor, --column and --max-length are for texts, tables and images."
                )
            objective.settle(None if isinstance(read, Iterated) else read)
        options = task_setup.options_for(objective, options)
        self.prepared = Prepared(export, options, settings.pipeline)
        self.warnings += self.prepared.warnings
        with in_file(export.path):
            self.output = task_setup.judged_output(self.prepared.model, objective, goal)
            self.model, self._y = task_setup.judged(
                self.prepared.model, self.output, objective.prediction
            )
            """The prepared one, with the value that the loss judges."""
            is_paired = isinstance(objective.loss, Loss) and objective.loss.compares_rows
            if settings.batch_size or is_paired:
                self.warnings += task_setup.open_batch(self.model, settings.batch_size, world.size)
        self._loss, self._is_stock = objective.loss, not has_foreign_passes(settings.pipeline)
        self._signature = Signature(
            self.model, None if self._teacher else self._loss, lambda: spec.model.config
        )
        self._signature.is_taught = self._teacher is not None
        with in_file(paths):
            source = self._source(read)
            self.sample = source if isinstance(source, Dataset) else source.sample()
        self._predictor = partial(Predictor, self.model, self._y, options, engine)
        self._is_tried, self._paths = False, paths
        with in_file(export.path):
            proven = self._condense(options)
        with in_file(paths):
            self._try(proven, source)
            self.training = self._checked(read, source, paths or data)
            self._balance(source)
        self.options = options.with_flags(
            loss=self._loss, grad=(self._y,), is_causal=self._is_causal
        )

    @property
    def identifying_output(self) -> str:
        """The output of the model from which the loss is computed."""
        is_own = any(value.name == self._y for value in self.prepared.model.graph.outputs)
        return self._y if is_own else self.output

    @cached_property
    def trainable(self) -> dict[str, ir.TensorProtocol]:
        return self.prepared.trainable(self.model)

    def explain_failure(self) -> None:
        """Raises the error of a model that cannot run on the first rows, if it was not tried."""
        if not self._is_tried:
            with in_file(self._paths):
                self._predictor().trial(self.sample)

    def validation(self, data: Data) -> Rows | Iterated:
        with in_file(paths := DataPaths.of(data, "validation")):
            read = self._read(paths or data, repeats=True)
            return self._checked(read, self._source(read), paths or data)

    def _read(self, data: DataPaths | Data, repeats: bool) -> _Read:
        if not isinstance(data, DataPaths | Mapping):
            return Iterated(data, self._world, repeats)  # type: ignore[arg-type]
        if isinstance(data, Mapping) or data.kind == DataKind.ARRAYS:
            return arrays.read(data)
        if isinstance(self.objective, Given):
            raise Error("the training data is in arrays, so this must be too.")
        examples = objectives.read(self.objective, data)
        self.warnings += (f"{data.name}: {warning}" for warning in examples.warnings())
        return examples

    def _source(self, read: _Read) -> Source:
        objective, signature = self.objective, self._signature
        if isinstance(read, Iterated):
            read.signature = signature
            return read
        if isinstance(read, Examples):
            self._number(read)
            return Collated(read, objective, signature)
        return Dataset(objective.numbered(read), signature)

    def _number(self, examples: Examples) -> None:
        """Sets the examples' numeric targets. Done again once the trial has counted classes."""
        loss, y, own = self._signature.loss, self._signature.prediction, self._signature.labels
        axis = loss.axis if isinstance(loss, CrossEntropy) else -1
        count = y.shape[axis] if y and loss and len(y.shape) > 1 else None
        examples.targets = targets = self.objective.targets(examples, count)
        if targets is None:
            return
        if own is not None and not self.objective.head:
            examples.targets = own[targets]
        elif y and loss and targets.dtype.kind == "f" and (demand := loss.demand(y.shape, y.name)):
            examples.labels.refuse(demand.is_broken(targets), demand.text)

    def _condense(self, options: Options) -> Prediction | None:
        """Shortens a language model once, for the step and the evaluator alike.

        Returns its prediction's type and shape for the first rows, if those are proven.
        """
        is_language = isinstance(self._loss, Loss) and self._loss.predicts_next_token
        if not (is_language and efficient.suits(self.model, options) and self._is_stock):
            return None
        feeds, rows = first_rows(self.sample)
        self._signature.emptied = {name: feeds[name].shape for name in self.sample.caches}
        fact = task_setup.condense(self.model, self._y, self._signature.emptied, options, feeds)
        if fact.dtype is None or fact.static_shape is None:
            return None
        return Prediction(self._y, fact.static_shape, fact.dtype.numpy(), rows)

    def _may_be_packed(self) -> bool:
        """Whether the model is said to predict the next token, and takes nothing but tokens."""
        objective, sample, inputs = self.objective, self.sample, self.model.graph.inputs
        is_said = isinstance(objective, NextToken) or objective.spec.model.is_declared_causal
        is_language = isinstance(self._loss, Loss) and self._loss.predicts_next_token
        fed = [v for v in inputs if v.name in sample.names or not v.is_initializer()]
        takes_tokens = exporters.TOKENS in sample.names and all(
            value.name in sample.caches or packing.is_per_token(value) for value in fed
        )
        return is_said and is_language and takes_tokens and self._is_stock

    def _try(self, proven: Prediction | None, source: Source) -> None:
        """Fits the loss to the prediction for the first rows. Runs the model unless `proven`."""
        sample, signature, loss = self.sample, self._signature, self._loss
        is_suspect = isinstance(self.objective, NextToken)
        is_suspect &= not self.objective.spec.model.is_declared_causal
        predictor = cache(self._predictor)
        if (y := proven) is None or is_suspect:
            y, self._is_tried = predictor().trial(sample), True
        if is_suspect:
            causality.refuse_copying(predictor(), sample)
        self._is_causal = self._may_be_packed() and causality.is_confirmed(predictor(), sample, y)
        tokens = first_rows(sample)[0].get(exporters.TOKENS)
        signature.prediction, signature.tried_length = (
            y,
            None if tokens is None else tokens.shape[-1],
        )
        if loss is None and y.shape:
            raise Error(f"{y.name!r} is no scalar, so it is no loss. Give --loss, or --grad.")
        if isinstance(loss, CrossEntropy):
            loss = self._fitted_to_classes(loss, y)
        if isinstance(loss, Traced):
            extras = {name: x for name, x in sample.extras.items() if x.dtype.kind in "biuf"}
            forms = {n: _form(x, y.dtype, isinstance(source, Dataset)) for n, x in extras.items()}
            loss = replace(loss, batch=forms)
            _, read = loss.trace(loss_pass.builder_for(self.model.clone()).model, forms)
            signature.extras = {name: (fed, forms[name][0].numpy()) for name, fed in read.items()}
        elif loss and SAMPLE_WEIGHT in sample.extras:
            loss = replace(loss, sample_weights=True)
            signature.extras = {SAMPLE_WEIGHT: (SAMPLE_WEIGHT, np.dtype(np.float32))}
        self._loss = loss
        signature.loss = loss if signature.loss and isinstance(loss, Loss) else None

    def _fitted_to_classes(self, loss: CrossEntropy, y: Prediction) -> Loss:
        sample, kind = self.sample, self.objective.spec.model.kind
        if not loss.shift and sample.repeats_tokens:
            raise Error(
                f"its labels repeat {exporters.TOKENS!r}, so the model would learn to copy. Give "
                "--shift, to predict the next token."
            )
        has_tokens = kind == Kind.UNKNOWN and self.objective.request.takes_tokens
        if has_tokens and len(y.shape) > 2 and sample.targets.ndim == 1:
            raise Error(f"each row has one label, but {y.name!r} is for each token. Give --head.")
        if sample.targets.shape[1:] == y.shape[1:] and max(y.shape[1:], default=1) > 1:
            loss = replace(loss, soft_targets=True)
        if len(y.shape) <= 2:
            return loss
        fitting = () if loss.soft_targets else sample.class_axes(y.shape)
        return loss_pass.with_class_axis(self.model, loss, self._y, fitting)

    def _checked(self, read: _Read, source: Source, data: DataPaths | Data) -> Rows | Iterated:
        if isinstance(source, Dataset):
            source.fit_loss()
        elif isinstance(read, Examples):
            self._number(read)
        if not isinstance(source, Dataset):
            source.sample()
        if self._teacher is None:
            return source
        assert isinstance(self.objective, Distillation) and self._signature.prediction
        if isinstance(source, Iterated):
            raise Error("--teacher needs a file or arrays. Put its outputs into your batches.")
        target = Signature(self.model, self._loss, dict).target
        assert target is not None
        return self._teacher.teaching(
            self.objective, source, data, target, self._signature.prediction
        )

    def _balance(self, source: Source) -> None:
        """Computes `--class-weights balanced` from the labels, as scikit-learn does."""
        y, loss, own = self._signature.prediction, self._loss, self._signature.labels
        if y is None or not isinstance(loss, CrossEntropy) or loss.class_weights != _BALANCED:
            return
        targets = source.targets if isinstance(source, Dataset | Collated) else None
        if targets is None or loss.soft_targets:
            raise Error("--class-weights balanced needs a file with labels. Give the weights.")
        if isinstance(source, Collated) and own is not None:
            targets = (targets[:, None] == own).argmax(1)
        counts = np.bincount(loss.labels(targets).astype(np.int64), minlength=y.shape[loss.axis])
        weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
        self._loss = replace(loss, class_weights=",".join(map(str, weights.tolist())))


def _form(array: NDArray[Any], real: np.dtype[Any], is_fixed: bool) -> tuple[ir.DataType, ir.Shape]:
    """Returns the type and shape to declare for an array. Floats take the type `real`."""
    dtype = {"b": np.dtype(bool), "f": real}.get(array.dtype.kind, np.dtype(np.int64))
    sizes = [size if axis and is_fixed else None for axis, size in enumerate(array.shape)]
    return ir.DataType.from_numpy(dtype), ir.Shape(sizes)
