"""Raising a model's opset, in place.

onnx's converter copies every weight, drops functions and metadata, and turns a shrinking nearest
Resize into another op. Few ops have changed their form, so `changes/` lists them.
"""

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

from acdc.ir import functions, schemas, walk
from acdc.ir.audited import AUDITED
from acdc.ir.build import signatures
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.errors import Error
from acdc.ir.interface import require_ir_version
from acdc.ir.ops import key_of
from acdc.ir.opsets.registry import UP

_OLDEST = 7
_FIRST_TARGET = 11  # Upsample, Resize and Scatter have no simple form in the opsets between


def check_target(version: object) -> None:
    """Refuse an opset that no model can be brought to."""
    newest = min(AUDITED, onnx.defs.onnx_opset_version())
    if not isinstance(version, int) or not _FIRST_TARGET <= version <= newest:
        raise Error(
            f"the opset must be a number from {_FIRST_TARGET} to {newest}, not {version!r}."
        )


def harmonize(model: ir.Model, new: Iterable[ir.Node] | None = None) -> bool:
    """Import the opsets that `new` nodes, or any, ask for, and bring older new nodes up to them.

    Returns whether that may have replaced nodes.
    """
    versions, before = set(), model.opset_imports.get("")
    for node in walk.nodes(model.graph) if new is None else new:
        if node.version is not None and node.domain:
            model.opset_imports.setdefault(node.domain, node.version)
        elif node.version is not None:
            versions.add(node.version)
    if versions:
        require(model, max(versions))
        if min(versions) < model.opset_imports[""]:
            _upgrade_nodes(model, model.opset_imports[""])
    return bool(versions - {before})


def require(model: ir.Model, version: int) -> None:
    """Raise the standard opset to `version`, unless it is there already."""
    present = model.opset_imports.setdefault("", version)
    if present >= version:
        return
    if present < _OLDEST and any(
        _is_outdated(node, present) for graph in walk.every_graph(model) for node in graph
    ):
        raise Error(
            f"opset {present} is older than acdc can raise. Export with {_OLDEST} or later."
        )
    target = max(version, _FIRST_TARGET)
    functions.inline(model)
    _upgrade_nodes(model, target)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", target)])
    require_ir_version(model, needed)
    harmonize(model)


def _is_outdated(node: ir.Node, opset: int) -> bool:
    """Whether a node's op changed before the first opset from which changes are listed."""
    version, key = node.version or opset, key_of(node)
    return not node.domain and schemas.find(key, version) is not schemas.find(
        key, max(version, _OLDEST)
    )


def _upgrade_nodes(model: ir.Model, target: int) -> None:
    present = model.opset_imports[""]
    older = [n for n in walk.nodes(model.graph) if not n.domain and (n.version or present) < target]
    for node in older:
        node.version = node.version or present
    model.opset_imports[""] = target
    op = Builder(model)
    for node in older:
        op.scope = scope_of(node)
        _upgrade(op, node, target)


def _upgrade(op: Builder, node: ir.Node, target: int) -> None:
    for since, upgrade in UP.get(node.op_type, ()):
        if node.graph is not None and (node.version or 0) < since <= target:
            upgrade(op, node)
    if node.graph is not None:
        _attributes_to_inputs(op, node, target)
        node.version = max(node.version or 0, target)


def _attributes_to_inputs(op: Builder, node: ir.Node, target: int) -> None:
    schema = schemas.find(key_of(node), max(node.version or 0, target))
    for index, parameter in enumerate(schema.inputs if schema else ()):
        name = signatures.former_attribute(parameter)
        if schema and name in node.attributes and name not in schema.attributes:
            value: Any = node.attributes.pop(name).value
            if parameter.type_variable == schema.inputs[0].type_variable:
                constant = op(value, op(node.inputs[0]))
            else:
                constant = op([value] if parameter.name == "K" else value)
            op.insert_before(node, constant)
            node.resize_inputs(max(len(node.inputs), index + 1))
            node.replace_input_with(index, constant.value)
