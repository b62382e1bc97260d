"""Where the results of a run go: the model or its folder, the adapters, and the plot."""

import filecmp
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from acdc.ir.errors import Error, in_file, some
from acdc.ir.files import atomic, checkpoint, data_files, load, save
from acdc.ir.files.ownership import Owners
from acdc.ir.interface import Interface
from acdc.passes.config.options import Options
from acdc.passes.training import peft
from acdc.runtime.folders import carrying
from acdc.runtime.folders.export import Export
from acdc.runtime.folders.folder import Folder
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.training import plot
from acdc.runtime.training.history import History
from acdc.runtime.training.prepared import Prepared, State
from acdc.runtime.training.settings import Settings


class Delivery:
    def __init__(self, export: Export, settings: Settings) -> None:
        self._export, self._files, self._folder = export, settings.files, export.folder
        self._prepared: Prepared
        self._changing: set[str] = set()
        self._has_head = bool(settings.goal.head)
        self._is_spread = self._folder is not None and len(self._folder.models) > 1
        self._spared = set(export.files)

    def check_files(self, options: Options, read: Iterable[Path]) -> None:
        """Before any work."""
        files, folder = self._files, self._folder
        if files.adapters and not (options.preparation.lora or options.preparation.load):
            raise Error("--adapters needs --lora too.")
        if self._is_spread and folder is not None:
            unfit = {
                "-o must be a folder: end it with a slash": not files.writes_folder,
                "--head needs a single one": self._has_head,
                "onnxruntime's adapters need a single one": files.adapter_format == "onnxruntime",
            }
            for rule in (rule for rule, is_broken in unfit.items() if is_broken):
                raise Error(f"the model is in {len(folder.models)} files, and {rule}.")
            for path in folder.followers:
                self._spared |= data_files.sources(load.load(path, weights=False))
        self._spared |= {path.resolve() for path in read}
        if files.writes_folder and folder and folder.root.resolve() == files.output.resolve():
            raise Error("-o names the model's own folder. Choose another one.")
        folders = {files.output} if files.writes_folder else set()
        folders |= {files.adapters} if files.adapters and files.adapter_format == "peft" else set()
        if not files.writes_folder:
            save.check_destination(files.output)
        for path in files.every:
            is_inside = (
                files.writes_folder and path.parent == files.output and not path.parent.exists()
            )
            if is_inside and path != files.adapters:
                raise Error(f"{str(path)!r} is written during the run. Create its folder first.")
            if not is_inside:
                (atomic.check_folder if path in folders else atomic.check_writable)(path)
            if path.resolve() in self._spared:
                raise Error(f"the run reads or writes {str(path)!r} already. Choose another name.")
            self._spared.add(path.resolve())
        if files.writes_folder and folder:
            self._check_copies(folder)

    def _check_copies(self, folder: Folder) -> None:
        """The folder's other models bring their data files, under names that are fixed."""
        copied, _ = folder.the_rest(self._spared)
        output = self._files.output
        targets = {f: output / f.relative_to(folder.root) for f in (*copied, *folder.models)}
        owners = {path.parent: Owners(path.parent, targets.values()) for path in targets.values()}
        for file in copied:
            if (target := targets[file]).is_file() and not filecmp.cmp(file, target, shallow=False):
                owners[target.parent].check_unread(target)

    def check_step(self, prepared: Prepared, variables: Collection[str], history: History) -> None:
        """Before the first step, once it is known what is trained."""
        self._prepared, self._changing, files = prepared, prepared.changing(variables), self._files
        for path in self._folder.models if self._folder and self._is_spread else ():
            carrying.check(self._export.model, path, self._changing)
        if not files.adapters:
            return
        if not (adapters := prepared.adapters({})):
            raise Error("--adapters needs --lora too.")
        if files.adapter_format == "peft":
            with in_file(self._export.path):
                peft.modules_for(prepared.model, adapters)
        if others := self._changing - {adapter.weight for adapter in adapters}:
            history.warnings.append(f"The adapters alone lack {some(sorted(others), 3)}.")

    def write(self, objective: Objective, state: State, history: History) -> None:
        """The model comes last, so that it is as it was after any failure."""
        files, written = self._files, [*filter(None, [self._files.checkpoint, self._files.metrics])]
        if files.plot:
            with atomic.staging(files.plot) as folder:
                (folder / files.plot.name).write_text(plot.svg(history), encoding="utf-8")
            written.append(files.plot)
        is_inside = files.writes_folder and files.adapters and files.adapters.parent == files.output
        if files.adapters and not is_inside:
            self._write_adapters(state, files.adapters)
        written += filter(None, [files.adapters])
        if not files.writes_folder:
            written += save.save({files.output: self._model(state)}, self._export.files)
        else:
            with atomic.staging_folder(files.output) as folder:
                self._fill(folder, objective, state, history)
                if files.adapters and is_inside:
                    self._write_adapters(state, folder / files.adapters.name)
            written.append(files.output)
        history.files = [*map(str, written)]

    def _model(self, state: State) -> ir.Model:
        """onnxruntime's adapters replace inputs, which have the trained values as defaults."""
        if self._files.adapter_format != "onnxruntime":
            return self._prepared.trained(state)
        model = self._prepared.trained(state, merge=False)
        for adapter in self._prepared.adapters(state):
            for axis, name in enumerate((adapter.a, adapter.b)):
                Interface(model).let_callers_feed(value := model.graph.initializers[name])
                sizes: Sequence[int | ir.SymbolicDim] = list(value.shape or ())
                value.shape = ir.Shape([None if a == axis else n for a, n in enumerate(sizes)])
        return model

    def _fill(self, copy: Path, objective: Objective, state: State, history: History) -> None:
        export, folder, tuned = self._export, self._folder, self._model(state)
        if folder is None:
            save.save({copy / "model.onnx": tuned}, export.files, bound_for=self._files.output)
            return
        if stale := folder.copy_the_rest(copy, self._spared, objective.config()):
            history.warnings.append(f"Left out {some(stale, 3)}, with the old weights.")
        for path in folder.models:
            (target := copy / path.relative_to(folder.root)).parent.mkdir(exist_ok=True)
            model = tuned
            if self._is_spread:
                model = carrying.carried(export.model, tuned, path, self._changing)
            home = self._files.output / path.parent.relative_to(folder.root)
            save.save({target: model}, export.files, bound_for=home)

    def _write_adapters(self, state: State, path: Path) -> None:
        adapters, form = self._prepared.adapters(state), self._files.adapter_format
        if form == "peft":
            modules = peft.modules_for(self._prepared.model, adapters)
            with atomic.staging_folder(path) as folder:
                named = dict(zip(modules, adapters.values(), strict=True))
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
