"""No two runtimes draw alike, so a model with random ops is compared with stored noise."""

import math

import numpy as np
import onnx_ir as ir

from acdc.ir import functions, names, ops, opsets, walk
from acdc.ir.build import idioms
from acdc.ir.build.builder import Builder
from acdc.ir.build.expr import Expr
from acdc.ir.effects.table import is_random
from acdc.ir.errors import Error

_STORED = 65_521
"""How many numbers are stored before they repeat: a prime, so no axis is in step with it."""


def random_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for graph in walk.every_graph(model) for node in graph if is_random(node)]


class StoredNoise:
    """Gives the same numbers to the same op in each form of one model, whatever its sizes."""

    def __init__(self) -> None:
        self._seeds: dict[str, int] = {}

    def put_into(self, model: ir.Model) -> ir.Model:
        """A copy of the model with stored noise for its random ops, or the model if it has none."""
        if not random_nodes(model):
            return model
        functions.inline(copy := model.clone())
        nodes = list(filter(is_random, walk.nodes(copy.graph)))
        places = {walk.name(node.outputs[0]): place for place, node in enumerate(nodes)}
        self._seeds = self._seeds or places
        op = Builder(copy)
        op.scope = "stored_noise"
        for place, node in enumerate(nodes):
            # Folding may drop an earlier op with its branch, and a repair may rename this one.
            seed = self._seeds.get(walk.name(node.outputs[0]), place)
            op.replace(node, *_stand_in(op, node, np.random.default_rng(seed)))
        opsets.harmonize(copy)
        names.settle(copy)
        return copy


def _stand_in(op: Builder, node: ir.Node, random: np.random.Generator) -> list[Expr]:
    def setting(name: str, default: float) -> float:
        return float(walk.attribute(node, name, default))

    inputs = [None if value is None else op(value) for value in node.inputs]
    x = inputs[0] if inputs else None
    if node.op_type.startswith("RandomNormal"):
        stored = random.normal(setting("mean", 0), setting("scale", 1), _STORED)
    else:
        stored = random.uniform(setting("low", 0), setting("high", 1), _STORED)
    stored = stored.astype(np.float32)
    if (
        sizes := x.fact.static_shape if x is not None else walk.attribute(node, "shape")
    ) is not None:
        noise = op(np.resize(stored, math.prod(sizes)).reshape(sizes))
    else:
        places = op.Mod(op.Range(0, op.Size(x), 1), _STORED)
        noise = op.Reshape(op.Gather(op(stored), places), op.Shape(x))
    declared = walk.attribute(node, "dtype")
    like = ir.DataType(declared) if declared else ir.DataType.FLOAT if x is None else x
    if node.op_type.startswith("Random"):
        return [idioms.cast(op, noise, like)]
    if node.op_type == "Dropout" and x is not None and inputs[2] is not None:
        ratio = op(0.5, noise) if inputs[1] is None else idioms.cast(op, inputs[1], noise)
        share = ratio * idioms.cast(op, inputs[2], noise)
        is_kept = op.Not(noise < share)
        return [x * idioms.cast(op, idioms.cast(op, is_kept, noise) / (1 - share), x), is_kept]
    raise Error(
        f"{ops.describe(node)} draws random numbers, and acdc cannot store them for both sides. "
        f"Give --cut {node.outputs[0].name}, to make them an input."
    )
