"""Rewrites a rotary embedding and a SiLU in fewer kernels. Each is a pass, or a GPU's launch."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.passes.gradients.efficient.chains import Chain
from acdc.passes.gradients.registry import Gradients, Outputs
from acdc.passes.gradients.registry import register_gradient as vjp
from acdc.passes.optimize.patterns import Pattern


def rewrite_rotation(op: Builder, product: ir.Node, pinned: Container[ir.Value]) -> bool:
    """Rewrites `Concat(-second half, first half) * sines` as a swap, times signed sines."""
    chain, (turned, sines) = Chain(op, pinned), map(op, walk.inputs(product))
    if len(parts := chain.maker(turned, "Concat")) != 2 or not turned.fact.shape:
        return False
    joining, width = turned.value.producer(), turned.shape[-1]
    if not joining or walk.attribute(joining, "axis") not in (-1, turned.rank - 1):
        return False
    if not isinstance(width, int) or width % 2 or not (negated := chain.maker(parts[0], "Neg")):
        return False
    x, same = _half_of(chain, negated[0], width // 2, width), _half_of(chain, parts[1], 0, width)
    if x is None or same is None or x.value is not same.value:
        return False
    if idioms.tuned_for(op) == "cuda":  # there a Reshape is free
        outer = [0] * (x.rank - 1)
        halves = op.Reshape(x, [*outer, 2, width // 2])
        swapped = op.Reshape(idioms.flip(op, halves, -2), [*outer, width])
    else:
        swapped = op.Concat(*op.Split(x, [width // 2] * 2, axis=-1, outputs=2)[::-1], axis=-1)
    op.replace(product, swapped * (sines * op(np.repeat([-1, 1], width // 2), sines)))
    return True


def _half_of(chain: Chain, part: Expr, start: int, width: int) -> Expr | None:
    """Returns the value of whose last axis `part` is the half from `start` on."""
    if len(operands := chain.maker(part, "Slice")) < 4:
        return None
    x, starts, _, axes, *steps = operands
    if not x.fact.shape or x.shape[-1] != width or part.shape[-1] != width // 2:
        return None
    firsts, along, *strides = (tuple(one.fact.integers or ()) for one in (starts, axes, *steps))
    is_half = firsts == (start,) and along in ((-1,), (x.rank - 1,)) and strides in ([], [(1,)])
    return x if is_half else None


SILU = Pattern(lambda op, x: x * op.Sigmoid(x), lambda op, x: op["acdc::SiLU"](x, outputs=2)[0])


def expanded_silu(op: Builder, node: ir.Node) -> list[Expr]:
    gate = op.Sigmoid(x := op(node.inputs[0]))
    return [x * gate, gate]


@vjp("acdc::SiLU")
def silu(op: Builder, g: list[Expr], y: Outputs, x: Expr) -> Gradients:
    result, gate = y
    return g[0] * (gate + result * (1 - gate))
