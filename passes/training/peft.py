"""PEFT's folder of adapters: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import checkpoint, texts
from acdc.passes.context import Factors
from acdc.passes.training import peft_modules

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_HARMLESS = {
    # About the files.
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_type", "peft_version"),
    *("revision", "runtime_config", "task_type"),
    # The arrays show what these chose.
    *("bias", "ensure_weight_tying", "exclude_modules", "fan_in_fan_out", "layers_pattern"),
    *("layers_to_transform", "modules_to_save", "r", "rank_pattern", "target_modules"),
    # The scale, and what only acts in training.
    *("alpha_pattern", "lora_alpha", "lora_dropout", "use_rslora"),
    # These do nothing unless another setting switches them on.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
}
"""The settings that may have any value. PEFT keeps adding variants, so all others must be off."""
_START = "init_lora_weights"
_STARTS_THAT_KEEP_THE_BASE = {"true", "false", "eva", "gaussian", "mica", "nora", "orthogonal"}


def read(folder: Path, model: ir.Model) -> dict[str, Factors]:
    """Reads a PEFT folder, and returns its adapters by the name of each weight."""
    config = texts.read_table(folder / CONFIG)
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
        found = {}
        for module in dict.fromkeys(module for module, _ in parts):
            if not {(module, "A"), (module, "B")} <= parts.keys():
                raise Error(f"it has only half of the adapter of {module!r}.")
            a, b = parts[module, "A"], parts[module, "B"]
            found[module] = Factors(a, b, _scale(config, module, len(a)))
        return peft_modules.by_weight(model, found)


def write(folder: Path, adapters: Mapping[str, Factors], base: Mapping[str, Any]) -> None:
    """Writes a PEFT folder. `adapters` are by module, and `base` is the model's `config.json`."""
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
    odd = ["peft_type"] * (config.get("peft_type") != "LORA")
    odd += [_START] * (str(config.get(_START, True)).lower() not in _STARTS_THAT_KEEP_THE_BASE)
    odd += [key for key, value in config.items() if value and key not in (*_HARMLESS, _START)]
    if odd:
        raise Error(
            f"its {odd[0]!r} is {config.get(odd[0])!r}, which acdc does not know to be plain LoRA "
            "on unchanged weights. Merge it with PEFT's merge_and_unload, and export that model."
        )


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    special = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for key, alpha in special if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = float(next(alphas, config.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
