"""The policy in a rewrite: which nodes to replace, and the verdict on the result."""

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from acdc.ir import ops, origins, schemas, walk
from acdc.ir.errors import PolicyError
from acdc.ir.shapes import Shapes
from acdc.passes.config.options import Options
from acdc.passes.config.waivers import RULES
from acdc.passes.context import Context
from acdc.passes.policy import runtimes
from acdc.passes.policy.attributes import breaches
from acdc.passes.policy.lists import Policy, lists_of
from acdc.passes.policy.rules import findings, waivers_for

_LISTED = 10


class Unwanted:
    """Whether a decomposition should replace a node, be it the model's or one that is on trial."""

    RULES = ("denied-op", "attribute", "no-kernel")

    def __init__(self, options: Options, shapes: Shapes) -> None:
        self._options, self._shapes = options, shapes
        self._lists = Policy(options).own
        self._paths = origins.node_paths(shapes.model) if options.waivers else {}

    def __call__(self, node: ir.Node) -> bool:
        return self.reason(node) is not None

    def reason(self, node: ir.Node) -> str | None:
        if ops.key_of(node) == ("", "Constant"):  # where denied, they all become initializers
            return None
        return next(
            (why for rule, why in self._offences(node) if not self.is_waived(rule, node)), None
        )

    def is_waived(self, rule: str, node: ir.Node) -> bool:
        path = self._paths.get(node) or (origins.label(node),)
        return bool(waivers_for(self._options, rule, node, path))

    def _offences(self, node: ir.Node) -> Iterator[tuple[str, str]]:
        if reason := self._lists.objection(ops.key_of(node)):
            yield "denied-op", reason
        if node.domain == schemas.ACDC or node.op_identifier() in self._shapes.model.functions:
            return  # it is judged by what it stands for
        if reason := self._lists.objection_to_form(node, self._shapes):
            yield "denied-op", reason
        if self._options.attributes:
            for reason in breaches(self._options.attributes, node, self._shapes):
                yield "attribute", reason
        for runtime in self._options.runtimes:
            if reason := runtimes.objection(runtime, node, self._shapes):
                yield "no-kernel", reason


def refusal(lines: list[str], nodes: Iterable[ir.Node]) -> PolicyError:
    return _error(
        "denied ops cannot be replaced:",
        lines,
        map(origins.given_label, nodes),
        "Allow them, --strip them, or give them a decomposition (acdc.register_decomposition).",
    )


def check_policy(model: ir.Model, context: Context) -> None:
    """Raises if the final model, with the ops that other passes added, breaks the policy."""
    lines, culprits = [], list[str]()
    # Lowering has proven the order.
    for found in findings(model, context, (rule for rule in RULES if rule != "unordered-hazard")):
        source = "" if found.node is None else origins.remark(found.node)
        line = f"{found.rule} at {found.where}{source}: {found.reason}"
        if found.waivers:
            context.warn(f"Waived ({found.waivers[0].reason}): {line}.")
        else:
            lines.append(line)
            culprits += [origins.given_label(found.node)] if found.node else found.path
    if lines:
        advice = "Change the model or the policy, or waive a finding under [[waivers]]."
        if obstacles := [line for rule in RULES for line in context.obstacles.get(rule, ())]:
            advice = f"{_listed('These stood in the way of a repair:', obstacles)}\n{advice}"
        if context.options.static_shapes and any(
            v.shape and v.shape.is_dynamic() for v in model.graph.inputs
        ):
            advice += " --shape fixes the sizes of the inputs."
        raise _error("the result would break the policy:", lines, culprits, advice)
    context.report.on_cpu = _avoided(model, context.options.avoided)


def _avoided(model: ir.Model, forms: tuple[str, ...]) -> dict[str, int]:
    if not forms:
        return {}
    lists, shapes = lists_of(forms, ()), Shapes(model)
    found = (
        node
        for node in walk.nodes(model.graph)
        if lists.objection(ops.key_of(node)) or lists.denied_forms(node, shapes)
    )
    return dict(Counter(map(ops.name_of, found)).most_common())


def _error(title: str, lines: list[str], culprits: Iterable[str], advice: str) -> PolicyError:
    error = PolicyError(f"{_listed(title, lines)}\n{advice}")
    error.culprits = frozenset(culprits)
    return error


def _listed(title: str, lines: list[str]) -> str:
    rest = [f"and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
    return "\n  ".join([title, *lines[:_LISTED], *rest])
