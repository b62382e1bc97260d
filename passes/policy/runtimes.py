"""Whether a target's runtime runs a node."""

import onnx_ir as ir

from acdc.ir import ops, schemas
from acdc.ir.shapes import Shapes
from acdc.passes.config.runtime import Runtime
from acdc.passes.policy.basic_optimizer import Remains
from acdc.passes.policy.kernels import missing_kernel
from acdc.passes.policy.lists import lists_of


def objection(
    runtime: Runtime, node: ir.Node, shapes: Shapes, remains: Remains | None = None
) -> str | None:
    if ops.key_of(node) == ("", "Constant"):
        return None
    if runtime.kernels is not None and (lack := missing_kernel(runtime.kernels, node, shapes)):
        return lack
    lists = lists_of(runtime.deny, (runtime.allow,))
    if lists.objection(ops.key_of(node)):
        return f"{runtime} is not known to run {ops.name_of(node)}{runtime.caveat}"
    denied = lists.denied_forms(node, shapes)
    if denied and remains:
        lost = _lost_traits(node, shapes, remains)
        denied = [form for form in denied if lost.isdisjoint(form.traits)]
    return next((f"{runtime} does not run {form}{runtime.caveat}" for form in denied), None)


def _lost_traits(node: ir.Node, shapes: Shapes, remains: Remains) -> set[str]:
    """The `computed` traits that a node loses because onnxruntime folds those inputs."""
    schema = schemas.of(node, shapes.model.opset_imports)
    inputs = [(schema and schema.input(i), value) for i, value in enumerate(node.inputs) if value]
    computed = {formal.name for formal, v in inputs if formal and v not in remains.constants}
    return {f"computed={one.name}" for one, _ in inputs if one and one.name not in computed}
