"""Booleans as zeros and ones, computed without any op that takes or gives a bool.

Arithmetic spreads a NaN, where a comparison gives false. ThresholdedRelu gives 0 for one, so it
stands for Relu wherever a value is neither proven nor assumed to be finite.
"""

import copy
import math
from collections.abc import Sequence

import onnx_ir as ir

from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.config.options import Options
from acdc.passes.decompositions.optional import blend, carries_infinity, needs_guard
from acdc.passes.decompositions.rules.elements import element_type, is_float
from acdc.passes.legalize.types.bounds import Bounds
from acdc.passes.legalize.types.stand_ins import StandIns
from acdc.passes.optimize.constants import readable
from acdc.passes.policy import Policy

_T = ir.DataType


class Masks:
    def __init__(self, op: Builder, options: Options) -> None:
        self._op, self._options = op, options
        self._types, self._bounds = StandIns(options), Bounds(op.shapes)
        self._assumes_finite = options.assume_finite
        self.was_careful = False
        """Whether `--assume-finite` would have given fewer nodes."""

    def of(self, node: ir.Node, inputs: Sequence[Expr | None]) -> Expr | None:
        """The result of an op that takes or gives only bools. Its inputs have their new types."""
        match "" if node.domain else node.op_type, [x for x in inputs if x is not None]:
            case "Not", [x]:
                return 1 - x
            case "And", [a, b]:
                return a * b
            case "Or", [a, b]:
                return a + b - a * b
            case "Xor", [a, b]:
                return self._op.Abs(a - b)
            case "Equal", [a, b]:
                return self._for_numbers(1 - self._differ(a, b), a, b)
            case ("Greater", [a, b]) | ("Less", [b, a]):
                return self._exceeds(a, b)
            case ("LessOrEqual", [a, b]) | ("GreaterOrEqual", [b, a]):
                return self._for_numbers(1 - self._exceeds(a, b), a, b)
            case "IsNaN", [x]:
                return 1 - self._is_number(x)
            case "Where", [mask, a, b]:
                is_guard = needs_guard(a.value) or needs_guard(b.value)
                return (self._assuming_nothing() if is_guard else self)._choose(mask, a, b)
        return None

    def nonzero(self, x: Expr) -> Expr:
        if self._is_finite(x):
            return self._as_mask(x, is_signed=True)
        return 1 - self._for_numbers(1 - self._differ(x, self._op(0, x)), x)

    def _assuming_nothing(self) -> "Masks":
        if not self._assumes_finite:
            return self
        careful = copy.copy(self)
        careful._assumes_finite = False
        return careful

    def _as_mask(self, x: Expr, is_signed: bool = False) -> Expr:
        op, dtype = self._op, self._types[_T.BOOL]
        may_vanish = is_float(x) or dtype.is_integer()  # in a cast
        signs = idioms.cast(op, op.Sign(x), dtype) if may_vanish else op.Sign(op.Cast(x, to=dtype))
        mask = op.Abs(signs) if is_signed else signs
        self._bounds.known[mask.value] = 1
        return mask

    def _differ(self, a: Expr, b: Expr) -> Expr:
        if self._is_finite(a, b):
            return self._as_mask(a - b, is_signed=True)
        return self._as_mask(self._positive_part(self._op.Abs(a - b)))

    def _exceeds(self, a: Expr, b: Expr) -> Expr:
        if not is_float(a):  # the difference may wrap around, but never to zero
            return self._differ(self._op.Max(a, b), b)
        return self._as_mask(
            self._op.Relu(a - b) if self._is_finite(a, b) else self._positive_part(a - b)
        )

    def _is_number(self, x: Expr) -> Expr:
        if self._is_finite(x):
            return idioms.filled(
                self._op, idioms.shape_of(self._op, x), 1, self._op(0, self._types[_T.BOOL])
            )
        return self._as_mask(self._positive_part(self._op.Abs(x) + 1))

    def _for_numbers(self, mask: Expr, *operands: Expr) -> Expr:
        for x in operands:
            mask = mask if self._is_finite(x) else mask * self._is_number(x)
        return mask

    def _positive_part(self, x: Expr) -> Expr:
        if x.dtype == _T.DOUBLE or Policy(self._options).denies(("", "ThresholdedRelu")):
            advice = ": pass --assume-finite to accept that" * (not self._options.assume_finite)
            raise Error(f"it may meet a NaN or an infinity{advice}")
        self.was_careful = True
        return self._op.ThresholdedRelu(x, alpha=0.0)

    def _choose(self, mask: Expr, a: Expr, b: Expr) -> Expr:
        op, share = self._op, idioms.cast(self._op, mask, a)
        if all(self._is_finite(x) or _is_infinity(x) for x in (a, b)):
            return blend(op, share, a, b)
        index_type = next((t for t in (_T.INT32, _T.INT64) if not self._types.forbids(t)), None)
        if index_type is None or (fact := (a * b * share).fact).static_shape is None:
            return self._kept(a, share) + self._kept(b, 1 - share)
        self.was_careful = True
        picks, *sides = (op.Reshape(op.Expand(x, fact.static_shape), [1, -1]) for x in (mask, b, a))
        chosen = op.GatherElements(op.Concat(*sides, axis=0), idioms.cast(op, picks, index_type))
        return idioms.reshape(op, chosen, op(fact.static_shape, idioms.INT64))

    def _kept(self, x: Expr, share: Expr) -> Expr:
        """Gives `x` where the share is 1, and 0 elsewhere. Zero by zero restores a chosen NaN."""
        if self._is_finite(x):
            return x * share
        numbers = self._positive_part(x * share) - self._positive_part(-(x * share))
        return numbers + 0 / (1 - share * (1 - idioms.cast(self._op, self._is_number(x), x)))

    def _is_finite(self, *operands: Expr) -> bool:
        if any(element_type(x).is_string() for x in operands):
            raise Error("it works on strings")
        checked = (x.value for x in operands if is_float(x) and not self._is_promised(x.value))
        return all(self._bounds.of(value) < math.inf for value in checked)

    def _is_promised(self, value: ir.Value) -> bool:
        """Whether `--assume-finite` covers a value. It does not outweigh what constants show."""
        return self._assumes_finite and readable(value) is None and not carries_infinity(value)


def _is_infinity(x: Expr) -> bool:
    return x.constant is not None and bool((abs(x.constant) == math.inf).all())
