"""Infers facts on demand: by our rules where we have one, else by the op's ONNX schema."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import starmap

import onnx
import onnx_ir as ir

from acdc.ir import audited, exporters, schemas, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.control_flow import is_if, is_loop
from acdc.ir.shapes import bodies, containers, contents, forced, standard
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.fused import FUSED_RULES
from acdc.ir.shapes.memory import memory_of
from acdc.ir.shapes.rules import RULES, Shape
from acdc.ir.shapes.sizes import Size
from acdc.ir.variables import Variables

# ONNX's inference reads an open size as 0 in some ops, such as Attention. These do not.
_SOUND_ON_SYMBOLS = {
    *("ArgMax", "ArgMin", "Compress", "Gather", "GatherElements", "GatherND", "Gemm", "NonZero"),
    *("GlobalAveragePool", "GlobalMaxPool", "LayerNormalization", "Pad", "Range", "Shape", "Size"),
    *("Split", "Squeeze", "Tile", "TopK", "Transpose", "Unsqueeze"),
}

# A node that cannot run, such as a Gather past the end in a branch never taken, proves nothing.
_ILL_FORMED = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ir.serde.SerdeError,  # a size beyond 64 bits
    IndexError,
    TypeError,  # more inputs than one of onnxruntime's ops takes
    ValueError,
    ZeroDivisionError,
)

NEVER_EMPTY = "acdc.never_empty"
"""In the `meta` of an input that only acdc feeds, and always with elements."""
_FORCING_ROUNDS = 4
"""How often to look for forced sizes. One equality may show the next."""
_OPEN = ir.SymbolicDim(None)


class Shapes:
    """`shapes[value]` is what is proven about a value. Edits must not change what it has seen."""

    def __init__(self, model: ir.Model) -> None:
        self._memory = memory_of(model)
        self.symbols = self._memory.symbols
        self.model = model
        self._variables = Variables(model)
        shared = None if self._variables.all else self._memory.shared  # a write changes a fact
        self._facts: dict[ir.Value, Fact] = {} if shared is None else shared
        self._loops: dict[ir.Graph, ir.Node] = {}
        self._has_all_loops = False

    def __getitem__(self, value: ir.Value) -> Fact:
        facts = self._facts
        if known := facts.get(value):
            return known
        pending = [value]
        while pending:
            current = pending.pop()
            if current in facts:
                continue
            node = current.producer()
            may_be_stored = node is None or node.op_type == "Constant"
            if may_be_stored and (tensor := stored_tensor(current)) is not None:
                facts[current] = self._stored(current, tensor)
            elif node is None:
                facts[current] = self._memory.resolved(self._memory.canonical(self._input(current)))
            elif missing := [v for v in _premises(node) if v is not None and v not in facts]:
                pending += [current, *missing]
            else:
                for output, fact in zip(node.outputs, self._infer(node), strict=True):
                    facts.setdefault(output, self._memory.resolved(fact))
        return facts[value]

    def learn_forced_sizes(self) -> None:
        """Take as equal the sizes without which the outputs cannot be computed.

        So a mask that is added to the scores is proven not to lengthen them, by the product with
        the values that follows. This forgets what was assumed.
        """
        nodes = walk.needed_for(self.model.graph, self.model.graph.outputs)
        for _ in range(_FORCING_ROUNDS):
            if not sum(starmap(self.symbols.equate, forced.inner_sizes(nodes, self.__getitem__))):
                break
            self._facts.clear()
        for before, after in forced.volumes(nodes, self.__getitem__):
            self.symbols.equate_volumes(before, after)

    def assume(self, value: ir.Value, like: Fact) -> None:
        """Record a type and shape that hold by construction."""
        known = self._facts.get(value)
        if known is None or known.contents is None:
            self._facts[value] = like if like.contents is None else replace(like, contents=None)

    def learn(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        """Record what a node was computed to give."""
        self._facts[value] = self._memory.stored(tensor)

    def declaration(self, value: ir.Value) -> ir.Shape | None:
        """The proven shape as a file declares it, with the inputs' names for their sizes."""
        shape = self[value].shape
        if shape is None:
            return None
        return ir.Shape([n if isinstance(n, int) else self.symbols.name(n) for n in shape])

    def description(self, value: ir.Value) -> ir.Shape | None:
        """The proven shape for people to read, with the file's own names for the other sizes."""
        proven, given = self.declaration(value), value.shape
        if proven is None or given is None or len(given) != len(proven):
            return proven
        pairs = zip(proven, given, strict=True)
        return ir.Shape([m if n == _OPEN and not isinstance(m, int) else n for n, m in pairs])

    def is_misinferred(self, node: ir.Node) -> bool:
        """Whether ONNX's inference, which onnxruntime believes, contradicts the proof."""
        claimed, proven = self._claimed(node), self[node.outputs[0]].shape
        if claimed is None or proven is None or len(claimed) != len(proven):
            return claimed is not None
        given = self._input_sizes(node)
        return any(
            isinstance(n, int) or n in given or self.symbols.is_free(n)
            for m, n in zip(claimed, proven, strict=True)
            if isinstance(m, int) and m != n
        )

    def is_misnamed(self, node: ir.Node) -> bool:
        """Whether ONNX's inference hands on an input's open size where the proof does not."""
        pairs = zip(self._claimed(node) or (), self[node.outputs[0]].shape or (), strict=False)
        given = self._input_sizes(node)
        return any(m != n and m in given and not isinstance(m, int) for m, n in pairs)

    def _input_sizes(self, node: ir.Node) -> set[Size]:
        return {size for value in walk.inputs(node) for size in self[value].shape or ()}

    def _claimed(self, node: ir.Node) -> Shape | None:
        schema = schemas.of(node, self.model.opset_imports)
        inputs = [None if value is None else self[value] for value in node.inputs]
        if schema is None or schema.standard is None or any(x and not x.type for x in inputs):
            return None
        try:
            return self._onnx_facts(node, schema.standard, inputs)[0].shape
        except _ILL_FORMED:
            return None

    def _stored(self, value: ir.Value, tensor: ir.TensorProtocol) -> Fact:
        fact = self._memory.stored(tensor)
        return fact if self._variables.of(value) is None else replace(fact, contents=None)

    def _fits_its_opset(self, loop: ir.Node) -> bool:
        return loop.op_type == "Loop" or (loop.version or self.model.opset_imports[""]) > 8

    def _suppose(self, guess: Mapping[ir.Value, Fact]) -> bodies.Facts:
        """Assumes facts about a body's inputs, and forgets what followed from an earlier guess."""
        for home in {value.graph for value in guess if value in self._facts}:
            for graph in walk.graphs(home) if home else ():
                for value in walk.values(graph):
                    self._facts.pop(value, None)
        self._facts.update(guess)
        return self.__getitem__

    def _loop_of(self, body: ir.Graph | None) -> ir.Node | None:
        if body is None or body is self.model.graph:
            return None
        if body not in self._loops and not self._has_all_loops:
            self._has_all_loops = True
            for node in filter(is_loop, walk.nodes(self.model.graph)):
                self._loops |= dict.fromkeys(walk.bodies(node) * self._fits_its_opset(node), node)
        return self._loops.get(body)

    def _input(self, value: ir.Value) -> Fact:
        loop = self._loop_of(value.graph)
        if loop is not None and loop.graph is not None and is_loop(loop):
            bodies.enter(self.symbols, loop, self.__getitem__, self._suppose)
            return self._facts[value]
        if value.const_value is not None and not value.is_graph_input():
            unread = value.const_value
            return Fact(ir.TensorType(unread.dtype), tuple(unread.shape.numpy()))
        is_tensor = isinstance(value.type, ir.TensorType)
        if value.graph is not self.model.graph or value.shape is None or not is_tensor:
            return self._declared(value)

        def size(axis: int, declared: int | ir.SymbolicDim) -> Size:
            if isinstance(declared, int) and declared >= 0:
                return declared
            name = exporters.size_name(declared)
            return self.symbols.fed((value, axis), name, not value.meta.get(NEVER_EMPTY))

        return Fact(value.type, tuple(starmap(size, enumerate(value.shape))))

    def _declared(self, value: ir.Value) -> Fact:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return Fact(value.type, element_rank=None if value.shape is None else len(value.shape))
        return Fact(value.type, tuple(self.symbols.fresh() for _ in value.shape))

    def _infer(self, node: ir.Node) -> list[Fact]:
        inputs = list(map(self._facts.get, node.inputs))  # type: ignore[arg-type]
        schema = schemas.of(node, self.model.opset_imports)
        # Where an input's type is unknown, or the op is not the standard's, declarations count.
        if schema and schema.is_plain and all([x is None or x.type for x in inputs]):  # noqa: C419
            return self._memory.answer(node, schema, inputs, partial(self._derive, node, inputs))
        return self._derive(node, inputs)

    def _derive(self, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
        if is_if(node):
            if (condition := inputs[0] and inputs[0].integers) and len(condition) == 1:
                taken = walk.attribute(node, "then_branch" if condition[0] else "else_branch")
                return [self[value] for value in taken.outputs]
            ends = zip(*(branch.outputs for branch in walk.bodies(node)), strict=False)
            return [bodies.either(self.symbols, self[a], self[b]) for a, b in ends]
        if is_loop(node) and self._fits_its_opset(node):
            (body,) = walk.bodies(node)
            if self._facts.keys().isdisjoint(body.inputs):  # it may have joined the model lately
                self._loops[body] = node
            for value in body.inputs:
                self[value]  # settles the guesses before anything is built on them
            found = bodies.leave(self.symbols, node, self.__getitem__)
            return [self._or_declared(*pair) for pair in zip(found, node.outputs, strict=False)]
        schema = schemas.of(node, self.model.opset_imports)
        if (node.domain, node.op_type) in (schemas.CUSTOM_GRADIENT, schemas.GRADIENT):
            return [replace(fact or Fact(), contents=None) for fact in inputs[-len(node.outputs) :]]
        if schema is None or walk.bodies(node):
            return [self._declared(value) for value in node.outputs]
        if node.domain == schemas.ACDC and (node.domain, node.op_type) not in FUSED_RULES:
            return [self._state_op(node, inputs[0] or Fact()) for _ in node.outputs]
        typed = [Fact(_type_by_constraint(schema, i, inputs)) for i in range(len(node.outputs))]
        if (rule := FUSED_RULES.get((node.domain, node.op_type))) and not audited.novelty(node):
            with suppress(*_ILL_FORMED):
                if (found := list(rule(self.symbols, node, *inputs)))[0].type:
                    return found[: len(typed)] + typed[len(found) :]
        if schema.standard is None:
            declared = map(self._declared, node.outputs)
            return [d if d.type else fact for d, fact in zip(declared, typed, strict=True)]
        with suppress(*_ILL_FORMED):
            return self._standard(node, schema.standard, inputs, typed)
        return typed

    def _or_declared(self, fact: Fact, value: ir.Value) -> Fact:
        return self._declared(value) if fact.type is None else fact

    def _state_op(self, node: ir.Node, x: Fact) -> Fact:
        if node.op_type in ("StopGradient", "AllReduce") or x.shape is None:
            return x
        # A write may have changed a size that the variable leaves open.
        return Fact(
            x.type, tuple(n if isinstance(n, int) else self.symbols.fresh() for n in x.shape)
        )

    def _standard(
        self,
        node: ir.Node,
        schema: onnx.defs.OpSchema,
        inputs: Sequence[Fact | None],
        typed: list[Fact],
    ) -> list[Fact]:
        rule = None if node.domain else RULES.get(node.op_type)
        shape = rule(self.symbols, node, *inputs) if rule else None
        if shape is None or any(fact.type is None for fact in typed):
            found = self._ask_onnx(node, schema, inputs)
            typed = [f if f.type else t for f, t in zip(found, typed, strict=True)]
        if shape is not None:
            typed = [Fact(fact.type, shape) for fact in typed]
        if not node.domain:
            with suppress(*_ILL_FORMED):
                if (known := contents.evaluate(self.symbols, node, inputs, typed[0])) is not None:
                    typed[0] = replace(typed[0], contents=known)
            if typed[0].constant is None or len(typed) > 1:
                typed = contents.computed(
                    node, schemas.of(node, self.model.opset_imports), inputs, typed
                )
            typed[0] = containers.refine(self.symbols, node, inputs, typed[0])
        return typed

    def _ask_onnx(
        self, node: ir.Node, schema: onnx.defs.OpSchema, inputs: Sequence[Fact | None]
    ) -> list[Fact]:
        if any(fact is not None and fact.type is None for fact in inputs):
            return [Fact(value.type) for value in node.outputs]
        if node.op_type == "Squeeze" and inputs[-1] and inputs[-1].shape == (0,) and inputs[1:]:
            inputs = [inputs[0], None]  # for the kernel, an empty list of axes is none
        facts = self._onnx_facts(node, schema, inputs)
        is_static = all(x is None or x.shape is None or x.static_shape is not None for x in inputs)
        if is_static or node.op_type in _SOUND_ON_SYMBOLS or node.op_type.startswith("Reduce"):
            return facts
        unchanged = inputs[0].shape if inputs[0] else None
        return [fact if fact.shape == unchanged else self._rank_only(fact) for fact in facts]

    def _onnx_facts(
        self, node: ir.Node, schema: onnx.defs.OpSchema, inputs: Sequence[Fact | None]
    ) -> list[Fact]:
        symbol_names: dict[Size, str] = {}
        operands = [
            None if fact is None else standard.Operand.of(fact, symbol_names) for fact in inputs
        ]
        found = standard.infer(node, schema, operands)
        sizes = {name: size for size, name in symbol_names.items()}
        return [self._from_proto(proto, sizes) for proto in found]

    def _rank_only(self, fact: Fact) -> Fact:
        shape = None if fact.shape is None else tuple(self.symbols.fresh() for _ in fact.shape)
        return Fact(fact.type, shape)

    def _from_proto(self, proto: onnx.TypeProto, sizes: dict[str, Size]) -> Fact:
        if proto.HasField("map_type") or proto.sequence_type.elem_type.HasField("map_type"):
            return Fact(ir.OpaqueType(name="map"))
        shape: Shape | None = None
        if proto.tensor_type.HasField("shape"):
            shape = tuple(
                dim.dim_value
                if dim.HasField("dim_value") and dim.dim_value >= 0
                else sizes.get(dim.dim_param) or self.symbols.fresh()
                for dim in proto.tensor_type.shape.dim
            )
        return Fact(ir.serde.deserialize_type_proto_for_type(proto), shape)


def _premises(node: ir.Node) -> Sequence[ir.Value | None]:
    if not (held := walk.bodies(node)):
        return node.inputs
    branches = held if is_if(node) else []
    return [*walk.operands(node), *(value for branch in branches for value in branch.outputs)]


def _type_by_constraint(
    schema: schemas.Schema, index: int, inputs: Sequence[Fact | None]
) -> ir.TypeProtocol | None:
    """The type of an input that shares the output's type variable."""
    output = schema.output(index)
    for position, fact in enumerate(inputs):
        parameter = schema.input(position)
        if output and parameter and fact and fact.type and output.type_variable:  # noqa: SIM102
            if parameter.type_variable == output.type_variable:
                return fact.type
    return None
