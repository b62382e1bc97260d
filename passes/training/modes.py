"""The ops that behave otherwise in training: Dropout and BatchNormalization."""

import onnx_ir as ir

from acdc.ir import edits, walk
from acdc.ir.effects.table import is_training_batch_norm
from acdc.ir.ops import key_of
from acdc.ir.variables import before_identities, is_identity


def is_training_switch(value: ir.Value) -> bool:
    """Whether an input tells Dropout its mode."""
    return any(
        (key_of(node), index) == (("", "Dropout"), 2)
        or (is_identity(node) and is_training_switch(node.outputs[0]))
        for node, index in value.uses()
    )


def switch_to_inference(model: ir.Model) -> None:
    for node in [node for graph in walk.every_graph(model) for node in graph]:
        _switch(node)


def _switch(node: ir.Node) -> None:
    if is_training_batch_norm(node):
        for running, statistic in zip(node.outputs[1:], walk.inputs(node)[3:], strict=False):
            edits.redirect(running, statistic)
        del node.attributes["training_mode"]
        node.resize_outputs(1)
    elif key_of(node) == ("", "Dropout") and (mode := walk.input_at(node, 2)) is not None:
        origin = before_identities(mode)
        if origin.is_graph_input() and not origin.is_initializer():
            return  # the caller chooses
        node.resize_inputs(2)
        if not walk.is_used(mode) and not mode.is_graph_input() and mode.graph is not None:
            if (maker := mode.producer()) is None:
                del mode.graph.initializers[walk.name(mode)]
            elif maker.op_type == "Constant":
                edits.remove([maker])
