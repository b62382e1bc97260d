"""onnxruntime's execution providers: whether each is installed, and how a session gets it."""

import io
from collections import Counter
from contextlib import redirect_stdout
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from acdc.ir import walk
from acdc.ir.arithmetic import operations
from acdc.ir.errors import Error, RunError, did_you_mean
from acdc.ir.shapes import Shapes
from acdc.runtime.installing import install_command, pip_command

NAMES = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "webgpu": "WebGpuExecutionProvider",
}
_CONVOLUTIONS, _PRODUCTS = ("Conv", "ConvTranspose"), ("Einsum", "Gemm", "MatMul")


def require(provider: str) -> None:
    if provider not in NAMES:
        hint = did_you_mean(provider, NAMES)
        raise Error(f"the provider must be one of {', '.join(NAMES)}, not {provider!r}.{hint}")
    if provider == "webgpu":
        if find_spec("onnxruntime_ep_webgpu") is None:
            raise Error(f"WebGPU needs its plugin. Run: {install_command('webgpu')}")
    elif NAMES[provider] not in ort.get_available_providers():
        cause = "this onnxruntime has no CUDA provider"
        if any(metadata.distributions(name="onnxruntime-gpu")):
            cause = (
                "the package onnxruntime, which acdc depends on, has overwritten onnxruntime-gpu"
            )
        # The two packages share their files, so removing one alone breaks the other.
        remove = pip_command("uninstall", "-y", "onnxruntime", "onnxruntime-gpu")
        install = pip_command("install", "onnxruntime-gpu[cuda,cudnn]")
        raise Error(f"{cause}. Run: {remove} && {install}")


def wants_tf32(model: ir.Model) -> bool:
    """Whether CUDA should use TF32: if convolutions are in float16, or are most of the work.

    Without it, cuDNN takes no convolution to the tensor cores, even in float16. PyTorch allows it
    for convolutions alone, but onnxruntime has one switch, for products too.
    """
    shapes, work = Shapes(model), Counter[bool]()
    for node in walk.nodes(model.graph):
        if (is_convolution := node.op_type in _CONVOLUTIONS) or node.op_type in _PRODUCTS:
            if is_convolution and shapes[node.outputs[0]].dtype == ir.DataType.FLOAT16:
                return True
            work[is_convolution] += operations(node, shapes)
    return work[True] > work[False]


def start(
    provider: str, model: bytes | Path, options: ort.SessionOptions, tf32: bool = False
) -> ort.InferenceSession:
    chosen: list[Any] | None = [NAMES[provider]]
    complaints = ""
    if provider == "cuda":
        complaints = _load_cuda()
        chosen = [(NAMES[provider], {"use_tf32": str(int(tf32))})]
    elif provider == "webgpu":
        options.add_provider_for_devices([_webgpu_device()], {})
        chosen = None
    session = ort.InferenceSession(model, options, chosen, enable_fallback=False)
    if NAMES[provider] not in session.get_providers():
        raise RunError(f"onnxruntime could not start {provider}. Check the driver. {complaints}")
    return session


@cache
def _load_cuda() -> str:
    """Loads CUDA's libraries from where pip put them. Returns what onnxruntime printed."""
    with redirect_stdout(printed := io.StringIO()):
        ort.preload_dlls()
    return " ".join(printed.getvalue().split())


@cache
def _webgpu_device() -> ort.OrtEpDevice:
    import onnxruntime_ep_webgpu as plugin

    def devices() -> list[ort.OrtEpDevice]:
        return [device for device in ort.get_ep_devices() if device.ep_name == NAMES["webgpu"]]

    if not devices():  # else the caller's program has registered it
        ort.register_execution_provider_library("acdc.webgpu", plugin.get_library_path())
    if not (found := devices()):
        raise RunError("the WebGPU plugin finds no GPU. Check the driver.")
    return found[0]
