"""The inputs and outputs that a derivative adds to a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from acdc.ir import interface, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.interface import Interface
from acdc.passes.gradients import containers
from acdc.passes.gradients.problem import Problem


class Terminal(NamedTuple):
    """The name, type and shape of a source or a target, which its derivatives share."""

    name: str
    type: ir.TypeProtocol | None
    shape: ir.Shape | None

    @staticmethod
    def of(op: Builder, value: ir.Value) -> "Terminal":
        shape = value.shape if value.is_graph_input() else op.shapes.declaration(value)
        return Terminal(walk.name(value), op.shapes[value].type, shape)

    def for_each_element_of(self, other: "Terminal") -> "Terminal":
        if self.shape is None or other.shape is None:
            return self._replace(shape=None)
        return self._replace(shape=ir.Shape([*other.shape, *self.shape]))


def seed(problem: Problem, y: Expr) -> Expr:
    op, kind, target = (
        problem.op,
        problem.context.options.gradient.seed,
        Terminal.of(problem.op, y.value),
    )
    op.scope = f"{target.name}/seed"
    if kind == "ones" or y.fact.shape == ():
        return containers.ones(op, y)
    is_tensor = target.type is None or isinstance(target.type, ir.TensorType)
    seems_scalar = is_tensor and y.value.shape is not None and len(y.value.shape) == 0
    if kind == "input":
        is_optional = y.fact.shape is None and seems_scalar
        fed = _add_input(problem, y, "grad", "seeds", problem.context.seeds, is_optional)
        problem.context.report.seeds = dict(problem.context.seeds)
        return fed
    require_tensors(problem)
    rows = y if y.fact.shape else op.Unsqueeze(y, [0])  # it may turn out to be a scalar
    classes = idioms.positions(op, idioms.extent(op, rows, -1))
    largest = idioms.cast(op, op.Equal(op.ArgMax(rows, axis=-1), classes), y)
    return largest if rows is y else op.Squeeze(largest, [0])


def tangents(problem: Problem) -> list[ir.Value]:
    """Adds an input for each source: the direction in which it moves."""
    require_tensors(problem)
    op, table = problem.op, problem.context.report.tangents
    found = [_add_input(problem, op(x), "tangent", "tangents", table) for x in problem.sources]
    op.append(problem.model.graph, *found)
    return [tangent.value for tangent in found]


def require_tensors(problem: Problem) -> None:
    for value in (*problem.targets, *problem.sources):
        if isinstance(problem.op.shapes[value].type, ir.SequenceType | ir.OptionalType):
            raise Error(f"this derivative needs tensors, and {value.name!r} is none.")


def add_outputs(
    problem: Problem, kind: str, named: Sequence[Terminal], results: Sequence[Expr]
) -> list[ir.Value]:
    boundary, context = Interface(problem.model), problem.context
    outputs = [
        boundary.add_output(result.value, f"{name}_{kind}", type, shape)
        for (name, type, shape), result in zip(named, results, strict=True)
    ]
    entries = {x.name: walk.name(output) for x, output in zip(named, outputs, strict=True)}
    context.is_edited = True
    if kind == "grad":
        context.gradients |= entries
        context.report.gradients |= entries
    else:
        context.report.derivatives |= entries
    interface.extend_table(problem.model, "gradients" if kind == "grad" else kind, entries)
    return outputs


def _add_input(
    problem: Problem,
    x: Expr,
    suffix: str,
    table: str,
    added: dict[str, str],
    is_optional: bool = False,
) -> Expr:
    """Adds an input that is shaped like `x`. An optional one defaults to ones."""
    op, (name, type, shape) = problem.op, Terminal.of(problem.op, x.value)
    if type is None:
        raise Error(f"the type of {name!r} is not known. Declare it, or use --seed ones.")
    fed, boundary = ir.Value(type=type, shape=shape), Interface(problem.model)
    added[name] = boundary.add_input(fed, f"{name}_{suffix}")
    interface.extend_table(problem.model, table, {name: added[name]})
    if is_optional and x.dtype is not None:
        boundary.give_default(fed, ir.Tensor(np.ones((), x.dtype.numpy())))
        return idioms.reshape_like(op, idioms.expand_like(op, op(fed), x), x)
    if x.fact.static_shape is not None and shape is not None and shape.is_static():
        return op(fed)

    # onnxruntime does not compare open sizes, and a smaller tensor would silently broadcast.
    def fitted(model: Expr, given: Expr) -> Expr:
        return idioms.reshape(op, given, idioms.shape_of(op, model))

    return containers.tensorwise(op, fitted, x, op(fed))
