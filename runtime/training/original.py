"""The model as it came, and that model with the values that training has reached."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import interface, names, opsets
from acdc.ir.errors import Error, in_file
from acdc.ir.files import data_files, load
from acdc.passes.config.options import Options
from acdc.passes.context import Factors
from acdc.passes.result import Result, initial_state
from acdc.passes.training import head, loading, lora
from acdc.passes.training.modes import switch_to_inference
from acdc.passes.weights import stores
from acdc.runtime.folders.folder import Folder
from acdc.runtime.folders.joining import join

State = Mapping[str, NDArray[Any]]


class Original:
    def __init__(self, source: load.Source) -> None:
        self.path = load.path_of(source)
        self.folder = None if self.path is None else Folder.of(self.path)
        sources: Sequence[load.Source] = self.folder.trained if self.folder else [source]
        parts = list(map(load.load, sources))
        data = frozenset[Path]().union(*map(data_files.sources, parts))
        self.digest = _digest([*sources, *sorted(data)])
        self.files = data | {path.resolve() for path in (self.folder.models if self.folder else ())}
        with in_file(self.path):
            if any(map(interface.state_pairs, parts)):
                raise Error(
                    "it carries state from run to run. Train the model that it was made from."
                )
            self.given = self.model = join(*parts) if len(parts) > 1 else parts[0]
        self.loaded: list[str] = []
        self._starts: dict[lora.Adapter, Factors] = {}
        self._places: dict[str, int] = {}
        """For each variable, its number among the model's stores."""

    def pose(self, options: Options) -> None:
        """`model` gains its new head and what `--load` holds, as it does on its way to a step."""
        self.model, self._options = self.given.clone(), options
        with in_file(self.path):
            if options.head:
                head.attach(self.model, options)
            self.loaded, self._continued = (
                loading.apply(self.model, options) if options.load else ([], {})
            )
            self._starts = lora.starts(self.model.clone(), options, self._continued)

    def locate(self, step: Result) -> None:
        """Find where in the model the variables of the step belong."""
        self._places = _places(self.model, step)
        known = set(self._places).union(*(one.arrays(x) for one, x in self._starts.items()))
        for name in step.report.trained:
            if name not in known:
                with in_file(self.path):
                    raise Error(
                        f"the weight {name!r} has no name of its own. Rename it in the model."
                    )

    @property
    def variables(self) -> set[str]:
        """The stores that the step updates."""
        every = [store.name for store in stores.stores(self.model)]
        return {every[place] for place in self._places.values()}

    @property
    def changing(self) -> set[str]:
        """The stores of `given` that the result may hold otherwise."""
        return {*self.variables, *self.loaded, *(adapter.weight for adapter in self._starts)}

    def adapters(self, state: State | None = None) -> dict[lora.Adapter, Factors]:
        """Those that differ from nothing in that state. Without one, all."""
        return {
            one: x._replace(a=(state or {}).get(one.a, x.a), b=(state or {}).get(one.b, x.b))
            for one, x in self._starts.items()
            if state is None or one.a in state or one.b in state or x.b.any()
        }

    def with_state(self, state: State, merge: bool = True, folded: bool = False) -> ir.Model:
        """An adapter that is not merged costs no copy of its weight."""
        model = self.model.clone()
        places = list(stores.stores(model))
        for name in self._places.keys() & state.keys():
            places[self._places[name]].write(state[name])
        if values := {
            one.a: x.folded() if folded else x for one, x in self.adapters(state).items()
        }:
            found = lora.starts(model, self._options, self._continued)
            (lora.merge if merge else lora.attach)(
                model, {one: values[one.a] for one in found if one.a in values}
            )
        switch_to_inference(model)
        opsets.harmonize(model)
        names.settle(model)
        return model

    def taking_variables(self, step: Result) -> ir.Model:
        """For inference, with an input in the place of each variable of the step that it reads."""
        first = {
            name: tensor.numpy()
            for name, tensor in initial_state(step).items()
            if lora.MARK in name
        }
        model = self.with_state(first, merge=False)
        stores.gather(model, self._options.wrt)
        opsets.harmonize(model)
        names.settle(model)
        every, graph = list(stores.stores(model)), model.graph
        for name, place in _places(model, step).items():
            value = graph.initializers.pop(every[place].name)
            value.const_value = None
            if value.is_graph_input():
                graph.inputs.remove(value)
            if interface.Interface(model).add_input(value, name) != name:
                raise Error(f"the weight {name!r} has no name of its own. Rename it in the model.")
        names.settle(model)
        return model


def _places(model: ir.Model, step: Result) -> dict[str, int]:
    """Passes rename an initializer when its name is needed, so contents decide."""
    stored: dict[str, list[tuple[int, ir.TensorProtocol]]] = {}
    for index, store in enumerate(stores.stores(model)):
        stored.setdefault(store.name, []).append((index, store.tensor))
    places: dict[str, int] = {}
    for name, tensor in initial_state(step).items():
        for former in (name, re.sub(r"_\d+$", "", name)):
            found = [i for i, held in stored.get(former, ()) if _equal(held, tensor)]
            if len(found) == 1 and found[0] not in places.values():
                places[name] = found[0]
                break
    return places


def _equal(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    return a is b or (a.shape == b.shape and a.tobytes() == b.tobytes())


def _digest(sources: Sequence[load.Source]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        if isinstance(source, onnx.ModelProto):
            digest.update(source.SerializeToString())
            continue
        with Path(source).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
