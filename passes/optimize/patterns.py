"""A pattern and its replacement. The peepholes and the fusions are made of these too."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from acdc.ir import edges, edits, functions, marks, names, ops, walk
from acdc.ir.build.builder import Builder, replacing_many, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.build.match import Formula, Match
from acdc.ir.effects.table import Effects
from acdc.ir.errors import Error
from acdc.ir.variables import is_identity
from acdc.passes.context import Context

Judge = Callable[[ir.Node], bool]


class Pattern:
    """A pass that puts `replace(op, *values)` wherever the model computes `find(op, *values)`.

    Sums and products match in any order and grouping, and numbers within the relative `tolerance`.
    Keyword-only parameters stand for attributes. `replace` may return None, to leave a match alone.
    Unless `shared`, nothing else may use the values inside a match.
    """

    def __init__(
        self,
        find: Callable[..., Any],
        replace: Callable[..., Expr | None],
        *,
        tolerance: float = 1e-4,
        shared: bool = False,
    ) -> None:
        self._formula, self._replace, self._shared = Formula(find, tolerance), replace, shared
        self._takes_result = "result" in inspect.signature(replace).parameters
        name = getattr(replace, "__name__", "")
        self.__name__ = name if name.isidentifier() else "pattern"

    def __call__(self, model: ir.Model, context: Context) -> None:
        functions.inline(model, lambda node: ops.key_of(node) in self._formula.last_ops)
        op, effects = Builder(model), context.effects(model)
        rewriter = Rewriter(op, lambda node: is_pinned(node, effects))
        count = rewriter.apply([self], walk.nodes(model.graph))
        matched = context.report.matched
        matched[self.__name__] = matched.get(self.__name__, 0) + count

    def _replacement(self, op: Builder, match: Match) -> Expr | None:
        if not self._shared and not _is_closed(match):
            return None
        found, formula = match.found, self._formula
        values = [None if found[name] is None else op(found[name]) for name in formula.values]
        keywords = {**match.others, **{name: found[name] for name in formula.attributes}}
        if self._takes_result:
            keywords["result"] = op(match.nodes[0].outputs[0])
        built = self._replace(op, *values, **keywords)
        return None if built is None else op(built, op(match.nodes[0].outputs[0]))


def is_pinned(node: ir.Node, effects: Effects) -> bool:
    """Whether a node's place, or its running at all, matters beyond its results."""
    is_marked = node.metadata_props and (edges.has_edges(node) or marks.role(node))
    return bool(is_marked or effects.of(node))


def _is_closed(match: Match) -> bool:
    inner = (value for node in match.nodes[1:] for value in node.outputs)
    return all(
        not value.is_graph_output() and all(user in match.nodes for user in value.consumers())
        for value in inner
    )


class Rewriter:
    """Replaces nodes that are not pinned, by nodes that are not unwanted."""

    def __init__(
        self, op: Builder, is_pinned: Judge, is_unwanted: Judge = lambda node: False
    ) -> None:
        self.op, self.is_pinned, self._is_unwanted = op, is_pinned, is_unwanted

    def apply(self, patterns: Iterable[Pattern], nodes: Iterable[ir.Node]) -> int:
        """Applies the patterns in one sweep, which always ends. Returns how many matched."""
        by_last_op = defaultdict(list)
        for pattern in patterns:
            for key in pattern._formula.last_ops:
                by_last_op[key].append(pattern)
        with replacing_many(self.op):
            return sum(
                any(self._apply(pattern, node) for pattern in by_last_op[node.domain, node.op_type])
                for node in list(nodes)
                if (node.domain, node.op_type) in by_last_op
                and node.outputs
                and not any(map(walk.is_used, node.outputs[1:]))
            )

    def _apply(self, pattern: Pattern, node: ir.Node) -> bool:
        op = self.op
        op.scope = scope_of(node)
        for match in list(pattern._formula.matches(op, node, self.is_pinned)):
            if (new := pattern._replacement(op, match)) is not None:
                _check_fit(pattern, op(node.outputs[0]), new)
                return self.replace(node, new, match.nodes)
        op.take(())
        return False

    def replace(self, node: ir.Node, new: Expr, forebears: Sequence[ir.Node] = ()) -> bool:
        """Replaces a node unless that adds an unwanted one. `forebears` are the matched nodes."""
        op = self.op
        if edits.needs_copy(node.outputs[0], new.value):
            if is_identity(node):
                op.take(())
                return False
            new = op.Identity(new)
        if any(map(self._is_unwanted, op.needed_for([new]))):
            op.take(())
            return False
        heir = new.value.producer()
        if heir is not None and heir.graph is None and heir.op_type != "Constant":
            _inherit(heir, next((n for n in forebears if n.op_type == heir.op_type), node))
        op.replace(node, new, fused=forebears)
        return True


def _inherit(heir: ir.Node, forebear: ir.Node) -> None:
    """Gives a new node an old one's name and metadata, by which waivers and `--lora` know it."""
    heir.metadata_props.update(forebear.metadata_props)
    if forebear.name:
        names.propose(heir, forebear.name)  # the forebear keeps it, if that lives on


def _check_fit(pattern: Pattern, old: Expr, new: Expr) -> None:
    before, after = old.fact, new.fact
    differs = None not in (before.dtype, after.dtype) and before.dtype != after.dtype
    if before.shape is not None and after.shape is not None:
        pairs = zip(before.shape, after.shape, strict=False)
        differs |= len(before.shape) != len(after.shape)
        differs |= any(isinstance(m, int) and isinstance(n, int) and m != n for m, n in pairs)
    if differs:
        raise Error(
            f"the replacement {pattern.__name__!r} gives {old.value.name!r} another type or shape. "
            "Let it return None for such a match."
        )
