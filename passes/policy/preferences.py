"""The decompositions that suit what a policy has against a node."""

import onnx_ir as ir

from acdc.ir import ops
from acdc.ir.shapes import Shapes
from acdc.passes.config.options import Options
from acdc.passes.decompositions.optional import permitted
from acdc.passes.decompositions.registry import FOR_ATTRIBUTES, Decomposition
from acdc.passes.decompositions.search import Rules
from acdc.passes.policy.attributes import breaches
from acdc.passes.policy.lists import Policy


def preferences(options: Options, shapes: Shapes) -> Rules:
    by_op = permitted(Policy.of(options).typed, options.assume_finite, options.opset_limit)

    def preferred(node: ir.Node) -> list[Decomposition]:
        key = ops.key_of(node)
        broken = (limit for limit in options.attributes if any(breaches([limit], node, shapes)))
        mending = (
            rule for limit in broken for rule in FOR_ATTRIBUTES.get((key, limit.attribute), ())
        )
        return [*by_op.get(key, ()), *dict.fromkeys(mending)]

    return preferred
