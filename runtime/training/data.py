"""Arrays, checked against a model before the first step, and cut into batches."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error, did_you_mean, some
from acdc.ir.printer import type_text
from acdc.ir.shapes import Shapes
from acdc.ir.shapes.implied import implied_sizes
from acdc.passes.training.losses import IGNORED, Loss
from acdc.runtime.training.arrays import Arrays
from acdc.runtime.training.inference import is_training_switch

_CHUNK_BYTES = 1 << 24
_KEEP_ELEMENTS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class Dataset:
    """The rows of `arrays`, as feeds for a model's inputs and for the target of its loss."""

    def __init__(
        self,
        arrays: Arrays,
        model: ir.Model,
        target: str | None,
        labels: NDArray[Any] | None = None,
    ) -> None:
        """`labels` are the model's own names for its classes."""
        self._inputs = {walk.name(value): value for value in model.graph.inputs}
        self._target = target
        self._arrays = dict(arrays)
        self._types: dict[str, np.dtype[Any]] = {}
        self._caches: dict[str, ir.Value] = {}
        self._switches: list[str] = []
        self._check_names()
        self._batch_axes = self._put_rows_first()
        self.rows = self._count_rows()
        if target is not None and labels is not None:
            self._arrays[target] = _class_numbers(self._arrays[target], labels, target)
        implied = implied_sizes(Shapes(model)) if self._caches else {}
        self._sizes = {label: (size, "the model") for label, size in implied.items()}
        self.fixed_batch: int | None = None
        self._batch_names: set[str | None] = set()
        for name in (name for name in arrays if name != target):
            self._fit_input(name, self._inputs[name])

    @property
    def names(self) -> set[str]:
        return set(self._arrays)

    @property
    def made_up(self) -> str:
        """What is fed beside the data, for a message."""
        fed = [
            f"{n!r} of the shape {list(self._empty(v, 1).shape)}" for n, v in self._caches.items()
        ]
        return f"an empty cache that acdc made up, such as {fed[0]} for one row" if fed else ""

    def class_axes(self, predicted: tuple[int, ...]) -> list[int]:
        """The axes without which a prediction has the shape of the targets."""
        given = _without_ones(self._arrays[self._target or ""].shape[1:])
        axes = (axis for axis in range(1, len(predicted)) if predicted[axis] > 1)
        return [a for a in axes if _without_ones((*predicted[1:a], *predicted[a + 1 :])) == given]

    def fit_target(self, loss: Loss, y: NDArray[Any], batch: int, y_name: str) -> None:
        """`y` is what the model gave for a batch of that size."""
        name = self._target
        assert name is not None
        shape, given = tuple(loss.target_sizes(y.shape)), self._arrays[name].shape
        about = f"{y_name!r} has the shape {list(y.shape)} for a batch of {batch}"
        if shape[:1] != (batch,):
            raise Error(f"{about}, so its first axis is not the batch. Choose another --grad.")
        if not given or _without_ones(given[1:]) != _without_ones(shape[1:]):
            one_hot = loss.has_classes and given[1:] == y.shape[1:]
            hint = f" Give class indices, from argmax({loss.axis})." if one_hot else ""
            raise Error(
                f"{about}, so {name!r} must have the shape {[self.rows, *shape[1:]]}, not "
                f"{list(given)}.{hint}"
            )
        self._arrays[name] = self._arrays[name].reshape(self.rows, *shape[1:])
        self._convert(name, y.dtype if loss.target_type is None else loss.target_type.numpy())
        if demand := loss.demand(y.shape, y_name):
            self._refuse(name, *demand)
        if not any(loss.weight(chunk) for _, chunk in self._chunks(name)):
            raise Error(f"every label is {IGNORED}, which is ignored.")

    def batch(self, rows: NDArray[Any], training: bool) -> Arrays:
        """Until `fit_target`, it is without the target."""
        feeds = {}
        for name, dtype in self._types.items():
            array = self._arrays[name]
            if array.ndim:
                array = np.moveaxis(array[rows], 0, self._batch_axes.get(name, 0))
            feeds[name] = np.asarray(array, dtype, order="C")
        feeds |= {name: np.array(training) for name in self._switches}
        return feeds | {name: self._empty(value, len(rows)) for name, value in self._caches.items()}

    def digest(self) -> str:
        """The same for the same rows, however they are stored."""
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
            if name in self._arrays:
                continue
            if value is not None and is_training_switch(value):
                self._switches.append(name)
            elif value is not None and self._is_cache(value):
                self._caches[name] = value
            else:
                missing.append(name)
        unknown = [n for n in self._arrays if n not in self._inputs and n != self._target]
        if missing:
            held = f"It has {some(self._arrays)}" if self._arrays else "It has none at all"
            raise Error(
                f"the data has no array {some(missing)}. {held}. Name the arrays after the model's "
                f"inputs{f', plus {self._target!r}' if self._target else ''}."
            )
        for name in unknown:
            hint = " It needs --loss." if name == "target" else did_you_mean(name, self._inputs)
            raise Error(f"the array {name!r} is no input of the model.{hint or ' Leave it out.'}")

    def _is_cache(self, value: ir.Value) -> bool:
        name = walk.name(value)
        if name == exporters.CACHE_SWITCH:
            return True
        # Without that switch, a decoder reads what the encoder left in its cache.
        is_read = (
            exporters.names_encoders_cache(name) and exporters.CACHE_SWITCH not in self._inputs
        )
        if is_read or not exporters.names_cache(name):
            return False
        is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
        shape = list(value.shape or ())
        return is_float and len(shape) > 2 and any(map(_is_open, shape[1:]))

    def _empty(self, cache: ir.Value, rows: int) -> NDArray[Any]:
        """Its last open axis that no other input has is the past, and has length 0."""
        assert cache.dtype is not None
        shape, past = [], None
        for axis, size in enumerate(cache.shape or ()):
            label = exporters.size_name(size)
            shape.append(self._sizes.get(label or "", (rows,))[0] if _is_open(size) else size)
            if _is_open(size) and label not in self._sizes and label not in self._batch_names:
                past = axis
        if past is not None and cache.name != exporters.CACHE_SWITCH:
            shape[past] = 0
        return np.zeros(shape, cache.dtype.numpy())  # type: ignore[arg-type]

    def _put_rows_first(self) -> dict[str, int]:
        """The batch axis of each input that has it later, as a recurrent state does.

        Its array may have the rows there too, or first.
        """
        inputs = {n: list(self._inputs[n].shape or ()) for n in self._arrays if n != self._target}
        firsts = [shape[0] for shape in inputs.values() if shape and _is_open(shape[0])]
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
        lengths = {name: len(array) for name, array in self._arrays.items() if array.ndim}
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
        if (count := _table_rows(value)) is not None:
            rule = f"it picks from a table of {count} rows"
            self._refuse(name, lambda x: (x < -count) | (x >= count), rule)

    def _fit_shape(self, name: str, declared: list[int | ir.SymbolicDim], spelled: str) -> None:
        array = self._arrays[name]
        declared[:0] = [declared.pop(self._batch_axes[name])] if name in self._batch_axes else []
        if array.ndim == 1 and declared[1:] == [1]:
            array = self._arrays[name] = array[:, None]
        pairs = list(zip(declared, array.shape, strict=False))[1:]
        if len(declared) != array.ndim or not _fits(array.shape[1:], declared[1:]):
            raise Error(
                f"the input {name!r} is {spelled}, whose first axis counts the examples, but the "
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
        """So that an array on disk is never in memory as a whole."""
        array = np.atleast_1d(self._arrays[name])
        step = max(_CHUNK_BYTES // max(array[:1].nbytes, 1), 1)
        for start in range(0, len(array), step):
            yield start, array[start : start + step]


def _is_open(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) or size < 0


def _fits(shape: Sequence[int], declared: Sequence[int | ir.SymbolicDim]) -> bool:
    return all(_is_open(n) or n == m for n, m in zip(declared, shape, strict=True))


def _batch_axis(shape: list[int | ir.SymbolicDim], firsts: list[int | ir.SymbolicDim]) -> int:
    """`firsts` are the open first sizes of all inputs."""
    opened = [axis for axis, size in enumerate(shape) if _is_open(size)]
    named = [axis for axis in opened if exporters.names_batch(shape[axis])]
    if named or not opened or opened[0] == 0:
        return named[0] if named else 0
    labels = set(map(exporters.size_name, firsts))
    return next((axis for axis in opened if exporters.size_name(shape[axis]) in labels), 0)


def _class_numbers(given: NDArray[Any], labels: NDArray[Any], name: str) -> NDArray[Any]:
    """Targets are the model's labels, as scikit-learn takes them, or numbers for its words."""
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


def _table_rows(ids: ir.Value) -> int | None:
    """The length of the shortest stored table from which all these values pick."""
    lengths = []
    for node, index in ids.uses():
        if node.op_type in _KEEP_ELEMENTS and index == 0:
            lengths.append(_table_rows(node.outputs[0]))
        elif node.op_type in ("Gather", "GatherBlockQuantized") and index == 1:
            table = stored_tensor(walk.inputs(node)[0])
            axis = walk.attribute(node, "axis", walk.attribute(node, "gather_axis", 0))
            if table is not None and node.graph is ids.graph:  # a branch may never be taken
                lengths.append(table.shape.numpy()[axis])
    return min(filter(None, lengths), default=None)
