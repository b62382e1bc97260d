"""onnxruntime's WebGPU plugin. What it has no kernel for runs on the CPU, as for any user."""

from pathlib import Path
from typing import Any

import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

ort.disable_telemetry_events()
ort.register_execution_provider_library("webgpu", plugin.get_library_path())
_DEVICES = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
if not _DEVICES:
    raise RuntimeError("the plugin finds no GPU")


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    return _run(model, inputs, outputs, ort.SessionOptions())


def run_on_the_device(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return _run(model, inputs, outputs, options)


def _run(
    model: Path, inputs: dict[str, Any], outputs: list[str], options: ort.SessionOptions
) -> list[Any]:
    options.add_provider_for_devices(_DEVICES[:1], {})
    return list(ort.InferenceSession(model, options, enable_fallback=False).run(outputs, inputs))
