"""State that a model has without saying so: BatchNorm statistics, and `--state` pairs."""

import re

import numpy as np
import onnx_ir as ir

from acdc.ir import interface, limits, printer, variables, walk
from acdc.ir.build import calls
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.effects.table import is_training_batch_norm
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.shapes import Shapes
from acdc.ir.shapes.implied import implied_sizes
from acdc.ir.variables import is_write
from acdc.passes.context import Context
from acdc.passes.decompositions.rules.normalization import batch_norm


def hidden_state(model: ir.Model, context: Context) -> None:
    if context.options.state:
        _pair_inputs_with_outputs(model, context)
    norms = [node for node in walk.nodes(model.graph) if _overwrites_statistics(node, model.graph)]
    op = Builder(model)
    for node in norms:
        held = (variables.origin(value, model.graph) for value in walk.inputs(node)[3:])
        context.statistics.update(value for value in held if value is not None)
        _update_statistics_as_variables(op, node)


def _overwrites_statistics(node: ir.Node, main: ir.Graph) -> bool:
    """Whether onnxruntime would write a BatchNormalization's new statistics into its inputs."""
    if not is_training_batch_norm(node):
        return False
    returned = sum(value.is_graph_output() for value in node.outputs[1:])
    return returned < 2 or node.graph is not main


def _update_statistics_as_variables(op: Builder, node: ir.Node) -> None:
    op.scope = scope_of(node)
    y, *running = calls.call_rule(batch_norm, op, node)
    stored_by_hand = any(is_write(user) for value in node.outputs[1:] for user in value.consumers())
    for statistic, value in zip(walk.inputs(node)[3:], running, strict=True):
        if not stored_by_hand and variables.origin(statistic, op.model.graph) is not None:
            op["acdc::Assign"](statistic, value, outputs=0)
    op.replace(node, y, *running)


def _pair_inputs_with_outputs(model: ir.Model, context: Context) -> None:
    pairs: dict[ir.Value, ir.Value] = {}
    for request in context.options.state:
        for variable, following in _matching_pairs(model.graph, request):
            if pairs.setdefault(variable, following) is not following:
                raise Error(f"--state pairs the input {variable.name!r} with two outputs.")
    known, shapes = dict(interface.state_pairs(model)), Shapes(model)
    implied = implied_sizes(shapes)
    ordinary = [value for value in model.graph.inputs if value not in pairs]
    for variable, following in pairs.items():
        if known.get(variable, following) is not following:
            raise Error(f"{variable.name!r} is already paired with {known[variable].name!r}.")
        if variable not in known:
            _check_pair(variable, following)
            if not variable.is_initializer():
                zeros = _zeros(variable, following, ordinary, shapes, implied)
                context.initial_state[walk.name(variable)] = zeros
    interface.extend_table(model, "state", {walk.name(v): f.name for v, f in pairs.items()})


def _matching_pairs(graph: ir.Graph, request: str) -> list[tuple[ir.Value, ir.Value]]:
    """The pairs for `past.*=present.*`, where each star stands for the same on both sides."""
    source, equals, target = (part.strip() for part in request.partition("="))
    if not equals or source.count("*") != target.count("*"):
        raise Error(f"--state {request!r} is not INPUT=OUTPUT, with equally many stars in both.")
    pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))))
    outputs = {walk.name(value): value for value in graph.outputs}
    pairs = []
    for value in graph.inputs:
        if match := pattern.fullmatch(walk.name(value)):
            pieces = zip(target.split("*"), [*match.groups(), ""], strict=True)
            name = "".join(fixed + matched for fixed, matched in pieces)
            if name not in outputs:
                raise Error(
                    f"--state pairs the input {value.name!r} with {name!r}, which is no output."
                    + did_you_mean(name, outputs)
                )
            pairs.append((value, outputs[name]))
    if not pairs:
        hint = did_you_mean(source, map(walk.name, graph.inputs))
        raise Error(f"--state {source!r} matches no input.{hint}")
    return pairs


def _check_pair(variable: ir.Value, following: ir.Value) -> None:
    held, given = variable.shape, following.shape
    if not isinstance(variable.type, ir.TensorType) or held is None:
        raise Error(f"--state needs {variable.name!r} to be a tensor with a declared shape.")
    fits = given is None or (
        len(held) == len(given)
        and all(
            a == b or min(a, b) < 0
            for a, b in zip(held, given, strict=True)
            if isinstance(a, int) and isinstance(b, int)
        )
    )
    if not fits or following.type not in (None, variable.type):
        raise Error(
            f"--state pairs {variable.name!r}, a {printer.type_text(variable.type, held)}, with "
            f"{following.name!r}, a {printer.type_text(following.type, given)}. Export the model "
            "with one type for both, and a dynamic axis where the state grows."
        )


def _zeros(
    variable: ir.Value,
    following: ir.Value,
    ordinary: list[ir.Value],
    shapes: Shapes,
    implied: dict[str, int],
) -> ir.TensorProtocol:
    """A state's first value. An axis that grows has length 0, and another open one length 1."""
    assert variable.shape is not None
    assert variable.dtype is not None
    shared = {shapes.symbols.name(n) for value in ordinary for n in shapes[value].shape or ()}
    before, after = shapes[variable].shape or (), shapes[following].shape

    def length(axis: int, declared: int | ir.SymbolicDim) -> int:
        size = before[axis]
        if isinstance(size, int):
            return size
        if (name := shapes.symbols.name(size)) in implied:
            return implied[name]
        if after is not None and size in shapes.symbols.terms(after[axis]):
            return 0
        if (name and name in shared) or (after is not None and after[axis] == size):
            return 1
        renamed = following.shape is not None and following.shape[axis] != declared
        return 0 if renamed and name else 1

    lengths = [length(axis, declared) for axis, declared in enumerate(variable.shape)]
    limits.check_made(f"the state {variable.name!r}", lengths, variable.dtype.numpy().itemsize)
    if variable.dtype.is_string():
        return ir.StringTensor(np.zeros(lengths, "S"))
    return ir.Tensor(np.zeros(lengths, variable.dtype.numpy()))
