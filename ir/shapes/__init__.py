"""Types and shapes that hold for every input on which the model runs.

A gradient that skips a sum because two sizes look equal is silently wrong when they are not. So
nothing here is guessed: a size that is not proven is a new symbol, equal only to itself. Two
declarations are believed: the ranks and fixed sizes of the model's inputs, and the type and rank
of values that no schema can infer. Other shapes in the file may be stale, and are ignored. A name
proves nothing, since onnxruntime does not compare two sizes that share one.
"""

from acdc.ir.shapes import (  # noqa: F401  (they add their rules)
    classical,
    recurrent,
    spatial,
)
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.inference import Shapes
from acdc.ir.shapes.memory import forget, infer_anew, remembering, share_facts, without_sharing
from acdc.ir.shapes.sizes import Size

__all__ = [
    "Fact",
    "Shapes",
    "Size",
    "forget",
    "infer_anew",
    "remembering",
    "share_facts",
    "without_sharing",
]
