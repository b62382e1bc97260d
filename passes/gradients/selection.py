"""From the names that the user gave to the values of the graph."""

from collections.abc import Container, Iterable
from functools import cached_property

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error, did_you_mean, some
from acdc.ir.variables import before_identities
from acdc.passes.context import Context
from acdc.passes.weights import naming, roles, stores

_SHAPE_ONLY = ("Shape", "Size")
_QUANTIZED, _CONSTANT = "a quantized weight", "a Constant node"
_REMEDIES = {
    _QUANTIZED: "Quantized weights cannot be trained: train the float model, and then quantize it.",
    _CONSTANT: "They seem to be constants of the code. To train one, give --wrt its exact name.",
}


class Values:
    """The values of the main graph, by name."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._graph = model, model.graph
        self._by_name = {walk.name(v): v for v in walk.values(model.graph) if v.name}

    def named(self, name: str, flag: str) -> ir.Value:
        if name in self._by_name:
            return self._by_name[name]
        if len(found := [v for v, names in self._names.items() if name in names.own]) == 1:
            return found[0]
        if node := next((n for n in self._graph if n.name == name and n.outputs), None):
            hint = f" That is a node, whose output is {node.outputs[0].name!r}."
        elif any(v.name == name for g in walk.graphs(self._graph) for v in walk.values(g)):
            hint = " It is inside a branch or a loop; name a value of the main graph."
        else:
            outputs = [walk.name(value) for value in self._graph.outputs]
            known = [*self._by_name, *(names.own[0] for names in self._names.values())]
            hint = did_you_mean(name, known) or f" The outputs are {outputs[:8]}."
        raise Error(f"{flag} {name!r} matches no value.{hint} See `acdc show --values '*'`.")

    def target(self, name: str) -> ir.Value:
        return unzipped(self.named(name, "--grad"))

    def sources(self, upstream: Container[ir.Value], context: Context) -> list[ir.Value]:
        """Returns the values to differentiate by: what `--wrt` matches, or else all weights.

        An exact name matches any value, and a glob only weights. Adapters and a new head replace
        the default.
        """
        adapters = [v for name in context.added.adapters if (v := self._by_name[name]) in upstream]
        if context.added.adapters and not adapters:
            raise Error("the target depends on no layer that --lora matches.")
        matched: list[ir.Value] = []
        if not context.options.gradient.wrt and not adapters and not context.added.head:
            matched = [value for value in self._stored if _is_needed(value, upstream)]
            if not (chosen := _weights(matched, context)):
                inputs = [walk.name(value) for value in self._graph.inputs]
                raise Error(
                    f"the target depends on no weight that can be trained.{_frozen(matched)} "
                    f"Give --wrt; the inputs are {inputs}."
                )
        else:
            chosen = [
                v
                for one in context.options.gradient.wrt
                for v in self._match(one, matched, context)
            ]
        if set(adapters).isdisjoint(chosen):  # --wrt adds to them, unless it chooses among them
            chosen += adapters
        chosen += (self._by_name[name] for name in context.added.head)
        for value in chosen:
            context.report.skipped_weights.pop(walk.name(value), None)
        taken = set(chosen)
        if frozen := _frozen(value for value in dict.fromkeys(matched) if value not in taken):
            context.warn(frozen.strip())
        return _as_before(list(dict.fromkeys(chosen)), context)

    def _match(self, pattern: str, matched: list[ir.Value], context: Context) -> list[ir.Value]:
        """Returns the values that a pattern selects. `matched` gains all stored matches."""
        if pattern in self._by_name:
            return [self._by_name[pattern]]
        matched += (found := naming.matching(pattern, self._names))
        if not found and not any(wildcard in pattern for wildcard in "*?["):
            return [self.named(pattern, "--wrt")]
        if weights := _weights(found, context):
            return weights
        known = (names.own for value, names in self._names.items() if roles.is_weight(value))
        hint = _frozen(found) or naming.nearest(pattern, known)
        raise Error(
            f"--wrt {pattern!r} matches no weight.{hint} A glob matches weights only: see "
            "`acdc show --weights`, or give a value's exact name."
        )

    @cached_property
    def _stored(self) -> list[ir.Value]:
        """The weights, and all that a user could take for one."""
        own = self._graph.initializers.values()
        constants = stores.constants(self._model).items()
        return [
            *(value for value in own if roles.is_candidate(value) or roles.quantized_uses(value)),
            *(value for value, tensor in constants if tensor.size > 1),
        ]

    @cached_property
    def _names(self) -> dict[ir.Value, naming.Names]:
        return {value: naming.names_of(value) for value in self._stored}


def unzipped(value: ir.Value) -> ir.Value:
    """The tensor of scores behind a classifier's list of dicts, or else the value itself."""
    node = before_identities(value).producer()
    is_zipped = node is not None and ops.key_of(node) == ("ai.onnx.ml", "ZipMap")
    return walk.inputs(node)[0] if node and is_zipped else value


def first_float_output(model: ir.Model, scalar: bool = False) -> str:
    for value in model.graph.outputs:
        if unzipped(value) is not value and not scalar:
            return walk.name(value)
        is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
        if is_float and not (scalar and value.shape is not None and len(value.shape)):
            return walk.name(value)
    if scalar:
        raise Error("the model has no scalar output that could be its loss. Give --loss.")
    raise Error("the model has no float output. Name its logits with --grad.")


def _is_needed(value: ir.Value, upstream: Container[ir.Value]) -> bool:
    return value in upstream or any(n.outputs[0] in upstream for n in roles.quantized_uses(value))


def _role(value: ir.Value) -> str | None:
    """What a stored tensor is, if it is no weight."""
    if value.const_value is not None and roles.quantized_uses(value):
        return _QUANTIZED
    return roles.other_role(value) or (_CONSTANT if value.producer() else None)


def _weights(stored: list[ir.Value], context: Context) -> list[ir.Value]:
    found = []
    for value in stored:
        if role := _role(value):
            context.report.skipped_weights[walk.name(value)] = role
            continue
        found.append(value)
        users = dict.fromkeys(n for n, _ in roles.final_uses(value) if n.op_type not in _SHAPE_ONLY)
        if len(users) > 1:
            context.report.shared_weights[walk.name(value)] = [ops.describe(node) for node in users]
    return found


def _frozen(stored: Iterable[ir.Value]) -> str:
    """Returns sentences on the tensors that look like a layer's weights, and get no gradient."""
    groups: dict[str, list[str]] = {role: [] for role in _REMEDIES}
    for value in stored:
        role = _role(value)
        if role == _QUANTIZED or (role == _CONSTANT and _is_in_a_layer(value)):
            groups[role].append(naming.names_of(value).own[0])
    return "".join(
        f" Left frozen: {some(found, 3)}. {_REMEDIES[role]}"
        for role, found in groups.items()
        if found
    )


def _is_in_a_layer(value: ir.Value) -> bool:
    """Whether a constant is a layer's parameter. A norm's and a gathered vector do not count."""
    is_vector = (tensor := stored_tensor(value)) is not None and len(tensor.shape) == 1
    layers = (n.op_type for n, i in roles.final_uses(value) if roles.layer_part(n, i))
    return any(
        "Normalization" not in kind and not (is_vector and kind == "Gather") for kind in layers
    )


def _as_before(chosen: list[ir.Value], context: Context) -> list[ir.Value]:
    """Keeps only the weights that a resumed checkpoint trains, and warns of the others."""
    resumed = context.options.gradient.resumed
    if resumed is None or not (left := [v for v in chosen if v.name not in resumed]):
        return chosen
    context.warn(
        f"The checkpoint does not train {some(map(walk.name, left), 3)}, so neither does this run. "
        "A new run would."
    )
    return [value for value in chosen if value.name in resumed]
