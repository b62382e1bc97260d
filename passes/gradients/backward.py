"""The reverse loop. A gradient that is zero stays absent, and costs nothing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce

import onnx_ir as ir

from acdc.ir import origins, schemas
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.effects.table import Effects
from acdc.ir.errors import Error
from acdc.ir.ops import describe, key_of
from acdc.ir.shapes import Fact
from acdc.passes.gradients import containers
from acdc.passes.gradients.codes import in_floats
from acdc.passes.gradients.control_flow import REGION_RULES, Region
from acdc.passes.gradients.path import Path
from acdc.passes.gradients.registry import RULES, Outputs
from acdc.passes.gradients.untaken import Masked, only_in_branches

Seeds = Iterable[tuple[ir.Value, Expr]]


def pull_back(
    op: Builder,
    path: Path,
    effects: Effects,
    nodes: Sequence[ir.Node],
    seeds: Seeds,
    sources: Sequence[ir.Value],
) -> list[Expr | None]:
    """The sources' gradients, from those of some results of `nodes`. None is a zero."""
    backward, outer = _Backward(op, path, effects), (op.scope, op.differentiates)
    backward.run(nodes, [(target, seed) for target, seed in seeds if target in path])
    results = []
    for source in sources:
        op.scope, op.differentiates = f"{source.name}/grad", outer[1]
        results.append(backward.gradient(source))
    op.scope, op.differentiates = outer
    return results


class _Backward:
    def __init__(self, op: Builder, path: Path, effects: Effects) -> None:
        self._op = op
        self._path = path
        self._effects = effects
        self._parts: dict[ir.Value, list[Expr]] = defaultdict(list)

    def run(self, nodes: Sequence[ir.Node], seeds: Sequence[tuple[ir.Value, Expr]]) -> None:
        op, stops = self._op, self._path.flow.stops
        masked = only_in_branches(nodes, (target for target, _ in seeds))
        for target, seed in seeds:
            self._contribute(target, seed)
        for node in reversed(nodes):
            op.scope, op.differentiates = f"{scope_of(node)}/grad", (origins.of(node),)
            incoming = [None if value in stops else self.gradient(value) for value in node.outputs]
            if node.outputs[0] in masked:
                incoming = [None if g is None else Masked(op, g.value) for g in incoming]
            if any(g is not None for g in incoming):
                description = describe(node)  # now, since a rule may replace the node
                try:
                    for value, part in self._differentiate(node, incoming):
                        self._contribute(value, part)
                except Error as error:
                    description += origins.remark(node)
                    raise Error(f"cannot differentiate {description}: {error}") from error

    def gradient(self, value: ir.Value) -> Expr | None:
        """The sum of all that has flowed into a value."""
        parts = self._parts.pop(value, [])
        if not parts:
            return None
        # For two terms Add is the same sum, and onnxruntime runs it on all threads.
        if len(parts) > 2 and not isinstance(parts[0].fact.type, ir.SequenceType):
            total = self._op.Sum(*parts)
        else:
            total = reduce(partial(containers.add, self._op), parts)
        self._contribute(value, total)
        return total

    def _contribute(self, value: ir.Value, part: Expr) -> None:
        self._op.shapes.assume(part.value, containers.gradient_fact(self._op.shapes[value]))
        self._parts[value].append(self._op(part.value))

    def _differentiate(self, node: ir.Node, incoming: list[Expr | None]) -> Seeds:
        float_node = in_floats(self._op, node, self._path.flow.codes)
        if region_rule := REGION_RULES.get(key_of(node)):
            through = partial(pull_back, self._op, self._path, self._effects)
            return region_rule(Region(self._op, self._path, self._effects, through), node, incoming)
        return self._apply_rule(node, float_node, incoming)

    def _apply_rule(
        self, node: ir.Node, float_node: ir.Node, incoming: list[Expr | None]
    ) -> Iterator[tuple[ir.Value, Expr]]:
        op, rule = self._op, RULES[key_of(node)]
        schema = schemas.of(node, op.model.opset_imports)
        if schema.many_outputs if schema else len(node.outputs) > 1:
            leading = (tuple(incoming), Outputs(op, float_node))
        else:
            leading = (incoming[0], op(float_node.outputs[0]))  # type: ignore[assignment]
        results = calls.as_results(calls.call_rule(rule.function, op, float_node, *leading))
        wanted = {value for value in self._path.flow.inputs(node) if value in self._path}
        if not wanted <= set(node.inputs):
            raise Error("its subgraph captures a value that needs a gradient.")
        for index, value in enumerate(node.inputs):
            if value is None or value not in wanted:
                continue
            if index >= len(results):
                raise Error(
                    f"its rule gives no gradient for input {index}, {value.name!r}. If that is "
                    "meant to be constant, use --stop-gradient on it, or leave it out of --wrt."
                )
            if results[index] is not None:
                part = op(results[index], op(value))
                if rule.broadcasts:
                    part = idioms.sum_to(op, part, op(value))
                if _contradicts(part.fact, containers.gradient_fact(op.shapes[value])):
                    raise Error(
                        f"its rule's gradient for {value.name!r} has another type or shape than "
                        "that input. If the op broadcasts, register it with broadcasts=True."
                    )
                yield value, part


def _contradicts(a: Fact, b: Fact) -> bool:
    if None not in (a.type, b.type) and a.type != b.type:
        return True
    if a.shape is None or b.shape is None:
        return False
    return len(a.shape) != len(b.shape) or any(
        isinstance(m, int) and isinstance(n, int) and m != n
        for m, n in zip(a.shape, b.shape, strict=True)
    )
