"""The decompositions that suit what a policy has against a node."""

import onnx_ir as ir

from acdc.ir import ops, walk
from acdc.ir.shapes import Shapes
from acdc.passes.config.options import Options
from acdc.passes.decompositions.optional import in_other_types, permitted
from acdc.passes.decompositions.registry import FOR_TRAITS, Decomposition
from acdc.passes.decompositions.search import Rules
from acdc.passes.policy.attributes import breaches
from acdc.passes.policy.lists import Policy


def preferences(options: Options, shapes: Shapes) -> Rules:
    by_op = permitted(options.assume_finite, options.opset_limit, bool(options.runtimes))
    policy = Policy(options)

    def preferred(node: ir.Node) -> list[Decomposition]:
        key, denied = ops.key_of(node), list(policy.denied_forms(node, shapes))
        broken = [one.attribute for one in options.attributes if any(breaches([one], node, shapes))]
        broken += (trait.partition("=")[0] for form in denied for trait in sorted(form.traits))
        types = [] if walk.bodies(node) else [form.dtype for form in denied if form.dtype]
        retyped = (rule for dtype in types for rule in in_other_types(key, dtype))
        mending = (rule for trait in broken for rule in FOR_TRAITS.get((key, trait), ()))
        return list(dict.fromkeys([*by_op.get(key, ()), *mending, *retyped]))

    return preferred
