"""The vector for a text, made of an encoder's output as its folder says."""

from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import exporters, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.names import Namer
from acdc.passes.training.pooling import pooled, unit
from acdc.passes.weights.roles import LITERAL
from acdc.runtime.objectives.task_spec import TaskSpec


def embedding(op: Builder, y: Expr, spec: TaskSpec) -> Expr:
    if y.rank == 2:
        return y
    if _is_in_the_graph(spec):
        return op(next(v for v in op.model.graph.outputs if v.name == exporters.SENTENCE_EMBEDDING))
    x, sentences = idioms.widened(op, pooled(op, y, spec.declared_pooling)), spec.model.sentences
    for layer in sentences.layers if sentences else ():
        if layer is None:
            x = unit(op, x)
            continue
        parts = (_frozen(op, part, x) for part in (layer.weight, layer.bias) if part is not None)
        x = op[layer.activation](op.Gemm(x, *parts, transB=1))
    return x


def described(spec: TaskSpec) -> str:
    """Describes the embedding, for the plan."""
    if spec.model.rank == 2 or _is_in_the_graph(spec):
        return "the model's own embedding"
    if spec.declared_pooling:
        return f"{spec.declared_pooling} pooling"
    return "mean pooling, since the folder names none (see --pooling)"


def _is_in_the_graph(spec: TaskSpec) -> bool:
    """Whether to use the graph's own pooled output, as when the folder declares no pooling."""
    outputs = [value.name for value in spec.model.model.graph.outputs]
    is_asked_for = spec.model.output == outputs[0] and not spec.declared_pooling
    return is_asked_for and exporters.SENTENCE_EMBEDDING in outputs


def _frozen(op: Builder, array: NDArray[Any], like: Expr) -> ir.Value:
    """Stores an array under a name that marks it as no weight, since its file is not rewritten."""
    graph = op.model.graph
    name = Namer(map(walk.name, graph.initializers.values())).fresh(f"dense{LITERAL}")
    tensor = ir.tensor(array.astype((like.dtype or ir.DataType.FLOAT).numpy()), name=name)
    graph.register_initializer(value := ir.val(name, tensor.dtype, array.shape, const_value=tensor))
    return value
