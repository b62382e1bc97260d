"""onnxruntime's WebGPU plugin. What it has no kernel for runs on the CPU, as for any user."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

ort.disable_telemetry_events()
ort.register_execution_provider_library("webgpu", plugin.get_library_path())
_DEVICES = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
if not _DEVICES:
    raise RuntimeError("the plugin finds no GPU")
_on_cpu: list[tuple[str, str]] = []


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    return list(_session(model).run(outputs, inputs))


def left_to_the_cpu() -> list[tuple[str, str]]:
    return _on_cpu


@lru_cache(1)
def _session(model: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(_DEVICES[:1], {})
    session = ort.InferenceSession(model, options, enable_fallback=False)
    _on_cpu[:] = [
        (node.op_type, node.name)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != plugin.get_ep_name()
        for node in part.get_nodes()
    ]
    return session
