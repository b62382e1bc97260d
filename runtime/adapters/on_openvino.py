"""OpenVINO, on the CPU."""

import sys
from pathlib import Path
from typing import Any

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report each import

import openvino  # noqa: E402


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    settings = {"INFERENCE_PRECISION_HINT": "f32"}  # else it takes bfloat16 where the CPU has it
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    results = compiled(list(inputs.values()) if len(compiled.inputs) == len(inputs) else inputs)
    return [results[index] for index in range(len(outputs))]
