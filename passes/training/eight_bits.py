"""`--precision int8`: products with frozen matrices, in integers.

Each row of the other operand gets a scale at run time, and each column of the matrix has its own.
Both are first turned by an orthogonal matrix, which leaves their product as it is. It spreads a
language model's few huge features over their neighbours, so that these do not round to zero.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import names, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder, replacing_many, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.ops import key_of
from acdc.ir.shapes import Size
from acdc.passes.context import Context

_ROW_STEPS = 127
_COLUMN_STEPS = 63
"""Without VNNI, a CPU adds two products in 16 bits, which larger weights would saturate."""
_MIDDLE = 128
_NEIGHBOURS = 64
_SMALLEST = 1 << 12
_TINY = 1e-30


class Use(NamedTuple):
    """A frozen matrix in one orientation. The backward pass uses the other."""

    weight: str
    is_transposed: bool


class Codes(NamedTuple):
    codes: NDArray[Any]
    steps: NDArray[Any]
    """The scale of each column."""


def eight_bits(model: ir.Model, context: Context) -> None:
    narrow(model, context.options.gradient.narrow_products or {})
    context.is_edited = True


def products(model: ir.Model) -> Iterator[tuple[ir.Node, Use]]:
    for node in model.graph:
        if key_of(node) not in (("", "Gemm"), ("", "MatMul")):
            continue
        weight = walk.inputs(node)[1]
        tensor = None if weight.is_graph_input() else weight.const_value
        is_matrix = tensor is not None and len(tensor.shape) == 2 and tensor.size >= _SMALLEST
        settings = (
            walk.attribute(node, name, usual) == usual
            for name, usual in (("transA", 0), ("alpha", 1), ("beta", 1))
        )
        if tensor is not None and is_matrix and tensor.dtype == ir.DataType.FLOAT and all(settings):
            yield node, Use(walk.name(weight), bool(walk.attribute(node, "transB", 0)))


def coded(model: ir.Model, use: Use, x: NDArray[Any]) -> tuple[Codes, float]:
    """Returns the matrix in integers, and the relative error of its product with these rows."""
    matrix, rows = _matrix(model, use), _turned(x.reshape(-1, x.shape[-1]))
    (a, a_steps), (b, b_steps) = _coded(rows, 1, _ROW_STEPS), _coded(matrix, 0, _COLUMN_STEPS)
    exact = rows @ matrix
    # Row by row, since the first token of a text can be a thousand times the others.
    norms = (np.linalg.norm(y, axis=1) for y in (a @ b * a_steps * b_steps - exact, exact))
    shares = next(norms) / np.maximum(next(norms), _TINY)
    return Codes(b.astype(np.int8, order="C"), b_steps.ravel()), float(np.sqrt(np.mean(shares**2)))


def narrow(model: ir.Model, chosen: Mapping[Any, Sequence[NDArray[Any]]]) -> None:
    """Computes the chosen products in integers, with the codes and steps that are given."""
    op, stored, rounded = Builder(model), {}, {}
    namer = names.Namer(value.name for value in walk.values(model.graph))
    with replacing_many(op):
        for node, use in [found for found in products(model) if found[1] in chosen]:
            op.scope = f"{scope_of(node)}/int8"
            if use not in stored:
                parts = zip(Codes._fields, chosen[use], strict=True)
                stored[use] = [_store(op, namer.fresh(f"{use.weight}/{n}"), x) for n, x in parts]
            x, _, *bias = map(op, walk.inputs(node))
            codes, steps = stored[use]
            if x.value not in rounded:
                rounded[x.value] = _rows(op, x, codes.shape[0])
            rows, row_steps, one, middle = rounded[x.value]
            product = op["com.microsoft::MatMulIntegerToFloat"](rows, codes, one, steps, middle)
            op.replace(node, sum(bias, product * row_steps))
    initializers = model.graph.initializers
    for name in {use.weight for use in stored}:
        if not walk.is_used(initializers[name]):
            del initializers[name]


def _rows(op: Builder, x: Expr, width: Size) -> tuple[Expr, ...]:
    """Returns the codes of `x`, each row's step, and the codes' own scale and zero point."""
    assert isinstance(width, int)
    turn = _turn(width)
    x = idioms.reshape_like(op, op.Reshape(x, [-1, len(turn)]) @ op(turn), x)
    peaks = op.Max(op.ReduceMax(x, [-1]), -op.ReduceMin(x, [-1]))
    row_steps = op.Max(peaks / _ROW_STEPS, _TINY)
    one, middle = op(np.float32(1)), op(np.uint8(_MIDDLE))
    return op.QuantizeLinear(x / row_steps, one, middle), row_steps, one, middle


def _matrix(model: ir.Model, use: Use) -> NDArray[Any]:
    tensor = model.graph.initializers[use.weight].const_value
    assert tensor is not None
    return _turned(tensor.numpy() if use.is_transposed else tensor.numpy().T).T


def _turn(width: int) -> NDArray[Any]:
    """Returns the orthogonal Hadamard matrix of the largest size up to 64 that divides `width`."""
    numbers = np.arange(math.gcd(width, _NEIGHBOURS))
    signs = (-1.0) ** np.bitwise_count(numbers[:, None] & numbers)
    return np.asarray(signs / math.sqrt(len(signs)), np.float32)


def _turned(rows: NDArray[Any]) -> NDArray[Any]:
    turn = _turn(rows.shape[1])
    return np.reshape(rows.reshape(-1, len(turn)) @ turn, rows.shape)


def _coded(x: NDArray[Any], axis: int, limit: int) -> tuple[NDArray[Any], NDArray[Any]]:
    steps = np.maximum(np.abs(x).max(axis, keepdims=True) / limit, _TINY)
    return np.rint(x / steps), steps


def _store(op: Builder, name: str, array: NDArray[Any]) -> Expr:
    tensor = ir.Tensor(array, name=name)
    op.model.graph.register_initializer(
        value := ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    )
    return op(value)
