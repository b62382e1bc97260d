"""Matrix products."""

from functools import cache, reduce
from string import ascii_uppercase

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.errors import Error
from acdc.passes.decompositions.registry import fallback
from acdc.passes.decompositions.registry import register_decomposition as decomposition
from acdc.passes.decompositions.rules.elements import (
    element_type,
    require_float,
)

_LARGEST_DETERMINANT = 4


@decomposition("Gemm")
def gemm(
    op: Builder,
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Results:
    left = op.Transpose(a, perm=[1, 0]) if transA else a
    right = op.Transpose(b, perm=[1, 0]) if transB else b
    product = idioms.scaled(left @ right, alpha)
    return product if c is None or beta == 0 else product + idioms.scaled(c, beta)


@decomposition("MatMul")
def matmul_by_gemm(op: Builder, a: Expr, b: Expr) -> Results:
    require_float(a)
    if b.rank != 2:
        raise Error("its second operand is not a matrix")
    if a.rank == 2:
        return op.Gemm(a, b)
    rows = op.Gemm(idioms.as_matrix(op, a, 1), b)
    return idioms.reshape(op, rows, [*idioms.extents(op, a)[:-1], idioms.extent(op, b, 1)])


@fallback("MatMul")
def matmul_by_einsum(op: Builder, a: Expr, b: Expr) -> Results:
    if element_type(a).is_integer() and not element_type(a).is_signed():
        raise Error("onnxruntime has no Einsum for unsigned integers")
    rank = max(a.rank, b.rank, 2)
    batch, row, column = ascii_uppercase[: rank - 2], "i" * (a.rank > 1), "j" * (b.rank > 1)
    left, right = batch[rank - a.rank :] + row + "k", batch[rank - b.rank :] + "k" + column
    return op.Einsum(a, b, equation=f"{left},{right}->{batch}{row}{column}")


@decomposition("Det")
def det(op: Builder, x: Expr) -> Results:
    """Expands the determinant by minors, each computed once."""
    if not isinstance(n := x.shape[-1], int) or not 0 < n <= _LARGEST_DETERMINANT:
        raise Error(f"that is for matrices of a known size, up to {_LARGEST_DETERMINANT}")
    wide = idioms.widened(op, x)

    @cache
    def entry(row: int, column: int) -> Expr:
        return op.Gather(op.Gather(wide, column, axis=-1), row, axis=-1)

    @cache
    def minor(columns: tuple[int, ...]) -> Expr:
        row = n - len(columns)
        if len(columns) == 1:
            return entry(row, *columns)
        terms = [
            entry(row, c) * minor(columns[:i] + columns[i + 1 :]) for i, c in enumerate(columns)
        ]
        return reduce(Expr.__add__, terms[::2]) - reduce(Expr.__add__, terms[1::2])

    return idioms.cast(op, minor(tuple(range(n))), x)
