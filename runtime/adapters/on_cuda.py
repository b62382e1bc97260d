"""onnxruntime's CUDA provider. What it has no kernel for runs on the CPU, as for any user."""

import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

_PROVIDER = "CUDAExecutionProvider"
ort.disable_telemetry_events()
if _PROVIDER not in ort.get_available_providers():
    _pip = f'"{sys.executable}" -m pip' if " " in sys.executable else f"{sys.executable} -m pip"
    raise RuntimeError(
        f"this onnxruntime has no CUDA provider. Run: {_pip} uninstall -y onnxruntime "
        f'onnxruntime-gpu && {_pip} install "onnxruntime-gpu[cuda,cudnn]"'
    )
ort.preload_dlls()
_on_cpu: list[tuple[str, str]] = []


def run(model: Path, inputs: dict[str, Any], outputs: list[str]) -> list[Any]:
    return list(_session(model).run(outputs, inputs))


def left_to_the_cpu() -> list[tuple[str, str]]:
    return _on_cpu


@lru_cache(1)
def _session(model: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    exact = (_PROVIDER, {"use_tf32": "0"})  # its rounding would hide a small fault
    session = ort.InferenceSession(model, options, [exact], enable_fallback=False)
    if _PROVIDER not in session.get_providers():
        raise RuntimeError("onnxruntime could not start CUDA. Check the driver")
    _on_cpu[:] = [
        (node.op_type, node.name)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name != _PROVIDER
        for node in part.get_nodes()
    ]
    return session
