"""Makes one replica's gradients, loss and BatchNorm statistics those of the whole batch.

A replica has the mean over its own slice. Weighted by how many terms went into it, these means
add up to that of the batch, however uneven the slices are.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import names, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.schemas import ACDC
from acdc.ir.variables import is_write
from acdc.passes.context import Context

BUCKET_ELEMENTS = 1 << 20
"""Small tensors travel together, up to this many numbers. A larger one is not copied to join."""


class _Bucket(NamedTuple):
    members: list[Expr]
    weighted: Expr
    weight: Expr


def collectives(model: ir.Model, context: Context) -> None:
    graph, op = model.graph, Builder(model)
    model.opset_imports[ACDC] = 1
    op.scope = "replicas"
    averaged = {*context.gradients.values(), *context.targets}
    # In the order in which they are made, which the optimizer keeps.
    outputs = [
        op(v) for node in graph for v in node.outputs if v.is_graph_output() and v.name in averaged
    ]
    writes = [node for node in graph if is_write(node) and node.inputs[0] in context.statistics]
    statistics = [op(write.inputs[1]) for write in writes]
    rows = _rows(op)
    terms = rows
    for value in [v for v in graph.outputs if context.loss and v.name == context.loss.terms]:
        graph.outputs.remove(value)
        terms = op(value)
    means = _means(op, [(outputs, terms), (statistics, rows)])
    op.append(graph, *means.values())
    for output in outputs:
        _hand_over(graph, output.value, means[output.value].value)
    for write, statistic in zip(writes, statistics, strict=True):
        write.replace_input_with(1, means[statistic.value].value)
        graph.remove(write)
        graph.append(write)
    if writes:
        context.warn("BatchNormalization normalizes each replica's slice of the batch on its own.")


def _rows(op: Builder) -> Expr:
    """Returns the batch size: the length of the first input that is data."""
    variables = {node.inputs[0] for node in op.model.graph if node.domain == ACDC}
    for value in op.model.graph.inputs:
        if not value.is_initializer() and value not in variables and op(value).fact.shape:
            return op.Gather(op.Shape(value), 0)
    raise Error("replicas share the rows of a batch, but no input has an axis to cut along.")


def _means(op: Builder, groups: Sequence[tuple[list[Expr], Expr]]) -> dict[ir.Value, Expr]:
    """Averages each group over the replicas, by its weight. The AllReduces stand together."""
    buckets = [
        _pack(op, members, weight) for values, weight in groups for members in _binned(values)
    ]
    weights = dict.fromkeys(bucket.weight for bucket in buckets)
    totals = {weight: op["acdc::AllReduce"](weight) for weight in weights}
    sums = [op["acdc::AllReduce"](bucket.weighted) for bucket in buckets]
    means = {}
    for bucket, summed in zip(buckets, sums, strict=True):
        total = idioms.cast(op, totals[bucket.weight], summed)
        mean = summed / op.Where(total > 0, total, 1)
        pieces = _unpack(op, mean, bucket.members)
        for member, piece in zip(bucket.members, pieces, strict=True):
            means[member.value] = idioms.cast(op, piece, member)
    return means


def _binned(values: Sequence[Expr]) -> Iterator[list[Expr]]:
    filling: dict[ir.DataType | None, tuple[list[Expr], int]] = {}
    for value in values:
        size = math.prod(_shape(value))
        members, filled = filling.get(value.dtype, ([], 0))
        if size > BUCKET_ELEMENTS:
            yield [value]
        elif filled + size > BUCKET_ELEMENTS:
            yield members
            filling[value.dtype] = [value], size
        else:
            members.append(value)
            filling[value.dtype] = members, filled + size
    yield from (members for members, _ in filling.values())


def _pack(op: Builder, members: list[Expr], weight: Expr) -> _Bucket:
    joined = members[0]
    if len(members) > 1:
        joined = op.Concat(*(op.Reshape(member, [-1]) for member in members), axis=0)
    wide = idioms.widened(op, joined)  # MPI has no half floats, and the sum needs the range
    return _Bucket(members, wide * idioms.cast(op, weight, wide), weight)


def _unpack(op: Builder, joined: Expr, members: list[Expr]) -> list[Expr]:
    if len(members) == 1:
        return [joined]
    shapes = list(map(_shape, members))
    pieces = op.Split(joined, list(map(math.prod, shapes)), outputs=len(members))
    return [idioms.reshape(op, piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _shape(x: Expr) -> list[int]:
    declared = x.value.shape
    if x.fact.static_shape is not None:
        return list(x.fact.static_shape)
    if declared is not None and declared.is_static():
        return list(declared.numpy())
    raise Error(f"replicas average {x.value.name!r}, so it needs a fixed shape.")


def _hand_over(graph: ir.Graph, own: ir.Value, mean: ir.Value) -> None:
    """Makes `mean` the output in place of `own`, which the backward pass goes on using."""
    graph.outputs[graph.outputs.index(own)] = mean
    names.insist(mean, walk.name(own))
    mean.type, mean.shape = own.type, own.shape
    names.propose(own, f"{own.name}/own")
