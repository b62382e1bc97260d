"""Gives a decoder a key-value cache of fixed length, for targets without dynamic shapes.

The cache always ends with the latest token, and the mask hides the slots before the first. So the
model's own attention stays as it is, and distances between tokens, for a sliding window, stay true.
"""

from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import exporters, functions, names, opsets, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.passes.context import Context

POSITION, NEXT_POSITION = "position", "next_position"
_OPSET = 13


class Decoder(NamedTuple):
    tokens: ir.Value
    mask: ir.Value
    positions: ir.Value | None
    caches: dict[ir.Value, ir.Value]
    """From each input to the output that extends it."""


def own_caches(graph: ir.Graph) -> list[ir.Value]:
    """The inputs with the keys and values of earlier tokens. Those of an encoder do not grow."""
    fed = (v for v in graph.inputs if not v.is_initializer() and len(v.shape or ()) == 4)
    pasts = (value for value in fed if exporters.names_cache(walk.name(value)))
    return [value for value in pasts if not exporters.names_encoders_cache(walk.name(value))]


def decoder_of(graph: ir.Graph) -> Decoder:
    fed = [value for value in graph.inputs if not value.is_initializer() and value.shape]
    pasts = own_caches(graph)
    others = [v for v in fed if not exporters.names_cache(walk.name(v)) and len(v.shape or ()) > 1]
    mask = next((v for v in others if exporters.names_decoders_mask(walk.name(v))), None)
    positions = next((v for v in others if exporters.names_positions(walk.name(v))), None)
    tokens = next((v for v in others if v not in (mask, positions)), None)
    if not pasts or tokens is None or mask is None or len(mask.shape or ()) != 2:
        raise Error(
            "--cache-length needs a decoder that takes tokens, an attention mask and a cache, as "
            "optimum exports one for text-generation-with-past."
        )
    return Decoder(tokens, mask, positions, {past: _present(past) for past in pasts})


def _present(past: ir.Value) -> ir.Value:
    for node in past.consumers():
        is_appended = node.op_type == "Concat" and walk.attribute(node, "axis") in (2, -2)
        if is_appended and node.inputs[0] is past and node.outputs[0].is_graph_output():
            return node.outputs[0]
    raise Error(
        f"--cache-length needs an output that is {past.name!r} with the new tokens appended by "
        "Concat. Export the decoder with optimum, without fused attention and unmerged."
    )


def fixed_cache(model: ir.Model, context: Context) -> None:
    length, graph = context.options.cache_length, model.graph
    assert length is not None
    functions.inline(model)
    opsets.require(model, _OPSET)
    tokens, mask, positions, caches = decoder_of(graph)
    for past in caches:
        past.shape = ir.Shape(
            [length if axis == 2 else n for axis, n in enumerate(past.shape or ())]
        )
    rows = ir.Shape([(tokens.shape or [1])[0]])
    graph.inputs[:] = [value for value in graph.inputs if value not in (mask, positions)]
    boundary = Interface(model)
    boundary.add_input(held := ir.val("", idioms.INT64, rows), POSITION)
    op = Builder(model)
    op.scope = "cache"
    count, column = idioms.extent(op, op(tokens), 1), op.Unsqueeze(held, [1])
    is_filled = idioms.positions(op, count + length) + column > length - 1
    derived = {mask: is_filled, positions: idioms.positions(op, count) + column}
    fitted = {
        old: idioms.cast(op, new, old.dtype) for old, new in derived.items() if old and old.dtype
    }
    op.prepend(graph, following := op(held) + count, *fitted.values())
    for old, new in fitted.items():
        old.replace_all_uses_with(new.value)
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
