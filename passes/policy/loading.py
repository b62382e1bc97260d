"""Whether onnxruntime loads a model. No table can tell, so it is asked, without the weights."""

import json
import re
import signal
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from acdc.ir import ops, walk
from acdc.ir.errors import Error
from acdc.ir.files import load, outline, raw_text, save, scratch
from acdc.passes import targets
from acdc.passes.policy import load_attempt
from acdc.passes.policy.kernels import missing_kernel
from acdc.passes.policy.subject import Subject

_OF_A_KERNEL = re.compile("NOT_IMPLEMENTED|Exception during initialization")
_OF_AGE = re.compile(
    "NOT_IMPLEMENTED|No Op registered|is not a registered function|Unrecognized attribute"
    "|Unsupported model IR version|official released onnx opset"
)
_BOILERPLATE = re.compile(
    r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Exception during \w+: "
    r"|\S+\.(?:cc|cpp|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? "  # a place in its source
)
_QUOTED = 500


class _Loader:
    """Loads models in a child process, which it starts when needed and again after a crash."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._workspace: scratch.Workspace | None = None

    def refusal(self, model: onnx.ModelProto) -> str | None:
        if (workspace := self._started()) is None:
            return load_attempt.refusal(model.SerializeToString())
        (file := workspace.folder / "model.onnx").write_bytes(model.SerializeToString())
        workspace.tell(json.dumps(str(file)))
        try:
            said: str | None = json.loads(workspace.answer())
        except scratch.Exited as end:
            cause = signal.strsignal(-end.code) if end.code < 0 else f"exit code {end.code}"
            return f"it crashes ({cause})"
        return said

    def _started(self) -> scratch.Workspace | None:
        """The running child process, or None if none can be had and acdc must load it itself."""
        with suppress(Error, OSError, scratch.Exited):
            if not scratch.has_interpreter():
                return None
            self._workspace = self._workspace or self._stack.enter_context(scratch.Workspace())
            if not self._workspace.is_running:
                self._workspace.start_script(Path(load_attempt.__file__))
                self._workspace.answer()
            return self._workspace
        return None


_SHARED = ContextVar[_Loader | None]("loader", default=None)


@contextmanager
def one_loader() -> Iterator[_Loader]:
    """Shares one child process, which is slow to start, among the models judged in the block."""
    with ExitStack() as stack:
        loader = _SHARED.get() or _Loader(stack)
        stack.callback(_SHARED.reset, _SHARED.set(loader))
        yield loader


def unloadable(subject: Subject) -> Iterator[tuple[ir.Node | None, str]]:
    """Yields the first fault for which onnxruntime refuses to load the model, and its node."""
    tables = [runtime.kernels for runtime in subject.options.runtimes if runtime.kernels]
    if not tables or subject.model.opset_imports.get("", 0) > targets.stock().max_opset:
        return  # the rule on the opset reports that
    model, nodes = _outline(subject)
    with one_loader() as loader:
        said = loader.refusal(model)
        if said is None or not any(_holds_for(table, said) for table in tables):
            return

        def fails_alike(length: int) -> bool:
            (start := onnx.ModelProto()).CopyFrom(model)
            outline.keep_only(start.graph, model.graph.node[:length])
            return loader.refusal(start) == said

        length = bisect_left(range(len(model.graph.node)), True, key=fails_alike)
    made = model.graph.node[length - 1].output if length else ()
    cause = _BOILERPLATE.sub("", " ".join(said.split()))[:_QUOTED].rstrip(". ")
    culprit = next((nodes[name] for name in made if name in nodes), None)
    yield culprit, f"onnxruntime {ort.__version__} cannot load the model: {cause}"


def _holds_for(table: targets.KernelTable, said: str) -> bool:
    """Whether a load error also holds for a target, which may have other kernels or be newer."""
    if table is not targets.stock() and _OF_A_KERNEL.search(said):
        return False
    return not (_numbers(ort.__version__) < _numbers(table.version) and _OF_AGE.search(said))


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _outline(subject: Subject) -> tuple[onnx.ModelProto, dict[str, ir.Node]]:
    """The model without its weights and the ops that lack a kernel, and its nodes by output."""
    file, graph = subject.file, subject.model.graph
    model = load.as_stored(file) if file and file.is_file() else save.weightless(subject.model)
    raw_text.disguise(model)
    nodes = {value.name: node for node in graph for value in node.outputs if value.name}
    places = {name: place for place, name in enumerate(nodes)}
    model.graph.node.sort(
        key=lambda n: max((places.get(y, -1) for y in n.output), default=len(places))
    )
    lacking = {
        ops.key_of(node)
        for node in walk.nodes(subject.flat.graph)
        if missing_kernel(targets.stock(), node, subject.shapes)
    }
    types = {
        value.name: type.dtype
        for node in subject.flat.graph
        for value in node.outputs
        if value.name
        and isinstance(type := subject.shapes[value].type or value.type, ir.TensorType)
    }
    outline.feed_weights(model)
    outline.without_ops(model, lacking, types)
    return model, nodes
