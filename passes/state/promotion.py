"""Turns reads and writes of variables into plain data flow, in program order.

Afterwards a variable is read once at the start, and assigned at most once, after all its uses.
All between is pure, so no schedule can misorder it, and it is differentiated like any other code.
"""

from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir import control_flow, edits, names, printer, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder, replacing_many, scope_of
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.ir.ops import describe
from acdc.ir.schemas import ACDC
from acdc.ir.shapes import Size
from acdc.ir.variables import Variables, is_identity, is_state_op, is_write

_PROMOTED, _FITS = "acdc.promoted", "acdc.fits"

Values = dict[ir.Value, ir.Value]
"""From each variable to what it holds at some point of the program."""


def promote_variables(model: ir.Model) -> None:
    variables = Variables(model)
    # A variable declared in a subgraph outlives the subgraph's run, like any other.
    if inner := [variable for variable in variables.all if variable.graph is not model.graph]:
        for variable in inner:
            edits.hoist(variable, model.graph)
        variables = Variables(model)
    if variables.all:
        _Promotion(model, variables).run()


def note_fit(value: ir.Value) -> None:
    """Vouches that a value has the type and shape of the variable that it is assigned to."""
    value.meta[_FITS] = True


def lift_variable(graph: ir.Graph, variable: ir.Value, final: ir.Value) -> None:
    """Make an input a variable whose every use sees the value fed, and that ends as `final`."""
    uses, read = variable.uses(), _first_read(variable)
    for user, index in uses:
        user.replace_input_with(index, read.outputs[0])
    graph.append(_final_write(variable, final))
    graph.insert_before(graph[0], read)


def _final_write(variable: ir.Value, value: ir.Value) -> ir.Node:
    node = ir.node("Assign", [variable, value], domain=ACDC, num_outputs=0, name="")
    node.meta[_PROMOTED] = True
    return node


def _first_read(variable: ir.Value) -> ir.Node:
    node = ir.node("Read", [variable], domain=ACDC, name="")
    node.meta[_PROMOTED] = True
    (snapshot,) = node.outputs
    names.propose(snapshot, f"{variable.name}/initial")
    snapshot.type, snapshot.shape = variable.type, variable.shape
    return node


class _Promotion:
    def __init__(self, model: ir.Model, variables: Variables) -> None:
        self._graph = model.graph
        self._variables = variables
        self._op = Builder(model)
        self._start: Values = {}
        self._written_in: dict[ir.Node, list[ir.Value]] = {}

    def run(self) -> None:
        program = list(self._graph)
        first = {variable: _first_read(variable) for variable in self._variables.all}
        self._start = start = {variable: read.outputs[0] for variable, read in first.items()}
        self._graph.insert_before(program[0], first.values())
        with replacing_many(self._op):
            end = self._block(self._graph, program, dict(start))
        for variable, value in end.items():
            if value is not start[variable]:
                self._graph.append(_final_write(variable, value))

    def _block(self, graph: ir.Graph, program: Sequence[ir.Node], values: Values) -> Values:
        aliases = []
        for node in program:
            if is_identity(node) and self._variables.of(node.inputs[0]) is not None:
                aliases.append(node)
                continue
            target = self._variables.of(node.inputs[0]) if is_state_op(node) else None
            for index, handle in enumerate(node.inputs):
                if (variable := self._variables.of(handle)) is not None:
                    node.replace_input_with(index, values[variable])
            if target is not None:
                self._state_op(node, target, values)
            elif walk.bodies(node):
                self._control_flow(node, values)
        self._return_final_values(graph, values)
        edits.remove(aliases)
        return values

    def _return_final_values(self, graph: ir.Graph, values: Values) -> None:
        for index, handle in enumerate(list(graph.outputs)):
            variable = self._variables.of(handle)
            if variable is None:
                continue
            final = values[variable]
            if handle is variable and _is_snapshot(final):
                continue  # it is never written
            if handle is variable and variable.is_graph_input():
                raise Error(
                    f"the variable {variable.name!r} is written, and is both an input and an "
                    "output, which then cannot share a name. Return it through an Identity."
                )
            copy = self._op.Identity(final)
            self._op.append(graph, copy)
            names.insist(copy.value, handle.name)
            copy.value.type, copy.value.shape = handle.type, handle.shape
            graph.outputs[index] = copy.value
            if handle is variable:
                taken = map(walk.name, walk.values(graph))
                variable.name = names.Namer(taken).fresh(walk.name(variable))

    def _state_op(self, node: ir.Node, variable: ir.Value, values: Values) -> None:
        op = self._op
        op.scope = scope_of(node)
        current, *operands = map(op, walk.inputs(node))
        if node.meta.get(_PROMOTED):  # by an earlier promotion
            if operands:
                values[variable] = operands[0].value
            op.replace(node, current)
        elif not operands:
            op.replace(node, op.Identity(current))
        elif operands[0].value.meta.get(_FITS) and operands[0].value.graph is node.graph:
            op.shapes.assume(operands[0].value, op.shapes[variable])
            values[variable] = operands[0].value
            op.replace(node, operands[0])
        else:
            if operands[0].value.meta.get(_FITS):
                op.shapes.assume(operands[0].value, op.shapes[variable])
                operands[0] = op(operands[0].value)
            check_write(node, op(variable), operands)
            # A variable keeps its rank, also where that of a value written to it is not proven.
            held = op.shapes[self._start[variable]]
            op.shapes.assume(current.value, held)
            new = _written(op, node.op_type, current, *operands)
            op.shapes.assume(new.value, held)
            values[variable] = new.value
            op.replace(node, op.Identity(new), keep=[new])

    def _control_flow(self, node: ir.Node, values: Values) -> None:
        written = self._written(node)

        def through(body: ir.Graph, entering: Sequence[ir.Value]) -> list[ir.Value]:
            outer = {variable: values[variable] for variable in written}
            values.update(zip(written, entering, strict=True))
            self._block(body, list(body), values)
            leaving = [values[variable] for variable in written]
            values.update(outer)
            return leaving

        if not written:
            for body in walk.bodies(node):
                through(body, [])
            return
        initial = [values[variable] for variable in written]
        _, results = control_flow.carry(node, initial, written, through)
        values.update(zip(written, results, strict=True))

    def _written(self, node: ir.Node) -> list[ir.Value]:
        if node not in self._written_in:
            own = self._variables.of(node.inputs[0]) if is_write(node) else None
            inner = [v for body in walk.bodies(node) for held in body for v in self._written(held)]
            self._written_in[node] = list(dict.fromkeys(inner)) if own is None else [own]
        return self._written_in[node]


def _is_snapshot(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and bool(node.meta.get(_PROMOTED))


def _written(op: Builder, op_type: str, old: Expr, value: Expr, rows: Expr | None = None) -> Expr:
    if rows is None:
        if op_type == "Assign":
            return op.Identity(value)
        return old + value if op_type == "AssignAdd" else old - value
    if op_type == "ScatterUpdate":
        return op.ScatterND(old, op.Unsqueeze(idioms.cast(op, value, idioms.INT64), [-1]), rows)
    indices, sums = idioms.merge_rows(op, value, rows, old)
    return op.ScatterND(old, indices, op.GatherND(old, indices) + sums)


def check_write(node: ir.Node, variable: Expr, operands: Sequence[Expr]) -> None:
    """Refuse a write that provably does not fit. onnxruntime checks the rest when it is fed."""
    held, given = variable.fact, operands[-1].fact
    wanted = held.shape
    if len(operands) == 2:
        indices = operands[0].fact
        if indices.dtype is not None and not indices.dtype.is_integer():
            raise Error(f"{describe(node)} needs integer row indices, not {indices.dtype.name}.")
        if wanted == ():
            raise Error(f"{describe(node)} needs a variable with rows, not a scalar.")
        wanted = None if wanted is None or indices.shape is None else indices.shape + wanted[1:]
    broadcasts = node.op_type in ("AssignAdd", "AssignSub")
    same_type = held.type is None or given.type is None or held.type == given.type
    if not same_type or not _may_fit(given.shape, wanted, broadcasts):
        shapes = [
            None if shape is None else ir.Shape([n if isinstance(n, int) else None for n in shape])
            for shape in (given.shape, wanted)
        ]
        raise Error(
            f"{describe(node)} writes {printer.type_text(given.type, shapes[0])} to the variable "
            f"{variable.value.name!r}, which needs {printer.type_text(held.type, shapes[1])}. "
            "Cast or reshape the value first."
        )


def _may_fit(given: Sequence[Size] | None, wanted: Sequence[Size] | None, broadcasts: bool) -> bool:
    if given is None or wanted is None:
        return True
    if len(given) > len(wanted) or (len(given) < len(wanted) and not broadcasts):
        return False
    return not any(
        isinstance(a, int) and isinstance(b, int) and a != b and not (broadcasts and a == 1)
        for a, b in zip(reversed(given), reversed(wanted), strict=False)
    )
