"""Where a value goes, which says whether a change to it can show in a result."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from acdc.ir import families, walk
from acdc.passes.optimize.constants import readable

Use = tuple[ir.Node, int]

_KEEP_SMALL = families.MOVING | {
    *("Abs", "Add", "Cast", "Clip", "Max", "Min", "Mul", "Neg", "Pow", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceSum", "Relu", "Sqrt", "Sub", "Sum", "Where"),
}
_LEAST_NORMAL = 2.0**-14


def numbers(value: ir.Value | None) -> NDArray[np.float64] | None:
    """The elements of a stored tensor, as doubles."""
    tensor = None if value is None else readable(value)
    return None if tensor is None else tensor.numpy().astype(np.float64)


def moves(node: ir.Node, index: int) -> bool:
    return not node.domain and node.op_type in families.MOVING


def ends(use: Use, passes_on: Callable[[ir.Node, int], bool] = moves) -> Iterator[Use]:
    """The first uses that do more with a value than to pass it on."""
    pending, seen = [use], set()
    for node, index in pending:
        if not passes_on(node, index):
            yield node, index
        elif node not in seen:
            seen.add(node)
            pending += (later for value in node.outputs for later in value.uses())


def magnifier(use: Use) -> ir.Node | None:
    """A logarithm or a high root that a value may reach. Those tell 1e-12 from 1e-7."""
    return next((node for node, index in ends(use, _keeps_small) if _magnifies(node, index)), None)


def _magnifies(node: ir.Node, index: int) -> bool:
    if node.op_type == "Pow" and not index and (power := numbers(node.inputs[1])) is not None:
        return bool(((power > 0) & (power < 0.5)).any())
    return node.op_type in ("Log", "ReduceLogSum")


def _keeps_small(node: ir.Node, index: int) -> bool:
    if node.op_type in ("Add", "Max", "Sub", "Sum"):
        given = (numbers(value) for value in walk.inputs(node))
        return not any(x is not None and (abs(x) >= _LEAST_NORMAL).all() for x in given)
    if node.op_type == "Pow" and (power := numbers(node.inputs[1])) is not None:
        return bool((power >= 0.5).all())
    return node.op_type in _KEEP_SMALL or (node.op_type, index) == ("Div", 0)
