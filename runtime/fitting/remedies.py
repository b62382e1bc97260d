"""The rules of a policy that might keep a fault away, the narrowest first."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.passes.config.forms import OpForm
from acdc.passes.policy.traits import traits
from acdc.runtime.fitting.blame import Blame, Blamer
from acdc.runtime.fitting.generalize import Traits, distinctions, weakness
from acdc.runtime.fitting.runners import REFUSES

Rules = Mapping[str, Any]
"""The keys of a [policy]."""

USUAL_TYPES = ("float", "float16", "double", "int64", "int32", "int8", "uint8", "bool")
ONLY_FLOATS: Rules = {"types": ["float"]}
OPSETS = (21, 17, 13)
_SIBLINGS, _FORMS, _SUSPECTS = 4, 3, 6


def joined(rules: Rules, more: Rules) -> dict[str, Any]:
    both = {**rules, **more}
    for key in both.keys() & {"deny", "avoid"}:
        both[key] = sorted({*rules.get(key, ()), *more.get(key, ())})
    if "types" in rules and "types" in more:
        both["types"] = [name for name in rules["types"] if name in more["types"]]
    return both


def remedies(blamer: Blamer, blame: Blame | None) -> Iterator[Rules]:
    whole = blamer.whole
    yield {"simplify": True}
    culprits = blame.culprit.nodes if blame else []
    if not blame or any(whole.varying.isdisjoint(node.outputs) for node in culprits):
        yield {"unpack_weights": True}
    if len(culprits) == 1:
        yield from [{"write_defaults": True}] * (blame is not None and blame.fault.kind == REFUSES)
        yield from ({"deny": [str(form)]} for form in _forms(blamer, culprits[0]))
    inner = list(walk.nodes(culprits))
    every = [ops.name_of(node) for node in walk.nodes(whole.nodes)]
    rarest = sorted(dict.fromkeys(map(ops.name_of, inner)), key=every.count)
    yield from ({"deny": [name]} for name in rarest[:_SUSPECTS])
    around = list(walk.nodes(blame.setting.nodes if blame else whole.nodes))
    facts = [whole.shapes[v] for node in around for v in (*walk.inputs(node), *node.outputs)]
    held = [fact.dtype.name.lower() for fact in facts if fact.dtype]
    highest = max((len(fact.shape or ()) for fact in facts), default=0)
    yield from ({"max_rank": rank} for rank in (5, 4) if highest > rank)
    for name in sorted(set(held) - {"float", "int32"}):
        yield {"types": [kept for kept in dict.fromkeys((*USUAL_TYPES, *held)) if kept != name]}
    if "int32" in held:
        yield ONLY_FLOATS
    opset = whole.model.opset_imports.get("", 0)
    yield from ({"max_opset": limit} for limit in OPSETS if opset > limit)
    if len(culprits) == 1:  # other nodes of the op may have no replacement
        own = traits(culprits[0], whole.shapes)
        yield {"deny": [str(OpForm(ops.name_of(culprits[0]), own))]}


def _forms(blamer: Blamer, culprit: ir.Node) -> Iterator[OpForm]:
    """Yields the forms to deny, which spare the other nodes of the culprit's op that work."""
    whole = blamer.whole
    own = traits(culprit, whole.shapes)
    kinds = {
        traits(n, whole.shapes): n for n in whole.nodes if ops.key_of(n) == ops.key_of(culprit)
    }
    nearest = sorted(kinds.keys() - {own}, key=lambda other: (len(other ^ own), sorted(other)))
    passing: list[Traits] = [
        other for other in nearest[:_SIBLINGS] if not blamer.shows([kinds[other]], False)
    ]
    found = distinctions(own, passing)
    if not passing:  # then the op itself is as likely a cause, unless it is used in an unusual way
        found = (one for one in found if len(one) == 1 and weakness(*one) <= 2)
    return (OpForm(ops.name_of(culprit), one) for one in islice(found, _FORMS))
