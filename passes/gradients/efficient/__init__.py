"""Forms in which the step of a language model keeps little, on onnxruntime's CPU and CUDA.

Attention and the output layer with its loss each become one op before they are differentiated, and
a Loop over blocks afterwards. Neither then holds more than one block's scores. On a GPU, a Loop or
a size that depends on the data would make the host wait, so the forms there have neither.
"""

from collections.abc import Callable, Container
from functools import partial

import onnx_ir as ir

from acdc.ir import edges, exporters, ops, schemas, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder, scope_of
from acdc.ir.shapes import infer_anew
from acdc.passes.config.options import Options
from acdc.passes.context import Context
from acdc.passes.gradients.efficient import attention, elementwise, norms, packing, products, scores
from acdc.passes.gradients.path import Path
from acdc.passes.optimize.patterns import Pattern, Rewriter, is_pinned
from acdc.passes.optimize.peepholes.idle import same_type
from acdc.passes.policy.suitability import Demands, are_met, provider_of

_EMITTED = """
    Add ArgMax Cast Concat ConstantOfShape CumSum Div Equal Expand Flatten Gather GatherElements
    Gemm Greater Identity If Less Log Loop MatMul Max Min Mul Neg NonZero Not Or Pad Range
    ReduceMax ReduceMean ReduceSum Reshape ScatterElements ScatterND Shape Size Slice Softmax Split
    Sqrt Squeeze Sub Sum Transpose Unsqueeze Where
"""
DEMANDS = Demands(_EMITTED.split(), providers=["cpu", "cuda"], is_dynamic=True)
_EXPANSIONS = {
    schemas.NORMALIZE: norms.expanded,
    schemas.SILU: elementwise.expanded_silu,
    schemas.ATTEND: attention.expanded,
    schemas.ROW_LOSSES: scores.expanded,
    schemas.PACK: packing.expanded_pack,
    schemas.UNPACK: packing.expanded_unpack,
}
_IDLE_CAST = Pattern(lambda op, x: op.Cast(x, ...), same_type, shared=True)
_FINISHED = "acdc.finished"
_FUSIBLE = {"Conv", "ConvTranspose", "Erf", "MatMulInteger", "Tanh"}
_OWN_CODES = {("MatMulIntegerToFloat", 0), ("DequantizeLinear", 2)}
"""The rows of `--precision int8`, and the zero points of a 4-bit matrix."""


def suits(model: ir.Model, options: Options) -> bool:
    """Whether to use these forms: for a decoder or with `--recompute`, where the policy allows.

    Short sequences are faster whole. A decoder's are long, and half of its scores are hidden.
    """
    loss, gradient = options.loss, options.gradient
    if loss is None or gradient.derivative != "gradient" or gradient.split or gradient.per_example:
        return False
    has_cache = any(exporters.names_cache(walk.name(value)) for value in model.graph.inputs)
    is_wanted = loss.predicts_next_token or has_cache or gradient.recompute
    return is_wanted and gradient.precision != "float16" and are_met(DEMANDS, options)


def pack(model: ir.Model, context: Context) -> None:
    """Packs the tokens of a model that is known to be causal, unless its rows affect each other."""
    options = context.options
    if not (options.is_causal and context.loss and are_met(packing.DEMANDS, options)):
        return
    effects = context.effects(model)
    if any(effects.of(n) or n.op_type == "DynamicQuantizeLinear" for n in walk.nodes(model.graph)):
        return
    op = Builder(model)
    op.shapes.learn_forced_sizes()
    y, target = context.loss.scores, context.loss.target
    if y and target and packing.pack_tokens(op, y, target):
        infer_anew(model)


def fuse(op: Builder, path: Path, pinned: Container[ir.Value], options: Options) -> bool:
    """Fuses attention, norms and the output layer's loss. Returns whether the graph changed."""
    changed, nodes, is_on_gpu = False, path.nodes(op.model.graph), idioms.tuned_for(op) == "cuda"
    is_short = options.longest is not None and options.longest <= attention.SHORT
    fuse_attention = partial(attention.fuse, in_blocks=not (is_on_gpu or is_short))
    finders: dict[str, Callable[..., bool]] = {"Softmax": fuse_attention, "LogSoftmax": scores.fuse}
    for node in nodes:
        if find := finders.get(node.op_type):
            op.scope = scope_of(node)
            changed |= find(op, node, path, pinned)
            op.take(())
        elif ops.key_of(node) == ("", "Mul") and node.graph:
            op.scope = scope_of(node)
            changed |= elementwise.rewrite_rotation(op, node, pinned)

    def stays(node: ir.Node) -> bool:
        is_judged = any(ops.key_of(n) == schemas.ROW_LOSSES for n in node.outputs[0].consumers())
        return node.outputs[0] in pinned or edges.has_edges(node) or is_judged

    rewriter = Rewriter(op, stays)
    patterns = [*norms.PATTERNS, _IDLE_CAST, elementwise.SILU, products.OF_MATRICES]
    changed |= rewriter.apply(patterns, [node for node in nodes if node.graph]) > 0
    if changed:
        op.model.opset_imports[schemas.ACDC] = 1
    return changed


def for_evaluation(op: Builder, context: Context) -> None:
    """Gives a model that only computes its loss and its accuracy those forms that help there."""
    if context.loss and context.loss.scores and provider_of(context.options) == "cpu":
        scores.judge_in_blocks(op, context.loss.scores)
    expand_fused_ops(op)
    finish(op, context)


def expand_fused_ops(op: Builder) -> None:
    for node in [node for node in op.model.graph if ops.key_of(node) in _EXPANSIONS]:
        op.scope = scope_of(node)
        op.replace(node, *_EXPANSIONS[ops.key_of(node)](op, node))


def finish(op: Builder, context: Context) -> None:
    """Removes transposes and idle casts, as onnxruntime's much slower optimizer would."""
    effects, loss = context.effects(op.model), context.options.loss
    rewriter = Rewriter(op, lambda node: is_pinned(node, effects))
    rewriter.apply([*products.PATTERNS, _IDLE_CAST], op.model.graph)
    op.model.meta[_FINISHED] = loss is not None and loss.predicts_next_token


def needs_no_optimizer(model: ir.Model) -> bool:
    """Whether `finish` has left nothing that onnxruntime would fuse or fold with any gain."""

    def is_foldable(node: ir.Node) -> bool:
        stored = [value.const_value for value in walk.inputs(node)]
        is_kept = node.op_type in ("DequantizeLinear", "Shape") or None in stored
        return not is_kept and any(x and x.size >= products.LARGE for x in stored)

    def is_fusible(node: ir.Node) -> bool:
        if node.op_type == "QuantizeLinear":
            return any((n.op_type, index) not in _OWN_CODES for n, index in node.outputs[0].uses())
        return node.op_type in _FUSIBLE

    return bool(model.meta.get(_FINISHED)) and not any(
        is_fusible(node) or is_foldable(node) for node in model.graph
    )
