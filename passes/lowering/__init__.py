"""Converts between the IR and plain ONNX. No other code knows how edges and Assert are lowered."""

from acdc.passes.lowering.lift import lift
from acdc.passes.lowering.lower import lower

__all__ = ["lift", "lower"]
