"""Runs a command on onnxruntime's real CUDA provider, on a Linux machine with no GPU.

    python scripts/cuda_stand_in FOLDER COMMAND...

FOLDER gets onnxruntime-gpu, and stand-ins for NVIDIA's libraries, whose memory is the host's and
whose kernels do nothing. Placement, copies, shapes and refusals are then onnxruntime's own, while
numbers and times mean nothing. It needs a C compiler and binutils.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

CUDNN, DRIVER, RUNTIME = "libcudnn.so.9", "libcuda.so.1", "libcudart.so.13"
WRITTEN = {RUNTIME: "runtime.c", CUDNN: "cudnn.c"}
"""The functions that must do more than report success."""
NVIDIA = r" U ((?:__)?cu\w+|\w+_INTERNAL|getInfer\w+|getPlugin\w+)(?:@(\S+))?"


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def functions_by_library(providers: list[Path]) -> dict[str, set[str]]:
    needed = re.findall(r"\[(lib(?:cu|nv)\S+)\]", output("readelf", "-d", *providers))
    found = defaultdict(set, {library: set() for library in needed})
    for name, library in re.findall(NVIDIA, output("nm", "-Du", *providers)):
        found[library or DRIVER].add(name)
    for provider in providers:  # cuDNN is loaded late, so its functions stand there only as text
        found[CUDNN].update(
            map(bytes.decode, re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes()))
        )
    return found


def idle(name: str) -> str:
    """A weak definition, which gives way to a written one."""
    if re.match(r"(cudaStream|cudaEvent|cublas|cublasLt|cudnn)Create", name):
        body = "(void **handle) { *handle = calloc(1, 512); return 0; }"
    elif re.match(r"(cuda|cublas|cudnn)\w*(Error|Status)(String|Name)", name):
        body = '() { return (long)"a stand-in refused"; }'
    else:
        body = "() { return 0; }"
    return f"__attribute__((weak)) long {name}{body}\n"


def build(site: Path, libraries: Path) -> None:
    providers = sorted(site.glob("onnxruntime/capi/libonnxruntime_providers_*.so"))
    with tempfile.TemporaryDirectory(dir=libraries.parent) as temporary:
        (folder := Path(temporary, "lib")).mkdir()
        source, versions = Path(temporary, "idle.c"), Path(temporary, "versions")
        for library, names in functions_by_library(providers).items():
            source.write_text("#include <stdlib.h>\n" + "".join(map(idle, sorted(names))))
            versions.write_text(f"{library} {{ global: *; }};")
            written = [Path(__file__).with_name(WRITTEN[library])] if library in WRITTEN else []
            link = f"-Wl,-soname,{library},--version-script,{versions}"
            output("cc", "-shared", "-fPIC", link, source, *written, "-o", folder / library)
        folder.rename(libraries)


def main(folder: str, *command: str) -> None:
    site, libraries = Path(folder, "site").resolve(), Path(folder, "lib").resolve()
    if not site.exists():
        install = ["install", "--quiet", "--no-deps", "--target", site, "onnxruntime-gpu==1.32.*"]
        output(sys.executable, "-m", "pip", *install)
    if not libraries.exists():
        build(site, libraries)
    for variable, first in (("PYTHONPATH", site), ("LD_LIBRARY_PATH", libraries)):
        os.environ[variable] = os.pathsep.join(filter(None, [str(first), os.getenv(variable)]))
    os.execvp(command[0], command)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
