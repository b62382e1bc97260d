"""What a narrow type does and a wider one does not: integers wrap around, and casts round."""

import onnx_ir as ir

from acdc.ir import families, origins, walk
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.legalize.types import uses
from acdc.passes.legalize.types.spans import Spans

_NEVER_WRAP = {
    *families.MOVING,
    *families.CHOOSING,
    *("Bernoulli", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "ConstantOfShape", "Div", "EyeLike"),
    *("Mod", "OneHot", "Range", "ReduceMean", "Relu", "Sign", "Unique"),
}
_WITNESS = "acdc.witness_of_rounding"
_SHOW_ROUNDING = families.COMPARING | {"Cast", "CastLike", "Ceil", "Floor", "Round"}


def wrapped(op: Builder, spans: Spans, new: Expr, old: ir.Value) -> Expr:
    """Wraps `new`, which stands for `old` in a wider integer, into the range of the old type."""
    node, fact, wide = old.producer(), op.shapes[old], new.dtype
    if node is None or node.op_type in _NEVER_WRAP or not (narrow := fact.dtype) or not wide:
        return new
    if not (narrow.is_integer() and wide.is_integer()) or narrow.bitwidth >= wide.bitwidth:
        return new
    if node.op_type.startswith("Scatter") and walk.attribute(node, "reduction", "none") == "none":
        return new
    source = op(node.inputs[0]).dtype if node.op_type in ("Cast", "CastLike") else None
    if source is not None and source.is_floating_point():
        return new  # the standard says nothing of a float that does not fit
    if source is not None and _holds_sizes(op(node.inputs[0])):
        return new
    if (span := spans.unwrapped(old)) and span.fits(narrow):
        return new
    lowest = int(narrow.min)
    rest = op.Mod(new - lowest if lowest else new, 2**narrow.bitwidth)
    return rest + lowest if lowest else rest


def _holds_sizes(x: Expr) -> bool:
    """Whether `x` holds sizes of tensors, which are taken to fit in 32 bits."""
    contents = x.fact.contents
    return contents is not None and x.constant is None and None not in contents.ravel().tolist()


def witness_of_rounding(cast: ir.Node) -> str | None:
    """Names the user's node that would show a cast's rounding, such as a cast back to float.

    A cast before arithmetic only picks its precision, and more of that does no harm.
    """
    if origins.given_op(cast) not in ("Cast", "CastLike"):
        return None
    if not cast.meta.get(_WITNESS):  # it is kept, since retyping the later nodes hides it
        ends = (node for use in cast.outputs[0].uses() for node, _ in uses.ends(use))
        shown = (origins.blame(node) for node in ends if origins.given_op(node) in _SHOW_ROUNDING)
        cast.meta[_WITNESS] = next(shown, None)
    found: str | None = cast.meta[_WITNESS]
    return found
