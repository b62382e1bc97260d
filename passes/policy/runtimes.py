"""Whether a target's runtime runs a node."""

import onnx_ir as ir

from acdc.ir import ops
from acdc.ir.shapes import Shapes
from acdc.passes.config.runtime import Runtime
from acdc.passes.policy.kernels import missing_kernel
from acdc.passes.policy.lists import lists_of


def objection(runtime: Runtime, node: ir.Node, shapes: Shapes) -> str | None:
    if ops.key_of(node) == ("", "Constant"):
        return None
    if runtime.kernels is not None and (lack := missing_kernel(runtime.kernels, node, shapes)):
        return lack
    lists = lists_of(runtime.deny, (runtime.allow,))
    if lists.objection(ops.key_of(node)):
        return f"{runtime} is not known to run {ops.name_of(node)}{runtime.caveat}"
    denied = lists.denied_forms(node, shapes)
    return next((f"{runtime} does not run {form}{runtime.caveat}" for form in denied), None)
