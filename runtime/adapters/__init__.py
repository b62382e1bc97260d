"""The runtimes of `--on`. Each adapter is a file that runs in a child process, without acdc."""

import inspect
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from acdc.ir.errors import Error, did_you_mean

_Run = TypeVar("_Run", bound=Callable[..., Any])


class Adapter(NamedTuple):
    name: str
    file: Path
    function: str = "run"
    packages: tuple[tuple[str, str], ...] = ()
    """Each module that it needs, with the package that has it. The first is the runtime's own."""
    advice: str = ""
    """On installing them."""
    on_the_device: str | None = None
    """If the runtime hands what it lacks to the CPU: a function that refuses instead."""

    @property
    def version(self) -> str:
        owners = metadata.packages_distributions() if self.packages else {}
        found = [name for module, _ in self.packages[:1] for name in owners.get(module, ())]
        own = [name for name in found if name.replace("_", "-") == self.packages[0][1]]
        return metadata.version((own or found)[0]) if found else ""


def _own(name: str, advice: str = "", **packages: str) -> Adapter:
    file = Path(__file__).with_name(f"on_{name}.py")
    return Adapter(name, file, packages=tuple(packages.items()), advice=advice)


_OWN = (
    _own("iree", iree="iree-base-compiler iree-base-runtime"),
    _own(
        "litert",
        " onnx2tf pins other versions of acdc's packages, so add it afterwards: pip install "
        "--no-deps --ignore-requires-python onnx2tf",
        ai_edge_litert="ai-edge-litert",
        h5py="h5py",
        psutil="psutil",
        sne4onnx="sne4onnx",
        sng4onnx="sng4onnx",
        onnx2tf="",
    ),
    _own("mnn", MNN="MNN"),
    _own("ncnn", ncnn="ncnn", pnnx="pnnx"),
    _own("opencv", cv2="opencv-python-headless"),
    _own("openvino", openvino="openvino"),
    _own("tract", tract="tract"),
    _own("tvm", tvm="apache-tvm"),
    _own("webgpu", onnxruntime_ep_webgpu="onnxruntime-ep-webgpu")._replace(
        on_the_device="run_on_the_device"
    ),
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


def installed(name: str) -> Adapter:
    if (adapter := ADAPTERS.get(name.strip().lower())) is None:
        raise Error(
            f"no runtime is named {name!r}.{did_you_mean(name, ADAPTERS)} There are "
            f"{', '.join(sorted(ADAPTERS))}. For any other, use --runner."
        )
    if lacking := [package for module, package in adapter.packages if find_spec(module) is None]:
        command = f" Run: pip install {' '.join(filter(None, lacking))}." * any(lacking)
        raise Error(f"{adapter.name} is not installed.{command}{adapter.advice}")
    return adapter
