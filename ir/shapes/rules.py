"""Shape rules for the ops where ONNX's own inference loses symbolic sizes.

A rule takes the symbols, the node and its inputs' facts, and returns the first output's shape,
or None to leave the node to ONNX.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

import onnx_ir as ir

from acdc.ir.constants import CONTENTS_LIMIT
from acdc.ir.shapes import einsum
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.sizes import Monomial, Size, Symbols, product
from acdc.ir.walk import attribute

Shape = tuple[Size, ...]
Rule = Callable[..., Shape | None]

RULES: dict[str, Rule] = {}

_TO_THE_END = 2**63 - 1
OPEN_ENDS = (2**31 - 1, _TO_THE_END)
"""The ends with which onnxruntime's Slice goes as far as it can, backwards too."""
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Mean", "Max", "Min", "Where", "PRelu"),
    *("And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


def _rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _broadcast(symbols: Symbols, shapes: Sequence[Shape]) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(reduce(symbols.broadcast, column) for column in columns)[::-1]


def _entries(vector: Fact) -> list[Any] | None:
    """The elements of a vector of known length, with None for each unknown one."""
    if vector.contents is not None:
        return list(vector.contents.flat)
    shape = vector.static_shape
    return [None] * shape[0] if shape and shape[0] <= CONTENTS_LIMIT else None


def _as_shape(symbols: Symbols, vector: Fact) -> Shape | None:
    entries = _entries(vector)
    return None if entries is None else tuple(symbols.fresh() if e is None else e for e in entries)


@_rule(*BROADCASTING)
@_rule(
    *("Abs", "Neg", "Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Sin", "Cos", "Tanh", "Sigmoid"),
    *("Relu", "LeakyRelu", "Gelu", "Softmax", "LogSoftmax", "Identity", "Not"),
)
def _elementwise(symbols: Symbols, node: ir.Node, *operands: Fact) -> Shape | None:
    shapes = [operand.shape for operand in operands if operand.shape is not None]
    return _broadcast(symbols, shapes) if len(shapes) == len(operands) else None


@_rule("MatMul", "MatMulInteger")
def _matmul(
    symbols: Symbols, node: ir.Node, a: Fact, b: Fact, *others: Fact | None
) -> Shape | None:
    if not a.shape or not b.shape:
        return None
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return (*_broadcast(symbols, [a.shape[:-2], b.shape[:-2]]), *a.shape[-2:-1], *columns)


@_rule("Einsum")
def _einsum(symbols: Symbols, node: ir.Node, *operands: Fact) -> Shape | None:
    shapes = [operand.shape for operand in operands if operand.shape is not None]
    if len(shapes) != len(operands):
        return None
    terms, result = einsum.expand_equation(attribute(node, "equation"), list(map(len, shapes)))
    sizes: dict[str, Size] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, size in zip(term, shape, strict=True):
            sizes[letter] = symbols.broadcast(sizes.get(letter, 1), size)
    return tuple(sizes[letter] for letter in result) if sizes.keys() >= set(result) else None


@_rule("DFT")
def _dft(
    symbols: Symbols, node: ir.Node, x: Fact, length: Fact | None = None, axis: Fact | None = None
) -> Shape | None:
    """Infers a DFT of computed length, where ONNX would wrongly keep the input's size."""
    if not x.shape or length is None or length.constant is not None:
        return None
    is_onesided, is_inverse = attribute(node, "onesided"), attribute(node, "inverse")
    along = [attribute(node, "axis")] if axis is None else axis.integers
    # Without an axis it is the second, and in later opsets the last but one.
    axes = [1, -2] if along == [None] else along or range(len(x.shape))
    shape = [*x.shape[:-1], 1 if is_onesided and is_inverse else 2]
    for index in {a % len(shape) for a in axes} - {len(shape) - 1}:
        shape[index] = symbols.fresh()
    return tuple(shape)


@_rule("STFT")
def _stft(
    symbols: Symbols, node: ir.Node, signal: Fact, step: Fact, *others: Fact | None
) -> Shape | None:
    """Infers an STFT of a signal without its last axis, which PyTorch writes and ONNX rejects."""
    if signal.shape is None or len(signal.shape) != 2:
        return None
    window, length = (*others, None, None)[:2]
    (size,) = (length and length.integers) or (window and window.shape) or [0]
    (batch, samples), (hop,) = signal.shape, step.integers or [0]
    if not isinstance(size, int) or not size:
        return batch, symbols.fresh(), symbols.fresh(), 2
    is_known = isinstance(samples, int) and hop and samples >= size
    frames = (samples - size) // hop + 1 if is_known else symbols.fresh()  # type: ignore[operator]
    return batch, frames, size // 2 + 1 if attribute(node, "onesided", 1) else size, 2


@_rule(*(f"Reduce{kind}" for kind in _REDUCTIONS))
def _reduce(symbols: Symbols, node: ir.Node, x: Fact, axes: Fact | None = None) -> Shape | None:
    """Infers a reduction over computed axes, or over all axes of a tensor of unknown rank."""
    if axes is not None and axes.integers is None and attribute(node, "keepdims", 1):
        return x.shape and tuple(1 if size == 1 else symbols.fresh() for size in x.shape)
    is_whole = axes is None and not attribute(node, "axes")
    keeps = attribute(node, "keepdims", 1) or attribute(node, "noop_with_empty_axes")
    return () if is_whole and not keeps else None


@_rule("Unsqueeze")
def _unsqueeze(symbols: Symbols, node: ir.Node, x: Fact, axes: Fact | None = None) -> Shape | None:
    """Keeps the shape if the axes are empty but no constant, as in a lowered control edge."""
    return x.shape if axes is not None and axes.shape == (0,) else None


@_rule("Expand")
def _expand(symbols: Symbols, node: ir.Node, x: Fact, shape: Fact) -> Shape | None:
    target = _as_shape(symbols, shape)
    return None if x.shape is None or target is None else _broadcast(symbols, [x.shape, target])


@_rule("ConstantOfShape")
def _constant_of_shape(symbols: Symbols, node: ir.Node, shape: Fact) -> Shape | None:
    return _as_shape(symbols, shape)


@_rule("Range")
def _range(symbols: Symbols, node: ir.Node, start: Fact, limit: Fact, step: Fact) -> Shape | None:
    if start.constant is not None and limit.constant is not None and step.constant is not None:
        # onnxruntime divides in double, and ONNX's inference in the type of the inputs.
        steps = (limit.constant.item() - start.constant.item()) / step.constant.item()
        return (max(math.ceil(steps), 0) if abs(steps) < _TO_THE_END else symbols.fresh(),)
    if start.contents is None or limit.contents is None or step.integers != [1]:
        return None
    count = symbols.difference(limit.contents.item(), start.contents.item())
    return None if count is None else (count,)


@_rule("Reshape")
def _reshape(symbols: Symbols, node: ir.Node, x: Fact, shape: Fact | None = None) -> Shape | None:
    entries = None if shape is None else _entries(shape)
    if entries is None:
        return None
    total = None if x.shape is None else product(x.shape)

    def size(index: int, entry: Any) -> Size | None:
        if entry is None or entry == -1:
            return None
        if attribute(node, "allowzero", 0) or (isinstance(entry, int) and entry > 0):
            return entry  # type: ignore[no-any-return]
        if x.shape is None or total is None or (isinstance(entry, int) and entry < 0):
            return None
        # A zero copies the input's size, and fails the run where there is none.
        if index >= len(x.shape):
            return entry or None
        if entry == 0:
            return x.shape[index]
        # No other size could make the result as empty as the input.
        is_alone = all(isinstance(n, int) and n > 0 for i, n in enumerate(entries) if i != index)
        if is_alone and symbols.vanishes_with(total, entry):
            return entry  # type: ignore[no-any-return]
        return symbols.unless_zero(entry, x.shape[index])

    sizes = [size(index, entry) for index, entry in enumerate(entries)]
    if total is not None and sizes.count(None) == 1:
        rest = product(size for size in sizes if size is not None)
        if rest != 0:
            sizes[sizes.index(None)] = symbols.ratio(total, rest)
    return tuple(symbols.fresh() if size is None else size for size in sizes)


@_rule("Flatten")
def _flatten(symbols: Symbols, node: ir.Node, x: Fact) -> Shape | None:
    axis = attribute(node, "axis", 1)
    return None if x.shape is None else (product(x.shape[:axis]), product(x.shape[axis:]))


@_rule("Concat")
def _concat(symbols: Symbols, node: ir.Node, *parts: Fact) -> Shape | None:
    shapes = [part.shape for part in parts if part.shape]
    if len(shapes) != len(parts) or len(set(map(len, shapes))) != 1:
        return None
    axis = attribute(node, "axis", 1) % len(shapes[0])
    # The other sizes must agree. But onnxruntime lets an empty part differ, such as a first cache.
    filled = [shape for shape in shapes if 0 not in shape]
    deciding = [shape for shape in filled if isinstance(shape[axis], int)] or filled or shapes
    total = symbols.sum(shape[axis] for shape in shapes)
    return tuple(
        total if index == axis else _agreed(symbols, sizes)
        for index, sizes in enumerate(zip(*deciding, strict=True))
    )


def _agreed(symbols: Symbols, sizes: Sequence[Size]) -> Size:
    fixed = {size for size in sizes if isinstance(size, int)}
    return symbols.fresh() if len(fixed) > 1 else fixed.pop() if fixed else sizes[-1]


@_rule("Slice")
def _slice(symbols: Symbols, node: ir.Node, x: Fact, *bounds: Fact | None) -> Shape | None:
    starts, ends, axes, steps = [*bounds, None, None, None, None][:4]
    if x.shape is None or starts is None or ends is None:
        return None
    first, last = _entries(starts), _entries(ends)
    if first is None or last is None:
        return None
    along = list(range(len(first))) if axes is None else axes.integers
    strides = [1] * len(first) if steps is None else _entries(steps)
    if along is None or strides is None:
        return tuple(symbols.fresh() for _ in x.shape)
    shape = list(x.shape)
    for axis, start, end, step in zip(along, first, last, strides, strict=True):
        shape[axis] = _sliced(symbols, shape[axis], start, end, step)
    return tuple(shape)


def reverses(start: Any, end: Any, step: Any) -> bool:
    """Whether a Slice takes all of an axis, backwards."""
    return (
        start == step == -1 and isinstance(end, int) and (end <= -_TO_THE_END or end in OPEN_ENDS)
    )


def _sliced(symbols: Symbols, size: Size, start: Any, end: Any, step: Any) -> Size:
    if reverses(start, end, step):
        return size
    if isinstance(size, int) and all(isinstance(n, int) for n in (start, end, step)):
        return len(range(size)[max(start, -size) : None if end in OPEN_ENDS else end : step])
    if start == 0 and step == 1:
        if end in (size, _TO_THE_END):
            return size
        if isinstance(end, Monomial) and isinstance(size, int):
            return symbols.clamp(end, size)
        if isinstance(end, int) and end >= 0:
            return symbols.clamp(size, end)
    known = None not in (start, end, step)
    return symbols.of(("slice", size, start, end, step)) if known else symbols.fresh()
