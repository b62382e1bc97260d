"""onnxruntime-genai's builder names the layers of every architecture alike, and regroups them."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from acdc.ir.errors import Error
from acdc.ir.files import texts
from acdc.passes.training import lora, torch_names
from acdc.passes.training.torch_names import Span

_CONFIG = "genai_config.json"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_PLAIN = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head")
_LIKE_LLAMA = (
    *("ernie4_5", "gemma", "gemma2", "gemma3_text", "gptoss", "granite", "llama", "mistral"),
    *("olmo", "qwen2", "qwen3", "smollm3"),
)
_MODULES = {
    **dict.fromkeys(_LIKE_LLAMA, _PLAIN),
    "phi": ("q_proj", "k_proj", "v_proj", "dense", "fc1", "fc2", "lm_head"),
    "phi3": ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"),
}
"""The linear modules in PyTorch, by the type in `genai_config.json`."""
_PARTS: Mapping[str, tuple[str, ...]] = {**_FUSED, "dense": ("o_proj",)}


def parts(model: ir.Model) -> dict[str, Span]:
    """Returns each projection's span, under the name that it would have in Llama."""
    layers = {
        name.replace(".attn.", ".self_attn."): layer
        for layer in lora.layers(model)
        if (name := torch_names.exported(layer))
    }
    found = {}
    for name, layer in layers.items():
        parent, own = _split(name)
        sizes = [layer.outputs]
        if own == "gate_up_proj":
            sizes = [layer.outputs // 2] * 2
        elif own == "qkv_proj":
            if (output := layers.get(f"{parent}o_proj")) is None:
                continue
            sizes = [output.inputs, *[(layer.outputs - output.inputs) // 2] * 2]
        for index, part in enumerate(_FUSED.get(own, [own])):
            found[parent + part] = Span(layer, sum(sizes[:index]), sizes[index])
    return found


def parts_of(module: str) -> list[str]:
    """Returns the projections that make up the outputs of a PyTorch module, in order."""
    parent, own = _split(module)
    return [parent + part for part in _PARTS.get(own, [own])]


def modules(model: ir.Model, folder: Path | None) -> dict[str, list[Span]]:
    """Returns the spans of each PyTorch module. The architecture is read from `folder`."""
    if folder is None or not (folder / _CONFIG).exists():
        raise Error(
            f"PEFT needs PyTorch's names for the layers, which depend on the type in {_CONFIG}. "
            "Put that file beside the model, or use --adapter-format acdc."
        )
    kind = texts.read_table(folder / _CONFIG).get("model", {}).get("type")
    if kind not in _MODULES:
        raise Error(
            f"PEFT needs PyTorch's names for the layers, and acdc does not know those of {kind!r} "
            "from onnxruntime-genai. Use --adapter-format acdc, or export the model with optimum."
        )
    owners = {part: module for module in _MODULES[kind] for part in parts_of(module)}
    spans, found = parts(model), defaultdict(list)
    for part, owner in owners.items():
        for name, span in spans.items():
            parent, own = _split(name)
            if own == part and spans.keys() >= set(parts_of(parent + owner)):
                found[parent + owner].append(span)
    return found


def _split(module: str) -> tuple[str, str]:
    parent, dot, own = module.rpartition(".")
    return parent + dot, own
