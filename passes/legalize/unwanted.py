"""Replaces the nodes that the policy does not want, by their decompositions."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from acdc.ir import families, functions, names, ops, opsets, origins, schemas, walk
from acdc.ir.build.builder import Builder
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.passes.config.forms import OpForm
from acdc.passes.context import Context
from acdc.passes.decompositions import decompose, qdq
from acdc.passes.decompositions.registry import DECOMPOSITIONS
from acdc.passes.decompositions.search import IsUnwanted
from acdc.passes.optimize.folding import Unpacking, sparing_constants
from acdc.passes.policy import Policy, Unwanted, findings
from acdc.passes.policy.preferences import preferences
from acdc.passes.policy.traits import traits

_SYMMETRIC = ". --approximate keeps the group, with symmetric codes"
_BOOL = ir.DataType.BOOL
_RETYPED = families.MOVING | families.CHOOSING | families.ELEMENTWISE
"""The ops that can take other types themselves, and so need no decomposition for that."""


class Replacer:
    """Decomposes as far as the options permit, and tells the report."""

    def __init__(self, op: Builder, context: Context) -> None:
        self._op, self._context, self._unpacks = op, context, Unpacking.of(context.options)
        # Replacing one node must not make its neighbours look like a group that never was.
        self._grouped = set(filter(qdq.is_in_group, walk.nodes(op.model.graph)))
        self._fed = {value for value in op.model.graph.inputs if not value.is_initializer()}
        for node in (node for node in op.model.graph if node.op_type not in families.MEASURING):
            if not self._fed.isdisjoint(walk.inputs(node)):
                self._fed.update(node.outputs)
        self._preferred = preferences(context.options, op.shapes)

    def replace(
        self, node: ir.Node, is_denied: IsUnwanted, is_stuck: IsUnwanted = lambda _: False
    ) -> None:
        """Decomposes a node, without bools if those are forbidden, since masks may need its op.

        A node `is_stuck` if a conversion has no way for it, whatever the policy says of its op.
        """
        options, shapes = self._context.options, self._op.shapes

        def forbidden(node: ir.Node) -> set[ir.DataType | None]:
            held = {shapes[v].dtype for v in (*walk.inputs(node), *node.outputs)}
            return held - {None, *options.types} if options.types else set()

        def sparing(is_unwanted: IsUnwanted) -> IsUnwanted:
            return sparing_constants(self._op, node, is_unwanted, self._unpacks, self._fed)

        must_go = sparing(lambda n: is_stuck(n) or is_denied(n))
        if options.types and _BOOL not in {*options.types, *forbidden(node)}:
            with suppress(Error):
                return self._replace(node, lambda n: _BOOL in forbidden(n) or must_go(n), False)
        try:
            return self._replace(node, must_go, options.approximate)
        except Error as error:
            if not options.types or (forbidden(node) and node.op_type in _RETYPED):
                raise
            try:  # a node on a forbidden type is judged once it has another
                must_go = sparing(lambda n: is_stuck(n) or (not forbidden(n) and is_denied(n)))
                self._replace(node, must_go, options.approximate)
            except Error:
                raise error from None

    def _replace(self, node: ir.Node, is_unwanted: IsUnwanted, approximate: bool) -> None:
        context, name = self._context, ops.name_of(node)
        context.report.approximated |= decompose(
            self._op,
            node,
            is_unwanted,
            approximate=approximate,
            break_qdq=context.options.break_qdq or node not in self._grouped,
            preferred=self._preferred,
        )
        context.note_replaced(name)


def replace_unwanted(
    model: ir.Model, context: Context, hopeless: set[OpForm] | None = None
) -> bool:
    """Decomposes each unwanted node.

    A form that has no way joins `hopeless`, and is not retried.
    """
    options = context.options
    if model.opset_imports.get("", 0) > (options.opset_limit or math.inf):
        options = replace(options, runtimes=())  # kernels are judged once the opset is lowered
    found = [f for f in findings(model, Context(options), Unwanted.RULES) if not f.waivers]
    offenders = {f.node for f in found if f.node is not None}
    refused = context.obstacles["denied-op"] = []
    context.stuck = []
    if not offenders:
        return False
    # A function's body is the decomposition of its calls.
    called = model.functions.keys() & {node.op_identifier() for node in offenders}
    functions.inline(model, offenders.__contains__, also=called)
    for key in {ops.key_of(node) for node in offenders} & DECOMPOSITIONS.keys():
        if not key[0]:
            opsets.require(model, schemas.MEANING_CHANGED.get(key[1], 0))

    op = Builder(model)
    is_denied, replacer = Unwanted(options, op.shapes), Replacer(op, context)

    replaced: list[ir.Node] = []

    def repair(nodes: Iterable[ir.Node]) -> Iterator[str]:
        for node in list(nodes):
            reason, form = is_denied.reason(node), None
            if reason and hopeless is not None:
                form = OpForm(ops.name_of(node), traits(node, op.shapes))
            if reason and form not in (hopeless or ()):
                try:
                    replacer.replace(node, is_denied)
                    replaced.append(node)
                    continue
                except Error as error:
                    context.stuck.append(node)
                    if hopeless is not None and form is not None:
                        hopeless.add(form)
                    is_listed = Policy(options).own.objection(ops.key_of(node))
                    denied = Policy(options).denied_forms(node, op.shapes)
                    is_shifted = any("asymmetric" in one.traits for one in denied)
                    why = f"{error}{_SYMMETRIC * (is_shifted and not options.approximate)}"
                    yield f"{origins.blame(node)}: {why}" + ("" if is_listed else f" ({reason})")
            for body in walk.bodies(node):
                yield from repair(body)

    refused += repair(model.graph)
    if Policy(options).own.objection(("", "Constant")):
        _constants_to_initializers(model, context)
    return bool(called or replaced)


def replace_avoided(model: ir.Model, context: Context) -> bool:
    """Replaces what a target would leave to the CPU, where there is an exact replacement."""
    options = context.options
    if not (avoided := options.avoided):
        return False
    wishing = replace(options, deny=(*options.deny, *avoided), approximate=False)
    return replace_unwanted(
        model, replace(context, options=wishing, obstacles={}), context.unavoidable
    )


def _constants_to_initializers(model: ir.Model, context: Context) -> None:
    names.settle(model)
    for node in [node for node in walk.nodes(model.graph) if ops.key_of(node) == ("", "Constant")]:
        (old,), graph = node.outputs, walk.graph_of(node)
        tensor = stored_tensor(old)
        assert tensor is not None
        new = ir.val(old.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.remove(node)
        graph.register_initializer(new)
        context.note_replaced("Constant")
