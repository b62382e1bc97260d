"""Every draw of a run follows from its seed and the step, so that a resumed run repeats it.

onnxruntime's Dropout draws from one generator for the whole process, which can be seeded between
runs. Its other random ops each take a seed when the model is loaded, and keep their own state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from acdc.ir import walk
from acdc.ir.effects.table import is_random
from acdc.ir.ops import name_of

_SPLIT, _ORDER, _DRAWS = range(3)
_SEEDS = 2**30  # the generator takes 31 bits, and counts up from its seed


def split(seed: int, rows: int, held_out: int) -> tuple[NDArray[Any], NDArray[Any]]:
    shuffled = np.random.default_rng([seed, _SPLIT]).permutation(rows)
    return np.sort(shuffled[held_out:]), np.sort(shuffled[:held_out])


def order(seed: int, epoch: int, rows: NDArray[Any]) -> NDArray[Any]:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(rows)


def seed_draws(seed: int, step: int, rank: int) -> None:
    ort.set_seed(int(np.random.default_rng([seed, _DRAWS, step, rank]).integers(_SEEDS)))


@contextmanager
def own_draws() -> Iterator[None]:
    """Reseeds onnxruntime at random on exit, so that later sessions do not all draw the same."""
    try:
        yield
    finally:
        ort.set_seed(int(np.random.default_rng().integers(_SEEDS)))


def unpin(step: ir.Model) -> list[str]:
    """Removes the ops' own seeds. Returns the ops whose draws a resumed run cannot repeat."""
    drawing = list(filter(is_random, walk.nodes(step.graph)))
    for node in drawing:
        node.attributes.pop("seed", None)
    return sorted({name_of(node) for node in drawing if not node.op_type.endswith("Dropout")})
