"""The activations that a recurrent op names, differentiated by the rules of their own ops."""

from acdc.ir import walk
from acdc.ir.build import calls
from acdc.ir.build.expr import Expr
from acdc.ir.ops import key_of
from acdc.passes.decompositions.rules.recurrent.activations import Gate
from acdc.passes.gradients.registry import RULES


def back(gate: Gate, g: Expr) -> Expr:
    """The gradient of a gate's argument, given that of its value."""
    op, argument, y = gate
    while y.value is not argument.value and (node := y.value.producer()):
        rule = RULES[key_of(node)].function
        g = calls.as_results(calls.call_rule(rule, op, node, g, y))[0]
        y = op(walk.inputs(node)[0])
    return g
