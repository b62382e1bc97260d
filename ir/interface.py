"""A model's inputs and outputs, and the metadata that says which of them acdc added."""

import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from acdc.ir import edits, names, walk
from acdc.ir.errors import Error
from acdc.ir.shapes import Shapes
from acdc.ir.shapes.memory import doubt_contents

FORMAT = "1"
DONE = "acdc.done"
NEXT = ".next"

_TABLES = (
    "state",
    "effects",
    "seeds",
    "tangents",
    "gradients",
    "jvp",
    "hvp",
    "jacobian",
    "hessian",
)
_FORMAT_KEY = "acdc.format"
_OVERRIDABLE_SINCE = 4  # the IR version from which a caller can feed an initializer


class Interface:
    """Appends inputs and outputs to a model. A name that is taken gets `_2`, `_3`."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._graph = model.graph
        self._namer = names.Namer(v.name for v in (*self._graph.inputs, *self._graph.outputs))

    def add_input(self, value: ir.Value, name: str) -> str:
        fresh = self._namer.fresh(name)
        names.insist(value, fresh)
        self._graph.inputs.append(value)
        return fresh

    def add_output(
        self, value: ir.Value, name: str, type: ir.TypeProtocol | None, shape: ir.Shape | None
    ) -> ir.Value:
        output = edits.as_output(self._graph, value)
        names.insist(output, self._namer.fresh(name))
        output.type, output.shape = type, shape
        self._graph.outputs.append(output)
        return output

    def expose(self, value: ir.Value, shapes: Shapes) -> None:
        """Make a node's result an output under its own name, unless it is one."""
        if not value.is_graph_output() and value.producer() is not None:
            value.type, value.shape = shapes[value].type, shapes.declaration(value)
            self._namer.fresh(value.name or "")
            self._graph.outputs.append(value)

    def give_default(self, fed: ir.Value, tensor: ir.TensorProtocol) -> None:
        require_ir_version(self._model, _OVERRIDABLE_SINCE)
        fed.const_value = tensor
        if (namesake := self._graph.initializers.get(walk.name(fed))) is not None:
            namesake.name = names.Namer(self._graph.initializers).fresh(walk.name(fed))
        self._graph.register_initializer(fed)

    def let_callers_feed(self, initializer: ir.Value) -> None:
        """Make an initializer an input that keeps its value as the default."""
        require_ir_version(self._model, _OVERRIDABLE_SINCE)
        if not initializer.is_graph_input():
            self._namer.fresh(initializer.name or "")
            self._graph.inputs.append(initializer)
            doubt_contents(self._model, initializer)


def require_ir_version(model: ir.Model, version: int) -> None:
    if model.ir_version < _OVERRIDABLE_SINCE <= version:
        # The oldest files had to list their constants as inputs. They stay constants.
        graph = model.graph
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.ir_version = max(model.ir_version, version)


def read_table(metadata: Mapping[str, str], table: str) -> dict[str, Any]:
    """Reads a JSON object from the metadata, such as `acdc.state` or `acdc.gradients`."""
    if (found := metadata.get(_FORMAT_KEY, FORMAT)) != FORMAT:
        raise Error(f"a later acdc wrote this model, in format {found!r}. Upgrade acdc.")
    try:
        entries = json.loads(metadata.get(f"acdc.{table}", "{}"))
    except (ValueError, RecursionError):
        entries = None
    held = dict if table == "effects" else str
    if not isinstance(entries, dict) or not all(isinstance(x, held) for x in entries.values()):
        raise Error(f"the metadata acdc.{table} is damaged. Rewrite the original model again.")
    return entries


def check_tables(model: ir.Model) -> None:
    for table in _TABLES:
        read_table(model.metadata_props, table)


def extend_table(model: ir.Model, table: str, entries: Mapping[str, Any]) -> None:
    if entries:
        merged = read_table(model.metadata_props, table) | dict(entries)
        model.metadata_props[f"acdc.{table}"] = json.dumps(merged, ensure_ascii=False)
        stamp(model)


def stamp(model: ir.Model) -> None:
    """Mark a model as acdc's output."""
    model.metadata_props[_FORMAT_KEY] = FORMAT
    for table in ("state", "gradients", "seeds"):
        model.metadata_props.setdefault(f"acdc.{table}", "{}")


def is_stamped(model: ir.Model) -> bool:
    return _FORMAT_KEY in model.metadata_props


def state_pairs(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Each input that carries state, with the output that holds its next value."""
    inputs = {value.name: value for value in model.graph.inputs}
    outputs = {value.name: value for value in model.graph.outputs}
    pairs = []
    for variable, following in read_table(model.metadata_props, "state").items():
        if variable not in inputs or str(following) not in outputs:
            raise Error(
                f"the metadata acdc.state pairs {variable!r} with {following!r}, but the model has "
                "no such input and output. Rewrite the original model again."
            )
        pairs.append((inputs[variable], outputs[following]))
    return pairs
