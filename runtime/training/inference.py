"""The model for inference: the original, with the values that training has reached."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import edits, interface, names, opsets, walk
from acdc.ir.effects.table import is_training_batch_norm
from acdc.ir.errors import Error
from acdc.ir.files import data_files, load, save
from acdc.ir.ops import key_of
from acdc.ir.variables import before_identities, is_identity
from acdc.passes.result import Result, initial_state
from acdc.passes.training import lora
from acdc.passes.weights.stores import stores

State = Mapping[str, NDArray[Any]]


class Original:
    """The model as it came, and where in it the variables of the step belong."""

    def __init__(self, source: load.Source) -> None:
        self.model = load.load(source)
        if interface.state_pairs(self.model):
            raise Error("it carries state from run to run. Train the model that it was made from.")
        path, data = load.path_of(source), data_files.sources(self.model)
        self.files = data | ({path.resolve()} if path else set())
        self.digest = _digest(path or source, sorted(data))
        self._places: dict[str, int] = {}
        """For each variable, its number among the model's stores."""
        self._patterns: tuple[str, ...] = ()
        self._adapters: list[dict[str, NDArray[Any]]] = []

    def locate(self, step: Result, patterns: tuple[str, ...], rank: int) -> None:
        """Passes rename an initializer when its name is needed, so contents decide."""
        self._patterns = patterns
        stored: dict[str, list[tuple[int, ir.TensorProtocol]]] = {}
        for index, store in enumerate(stores(self.model)):
            stored.setdefault(store.name, []).append((index, store.tensor))
        for name, tensor in initial_state(step).items():
            for former in (name, re.sub(r"_\d+$", "", name)):
                found = [i for i, held in stored.get(former, ()) if _equal(held, tensor)]
                if len(found) == 1 and found[0] not in self._places.values():
                    self._places[name] = found[0]
                    break
        adapters = lora.adapters(self.model.clone(), patterns) if patterns else []
        self._adapters = [adapter.initial(rank) for adapter in adapters]
        known = set(self._places).union(*self._adapters)
        for name in step.report.trained:
            if name not in known:
                raise Error(f"the weight {name!r} has no name of its own. Rename it in the model.")

    def adapters(self, state: State) -> dict[str, NDArray[Any]]:
        """Both matrices of each adapter of which one was trained."""
        trained = (pair for pair in self._adapters if pair.keys() & state.keys())
        return {name: state.get(name, x) for pair in trained for name, x in pair.items()}

    def with_state(self, state: State, merge: bool = True) -> ir.Model:
        """An adapter that is not merged costs no copy of its weight."""
        model = self.model.clone()
        places = list(stores(model))
        for name in self._places.keys() & state.keys():
            places[self._places[name]].write(state[name])
        branches, values = [], self.adapters(state)
        for adapter in lora.adapters(model, self._patterns) if values else ():
            if adapter.a not in values:
                continue
            if merge and adapter.can_merge:
                lora.merge(adapter, values)
            else:
                branches.append(adapter)
        lora.attach(model, branches, values)
        for node in list(_every_node(model)):
            _switch_to_inference(node)
        opsets.harmonize(model)
        names.settle(model)
        return model

    def export(self, state: State, path: Path) -> list[Path]:
        return save.save({path: self.with_state(state)}, self.files)


def is_training_switch(value: ir.Value) -> bool:
    """Whether an input tells Dropout its mode."""
    return any(
        (key_of(node), index) == (("", "Dropout"), 2)
        or (is_identity(node) and is_training_switch(node.outputs[0]))
        for node, index in value.uses()
    )


def _every_node(model: ir.Model) -> Iterator[ir.Node]:
    return (node for graph in walk.every_graph(model) for node in graph)


def _switch_to_inference(node: ir.Node) -> None:
    if is_training_batch_norm(node):
        for running, statistic in zip(node.outputs[1:], walk.inputs(node)[3:], strict=False):
            edits.redirect(running, statistic)
        del node.attributes["training_mode"]
        node.resize_outputs(1)
    elif key_of(node) == ("", "Dropout") and (mode := walk.input_at(node, 2)) is not None:
        origin = before_identities(mode)
        if origin.is_graph_input() and not origin.is_initializer():
            return  # the caller chooses
        node.resize_inputs(2)
        if not walk.is_used(mode) and not mode.is_graph_input() and mode.graph is not None:
            if (maker := mode.producer()) is None:
                del mode.graph.initializers[walk.name(mode)]
            elif maker.op_type == "Constant":
                edits.remove([maker])


def _equal(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def _digest(source: load.Source, data: list[Path]) -> str:
    digest = hashlib.sha256()
    if isinstance(source, onnx.ModelProto):
        digest.update(source.SerializeToString())
    for path in data if isinstance(source, onnx.ModelProto) else (Path(source), *data):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
