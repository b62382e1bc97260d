"""What an OUT that is a folder holds after training."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from acdc.ir.errors import Error
from acdc.ir.files import ownership
from acdc.runtime.folders import lineage
from acdc.runtime.folders.contents import Contents
from acdc.runtime.folders.export import Export
from acdc.runtime.folders.output import OutputFolder
from acdc.runtime.objectives.objective import Objective
from acdc.runtime.readers import Request
from acdc.runtime.training import processors
from acdc.runtime.training.settings import Settings


class ResultFolder:
    def __init__(self, export: Export, settings: Settings, read: Iterable[Path]) -> None:
        """`read` has the real paths of the run's inputs."""
        self._export, self._goal, self._files = export, settings.goal, settings.files
        self._output = settings.files.output
        self._spared = frozenset([*read, *map(ownership.real, settings.files.every)])

    def check(self) -> None:
        """Refuses, before any work, an output folder that the result cannot be written to."""
        inputs = self._export.model.graph.inputs
        contents = Contents(self._export.folder, bool(self._goal.head))
        if processor := self._goal.reading.processor:
            request = Request({v.name or "": v for v in inputs}, processor, dict, {}, None)
            with suppress(Error):  # the reader says what is wrong with it, if the data needs it
                processors.add(contents, request, self._output)
        self._holding(contents).check()

    @contextmanager
    def staging(
        self,
        objective: Objective,
        config: Mapping[str, Any],
        trained: Callable[[Path | None], ir.Model],
        warnings: list[str],
    ) -> Iterator[Path]:
        """Yields a staging folder with the result. It moves into place with what is added.

        `config` has the keys of config.json that change beside the objective's.
        """
        contents = self._contents(objective, config)
        folder = self._holding(contents)
        with folder.staging(lambda name: trained(contents.models[name]), warnings) as staged:
            yield staged
        warnings += folder.what_was_left("with the old weights")

    def _holding(self, contents: Contents) -> OutputFolder:
        unrecorded = partial(lineage.unrecorded_files, self._export, self._output)
        return OutputFolder(self._output, contents, self._spared, self._files.overwrite, unrecorded)

    def _contents(self, objective: Objective, config: Mapping[str, Any]) -> Contents:
        contents, request = Contents(self._export.folder, bool(self._goal.head)), objective.request
        is_loaded = not {"tokenizer", "image_processor"}.isdisjoint(vars(request))
        is_another = self._goal.reading.processor or self._export.folder is None
        if is_another and (is_loaded or (self._goal.reading.processor and request.has_processor)):
            processors.add(contents, request, self._output)
        contents.declare({**objective.config(), **config}, self._goal.pooling and objective.pooling)
        return contents
