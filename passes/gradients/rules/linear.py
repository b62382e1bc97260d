"""Gradients of matrix products and Einsum."""

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.shapes import einsum
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp


@vjp("MatMul")
def matmul(op: Builder, g: Expr, y: Expr, a: Expr, b: Expr) -> Gradients:
    if b.fact.shape is not None and b.rank == 2:
        # One flat product for the weight, not one for each batch entry and a sum.
        inner, columns = idioms.extents(op, b)
        weight = op.Gemm(_rows(op, a, inner), _rows(op, g, columns), transA=1)
        maker = b.value.producer()
        # onnxruntime would fuse a MatMul with that op, into a kernel that rounds g to 8 bits.
        # And it would keep a transposed copy of a frozen weight.
        is_frozen = b.value.is_initializer() and not b.value.is_graph_input()
        is_frozen &= idioms.tuned_for(op) is not None
        if is_frozen or (maker is not None and maker.op_type == "DequantizeLinear"):
            return idioms.reshape_like(op, op.Gemm(_rows(op, g, columns), b, transB=1), a), weight
        return g @ idioms.swap_axes(op, b, 0, 1), weight
    if a.fact.shape is None or b.fact.shape is None:
        return _matmul_of_unknown_ranks(op, g, a, b)
    left = a if a.rank > 1 else op.Unsqueeze(a, [0])
    right = b if b.rank > 1 else op.Unsqueeze(b, [1])
    dropped = [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1]
    full = op.Unsqueeze(g, dropped) if dropped else g
    to_left = idioms.sum_to(op, full @ idioms.swap_axes(op, right, -1, -2), left)
    to_right = idioms.sum_to(op, idioms.swap_axes(op, left, -1, -2) @ full, right)
    return (
        to_left if a.rank > 1 else op.Squeeze(to_left, [0]),
        to_right if b.rank > 1 else op.Squeeze(to_right, [1]),
    )


def _matmul_of_unknown_ranks(op: Builder, g: Expr, a: Expr, b: Expr) -> Gradients:
    """MatMul's gradients where only the run shows whether an operand is a vector."""
    a_lacks, b_lacks = (op.Max(2 - op.Shape(op.Shape(x)), 0) for x in (a, b))
    left = idioms.reshape(op, a, [op.Expand([1], a_lacks), op.Shape(a)])
    right = idioms.reshape(op, b, [op.Shape(b), op.Expand([1], b_lacks)])
    batch = op.Slice(op.Shape(g), [0], op.Shape(op.Shape(g)) + a_lacks + b_lacks - 2)
    rows, columns = idioms.extent(op, left, -2), idioms.extent(op, right, -1)
    full = idioms.reshape(op, g, [batch, rows, columns])

    def flipped(x: Expr) -> Expr:
        return op.Einsum(x, equation="...ij->...ji")

    return (
        idioms.reshape_like(op, idioms.sum_to(op, full @ flipped(right), left), a),
        idioms.reshape_like(op, idioms.sum_to(op, flipped(left) @ full, right), b),
    )


def _rows(op: Builder, x: Expr, width: idioms.Extent) -> Expr:
    if x.fact.shape is not None and x.rank == 2:
        return x
    is_known = isinstance(width, int) and width > 0
    return op.Reshape(x, [-1, width]) if is_known else op.Flatten(x, axis=-1)


@vjp("Gemm")
def gemm(
    op: Builder,
    g: Expr,
    y: Expr,
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Gradients:
    def product(left: Expr, flip_left: int, right: Expr, flip_right: int) -> Expr:
        return op.Gemm(left, right, alpha=alpha, transA=flip_left, transB=flip_right)

    return (
        product(b, transB, g, True) if transA else product(g, False, b, not transB),
        product(g, True, a, transA) if transB else product(a, not transA, g, False),
        None if c is None else idioms.scaled(idioms.sum_to(op, g, c), beta),
    )


@vjp("Einsum", broadcasts=True)
def einsum_(op: Builder, g: Expr, y: Expr, *operands: Expr, equation: str) -> Gradients:
    """An operand's gradient is the same sum, with that operand and the result swapped."""
    ranks = [None if x.fact.shape is None else x.rank for x in operands]
    terms, result = einsum.expand_equation(equation, ranks)
    batch = einsum.ELLIPSIS if einsum.ELLIPSIS in result else ""

    def gradient(index: int, x: Expr) -> Expr:
        term, sizes = terms[index].removeprefix(batch), x.fact.shape
        left = ",".join([result, *terms[:index], *terms[index + 1 :]])
        axes = range(-len(term), 0)
        kept = [
            axis
            for axis in axes
            if term[axis] in left and term[axis] not in term[:axis]
            if not (sizes and sizes[axis] == 1)
        ]
        others = [*operands[:index], *operands[index + 1 :]]
        part = op.Einsum(g, *others, equation=f"{left}->{batch}{''.join(term[a] for a in kept)}")
        if missing := [axis for axis in axes if axis not in kept]:
            part = op.Unsqueeze(part, missing)
        return idioms.expand_like(op, _on_diagonals(op, part, x, term), x)

    return tuple(gradient(index, x) for index, x in enumerate(operands))


def _on_diagonals(op: Builder, g: Expr, x: Expr, term: str) -> Expr:
    """Zeroes `g` off the diagonal of each repeated letter, where no element took part."""

    def indices(place: int) -> Expr:
        counted = idioms.positions(op, idioms.extent(op, x, place - len(term)))
        return op.Reshape(counted, [-1] + [1] * (len(term) - place - 1))

    for place, letter in enumerate(term):
        if (first := term.index(letter)) != place:
            g = op.Where(op.Equal(indices(first), indices(place)), g, 0)
    return g
