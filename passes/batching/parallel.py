"""Runs a node once for the whole batch: along one of its parallel axes, or on a new first axis."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from acdc.ir import ops, schemas
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.errors import Error
from acdc.ir.shapes import Size
from acdc.passes.batching.rows import Batch, Rows
from acdc.passes.batching.signatures import SIGNATURES, Lift, ParallelAxis, Signature

Inputs = Mapping[int, Rows | Expr]
"""A node's inputs, by their index."""


def signature_of(op: Builder, node: ir.Node) -> Signature:
    if (rule := SIGNATURES.get(ops.key_of(node))) is None:
        raise Error("it has no rule")
    found: Signature = calls.call_rule(rule, op, node)
    return found


def in_parallel(b: Batch, node: ir.Node, inputs: Inputs) -> list[Rows]:
    """Batches a node along a parallel axis, preferably the one where the rows already lie."""
    signature = signature_of(b.op, node)
    batched = {index: x for index, x in inputs.items() if isinstance(x, Rows)}
    if signature.is_led and 0 not in batched:
        batched[0] = b.rows(b.stacked(inputs[0]), None, b.op(node.inputs[0]).fact)
        inputs = {**inputs, **batched}

    def kept(along: ParallelAxis) -> int:
        places = ((x, along.inputs[index]) for index, x in batched.items())
        return sum(x.axis is not None and x.axis in (a, a + len(x.shape)) for x, a in places)

    parallel = [
        one for one in signature.parallel_axes if _fits(b.op, node, one, signature, batched)
    ]
    along, lift = max(parallel, key=kept, default=None), signature.lift
    if lift is not None and batched.keys() <= set(lift.inputs) and not (along and kept(along)):
        return _lifted(b, node, inputs, lift, signature.broadcasts)
    if along is None:
        raise Error("it works along each axis on which the rows could lie")
    return _along(b, node, inputs, along, signature.broadcasts)


def size_on(op: Builder, node: ir.Node, index: int, axis: int) -> Size:
    """The size of an input along an axis, or 1 if it lacks that axis."""
    shape = op(node.inputs[index]).shape
    return shape[axis] if -axis <= len(shape) else 1


def _fits(
    op: Builder,
    node: ir.Node,
    along: ParallelAxis,
    signature: Signature,
    batched: Mapping[int, Rows],
) -> bool:
    if not batched.keys() <= along.inputs.keys():
        return False
    if not signature.broadcasts:
        return True
    sizes = {index: size_on(op, node, index, axis) for index, axis in along.inputs.items()}
    are_shared = all(size == 1 for index, size in sizes.items() if index not in batched)
    return are_shared and len({sizes[index] for index in batched}) == 1


def _along(
    b: Batch, node: ir.Node, inputs: Inputs, along: ParallelAxis, broadcasts: bool
) -> list[Rows]:
    op, fed = b.op, {}
    for index, x in inputs.items():
        is_joined = index in along.inputs and (isinstance(x, Rows) or not broadcasts)
        fed[index] = b.joined(x, along.inputs[index]) if is_joined else _shared(x)
    if along.sizes is not None:
        fed[along.sizes] *= idioms.at_axis(op, fed[0], along.inputs[0], b.count, 1)
    axes = [along.outputs] * len(node.outputs) if isinstance(along.outputs, int) else along.outputs
    results = zip(rebuilt(op, node, fed), axes, map(op, node.outputs), strict=False)
    return [
        b.rows(y, axis % old.rank if old.value.name else 0, old.fact) for y, axis, old in results
    ]


def _lifted(b: Batch, node: ir.Node, inputs: Inputs, lift: Lift, broadcasts: bool) -> list[Rows]:
    op = b.op
    rank = max(op(node.inputs[index]).rank for index in lift.inputs) if broadcasts else None
    fed = {
        index: b.stacked(x, rank)
        if index in lift.inputs and (isinstance(x, Rows) or not broadcasts)
        else _shared(x)
        for index, x in inputs.items()
    }
    results = zip(rebuilt(op, node, fed, lift.settings), node.outputs, strict=True)
    return [b.rows(y, None, op(old).fact) for y, old in results]


def rebuilt(
    op: Builder, node: ir.Node, inputs: Mapping[int, Expr], settings: Mapping[str, Any] = {}
) -> list[Expr]:
    """Copies a node onto other inputs. Each setting is an attribute or input, by the opset."""
    fed, attributes = dict(inputs), {}
    schema = schemas.of(node, op.model.opset_imports)
    places = {one.name: index for index, one in enumerate(schema.inputs if schema else ())}
    for name, given in settings.items():
        setting = given(inputs) if callable(given) else given
        if name in places:
            fed[places[name]] = op(setting, None if isinstance(setting, Expr) else idioms.INT64)
        else:
            attributes[name] = setting
    copies: Substitution = {}
    op.replay([node], copies)
    results = [op(copies[value]) for value in node.outputs]
    copy = results[0].value.producer()
    assert copy is not None
    copy.resize_inputs(max(len(copy.inputs), max(fed, default=-1) + 1))
    for index, x in fed.items():
        copy.replace_input_with(index, x.value)
    for attribute in ir.convenience.convert_attributes(attributes):
        copy.attributes.add(attribute)
    return results


def _shared(x: Rows | Expr) -> Expr:
    assert isinstance(x, Expr)
    return x
