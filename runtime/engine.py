"""Opening and running onnxruntime sessions, with its failures as acdc's errors."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from acdc.ir.errors import Error, RunError
from acdc.ir.files import save, scratch
from acdc.ir.runtime_facts import RUNTIME_ERRORS
from acdc.passes.gradients import efficient
from acdc.runtime import providers

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_USES_BUFFERS = "session.use_external_initializer_file_buffers_directly"
_LARGE_BYTES = 1 << 27
_FATAL = 4  # the log level; every error also arrives as an exception


@dataclass(frozen=True)
class Engine:
    """Where and how models run."""

    provider: str = "cpu"
    threads: int | None = None
    custom_ops: Sequence[str | os.PathLike[str]] = ()
    optimize: bool = True
    """Off for sessions of a single node, which then keep no arena either: there are thousands."""
    takes_turns: bool = False
    """With other sessions, whose cores its threads must not take by spinning after a run."""
    trains: bool = False
    """Then batches are large, and memory counts for more than weights that are packed ahead."""
    is_repeatable: bool = False
    """Whether sums must come out the same to the last bit, which slows a GPU's."""
    heartbeat: Callable[[], object] | None = None
    """Called between the nodes of a model that runs one at a time. It may raise, to end the run."""

    def __post_init__(self) -> None:
        providers.require(self.provider)
        for library in self.custom_ops:
            if not Path(library).is_file():
                raise Error(f"the custom op library {os.fspath(library)!r} does not exist.")

    def open(self, model: ir.Model | onnx.ModelProto) -> ort.InferenceSession:
        if isinstance(model, onnx.ModelProto):
            return self._open(model.SerializeToString())
        is_final = self.provider == "cpu" and efficient.needs_no_optimizer(model)
        start = partial(self._open, is_final=is_final)
        if self.provider == "cpu" and self.trains and _has_large_frozen_layers(model):
            with save.lending(model) as lent:
                found = save.referring(model)
            if found:
                outline, data = found
                if data:  # so all sessions share one map, and onnxruntime opens no file itself
                    lent |= save.mapped_files(model, data)
                return start(outline, data, lent)
        tf32 = self.provider == "cuda" and providers.wants_tf32(model)
        if found := save.referring(model):
            return start(*found, tf32=tf32)
        with scratch.temporary_folder() as folder:
            path = Path(folder, "model.onnx")
            save.save({path: model})
            return start(path, tf32=tf32)

    def _open(
        self,
        model: bytes | Path,
        data: Path | None = None,
        lent: dict[str, memoryview] | None = None,
        tf32: bool = False,
        is_final: bool = False,
    ) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL
        options.intra_op_num_threads = self.threads or 0
        options.enable_mem_pattern = False  # it would allocate the first run's memory a second time
        options.enable_mem_reuse = not self.trains  # it would keep a buffer until its shape recurs
        options.use_deterministic_compute = self.is_repeatable
        if data is not None:
            options.add_session_config_entry(_DATA_FOLDER, os.fspath(data))
        if lent is not None:
            # Else it keeps a packed copy of each matrix for each direction.
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.add_session_config_entry(_USES_BUFFERS, "1")
            sizes = [len(buffer) for buffer in lent.values()]
            options.add_external_initializers_from_files_in_memory(
                list(lent), list(lent.values()), sizes
            )
        if self.takes_turns:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if is_final or not self.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = self.optimize
        with failures("onnxruntime cannot load the model"):
            for library in self.custom_ops:
                options.register_custom_ops_library(os.fspath(Path(library).resolve()))
            session = providers.start(self.provider, model, options, tf32)
        session.lent = lent  # it must outlive the session
        return session


def _has_large_frozen_layers(model: ir.Model) -> bool:
    """Whether the constant matrices are large, and none is for MatMulNBits, which must prepack."""
    if any(node.op_type == "MatMulNBits" for node in model.graph):
        return False
    frozen = (v for v in model.graph.initializers.values() if not v.is_graph_input())
    matrices = (t for v in frozen if (t := v.const_value) is not None and len(t.shape) == 2)
    return sum(tensor.nbytes for tensor in matrices) > _LARGE_BYTES


@contextmanager
def failures(what: str) -> Iterator[None]:
    try:
        yield
    except RUNTIME_ERRORS as error:
        text = " ".join(str(error).split())
        if "Assert failed: " in text:
            message = text.partition("Assert failed: ")[2].rpartition("' Status Message:")[0]
            raise RunError(f"Assert failed: {message}") from error
        needs_library = "is not a registered function/op" in text
        remedy = " Load its library with --custom-ops." if needs_library else ""
        raise RunError(f"{what}: {text}{remedy}") from error
