"""Batches each node in the first way that works. A loop over the rows always does."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import onnx_ir as ir

from acdc.ir import edges, edits, families, ops, origins, schemas, walk
from acdc.ir.build import calls, regions
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.effects.table import is_random
from acdc.ir.errors import Error
from acdc.ir.shapes import Size
from acdc.ir.variables import is_state_op
from acdc.passes.batching import control_flow, parallel
from acdc.passes.batching.rows import Batch, Rows
from acdc.passes.batching.rules import RULES, Mapped
from acdc.passes.decompositions import DECOMPOSITIONS

_DEPTH = 4
"""How deeply decompositions may nest."""
_SIZED_BY_CONTENTS = {
    *("Compress", "If", "ImageDecoder", "Loop", "NonMaxSuppression", "NonZero", "Scan"),
    *("StringNormalizer", "StringSplit", "Unique"),
}


class Transform:
    """Builds the batched form of nodes, which stay as they are.

    Rows whose shapes may differ, as after a NonZero, fit into no tensor. Such a value is ragged:
    it is computed anew inside each loop that needs it.
    """

    def __init__(self, batch: Batch, given: Mapping[ir.Value, Rows]) -> None:
        self.batch, self._op = batch, batch.op
        self.values: dict[ir.Value, Mapped] = dict(given)
        """What stands for each value that has changed."""
        self.ragged: dict[ir.Value, ir.Node] = {}
        """The ragged values, each with the node at which the rows' shapes begin to differ."""
        self.looped: Counter[str] = Counter()
        """The ops that run once for each row."""
        self._deferred: list[ir.Node] = []
        self._even: set[Size] = {size for x in given.values() for size in x.proven or ()}
        """The sizes that are the same in each row."""
        self._decomposing: list[schemas.OpKey] = []

    def __getitem__(self, value: ir.Value) -> Mapped:
        if value in self.ragged:
            raise Error(
                f"the shape of {value.name!r} may differ from row to row, because of "
                f"{origins.blame(self.ragged[value])}"
            )
        return self.values[value] if value in self.values else self._op(value)

    def run(self, nodes: Iterable[ir.Node], are_placed: bool = False) -> None:
        """Batches nodes. Those that `are_placed` in the graph are reused if no operand changed."""
        for node in list(nodes):
            operands = walk.operands(node)
            self._op.scope = scope_of(node)
            self._note_even(operands)
            is_batched = any(
                v in self.ragged or isinstance(self.values.get(v), Rows) for v in operands
            )
            if is_batched or any(map(is_random, walk.nodes([node]))):
                self._batched(node)
            elif not are_placed or any(value in self.values for value in operands):
                copies = self._shared(operands)
                self._op.replay([node], copies)
                self.values |= {value: self._op(copies[value]) for value in node.outputs}
            self._note_even(node.outputs)

    def _note_even(self, values: Iterable[ir.Value]) -> None:
        for value in (value for value in values if value not in self.ragged):
            self._even.update(self._op(value).fact.shape or ())

    def _shared(self, values: Iterable[ir.Value]) -> Substitution:
        return {v: x.value for v in values if isinstance(x := self.values.get(v), Expr)}

    def _batched(self, node: ir.Node) -> None:
        if any(map(is_state_op, walk.nodes([node]))) or edges.has_edges(node):
            raise Error(f"{origins.blame(node)} keeps state or an order, which rows cannot share.")
        is_ragged = not self.ragged.keys().isdisjoint(walk.operands(node))
        ways = (self._in_parallel, self._by_rule, self._by_bodies, self._decomposed)
        for way in () if is_ragged else ways:
            with suppress(Error):
                if (results := way(node)) is not None:
                    settled = (self.batch.settled(y) if isinstance(y, Rows) else y for y in results)
                    self.values |= zip(node.outputs, settled, strict=False)
                    return
        if self._decomposing:
            raise Error("a loop over the op itself is shorter")
        self._loop(node, is_ragged)

    def _inputs(self, node: ir.Node) -> dict[int, Mapped]:
        inputs = {
            index: self[value] for index, value in enumerate(node.inputs) if value is not None
        }
        if is_random(node) and isinstance(like := inputs.get(0), Expr):  # each row draws its own
            inputs[0] = self.batch.rows(
                self.batch.stacked(like), None, self._op(node.inputs[0]).fact
            )
        return inputs

    def _in_parallel(self, node: ir.Node) -> Sequence[Mapped] | None:
        inputs = self._inputs(node)
        if ops.key_of(node) == ("", "CastLike") and isinstance(like := inputs[1], Rows):
            inputs[1] = like.data  # only its type counts
            if isinstance(x := inputs[0], Expr):
                return parallel.rebuilt(self._op, node, {0: x, 1: like.data})
        return parallel.in_parallel(self.batch, node, inputs) if inputs else None

    def _by_rule(self, node: ir.Node) -> Sequence[Mapped] | None:
        if (rule := RULES.get(ops.key_of(node))) is None:
            return None
        given, attributes = calls.arguments(self._op, node)
        inputs = (None if x is None else self[x.value] for x in given)
        y = self._op(node.outputs[0]).fact
        return [rule(self.batch, node, y, *inputs, **calls.keywords(rule, attributes, 1))]

    def _by_bodies(self, node: ir.Node) -> Sequence[Mapped] | None:
        rule = None if node.domain else control_flow.RULES.get(node.op_type)
        return None if rule is None else rule(self, node)

    def _decomposed(self, node: ir.Node) -> Sequence[Mapped] | None:
        key = ops.key_of(node)
        if key in self._decomposing or len(self._decomposing) == _DEPTH or walk.bodies(node):
            return None
        for rule in (one.function for one in DECOMPOSITIONS.get(key, ()) if not one.approximate):
            apart = Builder(self._op.model, self._op.shapes)
            apart.scope, nodes = self._op.scope, []
            self._decomposing.append(key)
            try:
                results = calls.as_results(calls.call_rule(rule, apart, node))
                nodes = apart.take(y for y in results if y is not None)
                if all(
                    n < len(results) and results[n] is not None for n in calls.used_outputs(node)
                ):
                    self.run(nodes)
                    return [
                        self._like(y, old) for y, old in zip(results, node.outputs, strict=False)
                    ]
            except Error:
                continue
            finally:
                self._decomposing.pop()
                for made in (*nodes, *apart.take(())):
                    edits.detach(made)
        return None

    def _like(self, y: Expr | None, old: ir.Value) -> Mapped:
        """A decomposition's batched result, with what is proven about the op's own result."""
        found, fact = self._op(old) if y is None else self[y.value], self._op(old).fact
        if isinstance(found, Expr) or fact.shape is None:
            return found
        return self.batch.rows(found.data, found.axis, fact)

    def even(self, value: ir.Value) -> Mapped:
        """Batches a value that the caller knows to have one shape in all rows."""
        if (node := value.producer()) is not None and value in self.ragged:
            self._emit_loop(node, [value])
            del self.ragged[value]
        return self[value]

    def _loop(self, node: ir.Node, is_ragged: bool) -> None:
        uneven = self._uneven(node, is_ragged)
        causes = (self.ragged[value] for value in walk.operands(node) if value in self.ragged)
        self.ragged |= dict.fromkeys(uneven, next(causes, node))
        self._deferred += [node] * bool(uneven)
        wanted = [value for value in node.outputs if self._is_wanted(value) and value not in uneven]
        if wanted or not uneven:
            self._emit_loop(node, wanted)

    def _is_wanted(self, value: ir.Value) -> bool:
        """Whether a value is used. A named result of a node in no graph counts as used."""
        return walk.is_used(value) or (value.graph is None and bool(value.name))

    def _emit_loop(self, node: ir.Node, wanted: Sequence[ir.Value]) -> None:
        op, b = self._op, self.batch
        needed, outer = [node], set(walk.operands(node))
        for earlier in reversed(self._deferred):
            if earlier is not node and not outer.intersection(self.ragged).isdisjoint(
                earlier.outputs
            ):
                needed.insert(0, earlier)
                outer.update(walk.operands(earlier))
        mapped = {v: self.values[v] for n in needed for v in walk.operands(n) if v in self.values}
        stacks = {value: b.stacked(x) for value, x in mapped.items() if isinstance(x, Rows)}

        def row(number: Expr) -> list[Expr]:
            copies = self._shared(mapped)
            copies |= {value: op.Gather(x, number).value for value, x in stacks.items()}
            op.replay(needed, copies)
            return [op(copies[value]) for value in wanted] or [op.Identity(number)]

        count = b.count if isinstance(b.count, int) else op.Squeeze(b.count, [0])
        results = zip(wanted, regions.repeat(op, count, row), strict=False)
        self.values |= {value: b.settled(b.rows(y, None, op(value).fact)) for value, y in results}
        self.looped.update(map(ops.name_of, needed))

    def _uneven(self, node: ir.Node, is_ragged: bool) -> list[ir.Value]:
        """The wanted outputs that may differ in shape from row to row, or are no tensors."""
        sizing = (walk.input_at(node, index) for index in families.SIZING.get(node.op_type, ()))
        is_free = is_ragged or node.op_type in _SIZED_BY_CONTENTS
        is_free |= any(value and isinstance(self.values.get(value), Rows) for value in sizing)

        def is_even(value: ir.Value) -> bool:
            fact = self._op(value).fact
            if fact.type is not None and fact.dtype is None:
                return False
            sizes = fact.shape
            return not is_free or (
                sizes is not None and all(isinstance(n, int) or n in self._even for n in sizes)
            )

        return [value for value in node.outputs if self._is_wanted(value) and not is_even(value)]
