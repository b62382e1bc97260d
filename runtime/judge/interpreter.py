"""Runs a model one node at a time, in file order: the meaning that a rewrite must preserve.

State ops and control flow are carried out here, and every other node by onnxruntime, alone in a
session. Nothing is shared with the passes that it judges.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from acdc.ir import evaluation, ops, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import RunError
from acdc.ir.schemas import ACDC
from acdc.runtime.engine import Engine, failures
from acdc.runtime.feeds import to_array

Observer = Callable[[ir.Value, Any], Any]
"""Sees each value that a node makes, and returns what to go on with."""

Perturber = Callable[[ir.Node, ir.Value, Any], Any]
"""Sees each operand that a kernel is about to get, and returns what it gets."""

Scope = MutableMapping[ir.Value, Any]

_WORK_OF_A_CALL = 50_000


class Branch(NamedTuple):
    node: ir.Node
    is_then: bool


@dataclass
class _Cell:
    """Holds an input or an initializer, any of which may turn out to be a variable."""

    content: Any


def content_of(held: Any) -> Any:
    return held.content if isinstance(held, _Cell) else held


class Interpreter:
    """Runs a model, whose functions must be inlined, one node at a time."""

    def __init__(self, model: ir.Model, engine: Engine) -> None:
        self.model = model
        self._engine = engine
        self._kernels: dict[ir.Node, Callable[[Mapping[str, Any]], list[Any]]] = {}
        self._stored = {
            value: to_array(value.const_value)
            for graph in walk.graphs(model.graph)
            for value in graph.initializers.values()
            if value.const_value is not None
        }
        self._cells: dict[ir.Value, _Cell] = {}
        self._observe: Observer = lambda value, content: content
        self._perturb: Perturber | None = None
        last_users = {value: node for node in model.graph for value in walk.operands(node)}
        self._ending: dict[ir.Node, list[ir.Value]] = defaultdict(list)
        for value in last_users.keys() - set(model.graph.outputs):
            self._ending[last_users[value]].append(value)
        self.work = 0
        """The latest run's work: the bytes that its nodes made, and some more for each node."""
        self.work_limit = math.inf
        self.branches: set[Branch] = set()
        """The branches that the latest run took."""
        self.reset()

    def reset(self) -> None:
        """Goes back to the initial state, and to the first numbers of each random stream."""
        self._cells = {value: _Cell(array) for value, array in self._stored.items()}
        for node in [node for node in self._kernels if "seed" in node.attributes]:
            del self._kernels[node]

    @property
    def state(self) -> dict[str, Any]:
        """What each input and initializer holds now."""
        return {walk.name(value): cell.content for value, cell in self._cells.items()}

    def run(
        self,
        inputs: Mapping[str, Any],
        observe: Observer | None = None,
        perturb: Perturber | None = None,
    ) -> dict[str, Any]:
        """Runs one step. What is not fed keeps the value that the last step left."""
        graph = self.model.graph
        self._observe = observe or (lambda value, content: content)
        self._perturb, self.work, self.branches = perturb, 0, set()
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.name in inputs:
                self._cells[value] = _Cell(inputs[walk.name(value)])
        results = self._graph(graph, dict(self._cells))
        return dict(zip(map(walk.name, graph.outputs), results, strict=True))

    def _graph(self, graph: ir.Graph, scope: Scope) -> list[Any]:
        for node in graph:
            held = [None if value is None else scope[value] for value in node.inputs]
            for value, result in zip(node.outputs, self._node(node, held, scope), strict=False):
                seen = self._observe(value, content_of(result))
                scope[value] = result if seen is content_of(result) else seen
                self.work += _WORK_OF_A_CALL + getattr(seen, "nbytes", 0)
            if self.work > self.work_limit:
                raise RunError("the run takes too long")
            if self._engine.heartbeat is not None:
                self._engine.heartbeat()
            for value in self._ending.get(node, ()):
                del scope[value]
        return [content_of(scope[value]) for value in graph.outputs]

    def _body(self, graph: ir.Graph, arguments: Sequence[Any], outer: Scope) -> list[Any]:
        return self._graph(graph, ChainMap(dict(zip(graph.inputs, arguments, strict=True)), outer))

    def _node(self, node: ir.Node, held: list[Any], scope: Scope) -> Sequence[Any]:
        inputs = [content_of(x) for x in held]
        if node.domain == ACDC:
            return _own_op(node, held[0], *inputs)
        match ops.key_of(node):
            case ("", "Identity"):
                return held  # a handle stays a handle
            case ("", "Constant") if (tensor := stored_tensor(node.outputs[0])) is not None:
                return [to_array(tensor)]
            case ("", "If"):
                self.branches.add(Branch(node, bool(inputs[0].item())))
                branch = "then_branch" if inputs[0].item() else "else_branch"
                return self._body(walk.attribute(node, branch), [], scope)
            case ("", "Loop"):
                return self._loop(node, scope, *inputs)
            case ("", "Scan"):
                return self._scan(node, scope, inputs)
        return self._kernel(node, scope)

    def _loop(
        self, node: ir.Node, scope: Scope, trips: Any = None, go_on: Any = None, *carried: Any
    ) -> list[Any]:
        body = walk.attribute(node, "body")
        condition, state = np.array(True) if go_on is None else go_on, list(carried)
        rows: list[list[Any]] = []
        while condition.item() and (trips is None or len(rows) < trips.item()):
            arguments = [np.array(len(rows), np.int64), condition, *state]
            condition, *results = self._body(body, arguments, scope)
            state = results[: len(carried)]
            rows.append(results[len(carried) :])
        if not rows:
            return [*state, *map(_no_rows, body.outputs[1 + len(carried) :])]
        return [*state, *map(np.stack, zip(*rows, strict=True))]

    def _scan(self, node: ir.Node, scope: Scope, inputs: list[Any]) -> list[Any]:
        def settings(name: str, count: int) -> Sequence[int]:
            return walk.attribute(node, name) or [0] * count

        carried = len(inputs) - walk.attribute(node, "num_scan_inputs")
        state, scanned, rows = inputs[:carried], inputs[carried:], []
        axes = settings("scan_input_axes", len(scanned))
        backwards = settings("scan_input_directions", len(scanned))
        sequences = [
            np.moveaxis(x, axis, 0)[:: -1 if back else 1]
            for x, axis, back in zip(scanned, axes, backwards, strict=True)
        ]
        for items in zip(*sequences, strict=True):
            arguments = [*state, *map(np.asarray, items)]
            results = self._body(walk.attribute(node, "body"), arguments, scope)
            state = results[:carried]
            rows.append(results[carried:])
        columns = list(zip(*rows, strict=True))
        axes = settings("scan_output_axes", len(columns))
        backwards = settings("scan_output_directions", len(columns))
        return [
            *state,
            *(
                np.stack(column[:: -1 if back else 1], axis)
                for column, axis, back in zip(columns, axes, backwards, strict=True)
            ),
        ]

    def _kernel(self, node: ir.Node, scope: Scope) -> list[Any]:
        perturb = self._perturb or (lambda node, value, content: content)
        fed = {walk.name(v): perturb(node, v, content_of(scope[v])) for v in walk.operands(node)}
        if node.op_type == "BatchNormalization" and walk.attribute(node, "training_mode"):
            return self._training_batch_norm(node, fed, scope)
        return self._run_alone(node, fed)

    def _training_batch_norm(self, node: ir.Node, fed: dict[str, Any], scope: Scope) -> list[Any]:
        """Runs it and updates its statistics as variables, unless the model returns them."""
        statistics = [scope[value] for value in walk.inputs(node)[3:]]
        results = self._run_alone(node, fed, outputs=3)
        if not all(value.is_graph_output() for value in node.outputs[1:]) or len(node.outputs) < 3:
            for cell, running in zip(statistics, results[1:], strict=True):
                if isinstance(cell, _Cell):
                    cell.content = running
        return results

    def _run_alone(self, node: ir.Node, fed: dict[str, Any], outputs: int = 0) -> list[Any]:
        names = [walk.name(value) for value in node.outputs]
        if outputs:
            names = [f"acdc.output{index}" for index in range(outputs)]
        if node not in self._kernels or any(map(_is_unfeedable, fed.values())):
            alone = self._model_of(node, fed, names)
            self._kernels[node] = evaluation.fetching_all(alone, self._engine.open)
        feeds = {name: x for name, x in fed.items() if not _is_unfeedable(x)}
        with failures(f"{ops.describe(node)} failed"):
            results = iter(self._kernels[node](feeds))
        return [next(results) if name else None for name in names]

    def _model_of(self, node: ir.Node, fed: dict[str, Any], outputs: list[str]) -> onnx.ModelProto:
        call = ir.serde.serialize_node(node)
        call.output[:] = outputs
        declared = {walk.name(value): value for value in walk.operands(node)}
        inputs = [_describe(declared[n], x) for n, x in fed.items() if not _is_unfeedable(x)]
        fixed = [onnx.numpy_helper.from_array(x, n) for n, x in fed.items() if _is_unfeedable(x)]
        # onnxruntime runs no model without an output, so each gets one that costs nothing.
        filler = onnx.helper.make_node("Constant", [], ["acdc.none"], value=_NOTHING)
        results = [onnx.ValueInfoProto(name=name) for name in (*outputs, "acdc.none") if name]
        opsets = {"": 13} | self.model.opset_imports
        return onnx.helper.make_model(
            onnx.helper.make_graph([call, filler], "alone", inputs, results, fixed),
            opset_imports=[onnx.helper.make_opsetid(*entry) for entry in opsets.items()],
            ir_version=self.model.ir_version,
        )


_NOTHING = onnx.numpy_helper.from_array(np.zeros(0, np.float32))


def _is_unfeedable(content: Any) -> bool:
    """Whether an array has a type such as int4, which must be stored since it cannot be fed."""
    return isinstance(content, np.ndarray) and content.dtype.isbuiltin == 2


def _describe(value: ir.Value, content: Any) -> onnx.ValueInfoProto:
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return ir.serde.serialize_value(value)
    is_sequence = isinstance(content, list)
    sample = (content or [np.zeros(0, np.float32)])[0] if is_sequence else content
    dtype = onnx.helper.np_dtype_to_tensor_dtype(sample.dtype)
    if is_sequence:
        return onnx.helper.make_tensor_sequence_value_info(walk.name(value), dtype, None)
    return onnx.helper.make_tensor_value_info(walk.name(value), dtype, None)


def _no_rows(output: ir.Value) -> Any:
    sizes = [size if isinstance(size, int) else 0 for size in output.shape or ()]
    return np.zeros([0, *sizes], (output.dtype or ir.DataType.FLOAT).numpy())


def _own_op(node: ir.Node, variable: Any, old: Any, *operands: Any) -> list[Any]:
    match node.op_type:
        case "Read" | "StopGradient":
            return [old]
        case "Assert":
            if not old.all():
                raise RunError(f"Assert failed: {walk.attribute(node, 'message', node.name)}")
            return []
        case "Assign":
            new = operands[0]
        case "AssignAdd":
            new = old + operands[0]
        case "AssignSub":
            new = old - operands[0]
        case "ScatterUpdate":
            new = old.copy()
            new[operands[0]] = operands[1]
        case _:
            new = old.copy()
            np.add.at(new, *operands)
    variable.content = np.asarray(new)
    return [variable.content]
