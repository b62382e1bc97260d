"""Arrays, checked against a model before the first step, and cut into batches."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters
from acdc.ir.errors import Error, did_you_mean, some
from acdc.ir.printer import type_text
from acdc.passes.training.loss_pass import SAMPLE_WEIGHT
from acdc.passes.training.losses import IGNORED, CrossEntropy
from acdc.passes.training.modes import is_training_switch
from acdc.runtime.readers.arrays import Arrays
from acdc.runtime.training.signature import Signature, is_open

_CHUNK_BYTES = 1 << 24
_ENOUGH = 6  # equal tokens to rule out chance
_THEIR_TARGET = "labels"  # in the batches of transformers' collators


class Dataset:
    """The rows of `arrays`, as feeds for a model's inputs and for its loss."""

    lengths: NDArray[Any] | None = None

    def __init__(self, arrays: Arrays, signature: Signature, is_batch: bool = False) -> None:
        """Checks the arrays. With `is_batch`, sizes may vary, and extras need no row axis."""
        self._signature, self._is_batch = signature, is_batch
        self._inputs, self._target = signature.inputs, signature.target
        self._labels = None if _THEIR_TARGET in self._inputs else arrays.get(_THEIR_TARGET)
        arrays = arrays | signature.for_decoder(arrays, self._labels)
        self._arrays = dict(arrays)
        if self._target and self._target not in arrays and _THEIR_TARGET not in self._inputs:
            self._arrays = {self._target if n == _THEIR_TARGET else n: x for n, x in arrays.items()}
        self._types: dict[str, np.dtype[Any]] = {}
        self.caches: list[str] = []
        self._switches: list[str] = []
        self._check_names()
        self._batch_axes = self._put_rows_first()
        self.rows = self._count_rows()
        if (target := self._target) is not None and signature.labels is not None:
            self._arrays[target] = _class_numbers(self._arrays[target], signature.labels, target)
        implied = signature.implied_sizes if self.caches else {}
        self._sizes = {label: (size, "the model") for label, size in implied.items()}
        self.fixed_batch: int | None = None
        self._batch_names: set[str | None] = set()
        for name in (name for name in arrays if name in self._inputs):
            self._fit_input(name, self._inputs[name])
        if signature.prediction is not None:
            self.fit_loss()

    @property
    def extras(self) -> Arrays:
        """The arrays that are neither inputs nor the target."""
        own = {*self._inputs, self._target}
        return {name: array for name, array in self._arrays.items() if name not in own}

    @property
    def targets(self) -> NDArray[Any]:
        return self._arrays[self._target or ""]

    @property
    def names(self) -> set[str]:
        return set(self._arrays)

    @property
    def repeats_tokens(self) -> bool:
        """Whether the labels equal the input tokens, as transformers' collators leave them."""
        tokens, labels = self._arrays.get(exporters.TOKENS), self._labels
        if tokens is None or labels is None or exporters.DECODER_TOKENS in self._inputs:
            return False
        if labels.shape != tokens.shape or tokens.ndim != 2:
            return False
        tokens, labels = tokens[:_ENOUGH], labels[:_ENOUGH]
        counted = labels != IGNORED  # masking leaves a few tokens as they were, too
        return bool(counted.sum() >= _ENOUGH and (labels == tokens)[counted].all())

    @property
    def made_up(self) -> str:
        """Describes the empty caches that are fed beside the data, for a message."""
        fed = [f"{n!r} of the shape {list(self._empty(n, 1).shape)}" for n in self.caches]
        return f"an empty cache that acdc made up, such as {fed[0]} for one row" if fed else ""

    def class_axes(self, predicted: tuple[int, ...]) -> list[int]:
        """The axes without which a prediction has the shape of the targets."""
        given = _without_ones(self._arrays[self._target or ""].shape[1:])
        axes = (axis for axis in range(1, len(predicted)) if predicted[axis] > 1)
        return [a for a in axes if _without_ones((*predicted[1:a], *predicted[a + 1 :])) == given]

    def fit_loss(self) -> None:
        """Checks and converts the arrays that the loss reads. Needs the complete signature."""
        for name, (_, dtype) in (self._signature.extras or {}).items():
            if name not in self._arrays:
                raise Error(f"the loss reads {name!r}, and the data has only {some(self._arrays)}.")
            self._convert(name, dtype)
        if self._target is not None:
            self._fit_target(self._target)
        if self._signature.weighs and SAMPLE_WEIGHT in self.extras:
            if SAMPLE_WEIGHT not in self._types:
                del self._arrays[SAMPLE_WEIGHT]  # the training data has none
            elif self._arrays[SAMPLE_WEIGHT].shape != (self.rows,):
                raise Error(f"{SAMPLE_WEIGHT!r} must have the shape [{self.rows}].")
            else:
                self._refuse(SAMPLE_WEIGHT, lambda x: x < 0, "no weight is below zero")

    def _fit_target(self, name: str) -> None:
        loss, y = self._signature.loss, self._signature.prediction
        assert loss is not None and y is not None
        shape, given = tuple(loss.target_sizes(y.shape)), self._arrays[name].shape
        about = f"{y.name!r} has the shape {list(y.shape)} for a batch of {y.rows}"
        if shape[:1] != (y.rows,):
            raise Error(f"{about}, so its first axis is not the batch. Choose another --grad.")
        if given and _without_ones(given[1:]) == _without_ones(shape[1:]):
            self._arrays[name] = self._arrays[name].reshape(self.rows, *shape[1:])
        elif len(given) != len(shape) or not (self._is_batch or self._has_own_length(given, shape)):
            raise Error(
                f"{about}, so {name!r} must have the shape {[self.rows, *shape[1:]]}, not "
                f"{list(given)}."
            )
        self._convert(name, y.dtype if loss.target_type is None else loss.target_type.numpy())
        if demand := loss.demand(y.shape, y.name):
            self._refuse(name, *demand)
        if isinstance(loss, CrossEntropy) and not (loss.soft_targets or self._is_batch):
            counts = (loss.labels(chunk).size for _, chunk in self._chunks(name))
            if not any(counts):
                raise Error(f"every label is {IGNORED}, which is ignored.")

    def _has_own_length(self, given: tuple[int, ...], tried: tuple[int, ...]) -> bool:
        """Whether the targets differ from the trial's in their length alone, as the tokens do."""
        tokens = self._arrays.get(exporters.TOKENS)
        is_per_token = tokens is not None and tokens.ndim == 2 and given[:2] == tokens.shape
        return is_per_token and given[2:] == tried[2:] and tried[1] == self._signature.tried_length

    def batch(self, rows: NDArray[Any], training: bool) -> Arrays:
        """Returns the feeds for these rows. Before `fit_loss`, they lack the loss's inputs."""
        feeds, extras = {}, self._signature.extras or {}
        for name, dtype in self._types.items():
            array = self._arrays[name]
            if array.shape[:1] == (self.rows,):
                array = np.moveaxis(array[rows], 0, self._batch_axes.get(name, 0))
            feeds[extras[name][0] if name in extras else name] = np.asarray(array, dtype, order="C")
        feeds |= self._signature.derived(feeds)
        feeds |= {name: np.array(training) for name in self._switches}
        return feeds | {name: self._empty(name, len(rows)) for name in self.caches}

    def digest(self) -> str:
        """Returns a hash of the rows that does not depend on how they are stored."""
        digest = hashlib.sha256()
        for name, dtype in sorted(self._types.items()):
            digest.update(ascii((name, self._arrays[name].shape)).encode())
            for _, chunk in self._chunks(name):
                digest.update(chunk.astype(dtype, copy=False).tobytes())
        return digest.hexdigest()

    def _check_names(self) -> None:
        wanted = [name for name, value in self._inputs.items() if not value.is_initializer()]
        missing = []
        for name in [*wanted, *filter(None, [self._target])]:
            value = self._inputs.get(name)
            is_derived = exporters.TOKENS in self._arrays and self._signature.can_derive(name)
            if name in self._arrays or is_derived:
                continue
            if value is not None and is_training_switch(value):
                self._switches.append(name)
            elif value is not None and self._signature.is_cache(name):
                self.caches.append(name)
            else:
                missing.append(name)
        for name in self._signature.emptied.keys() & self._arrays.keys():
            raise Error(f"the first rows have no cache {name!r}, so no others may. Leave it out.")
        unknown = [n for n in self.extras if not (self._signature.weighs and n == SAMPLE_WEIGHT)]
        if missing:
            held = f"It has {some(self._arrays)}" if self._arrays else "It has none at all"
            raise Error(
                f"the data has no array {some(missing)}. {held}. Name the arrays after the model's "
                f"inputs{f', plus {self._target!r}' if self._target else ''}."
            )
        for name in () if self._signature.has_function else unknown:
            hint = " It needs --loss." if name == "target" else did_you_mean(name, self._inputs)
            raise Error(f"the array {name!r} is no input of the model.{hint or ' Leave it out.'}")

    def _empty(self, name: str, rows: int) -> NDArray[Any]:
        """Returns an empty cache: its last open axis that no other input has gets length 0."""
        cache = self._inputs[name]
        assert cache.dtype is not None
        shape, past = [], None
        for axis, size in enumerate(cache.shape or ()):
            label = exporters.size_name(size)
            shape.append(self._sizes.get(label or "", (rows,))[0] if is_open(size) else size)
            if is_open(size) and label not in self._sizes and label not in self._batch_names:
                past = axis
        if past is not None and cache.name != exporters.CACHE_SWITCH:
            shape[past] = 0
        return np.zeros(shape, cache.dtype.numpy())  # type: ignore[arg-type]

    def _put_rows_first(self) -> dict[str, int]:
        """Moves rows to axis 0 for inputs whose batch axis is later, and returns those axes.

        A recurrent state is such an input. Its array may have the rows on that axis, or first.
        """
        inputs = {n: list(self._inputs[n].shape or ()) for n in self._arrays if n in self._inputs}
        firsts = [shape[0] for shape in inputs.values() if shape and is_open(shape[0])]
        axes = {
            name: axis for name, shape in inputs.items() if (axis := _batch_axis(shape, firsts))
        }
        counts = {len(x) for name, x in self._arrays.items() if x.ndim and name not in axes}
        for name, axis in list(axes.items()):
            array, declared = self._arrays[name], inputs[name]
            wanted = [declared[axis], *declared[:axis], *declared[axis + 1 :]]
            layouts = [array, np.moveaxis(array, axis, 0)] if array.ndim == len(declared) else []
            fitting = [x for x in layouts if _fits(x.shape[1:], wanted[1:])]
            if fitting:
                self._arrays[name] = next((x for x in fitting if len(x) in counts), fitting[0])
            else:
                del axes[name]
        return axes

    def _count_rows(self) -> int:
        free = self.extras if self._is_batch else ()
        lengths = {n: len(x) for n, x in self._arrays.items() if x.ndim and n not in free}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
            raise Error(f"each array needs one row for each example, but {counts}.")
        if not any(lengths.values()):
            raise Error("the data has no rows.")
        return max(lengths.values())

    def _fit_input(self, name: str, value: ir.Value) -> None:
        if not isinstance(value.type, ir.TensorType):
            raise Error(f"the input {name!r} is no tensor, so no array can feed it.")
        if value.shape is not None:
            self._fit_shape(name, list(value.shape), type_text(value.type, value.shape))
        if value.type.dtype.is_string():
            if self._arrays[name].dtype.kind != "U":
                raise Error(f"{name!r} must hold strings, not {self._arrays[name].dtype}.")
            self._types[name] = self._arrays[name].dtype
            return
        self._convert(name, value.type.dtype.numpy())
        if (count := self._signature.table_rows[name]) is not None:
            rule = f"it picks from a table of {count} rows"
            self._refuse(name, lambda x: (x < -count) | (x >= count), rule)

    def _fit_shape(self, name: str, declared: list[int | ir.SymbolicDim], type_text: str) -> None:
        array = self._arrays[name]
        declared[:0] = [declared.pop(self._batch_axes[name])] if name in self._batch_axes else []
        if array.ndim == 1 and declared[1:] == [1]:
            array = self._arrays[name] = array[:, None]
        pairs = list(zip(declared, array.shape, strict=False))[1:]
        if len(declared) != array.ndim or not _fits(array.shape[1:], declared[1:]):
            raise Error(
                f"the input {name!r} is {type_text}, whose first axis counts the examples, but the "
                f"array has the shape {list(array.shape)}."
            )
        for size, length in pairs:
            if label := exporters.size_name(size):
                known, owner = self._sizes.setdefault(label, (length, repr(name)))
                if known != length:
                    raise Error(f"{label!r} is {known} in {owner}, but {length} in {name!r}.")
        for size in declared[:1]:
            if isinstance(size, ir.SymbolicDim):
                self._batch_names |= {exporters.size_name(size)} - {None}
            elif size > 0:
                if self.fixed_batch not in (None, size):
                    raise Error(f"the first axis of {name!r} is not the other inputs' batch size.")
                self.fixed_batch = size

    def _convert(self, name: str, dtype: np.dtype[Any]) -> None:
        given = self._arrays[name].dtype
        if given.kind not in "biuf" and given != dtype:
            hint = " Turn the labels into class indices." if name == self._target else ""
            raise Error(f"{name!r} must hold {dtype} numbers, not {given}.{hint}")
        self._types[name] = dtype
        if dtype.kind not in "biu":
            blocks = -np.inf if exporters.names_mask(name) else 0  # an additive mask may hold it
            rule = f"it must be finite in {dtype}"
            self._refuse(name, lambda x: ~np.isfinite(x.astype(dtype)) & (x != blocks), rule)
        elif given != dtype:
            self._refuse(name, lambda x: x.astype(dtype) != x, f"the model takes it as {dtype}")

    def _refuse(self, name: str, is_wrong: Callable[[Any], Any], rule: str) -> None:
        for start, chunk in self._chunks(name):
            with np.errstate(all="ignore"):
                wrong = is_wrong(chunk)
            if wrong.any():
                place = np.unravel_index(wrong.argmax(), wrong.shape)
                raise Error(f"{name!r} holds {chunk[place]} in row {start + place[0]}, but {rule}.")

    def _chunks(self, name: str) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yields an array in chunks, so that one on disk is never in memory as a whole."""
        array = np.atleast_1d(self._arrays[name])
        step = max(_CHUNK_BYTES // max(array[:1].nbytes, 1), 1)
        for start in range(0, len(array), step):
            yield start, array[start : start + step]


def _fits(shape: Sequence[int], declared: Sequence[int | ir.SymbolicDim]) -> bool:
    return all(is_open(n) or n == m for n, m in zip(declared, shape, strict=True))


def _batch_axis(shape: list[int | ir.SymbolicDim], firsts: list[int | ir.SymbolicDim]) -> int:
    """Returns an input's batch axis. `firsts` are the open first sizes of all inputs."""
    opened = [axis for axis, size in enumerate(shape) if is_open(size)]
    named = [axis for axis in opened if exporters.names_batch(shape[axis])]
    if named or not opened or opened[0] == 0:
        return named[0] if named else 0
    labels = set(map(exporters.size_name, firsts))
    return next((axis for axis in opened if exporters.size_name(shape[axis]) in labels), 0)


def _class_numbers(given: NDArray[Any], labels: NDArray[Any], name: str) -> NDArray[Any]:
    """Maps targets that are the model's own labels to class indices. Indices pass through."""
    are_words = given.dtype.kind == "U"
    if are_words != (labels.dtype.kind == "U") or labels.tolist() == list(range(len(labels))):
        return given
    is_known = np.isin(given, labels)
    if not (is_wrong := ~is_known if are_words else ~is_known & (given != IGNORED)).any():
        order = labels.argsort()
        places = np.searchsorted(labels, given, sorter=order).clip(max=len(labels) - 1)
        return np.where(is_known, order[places], IGNORED)
    place = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
    raise Error(
        f"{name!r} holds {given[place].item()!r} in row {place[0]}, but the model's classes are "
        f"{some(labels.tolist())}."
    )


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
