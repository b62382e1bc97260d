"""The runtimes of `--on`. Each adapter is a file that runs in a child process, without acdc."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from acdc.ir.errors import Error, did_you_mean

_Run = TypeVar("_Run", bound=Callable[..., Any])


class Adapter(NamedTuple):
    name: str
    file: Path
    function: str = "run"
    packages: Mapping[str, str] = {}
    """Each module that it needs, with the package that has it. The first is the runtime's own."""
    apart: str = ""
    """The page of the docs on its own environment, if it needs other versions of packages."""
    chip: str | None = None
    """The default chip, if it compiles for one. Its file then has `manner(chip)`."""
    compares: bool = True
    """False if it only builds the model."""
    is_provider: bool = False
    """Whether it is a provider of onnxruntime, whose basic optimizer runs first."""

    def advice(self, lacking: Sequence[str], python: Path | None) -> str:
        from acdc.runtime.installing import install_command  # late, as --help lists the adapters

        if self.apart:
            return (
                "It needs an environment of its own, whose interpreter --python names. "
                f"docs/{self.apart} has the commands."
            )
        packages = " ".join(self.packages.get(module, module) for module in lacking).split()
        return f"Run: {install_command(self.name, packages, python)}"


def _own(name: str, **packages: str) -> Adapter:
    return Adapter(name, Path(__file__).with_name(f"on_{name}.py"), packages=packages)


_OWN = (
    _own("cuda", onnxruntime="onnxruntime-gpu")._replace(is_provider=True),
    _own("iree", iree="iree-base-compiler iree-base-runtime"),
    _own("litert", ai_edge_litert="ai-edge-litert", onnx2tf="onnx2tf")._replace(
        apart="runtimes.md"
    ),
    _own("mnn", MNN="MNN"),
    _own("ncnn", ncnn="ncnn", pnnx="pnnx"),
    _own("opencv", cv2="opencv-python-headless"),
    _own("openvino", openvino="openvino"),
    _own("qnn", onnxruntime_qnn="onnxruntime-qnn", onnx="onnx")._replace(
        chip="sm8650", is_provider=True
    ),
    _own("rknn", rknn="rknn-toolkit2")._replace(chip="rk3588", apart="chips.md"),
    _own("tensorrt", tensorrt_rtx="tensorrt-rtx")._replace(chip="sm89", compares=False),
    _own("tract", tract="tract"),
    _own("tvm", tvm="apache-tvm"),
    _own("webgpu", onnxruntime_ep_webgpu="onnxruntime-ep-webgpu")._replace(is_provider=True),
)
ADAPTERS = {adapter.name: adapter for adapter in _OWN}


def register_runtime(name: str) -> Callable[[_Run], _Run]:
    """Decorates `run(model, inputs, outputs)`, which `--on NAME` then calls in a child process.

    It takes the model's path, the arrays by name and the outputs' names, and returns those outputs
    in order. It must stand at the top level of a file, which the child runs again.
    """

    def register(run: _Run) -> _Run:
        file = Path(inspect.getfile(run)).resolve()
        if not file.is_file() or not run.__qualname__.isidentifier():
            raise Error(f"the adapter for {name!r} must be a function at the top level of a file.")
        ADAPTERS[name.lower()] = Adapter(name.lower(), file, run.__name__)
        return run

    return register


def named(name: str) -> Adapter:
    if (adapter := ADAPTERS.get(name.strip().lower())) is None:
        raise Error(
            f"no runtime is named {name!r}.{did_you_mean(name, ADAPTERS)} There are "
            f"{', '.join(sorted(ADAPTERS))}. For any other, use --runner."
        )
    return adapter
