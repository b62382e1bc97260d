"""Where the results of a run go: the model or its folder, the adapters, and the plot."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import atomic, checkpoint, load, save
from acdc.ir.interface import Interface
from acdc.passes.config.options import Options
from acdc.passes.training import peft, peft_modules
from acdc.passes.weights import ties
from acdc.runtime.folders import carrying
from acdc.runtime.folders.export import Export
from acdc.runtime.folders.folder import Folder
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.training import destinations, plot
from acdc.runtime.training.history import History
from acdc.runtime.training.prepared import Prepared, State
from acdc.runtime.training.result_folder import ResultFolder
from acdc.runtime.training.settings import Settings


class ResultWriter:
    def __init__(self, export: Export, settings: Settings) -> None:
        self._export, self._files, self._folder = export, settings.files, export.folder
        self._prepared: Prepared
        self._changing: set[str] = set()
        self._settings = settings
        self._result: ResultFolder
        self._is_spread = self._folder is not None and len(self._folder.models) > 1

    def check_files(self, options: Options, read: Iterable[Path]) -> None:
        """Refuses, before any work, outputs that do not suit the model or cannot be written."""
        files, folder = self._files, self._folder
        if files.adapters and not (options.preparation.lora or options.preparation.load):
            raise Error("--adapters needs --lora too.")
        if self._is_spread and folder is not None:
            unfit = {
                "-o must be a folder: end it with a slash": not files.writes_folder,
                "--head needs a single one": bool(self._settings.goal.head),
                "onnxruntime's adapters need a single one": files.adapter_format == "onnxruntime",
            }
            for rule in (rule for rule, is_broken in unfit.items() if is_broken):
                raise Error(f"the model is in {len(folder.models)} files, and {rule}.")
        if files.writes_folder and folder and folder.root.resolve() == files.output.resolve():
            raise Error("-o names the model's own folder. Choose another one.")
        inputs = self._inputs(read)
        destinations.check(files, inputs, folder.models[0] if folder else None)
        if files.writes_folder:
            self._result = ResultFolder(self._export, self._settings, inputs.paths)
            self._result.check()

    def _inputs(self, read: Iterable[Path]) -> destinations.Inputs:
        goal = self._settings.goal
        inputs = destinations.Inputs([*read, *self._export.files, *self._files.spared])
        teacher = None if goal.teacher is None else load.path_of(goal.teacher)
        for folder in filter(None, [self._folder, Folder.of(teacher) if teacher else None]):
            inputs.add_model(folder)
        if goal.reading.processor:
            inputs.folders.add(Path(goal.reading.processor).resolve())
        return inputs

    def check_step(self, prepared: Prepared, variables: Collection[str], history: History) -> None:
        """Refuses, before the first step, trained weights that the outputs cannot hold."""
        self._prepared, self._changing, files = prepared, prepared.changing(variables), self._files
        for path in self._folder.models if self._folder and self._is_spread else ():
            carrying.check(prepared.original, path, self._changing)
        if not files.adapters:
            return
        if not (adapters := prepared.adapters({})):
            raise Error("--adapters needs --lora too.")
        if files.adapter_format == "peft":
            root = self._folder.root if self._folder else None
            with in_file(self._export.path):
                peft_modules.by_module(prepared.model, adapters, root)
        if others := self._changing - {adapter.weight for adapter in adapters}:
            history.warnings.append(f"The adapters alone lack {some(sorted(others), 3)}.")

    def write(self, objective: Objective, state: State, history: History) -> None:
        """Writes all results. The model comes last, so that a failure leaves the old one."""
        files, output = self._files, self._files.output
        writers = {
            files.plot: partial(_write_plot, history),
            files.adapters: partial(self._write_adapters, state),
        }
        extras = {path: write for path, write in writers.items() if path}
        inside = [
            p for p in extras if files.writes_folder and p.parent.resolve() == output.resolve()
        ]
        for path in (path for path in extras if path not in inside):
            extras[path](path)
        written = [*filter(None, [files.checkpoint, files.metrics]), *extras]
        if not files.writes_folder:
            written += save.save({output: self._model(state)}, self._export.files)
        else:
            trained = partial(self._part, self._model(state))
            changes = {ties.KEY: False} if self._prepared.unties(self._changing) else {}
            with self._result.staging(objective, changes, trained, history.warnings) as folder:
                for path in inside:
                    extras[path](folder / path.name)
            written.append(output)
        history.files = [*map(str, written)]

    def _model(self, state: State) -> ir.Model:
        """Returns the trained model. For onnxruntime's adapters, the factors can be fed."""
        if self._files.adapter_format != "onnxruntime":
            return self._prepared.trained(state)
        model = self._prepared.trained(state, merge=False)
        for adapter in self._prepared.adapters(state):
            for axis, name in enumerate((adapter.a, adapter.b)):
                Interface(model).let_callers_feed(value := model.graph.initializers[name])
                sizes: Sequence[int | ir.SymbolicDim] = list(value.shape or ())
                value.shape = ir.Shape([None if a == axis else n for a, n in enumerate(sizes)])
        return model

    def _part(self, tuned: ir.Model, source: Path | None) -> ir.Model:
        """Returns the trained version of that model file of the export."""
        if source is None or not self._is_spread:
            return tuned
        return carrying.carried(self._prepared.original, tuned, source, self._changing)

    def _write_adapters(self, state: State, path: Path) -> None:
        adapters, form = self._prepared.adapters(state), self._files.adapter_format
        if form == "peft":
            root = self._folder.root if self._folder else None
            named = peft_modules.by_module(self._prepared.model, adapters, root)
            with atomic.staging_folder(path) as folder:
                peft.write(folder, named, self._folder.config if self._folder else {})
            return
        arrays = {
            name: np.asarray(array, order="C")
            for adapter, factors in adapters.items()
            for name, array in adapter.arrays(
                factors if form == "acdc" else factors.folded()
            ).items()
        }
        if form == "acdc":
            checkpoint.write(path, arrays)
            return
        file = ort.AdapterFormat()
        file.set_parameters(
            {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()}
        )
        with atomic.staging(path) as folder:
            file.export_adapter(str(folder / path.name))


def _write_plot(history: History, path: Path) -> None:
    with atomic.staging(path) as folder:
        (folder / path.name).write_text(plot.svg(history), encoding="utf-8")
