"""An If or a Loop that takes the same way for all rows runs its bodies on the whole batch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import onnx_ir as ir

from acdc.ir import edits, families, walk
from acdc.ir.build import regions
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact
from acdc.passes.batching.rows import Batch, Rows
from acdc.passes.batching.rules import Mapped


class Batcher(Protocol):
    """What these rules ask of the `Transform` that applies them."""

    batch: Batch
    values: dict[ir.Value, Mapped]

    def __getitem__(self, value: ir.Value) -> Mapped: ...
    def run(self, nodes: Iterable[ir.Node]) -> None: ...


def branch(t: Batcher, node: ir.Node) -> Sequence[Mapped]:
    op, b, (condition,) = t.batch.op, t.batch, walk.inputs(node)
    bodies = [walk.attribute(node, f"{side}_branch") for side in ("then", "else")]
    if known := op(condition).fact.integers:
        t.run(taken := bodies[not known[0]])
        return [t[value] for value in taken.outputs]
    shared, built = _shared(t[condition]), list[ir.Graph]()
    try:
        for body in bodies:

            def block(body: ir.Graph = body) -> list[Expr]:
                t.run(body)
                return [b.stacked(t[value]) for value in body.outputs]

            built.append(op.body(block))
    except Error:
        for made in (made for body in built for made in body):
            edits.detach(made)
        raise
    results = op.If(shared, then_branch=built[0], else_branch=built[1], outputs=len(node.outputs))
    return [b.rows(y, None, op(old).fact) for y, old in zip(results, node.outputs, strict=True)]


def loop(t: Batcher, node: ir.Node) -> Sequence[Mapped]:
    op, b, body = t.batch.op, t.batch, walk.attribute(node, "body")
    limits = [None if value is None else _shared(t[value]) for value in node.inputs[:2]]
    starts = [t[value] for value in node.inputs[2:] if value is not None]
    carried, following = body.inputs[2:], body.outputs[1:]
    batched = {value for value, x in t.values.items() if isinstance(x, Rows)}
    batched |= {value for value, x in zip(carried, starts, strict=True) if isinstance(x, Rows)}
    while more := _spread(body, batched).intersection(following) - batched:
        batched |= more | {v for v, new in zip(carried, following, strict=False) if new in more}
    are_rows = [
        value in batched or new in batched for value, new in zip(carried, following, strict=False)
    ]

    def held(x: Mapped, is_rows: bool) -> Expr:
        return b.stacked(x) if is_rows else _shared(x)

    def iteration(*arguments: Expr) -> list[Expr]:
        for value, x, is_rows in zip(
            body.inputs, arguments, (False, False, *are_rows), strict=True
        ):
            t.values[value] = b.settled(b.rows(x, None, op(value).fact)) if is_rows else x
        t.run(body)
        kinds = (False, *are_rows, *[True] * (len(following) - len(carried)))
        return [held(t[value], is_rows) for value, is_rows in zip(body.outputs, kinds, strict=True)]

    first = list(map(held, starts, are_rows))
    facts = (
        Fact(x.fact.type) if is_rows else op(v).fact
        for v, x, is_rows in zip(carried, first, are_rows, strict=True)
    )
    built = op.body(iteration, regions.ITERATION, op(body.inputs[1]).fact, *facts)
    results = op.Loop(*limits, *first, body=built, outputs=len(node.outputs))
    found: list[Mapped] = []
    for index, (y, old) in enumerate(zip(results, map(op, node.outputs), strict=True)):
        if index >= len(carried):
            y = op.Transpose(y, perm=[1, 0, *range(2, old.rank + 1)])
        found.append(
            y if index < len(carried) and not are_rows[index] else b.rows(y, None, old.fact)
        )
    return found


def _shared(x: Mapped) -> Expr:
    if isinstance(x, Rows):
        raise Error("each row takes its own way")
    return x


def _spread(body: ir.Graph, batched: set[ir.Value]) -> set[ir.Value]:
    """Extends `batched` by every value in the body that depends on their contents."""
    found = set(batched)
    for node in body:
        if node.op_type not in families.MEASURING and not found.isdisjoint(walk.operands(node)):
            found.update(node.outputs)
    return found


RULES: dict[str, Callable[[Batcher, ir.Node], Sequence[Mapped]]] = {"If": branch, "Loop": loop}
