"""The constants of a model that is being optimized. In the end, each is an initializer."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import edits, interface, names, ops, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.constants import CONTENTS_LIMIT, Unread, stored_tensor
from acdc.ir.effects.table import Effects
from acdc.passes.optimize.patterns import is_pinned
from acdc.passes.weights import roles, stores

_ORIGIN, _FOLDED = "acdc.origin", "/folded"


def readable(value: ir.Value) -> ir.TensorProtocol | None:
    tensor = stored_tensor(value)
    return (
        None if tensor is None or isinstance(tensor, Unread) or tensor.dtype.is_string() else tensor
    )


def origin(values: Iterable[ir.Value]) -> str | None:
    """The name of the first weight that these values are, or were computed from."""
    for value in values:
        if name := value.meta.get(_ORIGIN):
            return str(name)
        if roles.is_candidate(value) and not roles.is_literal(value):
            return walk.name(value).removesuffix(_FOLDED)
    return None


def derived(op: Builder, tensor: NDArray[Any] | ir.TensorProtocol, weight: str | None) -> Expr:
    """Builds a constant that still counts as a weight, if it was computed from `weight`."""
    constant = op.Constant(value=ir.Tensor(tensor) if isinstance(tensor, np.ndarray) else tensor)
    if weight:
        constant.value.meta[_ORIGIN] = weight
    return constant


def lift(model: ir.Model, effects: Effects, finds_weights: bool = False) -> bool:
    """Make Constant nodes initializers, named so that a later `--grad` can tell the weights."""
    found = [
        (node, tensor)
        for node in walk.nodes(model.graph)
        if ops.key_of(node) == ("", "Constant") and not node.outputs[0].is_graph_output()
        if not is_pinned(node, effects) and (tensor := stored_tensor(node.outputs[0])) is not None
    ]
    if not found:
        return False
    interface.require_ir_version(model, 4)  # before that, each initializer is an input
    weights = stores.weights_in_constants(model) if finds_weights else set()
    lifted = {node.outputs[0] for node, _ in found}
    every = (value for graph in walk.graphs(model.graph) for value in walk.values(graph))
    namer = names.Namer(value.name for value in every if value not in lifted)
    for node, tensor in found:
        (old,) = node.outputs
        name = walk.name(old)
        if tensor.dtype.is_floating_point() and len(tensor.shape) and old not in weights:
            name = f"{weight}{_FOLDED}" if (weight := origin([old])) else name + roles.LITERAL
        new = ir.val(namer.fresh(name), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        walk.graph_of(node).register_initializer(new)
        old.replace_all_uses_with(new)
    edits.remove(node for node, _ in found)
    return True


def merge_equal(graph: ir.Graph, effects: Effects, outer: dict[Hashable, ir.Value]) -> bool:
    """Merges equal constants, which exposes common subexpressions. Trainable weights stay apart."""
    first, changed = dict(outer), False
    for value in graph.initializers.values():
        tensor = readable(value)
        if tensor is None or tensor.size > CONTENTS_LIMIT or origin([value]):
            continue
        if value.is_graph_output() or any(map(effects.of, value.consumers())):
            continue
        key = tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
        if first.setdefault(key, value) is not value:
            value.replace_all_uses_with(first[key])
            changed = True
    for node in graph:
        for body in walk.bodies(node):
            changed |= merge_equal(body, effects, first)
    return changed
