"""Where the results of a run go: the model or its folder, the adapters, and the plot."""

import filecmp
from collections.abc import Iterable, Sequence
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
from acdc.runtime.folders.folder import Folder
from acdc.runtime.training import plot
from acdc.runtime.training.history import History
from acdc.runtime.training.original import Original, State
from acdc.runtime.training.plan import Plan


class Delivery:
    def __init__(self, original: Original, plan: Plan) -> None:
        self._original, self._plan, self._folder = original, plan, original.folder
        self._is_spread = self._folder is not None and len(self._folder.models) > 1
        self._spared = set(original.files)

    def check_files(self, options: Options, read: Iterable[Path]) -> None:
        """Before any work."""
        plan, folder = self._plan, self._folder
        if plan.adapters and not (options.lora or options.load):
            raise Error("--adapters needs --lora too.")
        if self._is_spread and folder is not None:
            unfit = {
                "-o must be a folder: end it with a slash": not plan.writes_folder,
                "--head needs a single one": bool(plan.head),
                "onnxruntime's adapters need a single one": plan.adapter_format == "onnxruntime",
            }
            for rule in (rule for rule, is_broken in unfit.items() if is_broken):
                raise Error(f"the model is in {len(folder.models)} files, and {rule}.")
            for path in folder.followers:
                self._spared |= data_files.sources(load.load(path, weights=False))
        self._spared |= {path.resolve() for path in read}
        if plan.writes_folder and folder and folder.root.resolve() == plan.output.resolve():
            raise Error("-o names the model's own folder. Choose another one.")
        folders = {plan.output} if plan.writes_folder else set()
        folders |= {plan.adapters} if plan.adapters and plan.adapter_format == "peft" else set()
        if not plan.writes_folder:
            save.check_destination(plan.output)
        for path in plan.files:
            is_inside = (
                plan.writes_folder and path.parent == plan.output and not path.parent.exists()
            )
            if is_inside and path != plan.adapters:
                raise Error(f"{str(path)!r} is written during the run. Create its folder first.")
            if not is_inside:
                (atomic.check_folder if path in folders else atomic.check_writable)(path)
            if path.resolve() in self._spared:
                raise Error(f"the run reads or writes {str(path)!r} already. Choose another name.")
            self._spared.add(path.resolve())
        if plan.writes_folder and folder:
            self._check_copies(folder)

    def _check_copies(self, folder: Folder) -> None:
        """The folder's other models bring their data files, under names that are fixed."""
        copied, _ = folder.the_rest(self._spared)
        output = self._plan.output
        targets = {f: output / f.relative_to(folder.root) for f in (*copied, *folder.models)}
        owners = {path.parent: Owners(path.parent, targets.values()) for path in targets.values()}
        for file in copied:
            if (target := targets[file]).is_file() and not filecmp.cmp(file, target, shallow=False):
                owners[target.parent].check_unread(target)

    def check_step(self, history: History) -> None:
        """Before the first step, once it is known what is trained."""
        original, plan = self._original, self._plan
        for path in self._folder.models if self._folder and self._is_spread else ():
            carrying.check(original.given, path, original.changing)
        if not plan.adapters:
            return
        if not (adapters := original.adapters()):
            raise Error("--adapters needs --lora too.")
        if plan.adapter_format == "peft":
            with in_file(original.path):
                peft.modules_for(original.model, adapters)
        if others := original.changing - {adapter.weight for adapter in adapters}:
            history.warnings.append(f"The adapters alone lack {some(sorted(others), 3)}.")

    def write(self, state: State, history: History) -> None:
        """The model comes last, so that it is as it was after any failure."""
        plan, written = self._plan, [*filter(None, [self._plan.checkpoint, self._plan.metrics])]
        if plan.plot:
            with atomic.staging(plan.plot) as folder:
                (folder / plan.plot.name).write_text(plot.svg(history), encoding="utf-8")
            written.append(plan.plot)
        is_inside = plan.writes_folder and plan.adapters and plan.adapters.parent == plan.output
        if plan.adapters and not is_inside:
            self._write_adapters(state, plan.adapters)
        written += filter(None, [plan.adapters])
        if not plan.writes_folder:
            written += save.save({plan.output: self._model(state)}, self._original.files)
        else:
            with atomic.staging_folder(plan.output) as folder:
                self._fill(folder, state, history)
                if plan.adapters and is_inside:
                    self._write_adapters(state, folder / plan.adapters.name)
            written.append(plan.output)
        history.files = [*map(str, written)]

    def _model(self, state: State) -> ir.Model:
        """onnxruntime's adapters replace inputs, which have the trained values as defaults."""
        original = self._original
        if self._plan.adapter_format != "onnxruntime":
            return original.with_state(state)
        model = original.with_state(state, merge=False, folded=True)
        for adapter in original.adapters(state):
            for axis, name in enumerate((adapter.a, adapter.b)):
                Interface(model).let_callers_feed(value := model.graph.initializers[name])
                sizes: Sequence[int | ir.SymbolicDim] = list(value.shape or ())
                value.shape = ir.Shape([None if a == axis else n for a, n in enumerate(sizes)])
        return model

    def _fill(self, copy: Path, state: State, history: History) -> None:
        original, folder, tuned = self._original, self._folder, self._model(state)
        if folder is None:
            save.save({copy / "model.onnx": tuned}, original.files, bound_for=self._plan.output)
            return
        if stale := folder.copy_the_rest(copy, self._spared, history.classes):
            history.warnings.append(f"Left out {some(stale, 3)}, with the old weights.")
        for path in folder.models:
            (target := copy / path.relative_to(folder.root)).parent.mkdir(exist_ok=True)
            model = tuned
            if self._is_spread:
                model = carrying.carried(original.given, tuned, path, original.changing)
            home = self._plan.output / path.parent.relative_to(folder.root)
            save.save({target: model}, original.files, bound_for=home)

    def _write_adapters(self, state: State, path: Path) -> None:
        adapters, form = self._original.adapters(state), self._plan.adapter_format
        if form == "peft":
            modules = peft.modules_for(self._original.model, adapters)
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
