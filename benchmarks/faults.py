"""Faults of the kinds that a pass or a converter makes, to plant in a model.

Each takes a builder and a random generator, changes the builder's model at one random place, and
returns a word on where. It returns None if the model has no place for it.
"""

import numpy as np
import onnx_ir as ir

from acdc.ir import walk
from acdc.ir.constants import stored_tensor

FLOAT = ir.DataType.FLOAT
LOOK_ALIKES = {
    "Add": "Sub",
    "Sub": "Add",
    "Relu": "LeakyRelu",
    "Erf": "Tanh",
    "Tanh": "Softsign",
    "Sigmoid": "HardSigmoid",
    "HardSigmoid": "Sigmoid",
    "Max": "Min",
    "Sin": "Cos",
    "GlobalAveragePool": "GlobalMaxPool",
    "ReduceMean": "ReduceSum",
    "Gelu": "Relu",
}


def pick(random, candidates):
    every = list(candidates)
    return every[random.integers(len(every))] if every else None


def nodes(op, *op_types):
    return [node for node in walk.nodes(op.model.graph) if node.op_type in op_types]


def fed(op):
    """The values that depend on the elements of an input."""
    found = {value for value in op.model.graph.inputs if not value.is_initializer()}
    for node in walk.nodes(op.model.graph):
        if node.op_type != "Shape" and not found.isdisjoint(walk.operands(node)):
            found.update(node.outputs)
    return found


def activation(op, random):
    """A node, and the place of an operand that is a computed tensor of floats."""
    varying = fed(op)
    return pick(
        random,
        (
            (node, index)
            for node in walk.nodes(op.model.graph)
            for index, x in enumerate(node.inputs)
            if x in varying and op.shapes[x].dtype == FLOAT and node.op_type != "Shape"
        ),
    )


def change(op, place, function):
    if place is None:
        return None
    node, index = place
    changed = function(op(node.inputs[index]))
    op.insert_before(node, changed)
    node.replace_input_with(index, changed.value)
    return f"{node.op_type} {node.name}"


def dropped_mask(op, random):
    """In all of the model, or in one layer."""
    masks = [value for value in op.model.graph.inputs if "mask" in value.name]
    if not masks:
        return None
    if random.random() < 0.3:
        place = pick(random, ((n, i) for n, i in masks[0].uses() if n.op_type != "Shape"))
        return change(op, place, lambda mask: mask * 0 + 1)
    adds = [add for node in nodes(op, "Softmax") if (add := node.inputs[0].producer())]
    place = pick(random, ((add, 1) for add in adds if add.op_type == "Add"))
    return change(op, place, lambda bias: op.Max(bias, 0.0))


def clipped_id(op, random):
    """Tokens, types and positions."""
    tables = [
        (node, table.shape[0])
        for node in nodes(op, "Gather")
        if (table := stored_tensor(node.inputs[0])) is not None and len(table.shape) == 2
    ]
    if (found := pick(random, tables)) is None:
        return None
    node, rows = found
    top = int((rows - 1) * random.choice([0.1, 0.3, 0.6, 0.9]))
    return change(op, (node, 1), lambda ids: op.Min(ids, top))


def wrong_axis(op, random):
    node = pick(random, nodes(op, "Softmax", "Transpose", "Concat"))
    if node is None:
        return None
    if node.op_type == "Softmax":
        node.attributes.add(ir.AttrInt64("axis", int(random.choice([0, 1, -2]))))
    elif node.op_type == "Transpose" and len(order := walk.attribute(node, "perm", ())) > 1:
        node.attributes.add(ir.AttrInt64s("perm", [*order[:-2], order[-1], order[-2]]))
    else:
        for index, value in enumerate(node.inputs[::-1]):
            node.replace_input_with(index, value)
    return f"{node.op_type} {node.name}"


def flipped_axis(op, random):
    axis = int(random.choice([0, 1, -1]))
    flip = lambda x: op.Slice(x, [-1], [np.iinfo(np.int64).min], [axis], [-1])  # noqa: E731
    return change(op, activation(op, random), flip)


def swapped_branch(op, random):
    return change(op, pick(random, ((node, 0) for node in nodes(op, "If", "Where"))), op.Not)


def small_bias(op, random):
    return change(op, activation(op, random), lambda x: x + float(random.choice([1e-2, 1e-3])))


def small_factor(op, random):
    return change(op, activation(op, random), lambda x: x * float(random.choice([1.01, 0.998])))


def clipped_activation(op, random):
    limit = float(random.choice([3, 6, 20]))
    return change(op, activation(op, random), lambda x: op.Min(x, limit))


def wrong_op(op, random):
    if (node := pick(random, nodes(op, *LOOK_ALIKES))) is None:
        return None
    node.op_type = LOOK_ALIKES[node.op_type]
    for name in ("alpha", "beta", "approximate"):
        node.attributes.pop(name, None)
    return f"{node.op_type} {node.name}"


def lost_channel(op, random):
    """One slice of a layer's weights becomes zero."""
    layers = [n for n in nodes(op, "Conv", "MatMul", "Gemm") if stored_tensor(n.inputs[1])]
    if (node := pick(random, layers)) is None:
        return None
    weights = stored_tensor(node.inputs[1]).numpy()
    kept = np.ones((len(weights), *[1] * (weights.ndim - 1)), weights.dtype)
    kept[random.integers(len(kept))] = 0
    return change(op, (node, 1), lambda w: w * op(kept))


def wrong_epsilon(op, random):
    norms = nodes(op, "LayerNormalization", "BatchNormalization", "InstanceNormalization")
    if (node := pick(random, norms)) is None:
        return None
    node.attributes.add(ir.AttrFloat32("epsilon", 1e-3))
    return f"{node.op_type} {node.name}"


def shifted_padding(op, random):
    padded = (n for n in nodes(op, "Conv", "MaxPool") if any(walk.attribute(n, "pads", ())))
    if (node := pick(random, padded)) is None:
        return None
    before, after = np.reshape(walk.attribute(node, "pads"), (2, -1))
    node.attributes.add(ir.AttrInt64s("pads", [0] * len(before) + (before + after).tolist()))
    return f"{node.op_type} {node.name}"


FAULTS = (
    *(dropped_mask, clipped_id, wrong_axis, flipped_axis, swapped_branch, small_bias),
    *(small_factor, clipped_activation, wrong_op, lost_channel, wrong_epsilon, shifted_padding),
)
