"""Decompositions that only some policies permit, and that those then prefer."""

import math
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from acdc.ir import families, ops, schemas, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr, Results
from acdc.ir.constants import Unread, stored_tensor
from acdc.ir.element_types import holds_all, idle_signs, narrowed
from acdc.ir.errors import Error
from acdc.ir.schemas import OpKey
from acdc.passes.decompositions.registry import Decomposition
from acdc.passes.decompositions.rules.elements import element_type, is_float
from acdc.passes.decompositions.rules.quantization import unpacked_by_arithmetic
from acdc.passes.decompositions.rules.transcendental import erf_by_tanh

_T = ir.DataType
_NARROW_TYPES_SINCE = 21
_KEEP_VALUES = families.MOVING | families.COMPARING | families.CHOOSING
_WRAP_AROUND = {
    "Abs",
    "Add",
    "CumSum",
    "Div",
    "Mod",
    "Mul",
    "Neg",
    "ReduceSum",
    "Relu",
    "Sign",
    "Sub",
}
"""The ops that give the same in a wider integer, once their result is cast back."""
_SINGULAR = ("Div", "Exp", "Log", "Pow", "Reciprocal", "Sqrt")
_ARITHMETIC = ("Abs", "Add", "Cast", "Mul", "Neg", "Sub")
_LONGEST_FORMULA = 6


def permitted(
    assume_finite: bool, opset: int | None, has_runtime: bool
) -> dict[OpKey, list[Decomposition]]:
    """The extra decompositions that a policy permits. `opset` is the latest allowed."""
    rules: dict[OpKey, list[Decomposition]] = defaultdict(list)
    for domain in ("", "com.microsoft") if has_runtime else ():
        rules[domain, "Gelu"].append(Decomposition(closest_gelu, True, max_error=2e-6))
    if assume_finite:
        rules["", "Where"].append(Decomposition(where_by_arithmetic))
        rules["", "IsNaN"].append(Decomposition(never))
    if opset is not None and opset < _NARROW_TYPES_SINCE:
        rules["com.microsoft", "MatMulNBits"].append(Decomposition(unpacked_by_arithmetic))
    return dict(rules)


@cache
def in_other_types(key: OpKey, denied: ir.DataType) -> list[Decomposition]:
    """Decompositions that run an op in another type than the one on which it is denied."""
    others = _other_types(key[1], denied) if schemas.history(key) else []
    return [_in_type(key, denied, other) for other in others]


def _other_types(op_type: str, dtype: ir.DataType) -> list[ir.DataType]:
    if dtype.is_floating_point():
        return [_T.FLOAT] * (dtype != _T.FLOAT and holds_all(_T.FLOAT, dtype))
    if dtype == _T.INT64:
        return [_T.INT32]
    others = [_T.INT32, _T.INT64, _T.FLOAT][
        : 3 if op_type in _KEEP_VALUES else 2 * (op_type in _WRAP_AROUND)
    ]
    return [other for other in others if other != dtype and holds_all(other, dtype)]


def _in_type(key: OpKey, denied: ir.DataType, other: ir.DataType) -> Decomposition:
    schema = schemas.history(key)[-1]

    def rule(op: Builder, *inputs: Expr | None, outputs: int, **settings: Any) -> Results:
        given, changed = list(inputs), set()
        for index, x in enumerate(inputs):
            parameter = schema.input(index)
            if x is not None and x.dtype == denied and parameter and parameter.allows(other):
                changed.add(parameter.type_variable)
                known, idle = x.constant, idle_signs(key, index)
                given[index] = (
                    op.Cast(x, to=other) if known is None else op(narrowed(known, other, idle))
                )
        results = op[ops.display_name(key)](*given, outputs=outputs, **settings)
        parameters = map(schema.output, range(outputs))
        return tuple(
            idioms.cast(op, y, denied) if parameter and parameter.type_variable in changed else y
            for y, parameter in zip(results, parameters, strict=True)
        )

    rule.__name__ = f"in_{other.name.lower()}"
    return Decomposition(rule)


def closest_gelu(op: Builder, x: Expr, *, approximate: str = "none") -> Expr:
    """Approximates GELU by a close fit of Erf. The tanh form's error adds up over layers."""
    if approximate != "none":
        raise Error("that is for the form with Erf")
    return x * 0.5 * (erf_by_tanh(op, x * math.sqrt(0.5)) + 1)


def where_by_arithmetic(op: Builder, condition: Expr, a: Expr, b: Expr) -> Results:
    if not is_float(a):
        raise Error("that is for floats")
    if needs_guard(a.value) or needs_guard(b.value):
        raise Error("it may be what keeps an infinity or a NaN out")
    return blend(op, idioms.cast(op, condition, a), a, b)


def needs_guard(side: ir.Value, steps: int = _LONGEST_FORMULA) -> bool:
    """Whether a value's formula may give an infinity or NaN, as Log(x) does beside a Where.

    Decompositions and gradients write such guards too, and no user has promised anything of those.
    """
    node = side.producer()
    if carries_infinity(side):
        return True
    if node is None or not steps or node.op_type not in (*_SINGULAR, *_ARITHMETIC):
        return False
    operands = walk.inputs(node)
    is_scaling = node.op_type == "Div" and stored_tensor(operands[1]) is not None
    if node.op_type in _SINGULAR and not is_scaling:
        return True
    return any(needs_guard(x, steps - 1) for x in operands)


def carries_infinity(value: ir.Value, steps: int = _LONGEST_FORMULA) -> bool:
    """Whether a value holds copies of a constant that is not finite, as a pool's padding is."""
    node = value.producer()
    if node is None or not steps or node.op_type not in (*families.MOVING, "ConstantOfShape"):
        return False
    tensors = walk.attribute(node, "value"), *map(stored_tensor, walk.inputs(node))
    return any(map(_is_not_finite, tensors)) or any(
        carries_infinity(x, steps - 1) for x in walk.inputs(node)
    )


def _is_not_finite(tensor: object) -> bool:
    if not isinstance(tensor, ir.TensorProtocol) or isinstance(tensor, Unread):
        return False
    return tensor.dtype.is_floating_point() and not np.isfinite(tensor.numpy()).all()


def blend(op: Builder, mask: Expr, a: Expr, b: Expr) -> Expr:
    """Picks `a` where the mask is 1, else `b`. Each must be finite, or a constant infinity."""

    def part(x: Expr, own: Expr) -> Expr:
        if not _is_not_finite(stored_tensor(x.value)):
            return x * own
        if x.constant is None or not np.isinf(x.constant).all():
            raise Error(f"a mask would let the infinities or NaNs of {x.value.name!r} through")
        # By overflow, since some runtimes divide by way of an estimate, and make NaN of 1 / 0.
        largest = op(np.sign(x.constant) * element_type(x).max, x) * own
        return largest + largest

    return part(a, mask) + part(b, 1 - mask)


def never(op: Builder, x: Expr) -> Results:
    return idioms.filled(op, idioms.shape_of(op, x), False, op(False))
