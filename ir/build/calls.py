"""A node as a rule sees it: inputs and attributes in the op's newest form, whatever its opset."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import onnx_ir as ir

from acdc.ir import audited, schemas, walk
from acdc.ir.build import signatures
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.ops import key_of


def arguments(op: Builder, node: ir.Node) -> tuple[list[Expr | None], dict[str, Any]]:
    """A node's inputs, and its attributes with the defaults filled in."""
    inputs = [None if value is None else op(value) for value in node.inputs]
    attributes = {name: attribute.value for name, attribute in node.attributes.data.items()}
    history = schemas.history(key_of(node))
    if not history:
        return inputs, attributes
    newest = history[-1]
    for index, parameter in enumerate(newest.inputs if attributes else ()):
        name = signatures.former_attribute(parameter)
        if name in attributes and name not in newest.attributes:
            inputs += [None] * (index + 1 - len(inputs))
            shares_type = parameter.type_variable == newest.inputs[0].type_variable
            inputs[index] = op(attributes.pop(name), inputs[0] if shares_type else None)
    while inputs and inputs[-1] is None:
        inputs.pop()
    defaults = {name: attribute.default for name, attribute in newest.attributes.items()}
    return inputs, defaults | attributes


def call_rule(rule: Callable[..., Any], op: Builder, node: ir.Node, *leading: Any) -> Any:
    """Calls `rule(op, *leading, *inputs, **attributes)` with the attributes that it names."""
    refuse_novelty(rule, node)
    inputs, attributes = arguments(op, node)
    return rule(op, *leading, *inputs, **keywords(rule, attributes, len(node.outputs)))


def refuse_novelty(rule: Callable[..., Any], node: ir.Node) -> None:
    """Raises if the node has an attribute or input that a built-in rule would ignore."""
    is_own = getattr(rule, "__module__", "").startswith("acdc.")
    if is_own and (novelty := audited.novelty(node)):
        raise Error(
            f"acdc does not know its {novelty}. Upgrade acdc, or export the model without that."
        )


def keywords(rule: Callable[..., Any], attributes: dict[str, Any], outputs: int) -> dict[str, Any]:
    """Selects the attributes that a rule names. One that names `outputs` gets their number."""
    named, required, takes_any = _parameters(rule)
    given = {name: value for name, value in attributes.items() if takes_any or name in named}
    if "outputs" in named:
        given["outputs"] = outputs
    for name in required:
        if name not in given:
            raise Error(f"it lacks the attribute {name!r}, and no installed schema has a default")
    return given


@cache
def _parameters(rule: Callable[..., Any]) -> tuple[set[str], list[str], bool]:
    every = inspect.signature(rule).parameters.values()
    required = [p.name for p in every if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
    return {p.name for p in every}, required, any(p.kind is p.VAR_KEYWORD for p in every)


def as_results(returned: Any) -> list[Any]:
    """A rule's results as a list, since it may return a single one bare."""
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def used_outputs(node: ir.Node) -> list[int]:
    return [index for index, value in enumerate(node.outputs) if walk.is_used(value)]
