"""Makes the float model that is to be narrowed."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from acdc.ir import edits, functions, interface, names, opsets, walk
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.effects.table import is_random
from acdc.ir.errors import Error
from acdc.ir.quantized import is_quantized_op
from acdc.passes.config.keys import flag
from acdc.passes.config.options import Options
from acdc.passes.config.parts import Preparation
from acdc.passes.config.runtime import Runtime
from acdc.passes.context import Context
from acdc.passes.legalize.types.extremes import fit_masks
from acdc.passes.optimize.simplify import optimize
from acdc.passes.pipeline import Pipeline
from acdc.passes.quantize.layers import floats

_OPSET = 13
"""The first in which each channel can have its own scale."""
_AFTERWARDS = ("grad", "head", "lora")
_OF_THE_FLOATS = {"outputs": (), "cut": (), "pin": (), "strip": (), "preparation": Preparation()}


def stages(options: Options) -> tuple[Options, Options]:
    """The options for the float model, and those for the narrow one."""
    for name in filter(options.flag, _AFTERWARDS):
        raise Error(f"--quantize takes no {flag(name)}. Quantize first, and then use the result.")
    is_sized_later = options.cache_length is not None  # a cache is measured as it grows
    first = options.without_policy(kept=() if is_sized_later else ("shape",))
    first = replace(first, simplify=True, cache_length=None, state=(), embed_state=False)
    second = replace(options, **_OF_THE_FLOATS)  # type: ignore[arg-type]
    return first, second if is_sized_later else replace(second, shape=())


def with_fixed_weights(pipeline: Pipeline) -> Pipeline:
    return pipeline.insert_before("simplify", fix_weights)


def fix_weights(model: ir.Model, context: Context) -> None:
    """Turns weights that are also inputs, as some exporters list them, into constants."""
    functions.inline(model)
    state = {variable for variable, _ in interface.state_pairs(model)}
    inputs = model.graph.inputs
    weights = [
        value
        for value in inputs
        if (tensor := value.const_value) is not None and value not in state
        if tensor.dtype == ir.DataType.FLOAT and len(tensor.shape)
    ]
    if any(len(value.const_value.shape) > 1 for value in weights):  # type: ignore[union-attr]
        inputs[:] = [value for value in inputs if value not in weights]
        context.warn(f"{len(weights)} weights were optional inputs too, and are constants now.")


def prepare(model: ir.Model, type: str) -> None:
    """Checks and simplifies the float model, in place.

    Each value gets a unique name, since measurements are kept by name.
    """
    for node in walk.nodes(model.graph):
        if is_quantized_op(node):
            raise Error(f"it is quantized already: it has {node.op_type}. Give the float model.")
        if is_random(node):
            raise Error(
                f"--quantize compares runs, and {node.op_type} draws other numbers in each. "
                f"--cut {node.outputs[0].name} makes those an input."
            )
    if model.graph.outputs and interface.DONE in map(walk.name, model.graph.outputs):
        raise Error("--quantize takes a model without effects. Remove them with --strip.")
    interface.require_ir_version(model, 4)
    opsets.require(model, _OPSET)
    edits.hoist_all(model.graph)
    if type == "float16":
        fit_masks(model, Context(Options(runtimes=(Runtime(type, float16=True),))))
    elif type == "int8":
        _multiply_for_dividing(model)
    opsets.harmonize(model)
    names.settle(model)
    optimize(model, Context())
    edits.hoist_all(model.graph)
    names.settle(model)
    values = [value for graph in walk.graphs(model.graph) for value in walk.values(graph)]
    namer, seen = names.Namer(value.name for value in values), set[str | None]()
    for value in (value for value in values if value.name):
        value.name = namer.fresh(walk.name(value)) if value.name in seen else value.name
        seen.add(value.name)


def _multiply_for_dividing(model: ir.Model) -> None:
    """Turns division by a constant into multiplication, since no runtime divides codes.

    Divisions that a runtime fuses, as in a GELU, stay.
    """
    op = Builder(model)
    for node in [node for node in walk.nodes(model.graph) if node.op_type == "Div"]:
        x, divisor = walk.inputs(node)
        is_fused = any(user.op_type == "Erf" for user in node.outputs[0].consumers())
        is_fused |= any(maker.op_type == "MatMul" for maker in node.predecessors())
        if (known := floats(divisor)) is not None and known.size == 1 and known and not is_fused:
            op.scope = scope_of(node)
            op.replace(node, op(x) * np.asarray(1 / known))
