"""Seeds for random ops. Without one, onnxruntime starts every session on the same numbers."""

from collections.abc import Iterable
from itertools import count

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.effects.table import is_random

_EXACT_IN_FLOAT = 2**24


def seed_in_order(graph: ir.Graph) -> None:
    """Seeds each random op by its place in the graph, so that two models draw alike."""
    _seed(graph, count(7919, 7919))


def seed_afresh(graph: ir.Graph) -> None:
    _seed(graph, (int(np.random.default_rng().integers(_EXACT_IN_FLOAT)) for _ in count()))


def _seed(graph: ir.Graph, seeds: Iterable[int]) -> None:
    for node, seed in zip(filter(is_random, walk.nodes(graph)), seeds, strict=False):
        if "seed" not in node.attributes:
            is_whole = "Dropout" in node.op_type
            node.attributes.add((ir.AttrInt64 if is_whole else ir.AttrFloat32)("seed", seed))
