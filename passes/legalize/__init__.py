"""Repairing: makes a model obey the policy, and have the opset that was asked for."""

from acdc.passes.legalize.loop import denylist, opset
from acdc.passes.legalize.versions import check_opset, raise_opset

__all__ = ["check_opset", "denylist", "opset", "raise_opset"]
