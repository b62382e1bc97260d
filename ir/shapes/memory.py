"""Caches what was inferred. Models repeat their layers, and each pass asks about the same nodes.

Equal facts are one object here, so a question is a short tuple. No edit can make an answer stale:
a node that changed asks another question. What products force stays true while the model
computes the same.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from acdc.ir.constants import CONTENTS_LIMIT
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.sizes import Symbols

_KEY = "acdc.shapes"
_PLAIN = {ir.AttributeType[kind] for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING")}


class Memory:
    def __init__(self) -> None:
        self.symbols = Symbols()
        self.shared: dict[ir.Value, Fact] | None = None
        """While passes change the meaning of no value, the facts that all `Shapes` work on."""
        self._facts: dict[Hashable, Fact] = {}
        self._canonical: set[Fact] = set()
        self._answers: dict[Hashable, list[Fact]] = {}
        self._small: dict[object, Fact] = {}
        self._resolved: dict[tuple[Fact, int], Fact] = {}

    def canonical(self, fact: Fact) -> Fact:
        if fact in self._canonical:
            return fact
        if fact.dtype is None or fact.shape is None:
            return fact
        items: Any = None if fact.contents is None else tuple(fact.contents.flat)
        if items and fact.dtype.is_floating_point():
            items = tuple(map(repr, items))  # which tells 0.0 from -0.0
        found = self._facts.setdefault((fact.dtype, fact.shape, items), fact)
        self._canonical.add(found)
        return found

    def resolved(self, fact: Fact) -> Fact:
        """The fact with each symbol replaced by the size that it has turned out to equal."""
        if not self.symbols.equated or fact.shape is None:
            return fact
        key = fact, len(self.symbols.equated)
        if key not in self._resolved:
            resolve, contents = self.symbols.resolved, fact.contents
            if contents is not None:
                items: list[Any] = list(contents.flat)
                contents = np.array([*map(resolve, items)], np.object_).reshape(contents.shape)
            found = replace(fact, shape=tuple(map(resolve, fact.shape)), contents=contents)
            self._resolved[key] = self.canonical(found)
        return self._resolved[key]

    def stored(self, tensor: ir.TensorProtocol) -> Fact:
        if (found := self._small.get(tensor)) is not None:
            return found
        dtype, shape = tensor.dtype, tuple(tensor.shape.numpy())
        if dtype.is_string() or math.prod(shape) > CONTENTS_LIMIT:
            return self.canonical(Fact(ir.TensorType(dtype), shape))
        if (found := self._small.get(key := (dtype, shape, tensor.tobytes()))) is None:
            fact = Fact(ir.TensorType(dtype), shape, tensor.numpy().astype(object))
            found = self._small[key] = self.canonical(fact)
        self._small[tensor] = found
        return found

    def answer(
        self,
        node: ir.Node,
        schema: object,
        inputs: Sequence[Fact | None],
        infer: Callable[[], list[Fact]],
    ) -> list[Fact]:
        """Caches `infer()`, which may use only the node's op, attributes and number of outputs."""
        question: Hashable = (schema, len(node.outputs), *inputs)
        if settings := node.attributes.data:
            question = (question, *settings, *map(self._setting, settings.values()))
        found = self._answers.get(question) or self._answers.get((node, question))
        if found is None:
            before = self.symbols.fresh_count
            found = list(map(self.canonical, infer()))
            # A size that is not proven belongs to this node: an equal node may have another.
            is_own = self.symbols.fresh_count != before
            self._answers[(node, question) if is_own else question] = found
        return found

    def _setting(self, attribute: ir.Attr) -> Hashable:
        value = attribute.value
        if attribute.type in _PLAIN:
            return cast(Hashable, value)
        is_tensor = attribute.type is ir.AttributeType.TENSOR and value is not None
        if is_tensor and value.size == 1 and not value.dtype.is_string():
            return self.stored(value)
        return object()  # it equals no other


def memory_of(model: ir.Model) -> Memory:
    owner, memory = model.meta.get(_KEY, (None, None))
    return memory if owner is model else Memory()  # a clone may be in another thread


def forget(model: ir.Model) -> None:
    """Drops what products forced, after an edit that may let the model run on other inputs."""
    if _KEY in model.meta and memory_of(model).symbols.are_forced:
        model.meta[_KEY] = model, Memory()


def share_facts(model: ir.Model, is_shared: bool) -> None:
    """Lets each new `Shapes` start from what the last one proved, or from nothing again."""
    memory = memory_of(model)
    memory.shared = (memory.shared or {}) if is_shared else None


def infer_anew(model: ir.Model) -> None:
    """Drops the shared facts, after an edit that changes a value or lets more be proven."""
    if (memory := memory_of(model)).shared:
        memory.shared = {}


def doubt_contents(model: ir.Model, value: ir.Value) -> None:
    """Drops the shared facts if they rest on the elements of a value that is constant no more."""
    fact = (memory_of(model).shared or {}).get(value)
    if fact is not None and fact.contents is not None:
        infer_anew(model)


@contextmanager
def without_sharing(model: ir.Model) -> Iterator[None]:
    """Sets the shared facts aside during the block, and adds none of its own to them."""
    memory = memory_of(model)
    kept, memory.shared = memory.shared, None
    try:
        yield
    finally:
        memory.shared = kept


@contextmanager
def remembering(model: ir.Model) -> Iterator[None]:
    """Lets all `Shapes` of this model share one cache during the block."""
    model.meta[_KEY] = model, Memory()
    try:
        yield
    finally:
        model.meta.pop(_KEY, None)
