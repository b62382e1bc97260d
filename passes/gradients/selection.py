"""From the names that the user gave to the values of the graph."""

from collections.abc import Container
from fnmatch import fnmatchcase

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error, did_you_mean, some
from acdc.passes.context import Context
from acdc.passes.gradients import weights

_SHAPE_ONLY = ("Shape", "Size")


class Values:
    """The values of the main graph, by name."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._by_name = {walk.name(value): value for value in walk.values(graph) if value.name}

    def named(self, name: str, flag: str) -> ir.Value:
        if name in self._by_name:
            return self._by_name[name]
        if node := next((n for n in self._graph if n.name == name and n.outputs), None):
            hint = f" That is a node, whose output is {node.outputs[0].name!r}."
        elif any(v.name == name for g in walk.graphs(self._graph) for v in walk.values(g)):
            hint = " It is inside a branch or a loop; name a value of the main graph."
        else:
            outputs = [walk.name(value) for value in self._graph.outputs]
            hint = did_you_mean(name, self._by_name) or f" The outputs are {outputs[:8]}."
        raise Error(f"{flag} {name!r} matches no value.{hint} See `acdc show --values '*'`.")

    def sources(self, upstream: Container[ir.Value], context: Context) -> list[ir.Value]:
        """An exact name matches any value, a glob only weights; the default is all that matter."""
        candidates = [v for v in self._graph.initializers.values() if weights.is_candidate(v)]
        adapters = [v for name in context.adapters if (v := self._by_name[name]) in upstream]
        if context.adapters and not adapters:
            raise Error("the target depends on no layer that --lora matches.")
        if not context.options.wrt and not adapters:
            found = _weights([value for value in candidates if value in upstream], context)
            if not found:
                inputs = [walk.name(value) for value in self._graph.inputs]
                raise Error(
                    f"the target depends on no weight. Give --wrt; the inputs are {inputs}."
                    + self._constants_hint()
                )
            return found
        chosen: list[ir.Value] = []
        for pattern in context.options.wrt:
            if pattern in self._by_name or not any(wildcard in pattern for wildcard in "*?["):
                chosen.append(self.named(pattern, "--wrt"))
                continue
            matching = [value for value in candidates if fnmatchcase(walk.name(value), pattern)]
            if not (found := _weights(matching, context)):
                raise Error(
                    f"--wrt {pattern!r} matches no weight."
                    f"{did_you_mean(pattern, map(walk.name, candidates))} A glob matches weights "
                    "only: see `acdc show --weights`, or give a value's exact name."
                    + ("" if candidates else self._constants_hint())
                )
            chosen += found
        if set(adapters).isdisjoint(chosen):  # --wrt adds to them, unless it chooses among them
            chosen += adapters
        for value in chosen:
            context.report.skipped_weights.pop(walk.name(value), None)
        return list(dict.fromkeys(chosen))

    def _constants_hint(self) -> str:
        """Some exporters, such as Paddle's, store every weight in a Constant node."""
        held = [
            name
            for name, value in self._by_name.items()
            if value.producer() and (tensor := stored_tensor(value)) is not None
            if tensor.dtype.is_floating_point() and len(tensor.shape) > 1
        ]
        hint = " Constant nodes, such as {}, are no weights until they are made initializers: see "
        return hint.format(some(held)) + "docs/gradients.md." if held else ""


def _weights(candidates: list[ir.Value], context: Context) -> list[ir.Value]:
    found = []
    for value in candidates:
        if role := weights.other_role(value):
            context.report.skipped_weights[walk.name(value)] = role
            continue
        found.append(value)
        users = dict.fromkeys(
            n for n, _ in weights.final_uses(value) if n.op_type not in _SHAPE_ONLY
        )
        if len(users) > 1:
            context.report.shared_weights[walk.name(value)] = [ops.describe(node) for node in users]
    return found
