"""What is to be learnt: the data, read and checked, and the options that it settles."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters, walk
from acdc.ir.errors import Error, in_file
from acdc.passes.config.options import Options
from acdc.passes.gradients.selection import first_float_output, unzipped
from acdc.passes.result import Result, compile_loaded
from acdc.passes.training import head, losses, objective
from acdc.passes.training.objective import SAMPLE_WEIGHT
from acdc.passes.training.predictions import class_labels
from acdc.runtime import readers
from acdc.runtime.engine import Engine
from acdc.runtime.readers import Examples, arrays
from acdc.runtime.readers.arrays import Arrays, Data
from acdc.runtime.readers.examples import TARGET
from acdc.runtime.readers.labels import Labels
from acdc.runtime.replicas.world import World
from acdc.runtime.training.batches import Collated, Iterated
from acdc.runtime.training.data import Dataset
from acdc.runtime.training.evaluation import Evaluator
from acdc.runtime.training.history import History
from acdc.runtime.training.original import Original, State
from acdc.runtime.training.plan import Plan
from acdc.runtime.training.signature import Signature

FIRST_OUTPUT = ""
"""As `grad`: the first float output, or without a loss the first scalar one."""
UNSETTLED = "?"
"""As `loss`, when none was given. The data may imply one, to which other flags then apply."""

Source = Dataset | Collated | Iterated
_Read = Arrays | Examples | Iterated
_BALANCED = "balanced"
_EMBEDDING = "sentence_embedding"  # pooled already, as the model was trained to be


class Task:
    def __init__(
        self, original: Original, options: Options, plan: Plan, engine: Engine, world: World
    ) -> None:
        self._original, self._plan, self._engine, self._world = original, plan, engine, world
        self.options, self.batch_size = options, plan.batch_size
        self._cut: tuple[str, ...] = ()
        self._inputs = original.given.graph.inputs
        outputs = map(unzipped, original.given.graph.outputs)
        folder = original.folder
        self._request = readers.Request(
            inputs={walk.name(v): v for v in self._inputs if not v.is_initializer()},
            output_rank=next((len(v.shape) for v in outputs if v.shape is not None), None),
            processor=plan.processor or str(folder.root if folder else "."),
            config=lambda: folder.config if folder else {},
            columns=plan.columns,
            max_length=plan.max_length,
            classifies=plan.head is not None,
        )

    def training(self, data: Data, history: History) -> Source:
        """This comes first, since it settles the head and the loss."""
        with in_file(arrays.path_of(data)):
            read = self._read(data, history, repeats=self._plan.epochs > 1)
            if isinstance(read, Examples):
                history.columns = read.columns
                if read.features:
                    self._request = replace(self._request, features=read.features)
            elif self._plan.processor or self._plan.columns or self._plan.max_length:
                raise Error(
                    "--processor, --column and --max-length are for texts, tables and images."
                )
            self._choose_loss(read)
            self._choose_head(read)
        history.classes = list(self.options.classes)
        self._choose_prediction()
        self._signature = Signature(self._original.model, self.options, self._request.config)
        with in_file(arrays.path_of(data)):
            source = self._source(read)
            self._try(source)
            self._check(read, source)
            if self._balances:
                self._balance(source)
        return source

    def validation(self, data: Data, history: History) -> Source:
        with in_file(arrays.path_of(data)):
            source = self._source(read := self._read(data, history, repeats=True))
            self._check(read, source)
        return source

    def cut_at(self, names: Sequence[str]) -> None:
        """From now on, validation is fed these values."""
        self._cut = tuple(names)

    def evaluator(self, state: State) -> Evaluator:
        return Evaluator(self._forward(state, with_loss=True), self.options, self._engine)

    def _forward(self, state: State, with_loss: bool) -> Result:
        """The pipeline that makes the step makes this too, so that both compute the same."""
        model = self._original.with_state(state, merge=False)
        with in_file(self._original.path):
            options = self.options.for_evaluation(with_loss)
            options = replace(options, cut=self._cut, outputs=options.grad if self._cut else ())
            return compile_loaded(model, None, options, self._plan.pipeline)

    def _read(self, data: Data, history: History, repeats: bool) -> _Read:
        if (path := arrays.path_of(data)) is None and not isinstance(data, Mapping):
            return Iterated(data, self._world, repeats)  # type: ignore[arg-type]
        if path is None or not readers.is_readable(path):
            return arrays.read(data)  # type: ignore[arg-type]
        examples = readers.read(path, self._request)
        history.warnings += (f"{path.name}: {warning}" for warning in examples.warnings())
        return examples

    def _choose_loss(self, read: _Read) -> None:
        options = self.options
        given = None if options.loss == UNSETTLED else options.loss
        self._balances = options.class_weights == _BALANCED
        if isinstance(read, Examples):
            loss = given or read.kind.loss
            if loss == "cross-entropy" and read.labels.are_measures and read.labels.names:
                raise Error(
                    "its labels are not whole numbers. To predict a number, give --loss mse."
                )
            if not read.labels.names and not options.traced_loss and loss != read.kind.loss:
                raise Error(f"such data is for --loss {read.kind.loss}, not {loss}.")
            is_shifted = options.shift or (read.kind.shift and not options.traced_loss)
            options = replace(options, loss=loss, shift=is_shifted, pooled=bool(read.labels.names))
            self.batch_size = self.batch_size or read.kind.batch_size
        else:
            options = replace(options, loss=given or ("cross-entropy" if self._plan.head else None))
        self.options = replace(options, class_weights=None) if self._balances else options

    def _choose_head(self, read: _Read) -> None:
        wanted, options = self._plan.head, self.options
        self._has_classes = options.loss in ("cross-entropy", "contrastive") or (
            options.traced_loss is not None
            and isinstance(read, Examples)
            and not read.labels.are_measures
        )
        if wanted is None:
            return
        count = None if isinstance(wanted, str) else wanted
        targets = None if isinstance(read, Examples | Iterated) else read.get(TARGET)
        if isinstance(read, Examples):
            classes = read.labels.classes(count) if self._has_classes else []
            count = len(classes) or count or 1
        elif targets is not None and targets.dtype.kind == "U":
            count = len(classes := _labels(targets).classes(count))
        elif count is not None:
            classes = []
        elif targets is None or options.traced_loss:
            raise Error("--head auto cannot count the classes of such data. Give their number.")
        elif self._has_classes and targets.dtype.kind in "iu":
            classes, count = [], int(targets.max()) + 1
        else:
            classes, count = [], targets.shape[-1] if targets.ndim > 1 else 1
        self.options = replace(options, head=count, classes=tuple(classes))

    def _choose_prediction(self) -> None:
        options, original = self.options, self._original
        original.pose(options)
        name = options.grad[0]
        outputs = [value.name for value in original.model.graph.outputs]
        if options.loss == "contrastive" and _EMBEDDING in outputs:
            name = name or _EMBEDDING
        if options.head and name and name != outputs[0]:
            raise Error("with --head, the loss judges the head. Leave --grad out.")
        with in_file(original.path):
            name = name or first_float_output(original.model, scalar=options.loss is None)
        self.options = replace(options, grad=(name,))

    def _source(self, read: _Read) -> Source:
        if isinstance(read, Iterated):
            read.signature = self._signature
            return read
        if isinstance(read, Examples):
            source = Collated(read, self._signature)
            if read.labels.names:
                source.beside[TARGET] = self._targets(read.labels)
            if read.weights:
                source.beside[SAMPLE_WEIGHT] = np.array(read.weights)
            return source
        if self.options.classes and read.get(TARGET, np.zeros(())).dtype.kind == "U":
            read[TARGET] = self._targets(_labels(read[TARGET])).reshape(read[TARGET].shape)
        return Dataset(read, self._signature)

    def _targets(self, labels: Labels) -> NDArray[Any]:
        if not self._has_classes:
            return labels.values()
        if self.options.loss == "contrastive":
            return np.array(labels.codes)
        own, y, kind = self._signature.labels, self._signature.prediction, self._signature.loss
        count = y.shape[kind.class_axis] if y and isinstance(kind, losses.OfClasses) else None
        if count == 1:
            raise Error("the model gives one number for each row. Give --loss mse, or bce.")
        numbers = labels.numbered(self._class_names(), count)
        return numbers if own is None else own[numbers]

    def _class_names(self) -> list[str]:
        model, folder = self._original.model, self._original.folder
        if (own := class_labels(model)) is not None:
            return list(map(str, own.tolist()))
        with suppress(KeyError, TypeError, ValueError):
            return list(map(str, json.loads(model.metadata_props[head.CLASSES])))
        return folder.classes if folder and not self.options.head else []

    def _try(self, source: Source) -> None:
        """Runs the model on the first rows, and fits the loss to what it gives."""
        sample, signature = (
            source if isinstance(source, Dataset) else source.sample(),
            self._signature,
        )
        forward = self._forward({}, with_loss=False)
        y = Evaluator(forward, self.options, self._engine).predict(sample)
        options, extras = self.options, sample.extras
        has_labels = isinstance(source, Collated) and TARGET in source.beside
        is_judged_whole = signature.loss and options.loss != "contrastive"
        if has_labels and is_judged_whole and self._request.takes_tokens and len(y.shape) > 2:
            raise Error(f"each row has one label, but {y.name!r} is for each token. Give --head.")
        if options.loss == "cross-entropy" and not options.shift and sample.repeats_tokens:
            raise Error(
                f"its labels repeat {exporters.TOKENS!r}, so the model would learn to copy. Give "
                "--shift, to predict the next token."
            )
        if isinstance(signature.loss, losses.OfClasses):
            if sample.targets.shape[1:] == y.shape[1:] and max(y.shape[1:], default=1) > 1:
                options = replace(options, soft_targets=True)
            if len(y.shape) > 2:
                fitting = () if options.soft_targets else sample.class_axes(y.shape)
                options = replace(
                    options, class_axis=objective.class_axis(forward.model, options, fitting)
                )
        elif options.loss is None and y.shape:
            raise Error(f"{y.name!r} is no scalar, so it is no loss. Give --loss, or --grad.")
        if options.traced_loss:
            is_fixed = isinstance(source, Dataset)
            forms = {
                n: _form(x, y.dtype, is_fixed) for n, x in extras.items() if x.dtype.kind in "biuf"
            }
            self.options = options = replace(options, batch=forms)
            read = self._forward({}, with_loss=True).report.batch_inputs
            signature.extras = {name: (fed, forms[name][0].numpy()) for name, fed in read.items()}
        elif signature.loss and SAMPLE_WEIGHT in extras:
            options = replace(options, sample_weights=True)
            signature.extras = {SAMPLE_WEIGHT: (SAMPLE_WEIGHT, np.dtype(np.float32))}
        self.options, signature.prediction = options, y
        signature.loss = losses.chosen(options)

    def _check(self, read: _Read, source: Source) -> None:
        if isinstance(source, Dataset):
            source.fit_loss()
            return
        if isinstance(read, Examples) and isinstance(source, Collated) and read.labels.names:
            source.beside[TARGET] = targets = self._targets(read.labels)
            y, kind = self._signature.prediction, self._signature.loss
            if y and kind and not self._has_classes and (demand := kind.demand(y.shape, y.name)):
                read.labels.refuse(demand.is_broken(targets), demand.text)
        source.sample()

    def _balance(self, source: Source) -> None:
        """Each class then counts alike, as in scikit-learn."""
        y, kind = self._signature.prediction, self._signature.loss
        has_labels = isinstance(source, Dataset) or (
            isinstance(source, Collated) and TARGET in source.beside
        )
        if y is None or not isinstance(kind, losses.CrossEntropy) or not has_labels:
            raise Error("--class-weights balanced needs a file with labels. Give the weights.")
        targets = source.targets if isinstance(source, Dataset) else source.beside[TARGET]  # type: ignore[union-attr]
        if isinstance(source, Collated) and self._signature.labels is not None:
            targets = (targets[:, None] == self._signature.labels).argmax(1)
        counts = np.bincount(
            kind.labels(targets).astype(np.int64), minlength=y.shape[kind.class_axis]
        )
        weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
        self.options = replace(self.options, class_weights=",".join(map(str, weights.tolist())))


def _labels(words: NDArray[Any]) -> Labels:
    labels = Labels()
    for place, word in enumerate(words.flat):
        labels.add(str(word), f"element {place} of {TARGET!r}")
    return labels


def _form(array: NDArray[Any], real: np.dtype[Any], is_fixed: bool) -> tuple[ir.DataType, ir.Shape]:
    """Floats take the type of the model's output."""
    dtype = {"b": np.dtype(bool), "f": real}.get(array.dtype.kind, np.dtype(np.int64))
    sizes = [size if axis and is_fixed else None for axis, size in enumerate(array.shape)]
    return ir.DataType.from_numpy(dtype), ir.Shape(sizes)
