"""What the PyTorch model calls the layers of its export."""

import re
from collections import defaultdict
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.passes.training import head, lora

_SENTENCE_WRAPPER = re.compile(r"(.+\.)?auto_model\.|0\.model\.")


class Span(NamedTuple):
    """Some of a layer's outputs. An export may fuse modules into one layer, or split one."""

    layer: lora.Layer
    start: int
    size: int

    @classmethod
    def whole(cls, layer: lora.Layer) -> "Span":
        return cls(layer, 0, layer.outputs)

    @property
    def weight(self) -> str:
        return walk.name(self.layer.weight)


def exported(layer: lora.Layer) -> str:
    """Returns the module's name as the layer's own file has it, or an empty string."""
    name = next(iter(exporters.own_modules_of(layer.node)), "")
    return "" if (layer.node.name or "").startswith(f"{head.SCOPE}/") else name


def names(model: ir.Model) -> dict[lora.Layer, str]:
    """Returns the name of each layer that is known to be a module of the PyTorch model."""
    skipped, found = _skipped_parents(model), {}
    for layer in filter(exported, lora.layers(model)):
        name = exporters.modules_of(layer.node)[0]
        found[layer] = skipped.get(_outermost(name), "") + name
    # sentence-transformers hands adapters to the model that it wraps, and none to its own layers.
    wrappers = {layer: _SENTENCE_WRAPPER.match(name) for layer, name in found.items()}
    inner = {layer: found[layer][match.end() :] for layer, match in wrappers.items() if match}
    return inner or found


def _skipped_parents(model: ir.Model) -> dict[str, str]:
    """Returns the prefix that parameters' names have and nodes' names lack, by outer module.

    Nodes are named after the modules that were called, and parameters by their whole path. They
    differ where a model reaches past its child, as in `self.model.decoder(x)`.
    """
    parents = defaultdict(set)
    for node in walk.nodes(model.graph):
        for called in exporters.modules_of(node)[:1]:
            for name in (walk.name(x) for x in node.inputs if x and x.is_initializer()):
                path = name.rpartition(".")[0]
                if exporters.names_parameter(name) and f".{path}".endswith(f".{called}"):
                    parents[_outermost(called)].add(path.removesuffix(called))
    return {module: paths.pop() for module, paths in parents.items() if len(paths) == 1}


def _outermost(module: str) -> str:
    return module.partition(".")[0]
