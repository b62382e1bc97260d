"""The branches that no run has taken, and inputs that might take them."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

import onnx_ir as ir

from acdc.ir import families, origins, walk
from acdc.ir.control_flow import is_if
from acdc.ir.shapes import Shapes
from acdc.runtime.judge.interpreter import Branch
from acdc.runtime.judge.recipes import Recipe
from acdc.runtime.judge.roles import sources

_NEAREST = 200
"""How many of the values before a condition are looked at."""
_CONSTANTS = 3
_FAR = 1000


def untaken(shapes: Shapes, taken: Collection[Branch]) -> list[Branch]:
    """The branches that no run took, of each If that ran and whose condition is not proven."""
    return [
        Branch(node, side)
        for node in walk.nodes(shapes.model.graph)
        if is_if(node) and not shapes[walk.inputs(node)[0]].integers
        for side in (True, False)
        if Branch(node, not side) in taken and Branch(node, side) not in taken
    ]


def describe(branch: Branch) -> str:
    return f"the {'then' if branch.is_then else 'else'}-branch of {origins.blame(branch.node)}"


def steering(
    branch: Branch, recipe: Recipe, shapes: Shapes, free: Collection[str], longest: int
) -> Iterator[Recipe]:
    """Puts `free` inputs, or the sizes, at and around the constants in the branch's condition."""
    condition = walk.inputs(branch.node)[:1]
    near = list(islice(sources(condition), _NEAREST))
    makers = [node for value in near if (node := value.producer()) is not None]
    compared = (v for node in makers if node.op_type in families.COMPARING for v in node.inputs)
    arrays = (x for v in compared if v and (x := shapes[v].constant) is not None and x.size == 1)
    numbers = (float(x.item()) for x in arrays if x.dtype.kind in "biuf")
    constants = list(dict.fromkeys([*numbers, 0.0]))[:_CONSTANTS]
    inputs = [v for v in near if v.graph is shapes.model.graph and v.name in free]
    for value in inputs:
        for start, width in _around(constants, value.dtype or ir.DataType.FLOAT):
            others = (one for one in recipe.steered if one[0] != value.name)
            yield replace(recipe, steered=(*others, (walk.name(value), start, width)))
    if any(node.op_type in families.MEASURING for node in makers):
        sizes = (int(c) + step for c in constants if abs(c) <= longest for step in (0, 1, -1))
        for size in dict.fromkeys(size for size in sizes if size > 0):
            yield replace(recipe, length=size, batch=min(recipe.batch, 2), are_distinct=False)
            yield replace(recipe, batch=size)
        yield replace(recipe, has_past=False)


def _around(constants: list[float], dtype: ir.DataType) -> list[tuple[float, float]]:
    if dtype == ir.DataType.BOOL:
        return [(0, 0), (1, 0)]
    if not dtype.is_floating_point():
        return [(c + step, 0) for c in constants for step in (0, 1, -1)]
    return [(c, max(abs(c), 1) * step) for c in constants for step in (1, -1, 0, _FAR, -_FAR)]
