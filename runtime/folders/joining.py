"""Makes one model of an encoder and its decoder, so that they train together."""

import onnx_ir as ir

from acdc.ir import exporters, functions, names, opsets, walk
from acdc.ir.errors import Error
from acdc.passes.training import held
from acdc.passes.weights import ties

_STATES, _THEIR_MASK = "encoder_hidden_states", "encoder_attention_mask"


def join(encoder: ir.Model, decoder: ir.Model, ties_output: bool) -> ir.Model:
    """Joins both models, which it consumes, into one that also takes `decoder_input_ids`.

    They share their equal tables, and with `ties_output` the output layer does too.
    """
    graph, taken = decoder.graph, {value.name: value for value in decoder.graph.inputs}
    if not {_STATES, exporters.TOKENS} <= taken.keys():
        raise Error(f"its decoder must take {_STATES!r} and {exporters.TOKENS!r}, as optimum's do.")
    for model in (encoder, decoder):
        functions.inline(model)
        opsets.require(model, max(one.opset_imports[""] for one in (encoder, decoder)))
        opsets.harmonize(model)
        for node in walk.nodes(model.graph):  # the two name their sizes alike
            for value in (value for value in node.outputs if not value.is_graph_output()):
                value.shape = None
    for value in (*graph.inputs, *graph.outputs):
        sizes = list(value.shape or ())
        named = (f"decoder.{n}" if (n := exporters.size_name(size)) else size for size in sizes[1:])
        value.shape = ir.Shape([*sizes[:1], *named]) if sizes else value.shape
    decoder.opset_imports.update(encoder.opset_imports)
    for name in taken.keys() & {exporters.TOKENS, exporters.MASK}:
        taken[name].name = f"decoder_{name}"
    inputs, states = list(encoder.graph.inputs), encoder.graph.outputs[0]
    masks = [value for value in inputs if value.name == exporters.MASK]
    _name_modules(encoder.graph, graph)
    held.inherit(decoder, encoder)
    _move(encoder.graph, graph)
    for name, source in zip((_STATES, _THEIR_MASK), (states, *masks), strict=False):
        if name in taken:
            taken[name].replace_all_uses_with(source)
            graph.inputs.remove(taken[name])
    graph.inputs[:] = [*inputs, *graph.inputs]
    found = ties.copies(decoder, graph.initializers)
    ties.tie(decoder, [copy for copy in found if ties_output or ties.is_table(copy.value)])
    names.settle(decoder)
    return decoder


def _name_modules(encoder: ir.Graph, decoder: ir.Graph) -> None:
    """Gives the encoder's nodes their path in the whole model, which optimum leaves out."""
    paths = {path for path in _module_paths(decoder) if exporters.DECODER in path}
    parents = {path[: path.index(exporters.DECODER)] for path in paths}
    if len(parents) != 1:
        return
    home = (*parents.pop(), exporters.ENCODER)
    # With whole paths already, the encoder mirrors the decoder, as in `encoder.block.0`.
    mirrored = {(*home, *path[len(home) : len(home) + 1]) for path in paths}
    if all(path[: len(home) + 1] not in mirrored for path in _module_paths(encoder) - {home}):
        for node in walk.nodes(encoder):
            node.metadata_props[exporters.PARENT_MODULE] = ".".join(home)


def _module_paths(graph: ir.Graph) -> set[tuple[str, ...]]:
    names = (name for node in walk.nodes(graph) for name in exporters.modules_of(node)[:1])
    return {tuple(name.split(".")) for name in names}


def _move(source: ir.Graph, graph: ir.Graph) -> None:
    nodes, stored = list(source), list(source.initializers.values())
    source.outputs.clear()
    source.inputs.clear()
    source.remove(nodes)
    graph.insert_before(graph[0], nodes)
    namer = names.Namer(value.name for value in walk.values(graph))
    for value in stored:
        del source.initializers[walk.name(value)]
        value.name = namer.fresh(walk.name(value))
        graph.register_initializer(value)
