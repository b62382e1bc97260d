"""The rules of a policy. Each yields where the model breaks it, and why."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from acdc.ir import marks, ops, origins, printer, schemas, walk
from acdc.ir.effects.order_proof import order_faults
from acdc.ir.extraction import is_constant
from acdc.ir.origins import NodePath
from acdc.ir.shapes import Fact
from acdc.passes.config import forms
from acdc.passes.config.options import Options
from acdc.passes.config.waivers import RULES, Waiver
from acdc.passes.context import Context
from acdc.passes.policy import loading, runtimes
from acdc.passes.policy.attributes import breaches
from acdc.passes.policy.lists import Policy
from acdc.passes.policy.subject import Subject

Place = ir.Node | ir.Value | None
"""A node, an input or initializer of the main graph, or None for the whole model."""
Offences = Iterator[tuple[Place, str] | tuple[Place, str, str]]
"""A place and a reason. A reason that names a value or a node is followed by its cause."""

_OTHER_SETTINGS = {"scales", "training_mode", "cond", "iou_threshold", "score_threshold"}
_SET_BY_TARGETS = ("opset", "dynamic-shape")
_SIZED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}


@dataclass(frozen=True)
class Finding:
    rule: str
    path: NodePath
    reason: str
    node: ir.Node | None = field(default=None, repr=False)
    waivers: tuple[Waiver, ...] = ()
    obstacle: str | None = None
    """Why no rewrite repairs it, where `acdc check` looked for a way."""
    fix: str | None = None
    """A command whose result passes."""
    cause: str = ""
    """The reason without the names of values and nodes, so that many findings can share it."""

    @property
    def where(self) -> str:
        return " > ".join(self.path) or "model"


def findings(
    model: ir.Model, context: Context, rules: Iterable[str] = RULES, file: Path | None = None
) -> Iterator[Finding]:
    """All that a model breaks, waived or not, inside subgraphs and functions too."""
    subject = Subject(model, context, file)
    for rule in rules:
        found = (_finding(subject, rule, *offence) for offence in _CHECKS[rule](subject))
        yield from dict.fromkeys(found)  # the calls of a function may break a rule alike


def _finding(subject: Subject, rule: str, place: Place, reason: str, cause: str = "") -> Finding:
    if isinstance(place, ir.Node):
        node = subject.original(place)
        path = subject.paths[node]
        if marks.role(node) not in (None, marks.Role.CARRIER):
            reason += " (control edges and Assert are lowered to it)"
    else:
        node, path = None, () if place is None else (walk.name(place),)
    waivers = waivers_for(subject.options, rule, node, path)
    if rule in _SET_BY_TARGETS:
        reason += "".join(runtime.caveat for runtime in subject.options.runtimes)
    return Finding(rule, path, reason, node, waivers, cause=cause or reason)


def waivers_for(
    options: Options, rule: str, node: ir.Node | None, path: NodePath
) -> tuple[Waiver, ...]:
    """The waivers that cover a finding, also by the path that its node had in the user's file."""
    if not options.waivers:
        return ()
    key = None if node is None else ops.key_of(node)
    paths = path, (None if node is None else origins.given_path(node)) or path
    return tuple(w for w in options.waivers if any(w.covers(rule, key, one) for one in paths))


def _denied_op(subject: Subject) -> Offences:
    lists = Policy(subject.options).own
    for node in () if lists.is_empty else subject.paths:
        if reason := lists.objection(ops.key_of(node)):
            yield node, reason
    has_forms = any(forms.parse(entry).traits for entry in subject.options.deny)
    for node in walk.nodes(subject.flat.graph) if has_forms else ():
        if reason := lists.objection_to_form(node, subject.shapes):
            yield node, reason


def _opset(subject: Subject) -> Offences:
    model, limit = subject.model, subject.options.max_opset
    imports = (model.opset_imports, *(f.opset_imports for f in model.functions.values()))
    opset = max(versions.get("", 0) for versions in imports)
    if limit is not None and opset > limit:
        yield None, f"the opset is {opset}, and must be at most {limit}"


def _undeclared_effect(subject: Subject) -> Offences:
    if subject.options.require_declared_effects:
        for node in filter(subject.effects.is_undeclared, walk.nodes(subject.program.graph)):
            name = ops.name_of(node)
            yield node, f'{name} may do anything. Say what it does under [effects."{name}"]'


def _unordered_hazard(subject: Subject) -> Offences:
    for node, reason in order_faults(subject.program, subject.effects):
        yield node, reason, "onnxruntime may reorder or drop an effect"


def _dynamic_shape(subject: Subject) -> Offences:
    if not subject.options.static_shapes:
        return
    shapes = subject.shapes
    for place, value in _values(subject):
        if shapes[value].static_shape is not None:
            continue
        by_data = isinstance(place, ir.Node) and place.op_type in _SIZED_BY_DATA
        if by_data or _starts_at(subject, place, lambda fact: fact.static_shape is None):
            shown = printer.type_text(shapes[value].type, shapes.description(value))
            is_declared = place is value and value.shape is not None
            verdict = "is dynamic" if by_data or is_declared else "is not proven to be static"
            yield place, f"the shape of {value.name!r} {verdict}: {shown}", f"the shape {verdict}"


def _rank(subject: Subject) -> Offences:
    limit = subject.options.max_rank
    if limit is None:
        return
    for place, value in _values(subject):
        rank = _rank_of(subject.shapes[value])
        if rank is not None and rank > limit:
            reason = f"{value.name!r} has rank {rank}, and the limit is {limit}"
            yield place, reason, f"the rank is above {limit}"
        elif rank is None and _starts_at(subject, place, lambda fact: _rank_of(fact) is None):
            verdict = f"is not proven to be at most {limit}"
            yield place, f"the rank of {value.name!r} {verdict}", f"the rank {verdict}"


def _element_type(subject: Subject) -> Offences:
    allowed = subject.options.types
    listed = ", ".join(dtype.name.lower() for dtype in allowed)
    for place, value in _values(subject) if allowed else ():
        dtype = _element_type_of(subject.shapes[value].type)
        if dtype is not None and dtype not in allowed:
            if _is_required(subject.flat, value, allowed):
                continue
            verdict = f"is {dtype.name.lower()}, not one of {listed}"
            yield place, f"{value.name!r} {verdict}", f"the type {verdict}"
        elif dtype is None and _starts_at(subject, place, lambda fact: fact.type is None):
            verdict = f"is not proven to be one of {listed}"
            yield place, f"the type of {value.name!r} {verdict}", f"the type {verdict}"


def _is_required(model: ir.Model, value: ir.Value, allowed: Collection[ir.DataType]) -> bool:
    """Whether a value is a constant, such as axes, that the standard takes in no allowed type."""
    is_stored = value.is_initializer() and not value.is_graph_input()
    if value.is_graph_output() or not (is_stored or is_constant(value.producer())):
        return False
    return all(is_setting(model, node, index, allowed) for node, index in value.uses())


def is_setting(
    model: ir.Model, node: ir.Node, index: int, allowed: Collection[ir.DataType]
) -> bool:
    """Whether an input says how an op works, and can have none of the allowed types."""
    schema = schemas.of(node, model.opset_imports)
    if not (parameter := schema and schema.input(index)) or any(map(parameter.allows, allowed)):
        return False
    return parameter.is_index or parameter.name in _OTHER_SETTINGS


def _attribute(subject: Subject) -> Offences:
    limits = subject.options.attributes
    for node in walk.nodes(subject.flat.graph) if limits else ():
        yield from ((node, reason) for reason in breaches(limits, node, subject.shapes))


def _no_kernel(subject: Subject) -> Offences:
    for runtime in subject.options.runtimes:
        remains = subject.remains if runtime.provider else None
        for node in walk.nodes(subject.flat.graph):
            if remains and node in remains.removed:
                continue
            untyped = (v for v in node.outputs if v.uses() and subject.shapes[v].type is None)
            if reason := runtimes.objection(runtime, node, subject.shapes, remains):
                yield node, reason
            elif (
                runtime.kernels
                and (value := next(untyped, None))
                and _starts_at(subject, node, lambda f: not f.type)
            ):
                verdict = "is not proven, so nor are later kernels"
                yield node, f"the type of {value.name!r} {verdict}", f"the type {verdict}"


_CHECKS: dict[str, Callable[[Subject], Offences]] = {
    "denied-op": _denied_op,
    "opset": _opset,
    "undeclared-effect": _undeclared_effect,
    "unordered-hazard": _unordered_hazard,
    "dynamic-shape": _dynamic_shape,
    "rank": _rank,
    "element-type": _element_type,
    "attribute": _attribute,
    "no-kernel": _no_kernel,
    "unloadable": loading.unloadable,
}


def _values(subject: Subject) -> Iterator[tuple[ir.Node | ir.Value, ir.Value]]:
    """Each value with its place. What a body is given is found at the node that holds it."""
    graph = subject.flat.graph
    yield from ((value, value) for value in _given(graph))
    for node in walk.nodes(graph):
        yield from ((node, value) for body in walk.bodies(node) for value in _given(body))
        yield from ((node, value) for value in node.outputs if value.name)


def _given(graph: ir.Graph) -> Iterable[ir.Value]:
    return dict.fromkeys([*graph.inputs, *graph.initializers.values()])


def _starts_at(
    subject: Subject, place: ir.Node | ir.Value, is_open: Callable[[Fact], bool]
) -> bool:
    """Whether a node is where something first becomes unknown, so that only it is reported."""
    operands = walk.operands(place) if isinstance(place, ir.Node) else []
    return not any(is_open(subject.shapes[value]) for value in operands)


def _rank_of(fact: Fact) -> int | None:
    return fact.element_rank if fact.shape is None else len(fact.shape)


def _element_type_of(type: ir.TypeProtocol | None) -> ir.DataType | None:
    while isinstance(type, ir.SequenceType | ir.OptionalType):
        type = type.elem_type
    return type.dtype if isinstance(type, ir.TensorType) else None
