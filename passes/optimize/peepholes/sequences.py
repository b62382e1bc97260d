"""What reads a sequence of known length takes its tensors, and the sequence is then dead."""

from collections.abc import Callable
from typing import Any

from acdc.ir.build.expr import Expr
from acdc.ir.errors import Error
from acdc.passes.decompositions.rules import sequences
from acdc.passes.optimize.peepholes.table import peephole


def _if_known(rule: Callable[..., Expr]) -> Callable[..., Expr | None]:
    def replace(*inputs: Any, **settings: Any) -> Expr | None:
        try:
            return rule(*inputs, **settings)
        except Error:
            return None

    return replace


peephole(lambda op, s, position: op.SequenceAt(s, position))(_if_known(sequences.sequence_at))
peephole(lambda op, s: op.SequenceLength(s))(_if_known(sequences.sequence_length))
peephole(lambda op, s, *, axis, new_axis: op.ConcatFromSequence(s, axis=axis, new_axis=new_axis))(
    _if_known(sequences.concat_from_sequence)
)
