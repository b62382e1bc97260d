"""Turns a model for a single row into one for a batch."""

from collections.abc import Mapping

import onnx_ir as ir

from acdc.ir import edits, names, walk
from acdc.ir.build.builder import Builder
from acdc.ir.errors import Error
from acdc.passes.batching import Batch, Rows, Transform
from acdc.passes.report import Batching


def enlarge(
    model: ir.Model, axes: Mapping[ir.Value, int], size: int | str, known: Batching
) -> Batching:
    """Batches a model along these axes of its inputs, each of which has the size 1."""
    graph, op = model.graph, Builder(model)
    old_nodes, batched_inputs = (
        list(graph),
        {value: _declared(value, a, size) for value, a in axes.items()},
    )
    first = next(iter(axes))
    count = (
        size if isinstance(size, int) else op.Gather(op.Shape(batched_inputs[first]), [axes[first]])
    )
    b = Batch(op, count)
    given = {
        value: b.rows(op(batched_inputs[value]), axis, op(value).fact)
        for value, axis in axes.items()
    }
    (transform := Transform(b, given)).run(old_nodes, are_placed=True)
    try:
        found = {value: transform[value] for value in graph.outputs}
    except Error as error:
        raise Error(f"{error}. With --outputs, end the model before that.") from None
    places = {
        value: known.outputs.get(walk.name(value), _place(x))
        for value, x in found.items()
        if isinstance(x, Rows)
    }
    results = {
        value: x
        if not isinstance(x, Rows)
        else b.stacked(x)
        if places[value] is None
        else b.joined(x, places[value] or 0)
        for value, x in found.items()
    }
    op.append(graph, *results.values())
    declared = {value: _declared(value, axis, size).shape for value, axis in places.items()}
    _take_over(
        graph, transform, old_nodes, batched_inputs, {v: x.value for v, x in results.items()}
    )
    for value, batched_input in batched_inputs.items():
        batched_input.shape = _declared(value, axes[value], size).shape
    for value, output in zip(found, dict.fromkeys(graph.outputs), strict=True):
        output.type, output.shape = value.type, declared.get(value, value.shape)
    outputs = {walk.name(value): axis for value, axis in places.items()}
    return known._replace(outputs=outputs, looped=dict(transform.looped))


def _place(x: Rows) -> int | None:
    """The output axis for the batch: one of size 1 where a batch usually is, or None to stack."""
    shape = x.proven or ()
    if x.axis is not None and shape[x.axis] == 1:
        return x.axis
    return next((a for a, n in enumerate(shape[: max(len(shape) - 1, 1)]) if n == 1), None)


def _declared(value: ir.Value, axis: int | None, size: int | str) -> ir.Value:
    sizes: list[int | str | ir.SymbolicDim] = list(value.shape or ())
    if axis is None or axis >= len(sizes):
        sizes.insert(0, size)
    elif isinstance(own := sizes[axis], int) and own > 1:
        sizes[axis] = own * size if isinstance(size, int) else ir.SymbolicDim(None)
    else:
        sizes[axis] = size
    shape = None if value.shape is None else ir.Shape(sizes)
    return ir.Value(
        name=value.name,
        type=value.type,
        shape=shape,
        doc_string=value.doc_string,
        metadata_props=dict(value.metadata_props),
    )


def _take_over(
    graph: ir.Graph,
    transform: Transform,
    old_nodes: list[ir.Node],
    inputs: Mapping[ir.Value, ir.Value],
    outputs: Mapping[ir.Value, ir.Value],
) -> None:
    """Replaces the old nodes and values by the batched ones, which take their names."""
    graph.inputs[:] = [inputs.get(value, value) for value in graph.inputs]
    old_outputs, ends = list(graph.outputs), dict[ir.Value, ir.Value]()
    graph.outputs.clear()
    for old in old_outputs:
        if old not in ends:
            ends[old] = old if outputs[old] is old else edits.as_output(graph, outputs[old])
            names.insist(ends[old], old.name)
        graph.outputs.append(ends[old])
    kept, claimed = set(old_nodes), {*graph.inputs, *graph.outputs}
    for old, new in transform.values.items():
        value = (new.data if isinstance(new, Rows) else new).value
        before, after = old.producer(), value.producer()
        if before in kept and before and after and after.graph is graph and after not in kept:
            if before.op_type == after.op_type:
                names.insist(after, before.name)
            if value not in claimed and old not in ends and old.name:
                names.insist(value, old.name)
                claimed.add(value)
    changed = transform.values.keys() | transform.ragged.keys()
    edits.remove(n for n in old_nodes if not changed.isdisjoint([*n.outputs, *walk.operands(n)]))
