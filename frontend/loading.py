"""`load`: any ONNX model as a function, whose weights and state are variables."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from acdc.frontend import mode
from acdc.frontend.function import function
from acdc.frontend.graph import Spec
from acdc.frontend.scope import Symbolic, current_scope
from acdc.frontend.tensor import Tensor
from acdc.frontend.variable import Variable
from acdc.ir import functions, interface, names, opsets, schemas, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution
from acdc.ir.errors import Error, did_you_mean, in_file, some
from acdc.ir.files import init_model
from acdc.ir.files import load as files
from acdc.ir.ops import key_of
from acdc.ir.printer import type_text
from acdc.passes.context import Context
from acdc.passes.gradients import remember_custom_gradients
from acdc.passes.prepare.normalize import normalize
from acdc.passes.state.hidden_state import hidden_state
from acdc.passes.state.resource_serialization import resource_serialization
from acdc.passes.weights import naming, roles, stores
from acdc.runtime.feeds import to_array
from acdc.runtime.kernels import OPSET


class _ByName(dict[str, Variable]):
    def __init__(self, named: Mapping[Variable, naming.Names]) -> None:
        super().__init__((variable.name, variable) for variable in named)
        self._named = named

    def __missing__(self, name: str) -> Variable:
        if len(found := [x for x, known in self._named.items() if name in known.own]) == 1:
            return found[0]
        hint = naming.nearest(name, (known.own for known in self._named.values()))
        raise KeyError(f"no variable is named {name!r}.{hint}")


class LoadedModel:
    """A model as a function of its inputs, in order or by name, that returns its outputs."""

    def __init__(self, source: files.Given) -> None:
        path, model = files.path_of(source), files.load(source)
        with in_file(path):
            context = Context(initial_state=init_model.read_beside(model, path))
            _prepare(model, context)
        self._graph = graph = model.graph
        self._state = {
            v: n for v, n in interface.state_pairs(model) if _initial(v, context) is not None
        }
        held = [v for v in graph.initializers.values() if roles.is_weight(v)]
        self._variables = {
            value: Variable(to_array(_initial(value, context)), name=walk.name(value))
            for value in dict.fromkeys([*held, *self._state])
        }
        self._names = {x: naming.names_of(value) for value, x in self._variables.items()}
        self.variables: dict[str, Variable] = _ByName(self._names)
        """The weights and the state, by name. A weight's other names are found too."""
        given = [v for v in graph.inputs if not v.is_initializer() and v not in self._state]
        self._inputs = {walk.name(value): value for value in given}
        added = {n for v, n in self._state.items() if n.name == walk.name(v) + interface.NEXT}
        self._outputs = [v for v in graph.outputs if v not in added and v.name != interface.DONE]
        self.inputs, self.outputs = list(self._inputs), list(map(walk.name, self._outputs))
        """The names of the model's inputs and outputs."""
        are_tensors = all(isinstance(value.type, ir.TensorType) for value in given)
        self._traced = function(
            self._replay,
            signature=[{walk.name(v): _spec(v) for v in given}] if are_tensors else None,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._inputs, args, strict=False))
        for name in kwargs:
            if name not in self._inputs or name in given:
                raise Error(
                    f"the model has no other input {name!r}.{did_you_mean(name, self._inputs)}"
                )
        if len(args) + len(kwargs) != len(self._inputs):
            raise Error(
                f"the model takes {some(self._inputs)}, not {len(args) + len(kwargs)} inputs."
            )
        return self._traced(given | kwargs)

    def weights(self, pattern: str = "*") -> dict[str, Variable]:
        """Those of the `variables` that `--wrt` would take for this name or glob."""
        named = {x: self._names[x] for v, x in self._variables.items() if v not in self._state}
        if not (found := naming.matching(pattern, named)):
            hint = naming.nearest(pattern, (known.own for known in named.values()))
            raise Error(f"{pattern!r} matches no weight.{hint}")
        return {variable.name: variable for variable in found}

    def _replay(self, inputs: dict[str, Tensor]) -> Any:
        scope = current_scope()
        assert scope is not None
        stored = (v for v in self._graph.initializers.values() if v not in self._variables)
        values: Substitution = {
            value: scope.trace.stored(walk.name(value), value.const_value)
            for value in stored
            if value.const_value is not None
        }
        values |= {value: scope.value_of(variable) for value, variable in self._variables.items()}
        for name, declared in self._inputs.items():
            values[declared] = _checked(scope.snapshot(inputs[name]), declared)

        def replayed(op: Builder) -> list[Expr]:
            op.replay(self._graph, values)
            _keep_names(self._graph, values)
            return [op(values[value]) for value in (*self._outputs, *self._state.values())]

        results = scope.build(replayed)
        for value, following in zip(self._state, results[len(self._outputs) :], strict=True):
            self._variables[value].assign(following)
        return results[0] if len(self._outputs) == 1 else tuple(results[: len(self._outputs)])


def load(model: files.Given) -> LoadedModel:
    """Loads a model, given as a path or a ModelProto, as a function with variables."""
    return LoadedModel(model)


def _prepare(model: ir.Model, context: Context) -> None:
    """Leave a plain list of nodes, each of which knows its opset, and that fits any caller."""
    remember_custom_gradients(model)
    normalize(model, context)
    functions.inline(model)
    hidden_state(model, context)
    resource_serialization(model, context)
    opsets.harmonize(model)
    opsets.require(model, OPSET)
    stores.gather(model)
    opsets.harmonize(model)
    names.settle(model)
    for node in walk.nodes(model.graph):
        node.version = model.opset_imports.get(node.domain)
        if node.graph is model.graph and schemas.history(key_of(node)):
            for value in node.outputs:
                value.shape = None
    # Two calls may differ in a size that has one name.
    for graph in walk.graphs(model.graph):
        for value in walk.values(graph):
            if value.shape is not None and value not in model.graph.inputs:
                value.shape = ir.Shape([n if isinstance(n, int) else None for n in value.shape])


def _keep_names(graph: ir.Graph, copies: Substitution) -> None:
    for node in walk.nodes(graph):
        for value in node.outputs:
            if value.name and (copy := copies[value]) and (copied_node := copy.producer()):
                names.propose(copy, value.name)
                names.propose(copied_node, node.name or value.name)


def _initial(value: ir.Value, context: Context) -> Any:
    return context.initial_state.get(walk.name(value), value.const_value)


def _spec(value: ir.Value) -> Spec:
    assert value.dtype is not None
    if value.shape is None:
        return Spec(None, value.dtype.numpy())
    sizes = [
        n.value if isinstance(n, ir.SymbolicDim) else n if n >= 0 else None for n in value.shape
    ]
    return Spec(sizes, value.dtype.numpy())


def _checked(x: Symbolic, declared: ir.Value) -> ir.Value:
    given, wanted = x.fact.shape, declared.shape
    fits = (
        given is None
        or wanted is None
        or (
            len(given) == len(wanted)
            and not any(
                isinstance(n, int) and isinstance(m, int) and 0 <= m != n
                for n, m in zip(given, wanted, strict=True)
            )
        )
    )
    if not fits or x.fact.type not in (None, declared.type):
        raise Error(
            f"{mode.site()}: {declared.name!r} must be {type_text(declared.type, wanted)}, "
            f"not {type_text(x.fact.type, x.fact.declared_shape)}."
        )
    return x.value
