"""The type and shape that the page shows for a value: what is proven, and else what is declared."""

from collections.abc import Iterator

import onnx_ir as ir

from acdc.ir import printer, walk
from acdc.ir.shapes import Fact, Shapes, Size


class ValueTypes:
    """Inference proves no size behind a custom op or a call. The file's declarations fill those
    gaps, and a second inference carries them on to the values that follow."""

    def __init__(self, model: ir.Model) -> None:
        self._proven = self._believed = Shapes(model)
        self._size_names: dict[Size, str] = {}
        values = list(_in_order_of_inference(model.graph))
        if any(map(self._filled_in, values)):
            self._believed = Shapes(model)
        for value in values:
            if (fact := self._filled_in(value)) is not None:
                self._believed.assume(value, fact)
            for size, declared in zip(
                self._believed[value].shape or (), _sizes(value), strict=False
            ):
                if isinstance(declared, str):
                    self._size_names.setdefault(size, declared)

    def text(self, value: ir.Value) -> tuple[str, bool]:
        """Return the type and shape, and whether any part of them rests on a declaration."""
        proven = printer.type_text(self._proven[value].type, self._proven.declaration(value))
        fact = self._believed[value]
        sizes = [self._known(size) or self._size_names.get(size) for size in fact.shape or ()]
        believed = printer.type_text(fact.type, None if fact.shape is None else ir.Shape(sizes))
        return believed, believed != proven

    def _known(self, size: Size) -> str | None:
        return str(size) if isinstance(size, int) else self._believed.symbols.name(size)

    def _filled_in(self, value: ir.Value) -> Fact | None:
        """Return None if the declaration adds no rank or number, or contradicts what is known."""
        known, declared = self._believed[value].shape, _sizes(value)
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return None
        sizes = list((self._believed.symbols.fresh() for _ in declared) if known is None else known)
        if len(sizes) != len(declared):
            return None
        for axis, number in enumerate(declared):
            if isinstance(number, int) and number >= 0:
                if self._known(sizes[axis]) is None:
                    sizes[axis] = number
                elif isinstance(sizes[axis], int) and sizes[axis] != number:
                    return None
        return None if tuple(sizes) == known else Fact(value.type, tuple(sizes))


def _sizes(value: ir.Value) -> list[int | str | None]:
    return [size if isinstance(size, int) else size.value for size in value.shape or ()]


def _in_order_of_inference(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    for node in graph:
        for body in walk.bodies(node):
            yield from _in_order_of_inference(body)
        yield from node.outputs
