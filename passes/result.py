"""Running the pipeline on a model, and what comes of it."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir

from acdc.ir import interface, walk
from acdc.ir.errors import Error, in_file
from acdc.ir.files import companions, data_files, init_model, load, save
from acdc.ir.files.load import beside
from acdc.passes.collector import collecting_rarely
from acdc.passes.config.options import Options
from acdc.passes.context import Context, Stage
from acdc.passes.lowering import lower
from acdc.passes.pipeline import Pipeline, watched, watcher_of
from acdc.passes.policy import check_policy


class Result:
    """A rewritten model. `model` is its onnx-ir form, and `report` says what was done."""

    def __init__(self, model: ir.Model, context: Context, source: Path | None) -> None:
        self.model = model
        self.report = context.report
        self._state = dict(context.initial_state)
        self._source = source
        self.backward = None if context.backward is None else _finish(context.backward, context)
        """With `split`, the model that computes the gradients."""
        self.inference: Result | None = None
        """With `inference`, the model that takes the step's variables and only predicts."""
        self.before: Result | None = None
        self.after: Result | None = None
        """With `partition`, the models that onnxruntime runs around this one."""
        self.parts: dict[str, Result] = {}
        """For a folder, the result for each of its models, by its path there."""
        self._stages = context.stages
        stored = (Path(t.path) for t in self._state.values() if isinstance(t, ir.ExternalTensor))
        parts = (model, *filter(None, [context.backward]))
        self._source_data = frozenset(stored).union(*map(data_files.sources, parts))

    @cached_property
    def _init(self) -> ir.Model:
        return init_model.build(self._state, self.model)

    @collecting_rarely()
    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes the model, and its init model if it has one. Returns every file written."""
        target = Path(path)
        models = models_at(self, target)
        source = self._source and self._source.resolve()
        in_place = source == target.resolve()
        spared = self._source_data | ({source} if source and not in_place else set())
        for part in ("before", "after"):  # people name their own copies so
            if getattr(self, part) and companions.is_foreign(target, part):
                raise Error(f"{beside(target, part)} is in the way. Move it, or give another -o.")
        written = save.save(models, spared, in_place)
        for part in (part for part in companions.PARTS if beside(target, part) not in models):
            companions.remove(target, part, spared)
        return written

    def spare_source_of(self, whole: "Result") -> None:
        """Keeps `save` from overwriting the files that `whole` was read from."""
        self._source_data |= whole._source_data | set(filter(None, [whole._source]))

    def to_proto(self) -> onnx.ModelProto:
        return save.whole_proto(self.model)

    def init_proto(self) -> onnx.ModelProto | None:
        """The model that yields the variables' initial values, if any has one."""
        return save.whole_proto(self._init) if self._init.graph.outputs else None


def _finish(backward: ir.Model, context: Context) -> Result:
    """Lowers the backward model, which has no effects to order, and checks the policy."""
    own = Context(context.options)
    lower(backward, own)
    check_policy(backward, own)
    return Result(backward, own, None)


def models_at(result: Result, target: Path) -> dict[Path, ir.Model]:
    """The companions of the model, and last the model itself, each by its file."""
    models = {beside(target, "init"): result._init} if result._init.graph.outputs else {}
    for name in ("backward", "inference", "before", "after"):
        if (part := getattr(result, name)) is not None:
            models[beside(target, name)] = part.model
    return models | {target: result.model}


def initial_state(result: Result) -> dict[str, ir.TensorProtocol]:
    return dict(result._state)


def stages_of(result: Result) -> list[Stage]:
    return result._stages


@collecting_rarely()
def compile_model(
    source: load.Source, options: Options, pipeline: Pipeline, dump_dir: Path | None = None
) -> Result:
    with ThreadPoolExecutor(1) as idle_core:
        model = load.load(source, reader=idle_core)
        return compile_loaded(model, load.path_of(source), options, pipeline, dump_dir)


@collecting_rarely()
def compile_loaded(
    model: ir.Model,
    path: Path | None,
    options: Options,
    pipeline: Pipeline,
    dump_dir: Path | None = None,
    prepared: Context | None = None,
) -> Result:
    """Runs the pipeline on a loaded model. `prepared` is the context of passes already run."""
    with in_file(path):
        context = Context(options, initial_state=init_model.read_beside(model, path), path=path)
        if prepared is not None:
            context.added, context.is_edited = prepared.added, prepared.is_edited
            context.awaits_optimizer = prepared.awaits_optimizer
        before = _size(model)
        _noting_raises(pipeline, before[1]).run(model, context, dump_dir)
        after = _size(model)
        context.report.nodes, context.report.opset = (before[0], after[0]), (before[1], after[1])
        for variable, _ in interface.state_pairs(model):
            if variable.name not in context.initial_state and not variable.is_initializer():
                context.warn(f"The variable {variable.name!r} has no initial value: feed it one.")
    return Result(model, context, path)


def _noting_raises(pipeline: Pipeline, opset: int) -> Pipeline:
    def note(name: str | None, model: ir.Model, context: Context) -> None:
        nonlocal opset
        earlier, opset = opset, model.opset_imports.get("", 0)
        if opset > earlier:
            context.report.opset_raised_by = name
        watcher_of(pipeline)(name, model, context)

    return watched(pipeline, note)


def _size(model: ir.Model) -> tuple[int, int]:
    return sum(1 for _ in walk.nodes(model.graph)), model.opset_imports.get("", 0)
