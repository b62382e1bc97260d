"""Gives a decoder a key-value cache of fixed length, for targets without dynamic shapes.

The cache always ends with the latest token, and the mask hides the slots before the first. So the
model's own attention stays as it is, and distances between tokens, for a sliding window, stay true.
A decoder that takes no mask is given one inside, and its true position.
"""

from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import exporters, functions, names, opsets, origins, switches, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.control_flow import is_if
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.ir.shapes import forget
from acdc.passes.context import Context
from acdc.passes.optimize.folding import take_decided_branches
from acdc.passes.optimize.patterns import is_pinned
from acdc.passes.prepare import empty_slots, true_positions

POSITION, NEXT_POSITION = "position", "next_position"
_OPSET = 13


class Decoder(NamedTuple):
    tokens: ir.Value
    mask: ir.Value | None
    positions: ir.Value | None
    caches: dict[ir.Value, ir.Value]
    """Maps each cache input to the output that extends it."""


def own_caches(graph: ir.Graph) -> list[ir.Value]:
    """The inputs with the keys and values of earlier tokens. Those of an encoder do not grow."""
    fed = (v for v in graph.inputs if not v.is_initializer() and len(v.shape or ()) == 4)
    pasts = (value for value in fed if exporters.names_cache(walk.name(value)))
    return [value for value in pasts if not exporters.names_encoders_cache(walk.name(value))]


def decoder_of(graph: ir.Graph) -> Decoder:
    fed = [value for value in graph.inputs if not value.is_initializer() and value.shape]
    pasts = own_caches(graph)
    others = [v for v in fed if not exporters.names_cache(walk.name(v)) and len(v.shape or ()) > 1]
    others = [value for value in others if not exporters.names_encoders(walk.name(value))]
    mask = next((v for v in others if exporters.names_decoders_mask(walk.name(v))), None)
    named = others if mask else [*others, *fed]  # such as cache_position, which has one axis
    positions = next((v for v in named if exporters.names_positions(walk.name(v))), None)
    tokens = next((v for v in others if v not in (mask, positions)), None)
    if not pasts or tokens is None or (mask is not None and len(mask.shape or ()) != 2):
        raise Error(
            "--cache-length needs a decoder that takes tokens, a cache, and a mask of two axes or "
            "none, as optimum exports one for a task that ends in -with-past."
        )
    return Decoder(tokens, mask, positions, {past: _present(past) for past in pasts})


def _present(past: ir.Value) -> ir.Value:
    for node in past.consumers():
        is_appended = node.op_type == "Concat" and walk.attribute(node, "axis") in (2, -2)
        if is_appended and node.inputs[0] is past:
            copies = (n.outputs[0] for n in node.successors() if n.op_type == "Identity")
            for value in (node.outputs[0], *copies):
                if value.is_graph_output() and value.graph is past.graph:
                    return value
    for node in filter(is_if, past.graph or ()):
        if past in walk.operands(node):
            advice = switches.advice(walk.inputs(node)[0]).replace("=VALUE", "=true")
            raise Error(
                f"--cache-length needs to know the way that {origins.blame(node)} takes{advice}."
            )
    users = [node for node in past.consumers() if node.op_type != "Shape"]
    found = f"It goes to {origins.blame(users[0])}" if users else "Nothing reads it"
    raise Error(
        f"--cache-length needs an output that is {past.name!r} with the new tokens appended by "
        f"Concat. {found}. Export the decoder with optimum, without fused attention."
    )


def fixed_cache(model: ir.Model, context: Context) -> None:
    length, graph = context.options.cache_length, model.graph
    assert length is not None
    functions.inline(model)
    effects = context.effects(model)
    ifs = [node for node in graph if is_if(node) and not is_pinned(node, effects)]
    if take_decided_branches(Builder(model), ifs):  # of a merged decoder, after --pin
        names.settle(model)
    opsets.require(model, _OPSET)
    tokens, mask, positions, caches = decoder = decoder_of(graph)
    for past in caches:
        past.shape = ir.Shape(
            [length if axis == 2 else n for axis, n in enumerate(past.shape or ())]
        )
    forget(model)
    rows = ir.Shape([1 if mask is None else (tokens.shape or [1])[0]])
    graph.inputs[:] = [value for value in graph.inputs if value not in (mask, positions)]
    boundary = Interface(model)
    boundary.add_input(held := ir.val("", idioms.INT64, rows), POSITION)
    op = Builder(model)
    op.scope = "cache"
    following = (_derive_inside if mask is None else _derive_inputs)(op, decoder, op(held), length)
    for past, present in caches.items():
        op.append(graph, latest := op.Slice(present, [-length], [idioms.END], [2]))
        graph.outputs[graph.outputs.index(present)], name = latest.value, present.name
        names.propose(present, f"{name}/whole")
        names.insist(latest.value, name)
        latest.value.type, latest.value.shape, present.shape = past.type, past.shape, None
    boundary.add_output(following.value, NEXT_POSITION, held.type, rows)
    context.original_outputs = list(map(walk.name, graph.outputs))
    context.is_edited = context.awaits_optimizer = True
    context.report.cache_length = length


def _derive_inputs(op: Builder, decoder: Decoder, held: Expr, length: int) -> Expr:
    """Derives the mask and the positions of each row from `held`. Returns the next position."""
    count, column = idioms.extent(op, op(decoder.tokens), 1), op.Unsqueeze(held, [1])
    is_filled = idioms.positions(op, count + length) + column > length - 1
    derived = {decoder.mask: is_filled, decoder.positions: idioms.positions(op, count) + column}
    fitted = {
        old: idioms.cast(op, new, old.dtype) for old, new in derived.items() if old and old.dtype
    }
    op.prepend(op.model.graph, following := held + count, *fitted.values())
    for old, new in fitted.items():
        old.replace_all_uses_with(new.value)
    return following


def _derive_inside(op: Builder, decoder: Decoder, held: Expr, length: int) -> Expr:
    """Masks and positions a decoder that takes no mask, whose rows all have one position."""
    graph, tokens, caches = op.model.graph, op(decoder.tokens), decoder.caches
    slotted, count = empty_slots.along_slots(graph, caches), idioms.extent(op, tokens, 1)
    is_filled = idioms.positions(op, count + length) + held > length - 1
    following, surplus, by_slots, true = held + count, held - length, {}, {}
    if (fed := decoder.positions) is not None:
        steps = idioms.positions(op, count)
        if op(fed).rank > 1:
            steps = op.Expand(steps, op.Gather(op.Shape(tokens), [0, 1]))
        by_slots[fed] = idioms.cast(op, steps + length, op(fed))
        true[fed] = idioms.cast(op, steps + held, op(fed))
    op.prepend(graph, following, surplus, is_filled, *by_slots.values(), *true.values())
    extended = (
        y for past in caches for n in past.consumers() if n.op_type == "Concat" for y in n.outputs
    )
    true_positions.restore(op, {*caches, *extended}, slotted, surplus, true)
    empty_slots.hide(op, slotted, is_filled)
    for old, new in by_slots.items():
        old.replace_all_uses_with(new.value)
    return following
