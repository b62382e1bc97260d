"""The back end that traces: ops become nodes of a model's main graph, or of a body in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, cast

import numpy as np
import onnx_ir as ir

from acdc.frontend import mode
from acdc.frontend.tensor import Tensor, ops
from acdc.frontend.trace import Trace
from acdc.frontend.variable import Variable
from acdc.ir import names, verifier
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.edges import Edges
from acdc.ir.errors import Error
from acdc.ir.shapes import Fact
from acdc.passes.state.promotion import check_write
from acdc.runtime.kernels import Items

SOURCE = "acdc.source"
"""The metadata in which a node keeps the line of Python that made it."""


class Symbolic(Tensor):
    """A value of a graph."""

    __slots__ = ("node", "scope", "site", "value")

    def __init__(self, scope: Scope, value: ir.Value, node: ir.Node | None = None) -> None:
        self.scope, self.value, self.site = scope, value, mode.site()
        self.node = node or value.producer()
        """The node that `control_dependencies` waits for."""

    @property
    def fact(self) -> Fact:
        return self.scope.trace.shapes[self.value]

    @property
    def dtype(self) -> np.dtype[Any]:
        type = self.fact.type
        if type is None or type.dtype is None:
            raise Error(f"the type of the value made at {self.site} is not known.")
        return type.dtype.numpy()

    @property
    def ndim(self) -> int:
        return len(self._sizes())

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes. An open one is None, or a scalar tensor inside a loss."""
        if not self.scope.trace.extends:
            return self._sizes()
        return tuple(_Size.of(self, a) if n is None else n for a, n in enumerate(self._sizes()))

    def _sizes(self) -> tuple[int | None, ...]:
        if (shape := self.fact.shape) is None:
            raise Error(f"the rank of the value made at {self.site} is not known.")
        return tuple(size if isinstance(size, int) else None for size in shape)

    def _content(self) -> NoReturn:
        raise Error(
            f"{mode.site()}: this is a value of a graph, made at {self.site}, and has no contents. "
            "Return it from its function, or run its Graph."
        )

    def __bool__(self) -> NoReturn:
        raise Error(
            f"{mode.site()}: Python cannot branch on a value of a graph (made at {self.site}). "
            "Use acdc.cond, acdc.while_loop or ops.Where."
        )

    def __repr__(self) -> str:
        return f"Tensor(traced at {self.site})"


class _Size(Symbolic):
    """An open size. Like a Python number, it and its sums take the type of a tensor they meet."""

    __slots__ = ()
    _is_number = True

    def _as_number(self, result: Any) -> Tensor:
        return _Size(result.scope, result.value)

    @classmethod
    def of(cls, x: Symbolic, axis: int) -> Symbolic:
        size = ops.Gather(ops.Shape(x), axis)
        return cls(size.scope, size.value)


class Scope:
    def __init__(self, trace: Trace, parent: Scope | None = None) -> None:
        self.trace, self.parent = trace, parent
        self.graph = ir.Graph([], [], nodes=[], name="body") if parent else trace.model.graph
        self.aliases: dict[Variable, ir.Value] = dict(parent.aliases) if parent else {}
        """The handles through which a gradient watches the reads of some variables."""
        self.reads: list[tuple[Variable, ir.Node]] = []
        self.written: set[Variable] = set()
        self._awaited: list[ir.Node] = []
        self._awaited_by_body: list[ir.Node] = []
        self._edges: list[tuple[list[ir.Node], ir.Node]] = []

    def build(self, block: Callable[[Builder], Sequence[Expr]]) -> list[Symbolic]:
        """Append what `block` builds, as made by the user's present line."""
        op, site = Builder(self.trace.model, self.trace.shapes), mode.site()
        op.scope = site
        try:
            results = block(op)
            nodes = op.append(self.graph, *results)
            for node in nodes:
                verifier.verify_node_types(node, op.shapes)
        except Error as error:
            op.take(())
            if str(error).startswith(site):
                raise
            raise Error(f"{site}: {error}") from None
        awaited, self._awaited_by_body = [*self._awaited, *self._awaited_by_body], []
        for node in nodes:
            node.metadata_props.setdefault(SOURCE, site)
            if awaited and node.op_type != "Constant":
                self._edges.append((awaited, node))
        return [Symbolic(self, result.value) for result in results]

    def call(self, name: str, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        given = [self.value_of(x) if isinstance(x, Tensor) else x for x in inputs]
        results = self.build(lambda op: op[name](*given, **{"outputs": 1} | keywords))
        return tuple(results) if "outputs" in keywords else results[0]

    def snapshot(self, x: Any) -> Symbolic:
        """An array or any tensor, as a value of the graph."""
        if isinstance(x, Variable):
            handle = self.handle(x)
            (read,) = self.build(lambda op: [op["acdc::Read"](handle)])
            assert read.node is not None
            self.reads.append((x, read.node))
            return read
        if isinstance(x, Symbolic):
            self._owner(x)
            return x
        if isinstance(x, Tensor) and not mode.current().in_function:
            raise Error(
                f"{mode.site()}: a Graph takes no eager tensor. Pass its .numpy() to make it a "
                "constant, or use acdc.function."
            )
        content = x._content() if isinstance(x, Tensor) else x
        if isinstance(content, Items):
            return self.build(lambda op: [_sequence(op, content)])[0]
        return self.build(lambda op: [op(np.asarray(content))])[0]

    def value_of(self, x: Any) -> ir.Value:
        return self.snapshot(x).value

    def handle(self, variable: Variable) -> ir.Value:
        return self.aliases.get(variable) or self.trace.handle(variable)

    def write(self, variable: Variable, kind: str, operands: Sequence[Tensor]) -> Symbolic:
        handle, given = self.trace.handle(variable), list(map(self.value_of, operands))

        def written(op: Builder) -> list[Expr]:
            (new,) = op[f"acdc::{kind}"](handle, *given, outputs=1)
            node = new.value.producer()
            assert node is not None
            check_write(node, op(handle), list(map(op, given)))
            return [new]

        self.build(written)
        for scope in self._lineage():
            scope.written.add(variable)
        return self.snapshot(variable)

    def evaluate(self, x: Any) -> Any:
        """Computes the present value of something that needs no input."""
        if not isinstance(x, Symbolic):
            return x
        (output,) = x.scope.outputs([x])
        return self.trace.program([("value", output)], effects=False).run({})[0]

    @contextmanager
    def awaiting(self, tensors: Sequence[Symbolic]) -> Iterator[None]:
        before = self._awaited
        for x in tensors:
            owner = self._owner(x)
            if x.node is not None and owner is self:
                self._awaited = [*self._awaited, x.node]
            elif x.node is not None:  # then the node that holds this body waits
                owner._awaited_by_body.append(x.node)
        try:
            yield
        finally:
            self._awaited = before

    def add_input(self, fact: Fact) -> Symbolic:
        """Adds an input to a body."""
        value = ir.Value(type=fact.type, shape=fact.declared_shape)
        names.propose(value, f"{mode.site()}/input")
        self.graph.inputs.append(value)
        self.trace.shapes.assume(value, fact)
        return Symbolic(self, value)

    def outputs(self, results: Sequence[Any]) -> list[ir.Value]:
        """Copies each result to a new value with a declared type, fit to be an output."""
        given = list(map(self.value_of, results))
        copies = self.build(lambda op: list(map(op.Identity, given)))
        for copy in copies:
            copy.value.type = copy.fact.type
            copy.value.shape = self.trace.shapes.declaration(copy.value)
        self._store_edges()
        return [copy.value for copy in copies]

    def _store_edges(self) -> None:
        edges = Edges(self.graph) if self._edges else None
        while edges and self._edges:
            edges.add(*self._edges.pop())

    def _lineage(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def _owner(self, x: Symbolic) -> Scope:
        if x.scope not in self._lineage():
            where = (
                "a branch or a loop that has ended"
                if x.scope.trace is self.trace
                else "another graph"
            )
            raise Error(
                f"{mode.site()}: this value was made at {x.site}, in {where}. Return it from there."
            )
        return x.scope


def current_scope() -> Scope | None:
    """The scope that takes this thread's ops, or None in eager mode."""
    return cast(Scope | None, mode.current().scope)


def _sequence(op: Builder, items: Items) -> Expr:
    dtype = ir.DataType.from_numpy(items.dtype)
    return op.SequenceConstruct(*map(op, items)) if items else op.SequenceEmpty(dtype=dtype)
