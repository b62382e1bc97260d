"""TensorRT for RTX, which builds an engine without a GPU. Nothing runs, so there are no numbers."""

from pathlib import Path
from typing import Any

import tensorrt_rtx as trt

_LOGGER = trt.Logger(trt.Logger.ERROR)
_BUILDER = trt.Builder(_LOGGER)
_CHIPS = {
    name.lower(): capability
    for name, capability in trt.ComputeCapability.__members__.items()
    if name.startswith("SM")
}


def manner(chip: str) -> str:
    if chip not in _CHIPS:
        raise ValueError(f"--chip takes a compute capability: {', '.join(_CHIPS)}")
    return f"TensorRT for RTX built an engine for {chip}, and did not run it"


def run(model: Path, inputs: dict[str, Any], outputs: list[str], chip: str) -> list[Any]:
    network = _BUILDER.create_network()
    parser = trt.OnnxParser(network, _LOGGER)
    if not parser.parse_from_file(str(model)):
        raise RuntimeError(parser.get_error(0) if parser.num_errors else "it cannot parse the file")
    config = _BUILDER.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(_CHIPS[chip], 0)
    config.add_optimization_profile(_profile(network, inputs))
    if _BUILDER.build_serialized_network(network, config) is None:
        raise RuntimeError("it builds no engine")
    return []


def _profile(network: Any, inputs: dict[str, Any]) -> Any:
    """An optimization profile that holds just the sizes of these inputs."""
    profile = _BUILDER.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        x = inputs[tensor.name]
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[x.ravel().tolist()] * 3)
        else:
            profile.set_shape(tensor.name, *[x.shape] * 3)
    return profile
