"""Batching: from nodes that compute one row to nodes that compute many, each as if it were alone.

As in JAX's `vmap`, a value either differs from row to row or is shared. An op's rule says where the
batch goes. An op without one is decomposed, or else looped over the rows.
"""

from acdc.passes.batching.rows import Batch, Rows
from acdc.passes.batching.transform import Transform

__all__ = ["Batch", "Rows", "Transform"]
