"""Finds a decomposition whose ops are wanted, or can be decomposed in turn. It edits nothing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from acdc.ir import edits, ops, walk
from acdc.ir.build import calls
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.shapes import Size
from acdc.passes.decompositions import registry
from acdc.passes.decompositions.registry import Decomposition
from acdc.passes.decompositions.schema_bodies import has_body, schema_body

IsUnwanted = Callable[[ir.Node], bool]
Rules = Callable[[ir.Node], Sequence[Decomposition]]
"""Gives the decompositions to try on a node before the registered ones."""

_IDENTITY = ("", "Identity")
_UNKNOWN, _CIRCLE = "no decomposition is known", "that leads in a circle"


class Step(NamedTuple):
    """A node on the way from the one that is replaced to one that its replacement needs."""

    kind: Hashable
    nesting: int
    signature: Hashable

    def repeats(self, earlier: "Step") -> bool:
        """Whether this step closes a circle. A Scan that nests less deeply is a new one."""
        return self.kind == earlier.kind and self.nesting >= earlier.nesting


class DeadEnd(Error):
    """Says what each decomposition lacked, with only the root cause of what lies deeper."""

    def __init__(self, message: str, cause: str = "", through: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.cause, self.through = cause or message, through

    @property
    def brief(self) -> str:
        return ", which needs ".join(self.through) + f" ({self.cause})"


class Search:
    """Searches for decompositions, trying nodes that look alike once, in polynomial time."""

    def __init__(
        self, op: Builder, is_unwanted: IsUnwanted, preferred: Rules | None = None
    ) -> None:
        self._op, self._is_unwanted, self._preferred = op, is_unwanted, preferred or (lambda _: ())
        self._found: dict[Hashable, Decomposition] = {}
        self._failed: dict[Hashable, DeadEnd] = {}

    def unwanted(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        """The unwanted nodes, also in bodies, except in those of a node that is unwanted."""
        found = []
        for node in nodes:
            if self._is_unwanted(node):
                found.append(node)
            else:
                found += (n for body in walk.bodies(node) for n in self.unwanted(list(body)))
        return found

    def step(self, node: ir.Node) -> Step:
        types = frozenset(self._op.shapes[value].dtype for value in walk.inputs(node))
        # To meet one of several limits is progress.
        kind: Hashable = ops.key_of(node), types, tuple(self._preferred(node))
        return Step(kind, _nesting(node), _signature(self._op, node))

    def choose(self, node: ir.Node, approximate: bool, chain: Sequence[Step] = ()) -> Decomposition:
        """The first decomposition that leads to wanted ops. Raises a DeadEnd if none does."""
        step = self.step(node)
        key, alike = (step.signature, approximate), [s for s in chain if step.repeats(s)]
        if key in self._found and step not in alike:
            return self._found[key]
        if key in self._failed:
            raise self._failed[key]
        if alike:
            raise DeadEnd(_CIRCLE)
        try:
            self._found[key] = self._first_usable(node, approximate, chain, step)
        except DeadEnd as dead_end:
            self._failed[key] = dead_end
            raise
        self._failed.clear()  # what failed for a circle through this node now has a way
        return self._found[key]

    def _first_usable(
        self, node: ir.Node, approximate: bool, chain: Sequence[Step], step: Step
    ) -> Decomposition:
        rules = _candidates(self._op, node, self._preferred)
        exact = [rule for rule in rules if not rule.approximate]
        attempts = [(rule, False) for rule in exact]
        if approximate:  # the op's own approximation has a bound that holds for its result
            attempts += [(rule, True) for rule in (*(r for r in rules if r.approximate), *exact)]
        obstacles: dict[str, DeadEnd] = {}
        for rule, loosely in attempts:
            try:
                self._try(node, rule, loosely, (*chain, step))
                return rule
            except DeadEnd as dead_end:
                obstacles[rule.function.__name__] = dead_end
        if not obstacles:
            raise DeadEnd(_UNKNOWN)
        telling = min(obstacles.values(), key=lambda dead_end: dead_end.cause == _CIRCLE)
        message = "; ".join(f"tried {name}, but {why}" for name, why in obstacles.items())
        raise DeadEnd(message, telling.cause, telling.through)

    def _try(
        self, node: ir.Node, rule: Decomposition, approximate: bool, chain: Sequence[Step]
    ) -> None:
        op = self._op
        made: list[ir.Node] = []
        try:
            try:
                made = op.take(x for x in results(op, node, rule) if x is not None)
            except Error as error:
                raise DeadEnd(str(error).rstrip(".")) from None
            for inner in self.unwanted(made):
                try:
                    self.choose(inner, approximate, chain)
                except DeadEnd as deeper:
                    path = DeadEnd("", deeper.cause, (ops.name_of(inner), *deeper.through))
                    raise DeadEnd(f"it needs {path.brief}", deeper.cause, path.through) from None
        finally:
            for trial in (*made, *op.take(())):
                edits.detach(trial)


def results(op: Builder, node: ir.Node, rule: Decomposition) -> list[Expr | None]:
    """Build what stands for each of a node's outputs."""
    if rule.function in (schema_body, known_value):
        calls.refuse_novelty(rule.function, node)
        returned = rule.function(op, node)
    else:
        returned = calls.call_rule(rule.function, op, node)
    found = calls.as_results(returned)
    found += [None] * (len(node.outputs) - len(found))
    if missing := [index for index in _needed_outputs(node) if found[index] is None]:
        raise Error(f"it does not compute output {missing[0]}")
    pairs = zip(found, node.outputs, strict=False)
    return [
        _fit(op, node, old, op(new)) if new is not None and old.name else None for new, old in pairs
    ]


def _fit(op: Builder, node: ir.Node, old: ir.Value, new: Expr) -> Expr:
    """Copies a result that cannot be a graph output as it is, so the policy judges the copy."""
    if not edits.needs_copy(old, new.value):
        return new
    if ops.key_of(node) == _IDENTITY:
        raise Error("some node must make the graph's output")
    return op.Identity(new)


def known_value(op: Builder, node: ir.Node) -> Expr:
    """Replaces a node by its known value, as for arithmetic on static shapes."""
    return op(op.shapes[node.outputs[0]].constant)


def _candidates(op: Builder, node: ir.Node, preferred: Rules) -> list[Decomposition]:
    is_plain = len(node.outputs) == 1 and not node.domain and not walk.bodies(node)
    is_known = is_plain and node.op_type != "Constant"
    is_known = is_known and op.shapes[node.outputs[0]].constant is not None
    return [
        *[Decomposition(known_value)] * is_known,
        *preferred(node),
        *registry.DECOMPOSITIONS.get(ops.key_of(node), ()),
        *[Decomposition(schema_body)] * has_body(op, node),
    ]


def _needed_outputs(node: ir.Node) -> list[int]:
    """The outputs that a replacement must compute: the used ones, or the first of a trial node."""
    return calls.used_outputs(node) or [0][: node.graph is None and len(node.outputs)]


def _nesting(node: ir.Node) -> int:
    return max((1 + max(map(_nesting, body), default=0) for body in walk.bodies(node)), default=0)


def _signature(op: Builder, node: ir.Node) -> Hashable:
    """A key of all that a rule can see of a node, with its open sizes numbered in order."""
    numbers: dict[Size, str] = {}

    def size(n: Size) -> int | str:
        return n if isinstance(n, int) else numbers.setdefault(n, str(len(numbers)))

    def operand(value: ir.Value) -> Hashable:
        fact = op.shapes[value]
        shape = None if fact.shape is None else tuple(map(size, fact.shape))
        contents = None if (constant := fact.constant) is None else constant.tobytes()
        return str(fact.type), shape, contents, stored_tensor(value) is None

    def setting(value: Any) -> Hashable:
        return value if isinstance(value, ir.Graph) else repr(value)

    return (
        ops.key_of(node),
        tuple(None if value is None else operand(value) for value in node.inputs),
        tuple((name, setting(attribute.value)) for name, attribute in node.attributes.items()),
        tuple(bool(value.name) for value in node.outputs),
        ops.key_of(node) == _IDENTITY and edits.needs_copy(node.outputs[0], *walk.inputs(node)),
    )
