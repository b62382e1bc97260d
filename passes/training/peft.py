"""PEFT's folder of adapters: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import checkpoint, texts
from acdc.passes.context import Factors
from acdc.passes.training import lora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_VARIANTS = ("use_dora", "use_qalora", "lora_bias", "alora_invocation_tokens", "layer_replication")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_FUSED = "qkv_proj"
_UNFUSE = "Export it with `--extra_options disable_qkv_fusion=true`."


def read(folder: Path, model: ir.Model) -> dict[str, Factors]:
    """By the name of each weight."""
    config, layers = texts.read_table(folder / CONFIG), list(lora.layers(model))
    with in_file(folder):
        _check_is_plain_lora(config)
        if not (folder / WEIGHTS).exists():
            raise Error(f"it has no {WEIGHTS}. Save it again with PEFT's save_pretrained.")
        arrays = checkpoint.read(folder / WEIGHTS)
        keys = {name: _KEY.fullmatch(name) for name in arrays}
        if others := [name for name, key in keys.items() if key is None]:
            raise Error(
                f"it holds more than the adapters of linear layers: {some(others, 3)}. Merge it "
                "with PEFT's merge_and_unload, and export that model."
            )
        parts = {(key[1], key[2]): arrays[name] for name, key in keys.items() if key}
        modules = {layer: _module(model, layer) for layer in layers}
        found = {}
        for module in dict.fromkeys(module for module, _ in parts):
            if not {(module, "A"), (module, "B")} <= parts.keys():
                raise Error(f"it has only half of the adapter of {module!r}.")
            a, b = parts[module, "A"], parts[module, "B"]
            found[_weight_of(module, modules)] = Factors(a, b, _scale(config, module, len(a)))
    return found


def modules_for(model: ir.Model, adapters: Iterable[lora.Adapter]) -> list[str]:
    """PyTorch's name for the layer of each."""
    found = []
    for adapter in adapters:
        modules = {_module(model, layer) for layer in adapter.layers}
        if len(modules) > 1 or not (module := modules.pop()):
            raise Error(
                f"PEFT needs PyTorch's name for the one layer of {adapter.weight!r}, and the model "
                "does not tell it. Use --adapter-format acdc."
            )
        if exporters.is_from_genai(model) and module.endswith(_FUSED):
            raise Error(f"{module!r} is three layers in PyTorch, which this model fuses. {_UNFUSE}")
        found.append(module)
    return found


def write(folder: Path, adapters: Mapping[str, Factors], base: Mapping[str, Any]) -> None:
    """`adapters` are by module, and `base` is the model's `config.json`."""
    ranks = {module: len(factors.a) for module, factors in adapters.items()}
    alphas = {module: factors.scale * ranks[module] for module, factors in adapters.items()}
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.get("_name_or_path"),
        "target_modules": sorted(adapters),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: r for module, r in ranks.items() if r != rank},
        "alpha_pattern": {module: a for module, a in alphas.items() if a != alpha},
        "inference_mode": True,
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    arrays = {
        f"{_PREFIX}{module}.lora_{part}.weight": array
        for module, (a, b, _) in adapters.items()
        for part, array in (("A", a), ("B", b))
    }
    checkpoint.write(folder / WEIGHTS, arrays, {"format": "pt"})


def _check_is_plain_lora(config: Mapping[str, Any]) -> None:
    odd = [key for key in _VARIANTS if config.get(key)]
    odd += ["peft_type"] * (config.get("peft_type") != "LORA")
    odd += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(
        _CHANGES_THE_BASE
    )
    if odd:
        raise Error(
            f"it is no plain LoRA adapter, by its {odd[0]!r}. Merge it with PEFT's "
            "merge_and_unload, and export that model."
        )


def _module(model: ir.Model, layer: lora.Layer) -> str:
    name = next(iter(exporters.modules_of(layer.node)), "")
    return name.replace(".attn.", ".self_attn.") if exporters.is_from_genai(model) else name


def _weight_of(module: str, modules: Mapping[lora.Layer, str]) -> str:
    """An export may wrap the model that PEFT saw, or be a part of it."""
    named = {layer: name for layer, name in modules.items() if name}
    layers = [layer for layer, name in named.items() if name == module] or [
        layer
        for layer, name in named.items()
        if name.endswith(f".{module}") or module.endswith(f".{name}")
    ]
    if len(weights := {walk.name(layer.weight) for layer in layers}) == 1:
        return weights.pop()
    is_fused = f"{module.rpartition('.')[0]}.{_FUSED}" in named.values()
    remedy = f"It fuses them. {_UNFUSE}" if is_fused else "See `acdc show --weights`."
    raise Error(f"it adapts {module!r}, and the model has {len(weights)} such layers. {remedy}")


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    special = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for key, alpha in special if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = float(next(alphas, config.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
