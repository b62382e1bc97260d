"""A model as it came, with the files that it came from."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property
from pathlib import Path

import onnx

from acdc.ir import interface
from acdc.ir.errors import Error, in_file
from acdc.ir.files import data_files, load
from acdc.passes.weights import ties
from acdc.runtime.folders.folder import Folder
from acdc.runtime.folders.joining import join


class Export:
    """A loaded export, in which an encoder and its decoder are one `model`."""

    def __init__(self, source: load.Given, reader: Executor | None = None) -> None:
        self.path = load.path_of(source)
        self.folder = None if self.path is None else Folder.of(self.path)
        self._sources: Sequence[load.Given] = self.folder.trained if self.folder else [source]
        parts = [load.load(one, reader=reader) for one in self._sources]
        self._data = frozenset[Path]().union(*map(data_files.sources, parts))
        models = self.folder.models if self.folder else ()
        self.files = self._data | {path.resolve() for path in models}
        with in_file(self.path):
            if any(map(interface.state_pairs, parts)):
                raise Error(
                    "it carries state from run to run. Train the model that it was made from."
                )
            self.model = parts[0]
            if self.path and len(parts) > 1:
                self.model = join(parts[0], parts[1], ties.is_declared(self.path))

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for source in (*self._sources, *sorted(self._data)):
            if isinstance(source, onnx.ModelProto):
                digest.update(source.SerializeToString())
                continue
            with Path(source).open("rb") as file:
                while block := file.read(1 << 24):
                    digest.update(block)
        return digest.hexdigest()
