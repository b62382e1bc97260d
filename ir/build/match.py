"""Finds a formula in a graph. The formula is written as for the builder, on unknown values."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import onnx_ir as ir

from acdc.ir import audited, ops, schemas, walk
from acdc.ir.build import calls, signatures
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.schemas import OpKey

_ADD, _MUL, _DIV = ("", "Add"), ("", "Mul"), ("", "Div")
_COMMUTES = {("", name) for name in ("Add", "Mul", "And", "Or", "Xor", "Equal", "Max", "Min")}
_OTHER_SETTINGS = "**"


class _Term(Expr):
    def __init__(self) -> None:
        self._op = cast(Builder, _Recorder())

    @property
    def fact(self) -> NoReturn:
        raise Error("a pattern's values have no types or shapes. Its replacement can judge those.")

    def __repr__(self) -> str:
        return "a value of a pattern"


class _Unknown(_Term):
    def __init__(self, parameter: inspect.Parameter) -> None:
        super().__init__()
        self.name, self.is_optional = parameter.name, parameter.default is None


class _Call(_Term):
    def __init__(self, key: OpKey, *inputs: Any, **keywords: Any) -> None:
        super().__init__()
        self.key, self.is_open = key, bool(inputs) and inputs[-1] is ...
        self.inputs = list(inputs[: len(inputs) - self.is_open])
        self.takes_others = keywords.pop(_OTHER_SETTINGS, False)
        signatures.check_names(key, keywords)
        for schema in schemas.history(key)[-1:]:
            for index, parameter in enumerate(schema.inputs):
                if parameter.name in keywords.keys() - schema.attributes.keys():
                    self.inputs += [None] * (index + 1 - len(self.inputs))
                    self.inputs[index] = keywords.pop(parameter.name)
        self.settings = keywords
        if key == _DIV and len(inputs) == 2 and isinstance(inputs[1], int | float) and inputs[1]:
            self.key, self.inputs = _MUL, [inputs[0], 1 / inputs[1]]
        self.is_chain = self.key in _COMMUTES and not self.is_open
        if self.is_chain:
            # Calls come first, since they are the quickest to rule a match out.
            self.inputs = sorted(self._links(), key=lambda term: not isinstance(term, _Call))

    def _links(self) -> Iterator[Any]:
        for term in self.inputs:
            is_link = isinstance(term, _Call) and term.is_chain and term.key == self.key
            yield from term.inputs if is_link and self.key in (_ADD, _MUL) else [term]


class _Recorder:
    def __call__(self, x: Any, like: object = None) -> Any:
        return x

    def __getattr__(self, op_type: str) -> Callable[..., _Call]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return self[op_type]

    def __getitem__(self, name: str) -> Callable[..., _Call]:
        return partial(_Call, ops.parse(name))


@dataclass(frozen=True)
class Match:
    found: Mapping[str, Any] = field(default_factory=dict)
    """What each parameter of the formula stands for."""
    others: Mapping[str, Any] = field(default_factory=dict)
    """The attributes that the formula's `**` parameter captured."""
    nodes: tuple[ir.Node, ...] = ()
    """The matched nodes, starting with the one that makes the result."""


class _Divisor(NamedTuple):
    """A constant divisor, which matches a factor of a product by its reciprocal."""

    value: ir.Value


class Formula:
    """The expression that `write(op, *values, **attributes)` builds. `tolerance` is relative."""

    def __init__(self, write: Callable[..., Any], tolerance: float) -> None:
        parameters = list(inspect.signature(write).parameters.values())[1:]
        values = [_Unknown(p) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        named: dict[str, Any] = {
            p.name: _Unknown(p) for p in parameters if p.kind is p.KEYWORD_ONLY
        }
        self.values, self.attributes = [value.name for value in values], list(named)
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            named[_OTHER_SETTINGS] = True
        root = write(_Recorder(), *values, **named)
        if not isinstance(root, _Call):
            raise Error("a pattern must return the result of one op.")
        if unused := {*self.values, *self.attributes} - set(_unknowns(root)):
            raise Error(f"the pattern does not use its parameter {min(unused)!r}.")
        self._root, self._tolerance = root, tolerance
        self.last_ops = (_MUL, _DIV) if root.key == _MUL else (root.key,)
        # A sum or a product may be grouped in other ways, and a product may be a quotient.
        direct = () if root.is_chain else root.inputs
        self._makers = {x.key[1] for x in direct if isinstance(x, _Call) and x.key != _MUL}

    def matches(
        self, op: Builder, node: ir.Node, is_fixed: Callable[[ir.Node], bool]
    ) -> Iterator[Match]:
        """Yields each match of the formula at the node's first output that has no fixed node."""
        makers = {n.op_type for value in walk.inputs(node) if (n := value.producer())}
        if not makers >= self._makers:  # most nodes end here
            return iter(())
        return _Search(op, is_fixed, self._tolerance).term(self._root, node.outputs[0], Match())


def _unknowns(term: Any) -> Iterator[str]:
    if isinstance(term, _Unknown):
        yield term.name
    elif isinstance(term, _Call):
        for part in (*term.inputs, *term.settings.values()):
            yield from _unknowns(part)


@dataclass(frozen=True)
class _Search:
    op: Builder
    is_fixed: Callable[[ir.Node], bool]
    tolerance: float

    def term(self, term: Any, value: ir.Value | _Divisor | None, match: Match) -> Iterator[Match]:
        if isinstance(term, _Term) and isinstance(value, _Divisor):
            return
        if isinstance(term, _Unknown):
            if (value is not None or term.is_optional) and match.found.get(
                term.name, value
            ) is value:
                yield replace(match, found={**match.found, term.name: value})
        elif isinstance(term, _Call):
            if isinstance(value, ir.Value) and (node := self._maker(value, term.key)):
                yield from (self._chain if term.is_chain else self._call)(term, node, match)
        elif value is term or (term is not None and value is not None and self._is(value, term)):
            yield match

    def _maker(self, value: ir.Value, key: OpKey) -> ir.Node | None:
        node = value.producer()
        if node is None or value.index():
            return None
        if ops.key_of(node) != key and not (key == _MUL and self._divides_by_constant(node)):
            return None
        since = 0 if key[0] else schemas.MEANING_CHANGED.get(key[1], 0)
        is_other = (node.version or self.op.opset) < since or audited.novelty(node)
        return None if is_other or self.is_fixed(node) else node

    def _divides_by_constant(self, node: ir.Node) -> bool:
        if ops.key_of(node) != _DIV or len(inputs := walk.inputs(node)) != 2:
            return False
        divisor = self.op(inputs[1])
        return divisor.constant is not None and divisor.constant.dtype.kind == "f"

    def _chain(self, call: _Call, node: ir.Node, match: Match) -> Iterator[Match]:
        for operands, nodes in self._groupings(call.key, node, len(call.inputs)):
            if len(operands) == len(call.inputs):
                longer = replace(match, nodes=match.nodes + nodes)
                yield from self._in_any_order(call.inputs, operands, longer)

    def _groupings(
        self, key: OpKey, node: ir.Node, most: int
    ) -> list[tuple[tuple[ir.Value | _Divisor, ...], tuple[ir.Node, ...]]]:
        """Each way to read a node as up to `most` operands, with the nodes that join them."""
        inputs = walk.inputs(node)
        if node.attributes or len(inputs) != 2:
            return [] if node.attributes else [(tuple(inputs), (node,))]
        sides: list[list[tuple[Any, Any]]] = [[((value,), ())] for value in inputs]
        for value, side in zip(inputs, sides, strict=True):
            if most > 2 and (inner := self._maker(value, key)):
                side += self._groupings(key, inner, most - 1)
        if node.op_type == "Div":
            sides[1] = [((_Divisor(inputs[1]),), ())]
        joined = ((a + b, (node, *m, *n)) for a, m in sides[0] for b, n in sides[1])
        return [grouping for grouping in joined if len(grouping[0]) <= most]

    def _in_any_order(
        self, terms: Sequence[Any], values: tuple[Any, ...], match: Match
    ) -> Iterator[Match]:
        if not terms:
            yield match
        for index, value in enumerate(values):
            if isinstance(terms[0], _Term) or not self._adds_axes(value, match.nodes):
                for found in self.term(terms[0], value, match):
                    rest = values[:index] + values[index + 1 :]
                    yield from self._in_any_order(terms[1:], rest, found)

    def _call(self, call: _Call, node: ir.Node, match: Match) -> Iterator[Match]:
        match = replace(match, nodes=(*match.nodes, node))
        if call.is_open and not call.settings and len(call.inputs) <= 1:
            yield from self._in_order(call.inputs, node.inputs, match)
            return
        inputs, attributes = calls.arguments(self.op, node)
        values = [None if x is None else x.value for x in inputs]
        terms = [
            self._as_written(call, node, term, values, i) for i, term in enumerate(call.inputs)
        ]
        if len(values) > len(terms) and not call.is_open:
            return
        for term, value in zip(terms, values, strict=False):
            if value is not None and isinstance(term, int | float):  # noqa: SIM102
                if self._adds_axes(value, [node]):
                    return
        if (settled := self._with_attributes(call, node, attributes, match)) is not None:
            yield from self._in_order(terms, values, settled)

    def _in_order(
        self, terms: Sequence[Any], values: Sequence[ir.Value | None], match: Match
    ) -> Iterator[Match]:
        if not terms:
            yield match
            return
        for found in self.term(terms[0], values[0] if values else None, match):
            yield from self._in_order(terms[1:], values[1:], found)

    def _with_attributes(
        self, call: _Call, node: ir.Node, attributes: Mapping[str, Any], match: Match
    ) -> Match | None:
        """Extends the match by the node's attributes.

        Any that the formula omits must be defaults.
        """
        history = schemas.history(call.key)
        known = history[-1].attributes if history else {}
        found, others = dict(match.found), dict(match.others)
        for name in sorted(attributes.keys() | call.settings.keys()):  # the order is written
            given, default = attributes.get(name), known[name].default if name in known else None
            if isinstance(wanted := call.settings.get(name, default), _Unknown):
                wanted = found.setdefault(wanted.name, given)
            elif name not in call.settings and call.is_open:
                continue
            elif name not in call.settings and call.takes_others and (name in known or not history):
                others |= {name: given} if name in node.attributes else {}
                continue
            if name == "axis":
                given, wanted = (self._from_start(node, axis) for axis in (given, wanted))
            if given is not wanted and not self._are_near(given, wanted, ir.DataType.FLOAT):
                return None
        return replace(match, found=found, others=others)

    def _as_written(
        self, call: _Call, node: ir.Node, term: Any, values: Sequence[ir.Value | None], index: int
    ) -> Any:
        """A term of the call, or the node's own axes if the term names the same ones."""
        schema = schemas.history(call.key)[-1:]
        parameter = schema[0].input(index) if schema else None
        value = values[index] if index < len(values) else None
        if parameter and parameter.name == "axes" and value and isinstance(term, list | tuple):
            given = self.op(value).fact.integers or []
            if [self._from_start(node, a) for a in given] == [
                self._from_start(node, a) for a in term
            ]:
                return given
        return term

    def _from_start(self, node: ir.Node, axis: Any) -> Any:
        counted = node.outputs[0] if node.op_type in ("Unsqueeze", "OneHot") else node.inputs[0]
        shape = None if counted is None else self.op.shapes[counted].shape
        return axis + len(shape) if shape and isinstance(axis, int) and axis < 0 else axis

    def _adds_axes(self, constant: ir.Value | _Divisor, nodes: Sequence[ir.Node]) -> bool:
        """Whether a one-element constant raises the rank, and so matches no plain number."""
        value = constant.value if isinstance(constant, _Divisor) else constant
        rank = len(self.op.shapes[value].shape or ())
        users = [walk.inputs(node) for node in nodes if value in node.inputs] if rank else []
        return any(
            all(
                len(self.op.shapes[other].shape or ()) < rank
                for other in inputs
                if other is not value
            )
            for inputs in users
        )

    def _is(self, constant: ir.Value | _Divisor, wanted: Any) -> bool:
        x = self.op(constant.value if isinstance(constant, _Divisor) else constant)
        if (given := x.constant) is None or x.dtype is None:
            return False
        if not np.ndim(wanted) and given.size == 1:
            given = given.reshape(())
        if isinstance(constant, _Divisor):
            return bool(np.all(wanted)) and self._are_near(given, 1 / np.asarray(wanted), x.dtype)
        return self._are_near(given, wanted, x.dtype)

    def _are_near(self, given: Any, wanted: Any, dtype: ir.DataType) -> bool:
        a, b = np.asarray(given), np.asarray(wanted)
        if a.shape != b.shape or a.dtype.kind != "f" or b.dtype.kind not in "fiu":
            return np.array_equal(a, b)
        slack = max(self.tolerance, float(dtype.eps)) if self.tolerance else 0
        pairs = zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
        return all(math.isclose(m, n, rel_tol=slack) for m, n in pairs)
