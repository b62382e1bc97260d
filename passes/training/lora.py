"""Low-rank adapters: a frozen layer `x @ W` gains `x @ A.T @ B.T`, and only A and B are trained."""

import glob
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import edits, exporters, functions, interface, names, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.constants import stored_tensor
from acdc.ir.errors import Error
from acdc.ir.files import data_files
from acdc.ir.ops import key_of
from acdc.ir.shapes import Fact
from acdc.passes.config.parts import Preparation
from acdc.passes.context import Added, Context, Factors
from acdc.passes.training import dynamic_layers, held
from acdc.passes.weights import naming

_PACKED = ("com.microsoft", "MatMulNBits")
_LAYERS = {("", "MatMul"), ("", "Gemm"), _PACKED, *dynamic_layers.PRODUCTS}
_EXACT = ("Identity", "Transpose")
_ROUNDING = ("Cast", "DequantizeLinear", "QuantizeLinear")
MARK = held.MARK
_SCOPE = "/lora"


@dataclass(frozen=True)
class Layer:
    """A node that multiplies its first input with a stored matrix."""

    node: ir.Node
    weight: ir.Value
    route: tuple[ir.Node, ...]
    """The nodes between the two."""
    rows_are_outputs: bool
    inputs: int
    outputs: int
    last: ir.Node
    """The node that gives its result in floats."""

    @property
    def x(self) -> ir.Value:
        """The layer's input, in floats."""
        is_dynamic = key_of(self.node) in dynamic_layers.PRODUCTS
        x = dynamic_layers.float_input(self.node) if is_dynamic else self.node.inputs[0]
        assert x is not None
        return x

    @cached_property
    def names(self) -> list[str]:
        """The names that `--lora` may match: the module's, the weight's, then the node's."""
        weight, modules = naming.names_of(self.weight), exporters.modules_of(self.node)
        known = (
            *(modules or weight.layers),
            *weight.own,
            self.node.name,
            self.node.outputs[0].name,
        )
        return list(dict.fromkeys(filter(None, known)))


@dataclass(frozen=True)
class Adapter:
    """The names of one weight's factors. Layers that share the weight share the adapter."""

    a: str
    b: str
    scale: str
    layers: tuple[Layer, ...]

    @property
    def weight(self) -> str:
        return walk.name(self.layers[0].weight)

    def initial(self, wanted: Preparation) -> Factors:
        """Returns the first factors: A is Gaussian and B is zero, so nothing changes yet."""
        layer, rank = self.layers[0], wanted.rank
        noise = np.random.default_rng(zlib.crc32(ascii(self.a).encode()))
        a = noise.standard_normal((rank, layer.inputs)) / np.sqrt(layer.inputs)
        scale = (wanted.lora_alpha or rank) / rank
        return self.fitted(Factors(a, np.zeros((layer.outputs, rank)), scale))

    def fitted(self, factors: Factors) -> Factors:
        layer, (a, b, scale) = self.layers[0], factors
        if (a.shape[1:], b.shape) != ((layer.inputs,), (layer.outputs, len(a))):
            raise Error(
                f"{layer.names[0]!r} has {layer.inputs} inputs and {layer.outputs} outputs, but "
                f"its adapter has the shapes {list(a.shape)} and {list(b.shape)}. "
                "Is it another model's?"
            )
        dtype = np.float64 if _tensor(layer.weight).dtype == ir.DataType.DOUBLE else np.float32
        return Factors(a.astype(dtype, copy=False), b.astype(dtype, copy=False), scale)

    def arrays(self, factors: Factors) -> dict[str, NDArray[Any]]:
        """Returns the factors by name, as a state and a file of adapters hold them."""
        scale = {self.scale: np.array(factors.scale, factors.a.dtype)} if factors.scale != 1 else {}
        return {self.a: factors.a, self.b: factors.b} | scale

    @property
    def can_merge(self) -> bool:
        """Whether the weight is in floats, and nothing but these layers would see it change."""
        route = {node for layer in self.layers for node in layer.route}
        ends = {(layer.node, 1) for layer in self.layers}
        values = [self.layers[0].weight, *(node.outputs[0] for node in route)]
        return (
            all(key_of(layer.node) != _PACKED for layer in self.layers)
            and all(node.op_type in _EXACT for node in route)
            and _tensor(values[0]).dtype.is_floating_point()
            and not any(value.is_graph_output() for value in values)
            and all(n in route or (n, i) in ends for value in values for n, i in value.uses())
        )


def lora(model: ir.Model, context: Context) -> None:
    wanted, loaded = context.options.preparation, context.loaded
    if not wanted.lora and not loaded:
        return
    chosen = {
        one: one.fitted(loaded[one.weight]) if one.weight in loaded else one.initial(wanted)
        for one in adapters(model, wanted.lora or list(map(glob.escape, loaded)))
    }
    attach(model, chosen)
    context.added.adapters = [name for adapter in chosen for name in (adapter.a, adapter.b)]
    context.added.scales = [one.scale for one, x in chosen.items() if x.scale != 1]
    context.report.adapters = list(context.added.adapters)


def layers(model: ir.Model) -> Iterator[Layer]:
    """Yields the layers that can be adapted, outside functions."""
    return filter(None, map(layer_of, walk.nodes(model.graph)))


def adapters(model: ir.Model, patterns: Sequence[str]) -> list[Adapter]:
    functions.inline(model, lambda node: key_of(node) in _LAYERS)
    names.settle(model)
    every = list(layers(model))

    for pattern in patterns:
        if not any(naming.fits(pattern, layer.names) for layer in every):
            hint = naming.nearest(pattern, (layer.names for layer in every))
            raise Error(
                f"--lora {pattern!r} matches no layer that multiplies with a stored matrix."
                f"{hint} See `acdc show --weights`."
            )
    groups: dict[tuple[ir.Value, bool], list[Layer]] = {}
    for layer in every:
        if any(naming.fits(pattern, layer.names) for pattern in patterns):
            groups.setdefault((layer.weight, layer.rows_are_outputs), []).append(layer)
    namer = names.Namer(v.name for graph in walk.graphs(model.graph) for v in walk.values(graph))
    found = []
    for (weight, _), group in groups.items():
        a, b, scale = (namer.fresh(f"{weight.name}{MARK}{part}") for part in ("A", "B", "scale"))
        found.append(Adapter(a, b, scale, tuple(group)))
    return found


def attach(model: ir.Model, chosen: Mapping[Adapter, Factors]) -> None:
    """Puts each adapter beside its layers, as a branch."""
    op = Builder(model)
    held.record(model, chosen.values())
    for adapter, factors in chosen.items():
        interface.require_ir_version(model, 4)  # before that, each initializer is an input
        stored = [_store(model.graph, *entry) for entry in adapter.arrays(factors).items()]
        for layer in adapter.layers:
            _add_branch(op, layer, *stored)


def detach(model: ir.Model, added: Added) -> dict[Adapter, Factors]:
    """Undoes `attach`, and returns the adapters. A branch that a user's pass changed stays."""
    found = attached(model, added)
    for frozen in (layer.last.outputs[0] for adapter in found for layer in adapter.layers):
        total = frozen.consumers()[0].outputs[0]
        edits.succeed(total, frozen)
        edits.remove_unused(total)
    return found


def attached(model: ir.Model, added: Added) -> dict[Adapter, Factors]:
    """The adapters that stand in the model as `attach` made them."""
    stored, found = model.graph.initializers, {}
    branches: dict[ir.Value, list[Layer]] = defaultdict(list)
    scales: dict[ir.Value, ir.Value] = {}
    for layer in layers(model) if added.adapters else ():
        if ends := _branch_ends(layer):
            branches[ends[0]].append(layer)
            scales |= dict.fromkeys(ends[:1] * (len(ends) > 2), ends[-1])
    for a, b in zip(added.adapters[::2], added.adapters[1::2], strict=True):
        if a not in stored or not (group := branches[stored[a]]):
            continue
        scale = scales.get(stored[a])
        factor = 1.0 if scale is None else float(_tensor(scale).numpy())
        factors = Factors(_tensor(stored[a]).numpy(), _tensor(stored[b]).numpy(), factor)
        name = f"{a.rpartition(MARK)[0]}{MARK}scale" if scale is None else walk.name(scale)
        found[Adapter(a, b, name, tuple(group))] = factors
    return found


def _branch_ends(layer: Layer) -> list[ir.Value]:
    """Returns A, B and any scale, if the layer has a branch as `attach` made it."""
    frozen, ends = layer.last.outputs[0], set()
    if len(users := frozen.consumers()) != 1 or users[0].op_type != "Add":
        return []
    pending = [users[0].outputs[0]]
    for value in pending:
        if value.is_initializer() and MARK in walk.name(value):
            ends.add(value)
        elif value is not frozen and value is not layer.x:
            if (node := value.producer()) is None or f"{_SCOPE}/" not in (node.name or ""):
                return []
            pending += walk.inputs(node)
    return sorted(ends, key=walk.name)


def merge(model: ir.Model, chosen: Mapping[Adapter, Factors]) -> None:
    """Adds each adapter to its weight where that is possible, and attaches the others."""
    held.record(model, (factors for adapter, factors in chosen.items() if adapter.can_merge))
    branches = {adapter: factors for adapter, factors in chosen.items() if not adapter.can_merge}
    for adapter in (adapter for adapter in chosen if adapter not in branches):
        layer, (a, b, scale) = adapter.layers[0], chosen[adapter]
        stored, change = _tensor(layer.weight).numpy(), (b * scale) @ a
        merged = stored + (change if layer.rows_are_outputs else change.T)
        tensor = ir.tensor(merged.astype(stored.dtype, copy=False), name=layer.weight.name)
        data_files.hold(layer.weight.producer() or layer.weight, tensor)
    attach(model, {adapter: factors.folded() for adapter, factors in branches.items()})


def layer_of(node: ir.Node) -> Layer | None:
    if key_of(node) not in _LAYERS:
        return None
    is_dynamic = key_of(node) in dynamic_layers.PRODUCTS
    if (last := dynamic_layers.last_node(node) if is_dynamic else node) is None:
        return None
    weight, route = walk.inputs(node)[1], []
    flipped = bool(walk.attribute(node, "transB", 0))
    while (maker := weight.producer()) and _passes_on(maker):
        if maker.domain not in ("", "com.microsoft"):
            return None
        if maker.op_type == "Transpose":
            flipped ^= tuple(walk.attribute(maker, "perm", (1, 0))) == (1, 0)
        route.append(maker)
        weight = walk.inputs(maker)[0]
    tensor = weight.const_value or stored_tensor(weight)
    if tensor is None or MARK in walk.name(weight):
        return None
    if key_of(node) == _PACKED:
        inputs, outputs = (walk.attribute(node, size) for size in "KN")
        return Layer(node, weight, (*route,), True, inputs, outputs, last)
    is_real = tensor.dtype.is_floating_point() or any(n.op_type in _ROUNDING for n in route)
    if len(tensor.shape) != 2 or not (is_real or is_dynamic):
        return None
    inputs, outputs = tensor.shape.numpy()[:: -1 if flipped else 1]
    return Layer(node, weight, (*route,), flipped, inputs, outputs, last)


def _passes_on(node: ir.Node) -> bool:
    """Whether a node only transposes, casts or rescales the weight that is its first input."""
    if node.op_type == "Mul" and (cast := walk.inputs(node)[0].producer()):
        return cast.op_type == "Cast" and walk.inputs(cast)[0].dtype == ir.DataType.INT8
    return node.op_type in (*_EXACT, *_ROUNDING)


def _tensor(weight: ir.Value) -> ir.TensorProtocol:
    tensor = weight.const_value or stored_tensor(weight)
    assert tensor is not None
    return tensor


def _store(graph: ir.Graph, name: str, array: NDArray[Any]) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def _add_branch(
    op: Builder, layer: Layer, a: ir.Value, b: ir.Value, scale: ir.Value | None = None
) -> None:
    node, last = layer.node, layer.last
    op.scope = scope_of(node) + _SCOPE
    frozen = ir.Value()
    names.propose(frozen, f"{last.outputs[0].name}/frozen")
    walk.graph_of(last).insert_before(last, edits.copy_node(last, last.inputs, [frozen]))
    if key_of(node) not in dynamic_layers.PRODUCTS:  # its type spares inferring all before it
        like = op(node.inputs[2 if key_of(node) == _PACKED else 1])
        for value in (layer.x, frozen):
            op.shapes.assume(value, Fact(like.fact.type))
    x = op(layer.x)
    low = idioms.cast(op, x, op(a))
    if walk.attribute(node, "transA", 0):
        low = op.Transpose(low, perm=[1, 0])
    low = idioms.scaled(low @ op.Transpose(a, perm=[1, 0]), walk.attribute(node, "alpha", 1.0))
    low = low if scale is None else low * scale
    op.replace(last, op(frozen) + idioms.cast(op, low @ op.Transpose(b, perm=[1, 0]), x))
