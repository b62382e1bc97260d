"""Computes what depends on no input, with onnxruntime's own kernels."""

import math
from collections.abc import Callable, Container, Iterator
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import audited, edits, evaluation, schemas, walk
from acdc.ir.build.builder import Builder, replacing_many, scope_of
from acdc.ir.control_flow import is_if
from acdc.ir.effects.table import is_random
from acdc.ir.evaluation import Array
from acdc.ir.variables import Variables
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.decompositions import qdq
from acdc.passes.optimize import constants
from acdc.passes.policy import Policy

GROWTH, TOTAL_GROWTH = 2**20, 2**25
"""The bytes that one folded value, and all together, may add to a model."""
_SCRATCH = 2**24
"""The bytes by which a value on the way to a folded one may outgrow its inputs."""
_PACKED = 1024
"""From this number of elements on, a stored tensor is kept in its narrow type."""
_WIDENING = 16
"""How many times larger a weight may become when unpacked: from 2-bit codes to floats."""
_LONGEST = 200
"""The most nodes that are looked at to foresee a fold."""
_SIZED_BY_INPUTS = {"Compress", "NonZero", "Reshape", "Slice", "Split", "TopK", "Unique"}
"""The ops that are folded without a proven size, since they cannot make much of little."""


class _Known(NamedTuple):
    array: Array
    frees: int
    """The bytes of the stored tensors that nothing else needs."""
    weight: str | None


class Unpacking(IntEnum):
    """Which quantized weights become floats."""

    NONE, OUTSIDE_GROUPS, ALL = range(3)

    @classmethod
    def of(cls, options: Options) -> "Unpacking":
        """What the options unpack. A target's integer kernels keep their weights' codes."""
        if not options.unpack_weights:
            return cls.NONE
        takes_groups = options.runtimes and Policy(options).takes_quantizers
        return cls.OUTSIDE_GROUPS if takes_groups else cls.ALL


def fold(op: Builder, is_pinned: Callable[[ir.Node], bool], context: Context) -> bool:
    folder = _Folder(op, Unpacking.of(context.options))
    nodes = list(_bodies_first(op.model.graph))
    computed = [node for node in nodes if not is_pinned(node) and folder.compute(node)]
    with replacing_many(op):
        stored = sum(folder.store(node, context) for node in reversed(computed))
    return (
        take_decided_branches(op, [n for n in nodes if is_if(n) and not is_pinned(n)]) or stored > 0
    )


def take_decided_branches(op: Builder, ifs: list[ir.Node]) -> bool:
    """Replaces each If of a constant condition by its branch. Returns whether there was one."""
    decided = [
        (node, bool(condition.all()))
        for node in ifs
        if (condition := op(node.inputs[0]).constant) is not None and condition.size == 1
    ]
    for node, is_true in decided:
        _inline(node, walk.attribute(node, "then_branch" if is_true else "else_branch"))
    return bool(decided)


def sparing_constants(
    op: Builder,
    node: ir.Node,
    is_unwanted: Callable[[ir.Node], bool],
    unpacks: Unpacking,
    fed: Container[ir.Value] = (),
) -> Callable[[ir.Node], bool]:
    """Wraps `is_unwanted` so that it spares arithmetic on constants, which is folded next.

    If the node is such arithmetic itself, the optimizer has left it, and would leave that too.
    `fed` has values that are known to follow from an input, which saves walking back to that.
    """
    folds = partial(_will_fold, op, unpacks=unpacks, fed=fed)
    was_left = cache(partial(folds, node))
    return lambda inner: is_unwanted(inner) and (not folds(inner) or was_left())


def _will_fold(op: Builder, node: ir.Node, unpacks: Unpacking, fed: Container[ir.Value]) -> bool:
    """Whether a node depends on constants alone, and its results are small enough to be stored."""
    seen, pending, given = {node}, [node], 0
    for maker in pending:  # the nearest first, so that a fed input ends the walk soon
        if len(seen) > _LONGEST or _schema_to_compute(op, maker, unpacks) is None:
            return False
        for value in walk.inputs(maker):
            if (tensor := constants.readable(value)) is not None:
                given += tensor.nbytes
            elif op(value).constant is None:
                if value in fed or (earlier := value.producer()) is None:
                    return False
                pending += {earlier} - seen
                seen.add(earlier)
    made = [_bytes(op, value) for value in node.outputs if value.name]
    limit = GROWTH + given * (_WIDENING if unpacks else 1)
    return not any(map(is_random, seen)) and sum(size or 0 for size in made) <= limit


def _schema_to_compute(op: Builder, node: ir.Node, unpacks: Unpacking) -> schemas.Schema | None:
    schema = schemas.of(node, op.model.opset_imports)
    if node.domain or node.op_type == "Constant" or not (schema and schema.is_plain):
        return None
    is_reader = node.op_type == "DequantizeLinear"
    if unpacks == Unpacking.OUTSIDE_GROUPS and is_reader and qdq.is_in_group(node):
        return None
    return schema if (unpacks or not _unpacks(op, node)) and not audited.novelty(node) else None


def _bytes(op: Builder, value: ir.Value) -> int | None:
    fact = op.shapes[value]
    if fact.static_shape is None or fact.dtype is None or fact.dtype.is_string():
        return None
    return math.prod(fact.static_shape) * fact.dtype.numpy().itemsize


def _bodies_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in walk.bodies(node):
            yield from _bodies_first(body)
        yield node


class _Folder:
    def __init__(self, op: Builder, unpacks: Unpacking) -> None:
        self._unpacks, self._widening = unpacks, _WIDENING if unpacks else 1
        self._op, self._variables = op, Variables(op.model)
        self._known: dict[ir.Value, _Known] = {}

    def compute(self, node: ir.Node) -> bool:
        if (schema := _schema_to_compute(self._op, node, self._unpacks)) is None:
            return False
        inputs = walk.inputs(node)
        results = [self._op.shapes[value].constant for value in node.outputs]
        if any(result is None for result in results):
            if not all(map(self._is_known, inputs)) or not self._is_small(node):
                return False
            arrays = [None if value is None else self._array(value) for value in node.inputs]
            results = evaluation.evaluate(node, schema, arrays) or []
        frees = sum(map(self._share, set(inputs)))
        weights = (
            self._known[v].weight if v in self._known else constants.origin([v]) for v in inputs
        )
        weight = None if node.op_type in ("Shape", "Size") else next(filter(None, weights), None)
        for value, array in zip(node.outputs, results, strict=False):
            if array is not None:
                self._known[value] = _Known(array, frees, weight)
                self._op.shapes.learn(value, ir.Tensor(array))
        return bool(results)

    def store(self, node: ir.Node, context: Context) -> bool:
        """Replaces a computed node by constants, unless the model would grow too much."""
        used = {value: self._known[value] for value in node.outputs if walk.is_used(value)}
        frees = max((known.frees for known in used.values()), default=0)
        growth = sum(known.array.nbytes for known in used.values()) - frees * self._widening
        if growth > min(GROWTH, TOTAL_GROWTH - context.growth):
            return False
        context.growth += max(growth, 0)
        op = self._op
        op.scope = scope_of(node)
        results = {v: constants.derived(op, known.array, known.weight) for v, known in used.items()}
        op.replace(node, *map(results.get, node.outputs))
        return True

    def _is_known(self, value: ir.Value) -> bool:
        if value in self._known:
            return True
        return constants.readable(value) is not None and self._variables.of(value) is None

    def _array(self, value: ir.Value) -> Array:
        tensor = constants.readable(value)
        return self._known[value].array if tensor is None else np.asarray(tensor.numpy())

    def _share(self, value: ir.Value) -> int:
        """The bytes that one of a value's users frees. To unpack, each takes a part of a weight."""
        users, tensor = len(value.consumers()), constants.readable(value)
        if (
            not self._is_known(value)
            or value.is_graph_output()
            or (users > 1 and not self._unpacks)
        ):
            return 0
        return (self._known[value].frees if tensor is None else tensor.nbytes) // users

    def _is_small(self, node: ir.Node) -> bool:
        made = [_bytes(self._op, value) for value in node.outputs if value.name]
        if None in made:
            return node.op_type in _SIZED_BY_INPUTS
        inputs = walk.inputs(node)
        # A large tensor that others use too would be stored twice, so it is not even read.
        given = (_bytes(self._op, v) for v in inputs if v in self._known or len(v.consumers()) == 1)
        return sum(filter(None, made)) <= sum(filter(None, given)) * self._widening + _SCRATCH


def _unpacks(op: Builder, node: ir.Node) -> bool:
    if node.op_type != "Cast":
        return node.op_type == "DequantizeLinear"
    before, after = op(node.inputs[0]), op(node.outputs[0])
    if before.dtype is None or after.dtype is None or after.dtype.is_string():
        return False
    tensor = constants.readable(before.value)
    is_narrow = before.dtype != ir.DataType.BOOL and tensor and before.dtype.bitwidth < 32
    return bool(tensor and is_narrow and tensor.size >= _PACKED and after.dtype.bitwidth >= 32)


def _inline(node: ir.Node, branch: ir.Graph) -> None:
    """Replaces an If by the nodes of one branch, which keep their names."""
    graph, results, moved = walk.graph_of(node), list(branch.outputs), list(branch)
    branch.outputs.clear()
    for stored in list(branch.initializers.values()):
        edits.hoist(stored, graph)
    branch.remove(moved)
    graph.insert_before(node, moved)
    for old, new in zip(node.outputs, results, strict=True):
        is_copied = old.is_graph_output()
        edits.redirect(old, edits.copy(graph, new, node) if is_copied else new)
    edits.remove([node])
