"""The first node at which two models part, whatever they call their values."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import families, walk
from acdc.runtime.judge.agreement import error_in_norm, relative_error
from acdc.runtime.judge.candidate import taken_by
from acdc.runtime.judge.precision import FLOAT16, Precision
from acdc.runtime.judge.reference import Arrays, Case, Reference

_SAMPLED = 32


class Divergence(NamedTuple):
    node: ir.Node
    """The first wrong node of the model that is judged."""
    counterpart: ir.Node | None
    """The reference's node in its place."""


def first(
    case: Case, other: Reference, inputs: Arrays, output: str, precision: Precision
) -> Divergence | None:
    """Finds where `other` began to get `output` wrong, or None if it is right by nodes.

    Each of its values is looked for among the reference's, by content. Walking back from the
    output through those that are not found leads to where the difference began.
    """
    if precision >= FLOAT16:  # a fault may be diluted on its way, to less than the tolerance
        y, wanted = other.run(taken_by(other.model, inputs)).get(output), case.expected[output]
        if _is_numeric(y) and np.asarray(y).shape == np.shape(wanted):
            third = error_in_norm(wanted, np.asarray(y)) / 3
            closer = min(precision.tolerance, max(third, 4 * precision.roundoff))
            precision = precision._replace(tolerance=closer)
    known = _Known(case, precision)
    matches: dict[ir.Value, ir.Value | None] = {}
    infinite, masks = set[ir.Value](), set[ir.Value]()

    def match(value: ir.Value, content: Any) -> Any:
        if value in other.varying and value not in matches and _is_numeric(content):
            matches[value] = known.find(value, content)
            if content.dtype.kind == "f" and not np.isfinite(content).all():
                infinite.add(value)
            if len(np.unique(content.flat[:1024])) <= 2:
                masks.add(value)
        return content

    other.run(taken_by(other.model, inputs), match)
    lost = {value for value, found in matches.items() if found is None}
    ends = [value for value in other.model.graph.outputs if value.name == output]
    if overflown := _behind(ends, lost & infinite):  # that matters more than any drift before it
        node = next(value for value in matches if value in overflown).producer()
        return None if node is None else Divergence(node, None)
    wrong = _behind(ends, lost)
    # Values that only this model has, such as a mask in another form, lead to right ones too.
    harmless = _behind([v for v in matches if v not in lost and known.is_telling(matches[v])], None)
    if not (ordered := [value for value in matches if value in wrong]):
        return None
    ordered = [value for value in ordered if value not in harmless & masks] or ordered
    paired = ((value, known.counterpart(value, matches)) for value in ordered)
    anchor, counterpart = next((pair for pair in paired if pair[1]), (ordered[-1], None))
    causes = _behind([anchor], lost - harmless) or {anchor}
    node = next(value for value in ordered if value in causes).producer()
    if node is None:
        return None
    if counterpart is not None and node is not anchor.producer():
        counterpart = known.first_unmatched(counterpart, set(matches.values()))
    return Divergence(node, counterpart)


class _Known:
    """The values of the reference that change with its inputs."""

    def __init__(self, case: Case, precision: Precision) -> None:
        self._tolerance, self._contents = precision.tolerance, dict[ir.Value, Any]()
        # In 16 bits, rounding alone takes some element of every large value past the tolerance.
        self._error = error_in_norm if precision.roundoff >= FLOAT16.roundoff else relative_error
        self._by_size: dict[int, list[ir.Value]] = defaultdict(list)

        def keep(value: ir.Value, content: Any) -> Any:
            is_wanted = value in case.reference.varying and value not in self._contents
            if is_wanted and _is_numeric(content):
                self._contents[value] = content.ravel()
                self._by_size[content.size].append(value)
            return content

        case.reference.run(case.inputs, keep)
        for value in case.reference.model.graph.inputs:
            keep(value, case.inputs.get(walk.name(value)))
        self._by_name = {value.name: value for value in self._contents}

    def find(self, value: ir.Value, content: Any) -> ir.Value | None:
        """The reference's value with these contents. An output must match that of its own name."""
        flat, namesake = content.ravel(), self._by_name.get(value.name)
        alike = self._by_size[flat.size]
        if namesake is not None and namesake in alike:
            alike = [namesake] if value.is_graph_output() else [namesake, *alike]
        return next((one for one in alike if self._agree(self._contents[one], flat)), None)

    def is_telling(self, value: ir.Value | None) -> bool:
        """Whether a value is so varied that a wrong computation could hardly have matched it."""
        x = None if value is None else self._contents[value]
        return x is not None and x.dtype.kind == "f" and len(np.unique(x[:1024])) > 2

    def counterpart(
        self, value: ir.Value, matches: dict[ir.Value, ir.Value | None]
    ) -> ir.Node | None:
        """The node that makes a value of that name, or else has the same op and operands."""
        node = value.producer()
        assert node is not None
        named = self._by_name.get(value.name)
        if named is not None and (maker := named.producer()) is not None:
            return maker if maker.op_type == node.op_type or value.is_graph_output() else None
        operands = [
            self._by_name.get(v.name) if v.is_graph_input() else matches[v]
            for v in walk.inputs(node)
            if v in matches or v.is_graph_input()
        ]
        users = operands[0].consumers() if operands and operands[0] and all(operands) else ()
        same_op = [user for user in users if user.op_type == node.op_type]
        return same_op[0] if same_op and node.op_type not in families.MOVING else None

    def first_unmatched(self, node: ir.Node, matched: set[ir.Value | None]) -> ir.Node | None:
        """Where the values begin that lead to this node, and that the other model lacks."""
        lacking = _behind(list(node.outputs), self._contents.keys() - matched)
        return next((value.producer() for value in self._contents if value in lacking), node)

    def _agree(self, expected: Any, actual: Any) -> bool:
        step = expected.size // _SAMPLED + 1
        if self._error(expected[::step], actual[::step]) > 100 * self._tolerance:
            return False
        return self._error(expected, actual) <= self._tolerance


def _behind(values: list[ir.Value], through: set[ir.Value] | None) -> set[ir.Value]:
    """The values and all that they come from, as far as they are among `through`."""
    found = {value for value in values if through is None or value in through}
    pending = list(found)
    while pending:
        for value in _operands(pending.pop()):
            if value not in found and (through is None or value in through):
                found.add(value)
                pending.append(value)
    return found


def _operands(value: ir.Value) -> Iterator[ir.Value]:
    if (node := value.producer()) is not None and node.op_type not in families.MEASURING:
        yield from walk.inputs(node)
        yield from (output for body in walk.bodies(node) for output in body.outputs)


def _is_numeric(content: Any) -> bool:
    return isinstance(content, np.ndarray) and content.dtype.kind not in "OSU"
