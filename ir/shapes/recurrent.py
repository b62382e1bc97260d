"""The shapes of what RNN, GRU and LSTM return."""

import onnx_ir as ir

from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.fused import FUSED_RULES
from acdc.ir.shapes.sizes import Symbols
from acdc.ir.walk import attribute


def _states(symbols: Symbols, node: ir.Node, x: Fact, *others: Fact | None) -> list[Fact]:
    outer, inner, _ = x.shape or (symbols.fresh() for _ in range(3))
    directions = 2 if attribute(node, "direction") == "bidirectional" else 1
    width = attribute(node, "hidden_size") or symbols.fresh()
    if attribute(node, "layout"):
        last = Fact(x.type, (outer, directions, width))
        return [Fact(x.type, (outer, inner, directions, width)), last, last]
    last = Fact(x.type, (directions, inner, width))
    return [Fact(x.type, (outer, directions, inner, width)), last, last]


FUSED_RULES.update({("", op_type): _states for op_type in ("RNN", "GRU", "LSTM")})
FUSED_RULES["com.microsoft", "DynamicQuantizeLSTM"] = _states
