"""Local functions that have a gradient of their own: a registered rule, or a function they name.

Passes inline functions. So that the gradient outlives that, each call is followed by a node that
passes the results on, and remembers the arguments and how to differentiate them.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from acdc.ir import edits, functions, names, ops, walk
from acdc.ir.build import calls, idioms
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.schemas import ACDC, CUSTOM_GRADIENT
from acdc.ir.variables import is_write
from acdc.passes.gradients import containers
from acdc.passes.gradients.registry import RULES, Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp

_NAMED = "acdc.gradient"
"""In a function's metadata, its gradient function. On the node after a call, a call of that."""
_REGISTERED = "acdc.rule"


def remember_custom_gradients(model: ir.Model) -> None:
    named = {
        key: _gradient_function(model, function)
        for key, function in model.functions.items()
        if _NAMED in function.metadata_props
    }
    custom = {*named, *(key for key in model.functions if key[:2] in RULES)}
    if not custom:
        return
    kept = {*custom, *(function.identifier() for function in named.values())}
    functions.inline(model, lambda node: False, also=model.functions.keys() - kept)
    for call in [node for node in walk.nodes(model.graph) if node.op_identifier() in custom]:
        if any(map(is_write, walk.nodes(model.functions[call.op_identifier()].graph))):
            raise Error(
                f"{ops.describe(call)} has a gradient of its own and writes a variable, so that "
                "gradient would see the wrong value. Move the write out of the function."
            )
        _follow(call, None if ops.key_of(call) in RULES else named[call.op_identifier()])
    model.opset_imports[ACDC] = 1
    functions.inline(model)


def forget_custom_gradients(model: ir.Model) -> None:
    if ACDC not in model.opset_imports:
        return
    op = Builder(model)
    for node in [node for node in walk.nodes(model.graph) if ops.key_of(node) == CUSTOM_GRADIENT]:
        op.replace(node, *map(op, node.inputs[-len(node.outputs) :]))


def _gradient_function(model: ir.Model, function: ir.Function) -> ir.Function:
    name = function.metadata_props[_NAMED]
    found = model.functions.get((function.domain, name, ""))
    if found is None:
        hint = did_you_mean(name, (key[1] for key in model.functions))
        raise Error(
            f"the function {function.name!r} names {name!r} as its gradient, but its domain has no "
            f"such function.{hint}"
        )
    if len(found.inputs) != len(function.inputs) + len(function.outputs):
        raise Error(
            f"{name!r}, the gradient of the function {function.name!r}, must take that function's "
            "inputs and then the gradients of its outputs."
        )
    return found


def _follow(call: ir.Node, gradient: ir.Function | None) -> None:
    if gradient is None:
        settings = [*call.attributes.values(), ir.AttrString(_REGISTERED, ops.name_of(call))]
    else:
        arguments = [ir.Value() for _ in gradient.inputs]
        inner = ir.Node(
            gradient.domain,
            gradient.name,
            arguments,
            call.attributes.values(),
            num_outputs=len(gradient.outputs),
        )
        body = ir.Graph(arguments, inner.outputs, nodes=[inner], name="gradient")
        settings = [ir.AttrGraph(_NAMED, body)]
        for value in walk.values(body):
            names.propose(value, f"{scope_of(call)}/gradient")
    follower = ir.Node(*CUSTOM_GRADIENT, [], settings, num_outputs=len(call.outputs), version=1)
    walk.graph_of(call).insert_after(call, follower)
    names.propose(follower, scope_of(call))
    for result, passed in zip(call.outputs, follower.outputs, strict=True):
        edits.succeed(result, passed)
        names.propose(result, f"{result.name}/called")
    follower.resize_inputs(len(call.inputs) + len(call.outputs))
    for index, taken in enumerate((*call.inputs, *call.outputs)):
        follower.replace_input_with(index, taken)


@vjp(ops.display_name(CUSTOM_GRADIENT))
def custom(
    op: Builder, g: Sequence[Expr | None], y: Outputs, *inputs: Expr | None, **settings: Any
) -> Gradients:
    arguments = inputs[: -len(y)]
    if (body := settings.get(_NAMED)) is not None:
        seeds = [containers.zeros(op, y[i]) if part is None else part for i, part in enumerate(g)]
        given = [*arguments, *[None] * (len(body.inputs) - len(inputs)), *seeds]
        values: Substitution = {
            v: None if x is None else x.value for v, x in zip(body.inputs, given, strict=True)
        }
        op.replay(body, values)
        return tuple(op(values[value]) for value in body.outputs)
    rule = RULES[ops.parse(settings.pop(_REGISTERED))]
    leading = (g, y) if len(y) > 1 else (g[0], y[0])
    keywords = calls.keywords(rule.function, settings, len(y))
    results = calls.as_results(rule.function(op, *leading, *arguments, **keywords))
    return tuple(
        idioms.sum_to(op, op(part, x), x)
        if rule.broadcasts and part is not None and x is not None
        else part
        for part, x in zip(results, arguments, strict=False)
    )
