"""Ops in terms of simpler ones.

A decomposition replaces a denied op, serves an older opset, and gives a gradient to an op that has
no rule of its own. It knows nothing of policies: the caller says which nodes are unwanted.
"""

from acdc.passes.decompositions import rules  # noqa: F401  (they register themselves)
from acdc.passes.decompositions.apply import decompose, obstacle
from acdc.passes.decompositions.registry import DECOMPOSITIONS, register_decomposition

__all__ = ["DECOMPOSITIONS", "decompose", "obstacle", "register_decomposition"]
