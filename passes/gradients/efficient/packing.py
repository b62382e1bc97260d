"""A causal model's layers compute each token once: no padding, and one copy of a shared prefix.

A token's scores depend on it and on the tokens before it alone. So does every value that reaches
the scores through ops which treat each position alike, and whatever such ops make of those values.
These ops run on a matrix with one row for each distinct prefix that a label follows. All others,
such as attention, see the padded batch as before.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import edits, exporters, ops, schemas, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.shapes import Size
from acdc.ir.shapes.sizes import product
from acdc.passes.batching.parallel import signature_of
from acdc.passes.batching.signatures import ParallelAxis, Signature
from acdc.passes.gradients.registry import Gradients
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.policy.suitability import Demands

_EMITTED = """
    And ArgMax Cast CumSum Equal Expand Flatten Gather GatherElements GatherND Greater Mul NonZero
    Not Or Range ReduceSum Reshape ScatterElements Shape Slice Squeeze Sub Sum Transpose Unsqueeze
    Where
"""
DEMANDS = Demands(_EMITTED.split(), providers=["cpu"], is_dynamic=True)
_PER_TOKEN = (exporters.TOKENS, exporters.MASK, exporters.POSITIONS)
_PRODUCTS = {"Gemm", "MatMul", "MatMulNBits"}
_FLOAT = ir.DataType.FLOAT
_COMPARED = 32
"""Each row is compared with so many first rows, which keeps that work linear in the batch."""

_Axes = dict[str, np.ndarray]
"""A node's `axis` or `axes`, counted from the end."""


class _Layout(NamedTuple):
    kept: Expr
    """For each packed row, its row and position in the batch."""
    places: Expr
    """For each position of the batch, its packed row. Any row serves one that no label follows."""
    is_kept: Expr
    repeats: Expr
    """The rows and positions whose prefix an earlier row has."""
    originals: Expr
    """The packed row of each of those, in a column."""


def is_per_token(fed: ir.Value) -> bool:
    """Whether prefixes are compared by this input. A model that takes others cannot be packed."""
    is_table = fed.shape is not None and len(fed.shape) == 2 and not fed.is_initializer()
    return is_table and fed.name in _PER_TOKEN


def pack_tokens(op: Builder, scores: ir.Value, target: ir.Value) -> bool:
    """Packs the layers before a causal model's `scores`. Returns whether the graph changed."""
    shape = op(scores).fact.shape
    if shape is None or len(shape) != 3:
        return False
    tokenwise = _Tokenwise(op, shape[:2])
    # Labels differ where prefixes do not, so the output layer takes the whole batch.
    nodes = {
        node: axes
        for node, axes in tokenwise.around(scores).items()
        if op(node.outputs[0]).shape[-1] != shape[-1]
    }
    op.take(())
    if not any(node.op_type in _PRODUCTS for node in nodes):
        return False
    _Packer(op, nodes, tokenwise).run(op(target))
    op.model.opset_imports[schemas.ACDC] = 1
    return True


class _Tokenwise:
    """Finds the nodes that compute each token's vector from that token's vectors alone."""

    def __init__(self, op: Builder, sizes: tuple[Size, ...]) -> None:
        self._op, self._forms = op, {sizes, (product(sizes),)}

    def holds(self, value: ir.Value | None) -> bool:
        """Whether a value has a vector of floats for each token, in rows or flattened."""
        fact = None if value is None else self._op.shapes[value]
        if not (fact and fact.shape and fact.dtype and fact.dtype.is_floating_point()):
            return False
        return fact.shape[:-1] in self._forms and isinstance(fact.shape[-1], int)

    def around(self, scores: ir.Value) -> dict[ir.Node, _Axes]:
        """The nodes that lead to the scores, and those that follow from these, in their order."""
        graph, causal, found = self._op.model.graph, {scores}, {}
        for node in reversed(graph):
            if not causal.isdisjoint(node.outputs) and (axes := self._axes(node)) is not None:
                found[node] = axes
                causal.update(filter(self.holds, walk.inputs(node)), node.outputs)
        for node in graph:
            if node in found or causal.isdisjoint(node.inputs):
                continue
            is_causal = all(value in causal for value in node.inputs if self.holds(value))
            if is_causal and (axes := self._axes(node)) is not None:
                found[node] = axes
                causal.update(node.outputs)
        return {node: found[node] for node in graph if node in found}

    def _axes(self, node: ir.Node) -> _Axes | None:
        """Returns the node's axes if it is tokenwise, and else None."""
        op, results = self._op, [value for value in node.outputs if value.name]
        tokens = {index for index, value in enumerate(node.inputs) if self.holds(value)}
        if not tokens or not all(self.holds(y) and not y.is_graph_output() for y in results):
            return None
        if ops.key_of(node) == ("", "Reshape"):
            return {} if op(node.inputs[0]).shape[-1] == op(results[0]).shape[-1] else None
        try:
            signature, rank = signature_of(op, node), op(results[0]).rank
        except Error:
            return None
        if any(op(value).rank != rank for value in (*results, *(node.inputs[n] for n in tokens))):
            return None
        for axis in range(rank - 1):
            if not any(
                self._fits(node, signature, p, tokens, axis) for p in signature.parallel_axes
            ):
                return None
        if rank == 2 or signature.lift is None:
            return {}
        if not signature.lift.settings.keys() <= {"axis", "axes"}:
            return None
        # A lift's axes count from a new first axis.
        lifted = {n: x.constant if isinstance(x, Expr) else x for n, x in signature.lift[1].items()}
        return {name: np.subtract(axes, rank + 1) for name, axes in lifted.items()}  # type: ignore[arg-type]

    def _fits(
        self, node: ir.Node, of: Signature, along: ParallelAxis, tokens: Collection[int], axis: int
    ) -> bool:
        """Whether `along` is that axis of the tokens and of the results, and of no other input."""
        rank = self._op(node.outputs[0]).rank
        ends = [along.outputs] if isinstance(along.outputs, int) else along.outputs
        own = [along.inputs.get(index, -1) for index in tokens]
        others = (
            (self._op(value).fact.shape, place)
            for index, place in along.inputs.items()
            if index not in tokens and (value := walk.input_at(node, index)) is not None
        )
        return all(place % rank == axis for place in (*ends, *own)) and all(
            of.broadcasts and shape is not None and len(shape) < -place for shape, place in others
        )


class _Packer:
    def __init__(self, op: Builder, nodes: dict[ir.Node, _Axes], tokenwise: _Tokenwise) -> None:
        self._op, self._nodes, self._tokenwise = op, nodes, tokenwise

    def run(self, target: Expr) -> None:
        op, nodes = self._op, self._nodes
        made = [value for node in nodes for value in node.outputs if value.name]
        taken = dict.fromkeys(v for n in nodes for v in walk.inputs(n) if self._tokenwise.holds(v))
        entries = [value for value in taken if value.producer() not in nodes]
        op.scope, first = "packing", next(iter(nodes))
        self._layout = layout = _layout(op, target, self._sizes(entries[0], target))
        op.insert_before(first, *layout)
        packed: dict[ir.Value, ir.Value] = {}
        for node, axes in nodes.items():
            op.scope = scope_of(node)
            for index, value in enumerate(node.inputs):
                if value in taken and value is not None and value.producer() not in nodes:
                    packed[value] = packed.get(value) or self._pack(op(value), node)
                    node.replace_input_with(index, packed[value])
            self._set_axes(node, axes)
        for value in made:
            self._unpack(value)
        for value in made:
            value.shape = None
        for node in (node for node in nodes if ops.key_of(node) == ("", "Reshape")):
            node.outputs[0].replace_all_uses_with(walk.inputs(node)[0])
            edits.remove([node])

    def _sizes(self, entry: ir.Value, target: Expr) -> Expr:
        """The batch's two sizes, by the symbols that the layers have for them where possible."""
        x = self._op(entry)
        return self._op.Slice(self._op.Shape(x if x.rank == 3 else target), [0], [2])

    def _pack(self, x: Expr, before: ir.Node) -> ir.Value:
        op, layout = self._op, self._layout
        if x.rank == 2:
            x = idioms.reshape(op, x, [op.Shape(layout.places), x.shape[-1]])  # type: ignore[list-item]
        rows = op["acdc::Pack"](x, *layout)
        op.insert_before(before, rows)
        return rows.value

    def _unpack(self, value: ir.Value) -> None:
        """Gives the value's other users the whole batch."""
        op, node = self._op, value.producer()
        if uses := [use for use in value.uses() if use.node not in self._nodes]:
            assert node is not None
            op.scope = scope_of(node)
            whole = op["acdc::Unpack"](value, *self._layout)
            whole = op.Flatten(whole, axis=2) if op(value).rank == 2 else whole
            op.insert_after(node, whole)
            for user, index in uses:
                user.replace_input_with(index, whole.value)

    def _set_axes(self, node: ir.Node, axes: _Axes) -> None:
        op = self._op
        schema = schemas.of(node, op.model.opset_imports) if axes else None
        places = {one.name: index for index, one in enumerate(schema.inputs if schema else ())}
        for name, value in axes.items():
            if name not in places:
                node.attributes.add(ir.convenience.convert_attribute(name, value.tolist()))
            elif (given := op(node.inputs[places[name]])).fact.integers != value.ravel().tolist():
                op.insert_before(node, constant := op(value, given))
                node.replace_input_with(places[name], constant.value)


def _layout(op: Builder, target: Expr, sizes: Expr) -> _Layout:
    fed = {v.name: op(v) for v in op.model.graph.inputs if is_per_token(v)}
    fed = {name: idioms.reshape(op, x, sizes) for name, x in fed.items()}
    is_labelled = idioms.reshape(op, target, sizes) > -1
    rows, positions = (idioms.positions(op, op.Gather(sizes, [axis])) for axis in (0, 1))
    rows = op.Unsqueeze(rows, [1])
    labels_after = op.CumSum(op.Cast(is_labelled, to=_FLOAT), 1, exclusive=1, reverse=1)
    is_needed, keys = op.Or(labels_after > 0, op.Equal(positions, 0)), list(fed.values())
    if exporters.MASK in fed:
        # A masked token, as in padding on the left, may attend to all others. Then none is spared.
        is_hidden = op.And(is_needed, op.Not(op.Cast(fed[exporters.MASK], to=ir.DataType.BOOL)))
        is_irregular = op.ReduceSum(op.Cast(is_hidden, to=_FLOAT), keepdims=0) > 0
        is_needed = op.Or(is_needed, is_irregular)
        keys.append(rows * op.Cast(is_irregular, to=idioms.INT64))

    def first_rows(x: Expr) -> Expr:
        return op.Transpose(op.Slice(x, [0], [_COMPARED]))

    # For each row and position, the rows that have the same prefix and need it.
    differences = [op.Not(op.Equal(op.Unsqueeze(x, [2]), first_rows(x))) for x in keys]
    so_far = op.CumSum(op.Sum(*(op.Cast(one, to=_FLOAT) for one in differences)), 1)
    alike = op.Cast(op.And(op.Equal(so_far, 0), first_rows(is_needed)), to=_FLOAT)
    has_owner = op.ReduceSum(alike, [2], keepdims=0) > 0
    owners = op.Where(has_owner, op.ArgMax(alike, axis=2, keepdims=0), rows)
    is_kept = op.And(is_needed, op.Equal(owners, rows))
    numbers = op.CumSum(op.Reshape(op.Cast(is_kept, to=idioms.INT64), [-1]), 0) - 1
    places = op.GatherElements(idioms.reshape(op, numbers, sizes), owners, axis=0)
    repeats = op.Transpose(op.NonZero(op.And(is_needed, op.Not(is_kept))))
    return _Layout(
        kept=op.Transpose(op.NonZero(is_kept)),
        places=idioms.reshape(op, places, sizes),
        is_kept=op.Unsqueeze(op.Cast(is_kept, to=_FLOAT), [2]),
        repeats=repeats,
        originals=op.Unsqueeze(op.GatherND(places, repeats), [1]),
    )


def expanded_pack(op: Builder, node: ir.Node) -> list[Expr]:
    x, *layout = map(op, walk.inputs(node))
    return [op.GatherND(x, _Layout(*layout).kept)]


def expanded_unpack(op: Builder, node: ir.Node) -> list[Expr]:
    x, *layout = map(op, walk.inputs(node))
    return [op.Gather(x, _Layout(*layout).places)]


@vjp("acdc::Pack")
def pack(op: Builder, g: Expr, y: Expr, x: Expr, *inputs: Expr) -> Gradients:
    layout = _Layout(*inputs)
    return op.Gather(g, layout.places) * idioms.cast(op, layout.is_kept, g)


@vjp("acdc::Unpack")
def unpack(op: Builder, g: Expr, y: Expr, x: Expr, *inputs: Expr) -> Gradients:
    layout = _Layout(*inputs)
    own, others = (op.GatherND(g, at) for at in (layout.kept, layout.repeats))
    targets = op.Expand(layout.originals, [1, idioms.extent(op, x, 1)])
    return idioms.add_at(op, own, targets, others, 0)
