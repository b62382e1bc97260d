"""onnxruntime's QNN plugin, on a Snapdragon's NPU or in its emulator. No node may use the CPU."""

import os
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import onnxruntime_qnn as plugin

ort.disable_telemetry_events()
ort.set_default_logger_severity(3)
ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
_DEVICES = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
_NPUS = [device for device in _DEVICES if device.device.type == ort.OrtHardwareDeviceType.NPU]
_SIMPLEST = onnx.parser.parse_model(
    '<ir_version: 7, opset_import: ["": 13]> g (float[4] x) => (float[4] y) { y = Sigmoid(x) }'
).SerializeToString()


def manner(chip: str) -> str:
    if _NPUS:
        return "All nodes ran on this machine's NPU"
    if b"Unrecognized soc_model" in _warnings_for(chip):  # it would go on with some default
        raise ValueError(f"it knows no --chip {chip}. One is sm8650")
    return f"All nodes ran in Qualcomm's emulator of the {chip.upper()}'s NPU, and none on a chip"


def run(model: Path, inputs: dict[str, Any], outputs: list[str], chip: str) -> list[Any]:
    return list(_session(model, chip).run(outputs, inputs))


@lru_cache(1)
def _session(model: Path, chip: str) -> ort.InferenceSession:
    try:
        return _open(model, chip, "session.disable_cpu_ep_fallback")
    except Exception as error:
        if "fallback to CPU" not in str(error):
            raise
    parts = _open(model, chip, "session.record_ep_graph_assignment_info")
    left = [
        f"{node.op_type} {node.name}"
        for part in parts.get_provider_graph_assignment_info()
        if part.ep_name != plugin.get_ep_name()
        for node in part.get_nodes()
    ]
    raise RuntimeError(f"it leaves nodes to the CPU: {', '.join(left[:8])}")


def _open(model: Path | bytes, chip: str, switch: str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.add_session_config_entry(switch, "1")
    settings = {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    emulated = {} if _NPUS else {"soc_model": chip.upper()}
    options.add_provider_for_devices((_NPUS or _DEVICES)[:1], settings | emulated)
    return ort.InferenceSession(model, options, enable_fallback=False)


def _warnings_for(chip: str) -> bytes:
    messages = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        ort.set_default_logger_severity(2)
        try:
            _open(_SIMPLEST, chip, "session.disable_cpu_ep_fallback")
        finally:
            ort.set_default_logger_severity(3)
            os.dup2(messages, 2)
        log.seek(0)
        return log.read()
