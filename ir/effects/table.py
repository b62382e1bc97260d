"""The effect table. An effect is a kind and a resource; a node with none is pure.

Ordering, dead-code removal, common subexpressions and gradients all ask `Effects.of`:
- READ runs after the last write of its resource, and only if its value is used.
- WRITE runs exactly once, after the last write of its resource and every read since.
- RUN runs exactly once, in any order.
An op that nothing describes writes ANYTHING. A node with subgraphs has their effects.
"""

from collections.abc import Iterator
from enum import Enum
from functools import cache, cached_property
from typing import NamedTuple

import onnx_ir as ir

from acdc.ir import marks, schemas, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.effects import resources
from acdc.ir.effects.declarations import Declaration, Declarations
from acdc.ir.effects.resources import ANYTHING, BERNOULLI, RANDOM, SHARED, Resource
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.ops import describe, key_of
from acdc.ir.variables import Variables, is_identity, is_write

ASSERT = (schemas.ACDC, "Assert")

_RANDOM_OPS = {
    *(("", name) for name in ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike")),
    *(("", name) for name in ("RandomUniform", "RandomUniformLike")),
    *(("com.microsoft", name) for name in ("BiasDropout", "BitmaskBiasDropout", "BitmaskDropout")),
    ("com.microsoft", "Sampling"),
}


class Kind(Enum):
    READ = "reads"
    WRITE = "writes"
    RUN = "runs"


class Effect(NamedTuple):
    kind: Kind
    resource: Resource

    def __str__(self) -> str:
        if self.kind is Kind.RUN:
            return "draws random numbers" if self.resource == RANDOM else "runs in any order"
        on_chain = self.resource in (SHARED, BERNOULLI)
        return f"{'is on' if on_chain else self.kind.value} {self.resource.label}"


def is_random(node: ir.Node) -> bool:
    if key_of(node) != ("", "Dropout"):
        return key_of(node) in _RANDOM_OPS and marks.role(node) is None
    training = walk.input_at(node, 2)
    if training is None:
        return False
    fixed = stored_tensor(marks.ungated(training))
    return fixed is None or bool(fixed.numpy().any())


def is_training_batch_norm(node: ir.Node) -> bool:
    is_norm = key_of(node) == ("", "BatchNormalization")
    return is_norm and walk.attribute(node, "training_mode", 0) != 0


class Effects:
    """The effects of one model's nodes. Make a new one after the model was edited."""

    def __init__(self, model: ir.Model, declarations: Declarations) -> None:
        self._model = model
        self._lists = cache(declarations.lists)
        self._declaration = cache(declarations.of)
        self._is_plainly_pure = cache(self._judge_plainly_pure)
        self._variables = Variables(model)
        self._handles = resources.Handles(model)
        self._known: dict[ir.Node, tuple[Effect, ...]] = {}

    def of(self, node: ir.Node) -> tuple[Effect, ...]:
        if node not in self._known:
            if not self._variables.all and self._is_plain(node):
                return ()
            inner = (e for body in walk.bodies(node) for held in body for e in self.of(held))
            found = dict.fromkeys([*self._own(node), *self._on_variables(node), *inner])
            self._known[node] = tuple(
                effect
                for effect in found
                if effect.kind is not Kind.READ or Effect(Kind.WRITE, effect.resource) not in found
            )
        return self._known[node]

    def _is_plain(self, node: ir.Node) -> bool:
        is_pure_op = self._is_plainly_pure((node.domain, node.op_type))
        return is_pure_op and marks.role(node) != marks.Role.ASSERT

    def _judge_plainly_pure(self, key: schemas.OpKey) -> bool:
        """Whether every node of an op is pure, which spares most nodes the questions below."""
        history = schemas.history(key)
        if not history or key[0] or key in _RANDOM_OPS or self._declaration(key) is not None:
            return False
        has_body = any(a.type == ir.AttributeType.GRAPH for a in history[-1].attributes.values())
        return not has_body and key[1] != "Dropout"

    def must_run(self, node: ir.Node) -> bool:
        return any(effect.kind is not Kind.READ for effect in self.of(node))

    def only_draws(self, node: ir.Node) -> bool:
        """Whether nothing but the node's outputs can show that it ran."""
        return all(effect.resource in (RANDOM, BERNOULLI) for effect in self.of(node))

    def is_undeclared(self, node: ir.Node) -> bool:
        return self.declaration(node) is None and not self._is_described(node)

    def declaration(self, node: ir.Node) -> Declaration | None:
        if self._is_plain(node):
            return None
        key = ASSERT if marks.role(node) == marks.Role.ASSERT else key_of(node)
        if marks.role(node) is not None and key != ASSERT:
            return None
        if (declared := self._declaration(key)) is not None:
            return declared
        if self._lists(key) and (key == ASSERT or not self._is_described(node)):
            return Declaration(ordered=False)
        return Declaration() if key == ASSERT else None

    def _is_described(self, node: ir.Node) -> bool:
        # Functions that hold effects are inlined first, so those that remain are pure.
        return bool(schemas.history(key_of(node))) or node.op_identifier() in self._model.functions

    def _own(self, node: ir.Node) -> Iterator[Effect]:
        if is_random(node):
            yield Effect(Kind.RUN, RANDOM)
            if node.op_type == "Bernoulli" and self._has_duplicate_bernoullis:
                yield Effect(Kind.WRITE, BERNOULLI)
        if (declared := self.declaration(node)) is not None:
            yield from self._declared(node, declared)
        elif not self._is_described(node):
            yield Effect(Kind.WRITE, ANYTHING)

    def _declared(self, node: ir.Node, declared: Declaration) -> Iterator[Effect]:
        if declared.pure:
            return
        yield from (Effect(Kind.READ, self._resource(node, name)) for name in declared.reads)
        yield from (Effect(Kind.WRITE, self._resource(node, name)) for name in declared.writes)
        scope = declared.collective
        if isinstance(scope, str):
            within = self._resource(node, scope)
            chain = Resource(("collectives", within.key), f"the collectives of {within.label}")
            yield Effect(Kind.WRITE, ANYTHING if within == ANYTHING else chain)
        elif scope:
            yield Effect(Kind.WRITE, Resource("collectives", "the collectives"))
        if not declared.ordered:
            yield Effect(Kind.RUN, SHARED)
        elif not (declared.reads or declared.writes or isinstance(scope, str)):
            yield Effect(Kind.WRITE, SHARED)

    def _resource(self, node: ir.Node, declared: str) -> Resource:
        kind, _, which = declared.partition(":")
        if kind == "input" and which:
            if (handle := walk.input_at(node, int(which))) is not None:
                return self._handles.resolve(handle)
            hint = f" It has {len(node.inputs)} inputs, counted from 0."
        elif kind == "attribute" and which:
            if which in node.attributes:
                value = node.attributes[which].value
                return resources.named(value if isinstance(value, str | int) else repr(value))
            hint = did_you_mean(which, node.attributes) or f" It has {list(node.attributes)}."
        else:
            return resources.named(declared)
        raise Error(
            f"the effects of {describe(node)} name {declared!r}, which it does not have.{hint} "
            "Correct the declaration."
        )

    def _on_variables(self, node: ir.Node) -> Iterator[Effect]:
        if not self._variables.all or is_identity(node):
            return
        for index, handle in enumerate(node.inputs):
            if (variable := self._variables.of(handle)) is not None:
                kind = Kind.WRITE if index == 0 and is_write(node) else Kind.READ
                yield Effect(kind, resources.of_variable(variable))

    @cached_property
    def _has_duplicate_bernoullis(self) -> bool:
        return sum(key_of(node) == ("", "Bernoulli") for node in walk.nodes(self._model.graph)) > 1
