"""Types and shapes that hold for every input on which the model runs.

A gradient that skips a sum because two sizes look equal is silently wrong when they are not. So
nothing here is guessed: a size that is not proven is a new symbol, equal only to itself. Two
declarations are believed: the model's inputs, where one name means one size, and the type and
rank of values that no schema can infer. Other shapes in the file may be stale, and are ignored.
"""

from acdc.ir.shapes import (  # noqa: F401  (they add their rules)
    classical,
    recurrent,
    spatial,
)
from acdc.ir.shapes.facts import Fact
from acdc.ir.shapes.inference import Shapes
from acdc.ir.shapes.memory import remembering
from acdc.ir.shapes.sizes import Size

__all__ = ["Fact", "Shapes", "Size", "remembering"]
