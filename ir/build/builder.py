"""The op builder: `op.Relu(x @ w + 1.0)`. Every pass, rule and decomposition writes with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol, cast, overload

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import edges, edits, names, ops, origins, schemas, walk
from acdc.ir.build import signatures
from acdc.ir.build.expr import Expr
from acdc.ir.cloning import Substitution, clone
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact, Shapes

_DEFAULT_TYPES = {"b": ir.DataType.BOOL, "i": ir.DataType.INT64, "f": ir.DataType.FLOAT}
_OLDEST_OPSET = 7
"""The first opset in which arithmetic broadcasts."""


class _Op(Protocol):
    @overload
    def __call__(self, *inputs: Any, outputs: None = None, **attributes: Any) -> Expr: ...
    @overload
    def __call__(self, *inputs: Any, outputs: int, **attributes: Any) -> tuple[Expr, ...]: ...


class Builder:
    """Builds nodes for a model, and holds them until they are placed.

    `op.Foo(...)` is a standard op and `op["domain::Foo"](...)` any other. Calls take the op's
    newest form, with attributes as keywords and `outputs=N` for a tuple of N results. The builder
    emits a call for the model's opset, and asks for a later one only where it must. Python
    numbers and lists take the type that the op needs. Nodes that no result needs are dropped.
    """

    def __init__(self, model: ir.Model, shapes: Shapes | None = None) -> None:
        self.shapes = shapes or Shapes(model)
        self.scope = "acdc"
        """The prefix of the names of new nodes and values."""
        self.differentiates: tuple[origins.Origin, ...] | None = None
        """While a gradient is built, the origin of the forward node, if there is one."""
        self.model = model
        self._pending: list[ir.Node] = []
        self._replaced: list[ir.Node] | None = None
        self._constants: dict[tuple[Any, ...], Expr] = {}

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 1)

    def __call__(self, x: Any, like: Expr | ir.DataType | None = None) -> Expr:
        """Wrap a value of the graph, or make a constant, of the element type of `like`."""
        if isinstance(x, Expr):
            return x
        if isinstance(x, ir.Value):
            return Expr(self, x)
        if isinstance(x, list | tuple) and any(isinstance(item, Expr) for item in x):
            pieces = [item if isinstance(item, Expr) else [item] for item in x]
            return self.Concat(*pieces, axis=0) if len(x) > 1 else self(x[0])
        if isinstance(like, Expr) and like.dtype is None:
            return self.CastLike(np.asarray(x), like)
        return self._constant(x, like.dtype if isinstance(like, Expr) else like)

    def __getattr__(self, op_type: str) -> _Op:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return self[op_type]

    def __getitem__(self, name: str) -> _Op:
        return cast(_Op, partial(self._call, ops.parse(name)))

    def lift(self, name: str, inputs: Sequence[Any]) -> list[Expr | None]:
        """An op's inputs, with numbers and lists as constants of the types that it needs."""
        history = schemas.history(ops.parse(name))
        values = self._lift(history[-1] if history else schemas.Schema(1, (), ()), inputs)
        return [None if value is None else self(value) for value in values]

    def body(
        self, block: Callable[..., Sequence[Expr]], *inputs: Fact, shares_constants: bool = False
    ) -> ir.Graph:
        """A subgraph that computes `block(*inputs)`. The block may use any value from outside.

        With `shares_constants`, its constants stand outside, where equal bodies need them once.
        """
        outer = self._pending, self._constants
        self._pending, self._constants = [], self._constants if shares_constants else {}
        try:
            arguments = [ir.Value() for _ in inputs]
            for value, fact in zip(arguments, inputs, strict=True):
                names.propose(value, f"{self.scope}/input")
                self.shapes.assume(value, fact)
            results = block(*map(self, arguments))
            if shares_constants:
                outer[0].extend(node for node in self._pending if node.op_type == "Constant")
                self._pending = [node for node in self._pending if node.op_type != "Constant"]
            unclaimed = {value for node in self._pending for value in node.outputs}
            outputs = []
            for result in results:
                outputs.append(result if result.value in unclaimed else self.Identity(result))
                unclaimed.discard(result.value)
            ends = [output.value for output in outputs]
            for value in (*arguments, *ends):
                value.type, value.shape = self.shapes[value].type, self.shapes[value].declared_shape
            return ir.Graph(arguments, ends, nodes=self.take(outputs), name="body")
        finally:
            self.take(())
            self._pending, self._constants = outer

    def replay(
        self, nodes: Iterable[ir.Node], values: Substitution, settings: Mapping[str, ir.Attr] = {}
    ) -> None:
        """Builds copies of nodes on other values, and maps their outputs in `values`."""
        copies = [clone(node, values, self.scope, settings) for node in nodes]
        if self.differentiates is not None:
            for copy in walk.nodes(copies):
                origins.note_gradient(copy, self.differentiates)
        self._pending += copies

    def insert_before(self, node: ir.Node, *results: Expr) -> list[ir.Node]:
        """Inserts the pending nodes that `results` need, or that have effects, before `node`."""
        placed = self.take(results)
        origins.note_built_for(placed, node)
        walk.graph_of(node).insert_before(node, placed)
        return placed

    def insert_after(self, node: ir.Node, *results: Expr) -> list[ir.Node]:
        placed = self.take(results)
        origins.note_built_for(placed, node)
        walk.graph_of(node).insert_after(node, placed)
        return placed

    def prepend(self, graph: ir.Graph, *results: Expr) -> list[ir.Node]:
        placed = self.take(results)
        graph.insert_before(graph[0], placed)
        return placed

    def append(self, graph: ir.Graph, *results: Expr) -> list[ir.Node]:
        placed = self.take(results)
        graph.extend(placed)
        return placed

    def replace(
        self,
        node: ir.Node,
        *results: Expr | None,
        keep: Iterable[Expr] = (),
        fused: Iterable[ir.Node] = (),
    ) -> list[ir.Node]:
        """Put `results` in the place of a node's outputs, with their names, and remove it.

        The values in `keep` are placed too, though they replace nothing. The new nodes stand for
        the `fused` ones as well, which stay where they are.
        """
        pairs = []
        for index, old in enumerate(node.outputs):
            new = results[index] if index < len(results) else None
            if new is not None and old.name:
                pairs.append((old, new))
            elif walk.is_used(old):
                raise Error(f"nothing replaces output {old.name!r} of {ops.describe(node)}.")
        placed = self.take([*keep, *(new for _, new in pairs)])
        origins.note_built_for(placed, node, *fused)
        walk.graph_of(node).insert_before(node, placed)
        unclaimed = {value for made in placed for value in made.outputs}
        for old, new in pairs:
            if new.value in unclaimed:
                unclaimed.remove(new.value)
                edits.succeed(old, new.value)
            else:
                edits.redirect(old, new.value)
        heirs = [made for made in placed if made.op_type != "Constant"] or placed
        for heir in heirs:
            edges.inherit(node, heir)
        if edges.has_edges(node) and not heirs:
            edges.Edges(walk.graph_of(node)).bypass([node])
        if self._replaced is None or edges.has_edges(node):
            edits.remove([node])
        else:
            edits.detach(node)
            self._replaced.append(node)
        return placed

    def take(self, results: Iterable[Expr]) -> list[ir.Node]:
        """Hand over the nodes built so far that `results` need, or that have effects."""
        taken = self.needed_for(results)
        if len(taken) < len(self._pending):
            for node in set(self._pending).difference(taken):
                edits.detach(node)
        self._pending, self._constants = [], {}
        return taken

    def needed_for(self, results: Iterable[Expr]) -> list[ir.Node]:
        """The pending nodes that `results` need, or that have effects. They stay pending."""
        needed = {result.value for result in results}
        taken = []
        for node in reversed(self._pending):
            if not needed.isdisjoint(node.outputs) or _may_have_effects(node):
                needed.update(walk.operands(node))
                taken.append(node)
        return taken[::-1]

    def _call(
        self, key: schemas.OpKey, *arguments: Any, outputs: int | None = None, **keywords: Any
    ) -> Any:
        given = signatures.spread(key, arguments, self._rank)
        inputs = [Expr(self, x) if type(x) is ir.Value else x for x in given]
        version = max(self.model.opset_imports.get(key[0], 1), 1 if key[0] else _OLDEST_OPSET)
        if schemas.history(key):
            call = signatures.fit(key, version, inputs, keywords)
            version, attributes = max(version, call.schema.since), call.attributes
            values = self._lift(call.schema, call.inputs)
            if not call.schema.outputs:
                outputs = 0
        else:
            signatures.check_names(key, keywords)
            attributes = list(ir.convenience.convert_attributes(keywords))
            values = [None if x is None else self(x).value for x in inputs]
        results = self._emit(key, values, attributes, 1 if outputs is None else outputs, version)
        return results[0] if outputs is None else results

    def _rank(self, x: Any) -> int | None:
        if not isinstance(x, Expr | ir.Value):
            return x.ndim if isinstance(x, np.ndarray) else None
        shape = self(x).fact.shape
        return 1 if shape is None else len(shape)

    def _lift(self, schema: schemas.Schema, inputs: Sequence[Any]) -> list[ir.Value | None]:
        if len(values := [x.value for x in inputs if isinstance(x, Expr)]) == len(inputs):
            return list(values)
        parameters = [schema.input(index) or schemas.Parameter("") for index in range(len(inputs))]
        typed = {
            parameter.type_variable: x
            for parameter, x in zip(parameters, inputs, strict=True)
            if isinstance(x, Expr) and parameter.type_variable
        }
        return [
            None if x is None else self(x, typed.get(p.type_variable, _only_type(p))).value
            for p, x in zip(parameters, inputs, strict=True)
        ]

    def _constant(self, x: Any, dtype: ir.DataType | None) -> Expr:
        array = np.asarray(x)
        if dtype is None and not isinstance(x, np.ndarray | np.generic):
            dtype = _DEFAULT_TYPES.get(array.dtype.kind)
        if dtype is not None:
            exact, array = array, array.astype(dtype.numpy())
            if dtype.is_integer() and not np.array_equal(exact, array):
                raise Error(f"the constant {x!r} does not fit the type {dtype.name}.")
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            value = ir.AttrTensor("value", _tensor(array))
            # Constant has held integers since opset 9.
            (self._constants[key],) = self._emit(
                ("", "Constant"), [], [value], 1, max(self.opset, 9)
            )
        return self._constants[key]

    def _emit(
        self,
        key: schemas.OpKey,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        outputs: int,
        version: int,
    ) -> tuple[Expr, ...]:
        node = ir.Node(*key, inputs, tuple(attributes), num_outputs=outputs, version=version)
        names.propose_within(node, self.scope)
        for value in node.outputs:
            names.propose(value, f"{self.scope}/{key[1]}")
        if self.differentiates is not None:
            origins.note_gradient(node, self.differentiates)
        self._pending.append(node)
        return tuple([Expr(self, value) for value in node.outputs])


@contextmanager
def replacing_many(op: Builder) -> Iterator[None]:
    """Defers the removal of replaced nodes, since onnx-ir scans all outputs for each one."""
    op._replaced = []
    try:
        yield
    finally:
        replaced, op._replaced = op._replaced, None
        edits.remove(replaced)


def scope_of(node: ir.Node) -> str:
    """The name prefix for nodes built for `node`, so that a profile shows their source."""
    return names.stem(node) or next((v.name for v in node.outputs if v.name), node.op_type)


def _may_have_effects(node: ir.Node) -> bool:
    if node.domain == schemas.ACDC or not schemas.history(ops.key_of(node)):
        return True
    return any(_may_have_effects(inner) for body in walk.bodies(node) for inner in body)


def _tensor(array: NDArray[Any]) -> ir.TensorProtocol:
    """Wraps an array, avoiding `ir.tensor` where possible: its protocol checks are slow."""
    if array.dtype.kind == "U":
        return ir.tensor(array.tolist())  # which encodes them
    return ir.Tensor(array) if array.dtype.kind in "biuf" else ir.tensor(array)


@cache
def _only_type(parameter: schemas.Parameter) -> ir.DataType | None:
    if len(parameter.types) != 1:
        return None
    (type_text,) = parameter.types
    return ir.DataType.__members__.get(type_text.removeprefix("tensor(").removesuffix(")").upper())
