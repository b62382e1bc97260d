"""What tells one node from others of its op. `config/forms.py` reads the same words."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from acdc.ir import families, schemas, walk
from acdc.ir.constants import Unread, stored_tensor
from acdc.ir.shapes import Shapes
from acdc.passes.decompositions import qdq
from acdc.passes.decompositions.rules.same_op import SMALL_TABLE, has_leading_ones

_NEUTRAL = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
_ACTIVATIONS = {"GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"], "RNN": ["Tanh"]}
"""The defaults for one direction, which some exporters write out."""
_NAME_A_TYPE = ("to", "dtype", "output_dtype")
_BROADCASTING = families.ELEMENTWISE - {"Clip"}


def traits(node: ir.Node, shapes: Shapes) -> frozenset[str]:
    schema = schemas.of(node, shapes.model.opset_imports)
    found = (*_of_inputs(node, schema, shapes), *_of_attributes(node, schema))
    version = [f"opset={schema.since}"] if schema else []
    return frozenset((*found, *_of_shapes(node, shapes), *_of_constants(node, shapes), *version))


def surroundings(node: ir.Node) -> frozenset[str]:
    """The traits that come from a node's neighbours, which it would lack in a model of its own."""
    makers = filter(None, (value.producer() for value in walk.inputs(node)))
    return frozenset(f"after={maker.op_type}" for maker in makers) | grouping(node)


def grouping(node: ir.Node) -> frozenset[str]:
    return frozenset(["ungrouped"] * (node.op_type in qdq.QUANTIZERS and not qdq.is_in_group(node)))


def _of_inputs(node: ir.Node, schema: schemas.Schema | None, shapes: Shapes) -> Iterator[str]:
    """Yields the traits of a node's inputs. One that can have only one type gives no type."""
    for index, formal in enumerate(schema.inputs if schema else ()):
        yield from [f"without={formal.name}"] * (formal.optional and not walk.input_at(node, index))
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        fact, parameter = shapes[value], schema and schema.input(index)
        if fact.dtype is not None and not (parameter and len(parameter.types) == 1):
            yield fact.dtype.name.lower()
        if parameter:
            is_stored = stored_tensor(value) is not None
            yield f"{'constant' if is_stored else 'computed'}={parameter.name}"
            yield from [f"with={parameter.name}"] * parameter.optional
            yield from [f"scalar={parameter.name}"] * (fact.shape == ())
            if parameter.name in ("axes", "axis"):
                yield from _of_axes(fact.integers or [])
            if parameter.name == "steps":
                yield from {
                    "strided" if n > 0 else "backwards" for n in fact.integers or () if n != 1
                }
            if parameter.name.endswith("_scale") and set(fact.shape or ()) - {1}:
                yield "per-channel"
            if parameter.name.endswith("zero_point") and _may_shift(value):
                yield "asymmetric"


def _may_shift(zero_point: ir.Value) -> bool:
    tensor = stored_tensor(zero_point)
    return tensor is None or isinstance(tensor, Unread) or bool(tensor.numpy().astype(bool).any())


def _of_axes(axes: Sequence[Any]) -> Iterator[str]:
    yield from ["negative-axis"] * (min(axes, default=0) < 0)
    yield from ["several-axes"] * (len(axes) > 1)


def _of_attributes(node: ir.Node, schema: schemas.Schema | None) -> Iterator[str]:
    defaults = {name: one.default for name, one in schema.attributes.items()} if schema else {}
    for name, value in (defaults | {n: a.value for n, a in node.attributes.items()}).items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        if value is None or not all(isinstance(item, int | float | str) for item in items):
            continue
        if name == "activations" and (usual := _ACTIVATIONS.get(node.op_type)):
            value = defaults.get(name) if items in (usual, usual * 2) else items
        if name in ("axes", "axis"):
            yield from _of_axes(items)
        if name == "pads" and items[: len(items) // 2] != items[len(items) // 2 :]:
            yield "uneven-pads"
        if value != defaults.get(name) and set(items) != {_NEUTRAL.get(name)}:
            yield name
        if name in _NAME_A_TYPE and isinstance(value, int):
            yield from [f"{name}={ir.DataType(value).name.lower()}"] * bool(value)
        elif isinstance(value, int | str) or name == "perm":
            yield f"{name}={','.join(map(str, items))}"


def _of_shapes(node: ir.Node, shapes: Shapes) -> Iterator[str]:
    given = [shapes[value].shape for value in walk.inputs(node)]
    made = [shapes[value].shape for value in node.outputs if value.name or node.graph is None]
    known = [shape for shape in (*given, *made) if shape is not None]
    if ranks := [len(shape) for shape in (*given[:1], *made) if shape is not None]:
        yield f"rank={max(ranks)}"
    if len(made) > 1:
        yield f"outputs={len(made)}"
    # The target of a Reshape to a scalar is empty, but its data is not.
    if any(0 in shape for shape in known if node.op_type != "Reshape" or made != [()]):
        yield "empty"
    if any(not isinstance(size, int) for shape in known for size in shape):
        yield "dynamic"
    if node.op_type == "Where" and made and made[0] is not None and set(made[0]) <= {1}:
        yield "one-element"
    if not node.domain and node.op_type in _BROADCASTING and made:
        yield from {"broadcast" for shape in given if shape != made[0] and set(shape or ()) - {1}}
        computed = (shapes[x].shape for x in walk.inputs(node) if stored_tensor(x) is None)
        yield from {"mixed-ranks" for one in computed if one and len(one) < len(made[0] or ())}


def _of_constants(node: ir.Node, shapes: Shapes) -> Iterator[str]:
    """Yields the traits of constant inputs that mislead converters and have a plainer form."""
    inputs = walk.inputs(node)
    if node.domain or len(inputs) < 2:
        return
    first, second, result = inputs[0], inputs[1], shapes[node.outputs[0]]
    if node.op_type == "Reshape" and -1 in (shapes[second].integers or ()):
        yield from ["inferred-size"] * (0 not in (result.static_shape or [0]))
    if (
        node.op_type == "Gather"
        and stored_tensor(second) is None
        and (table := stored_tensor(first))
    ):
        rows = table.shape.numpy()[walk.attribute(node, "axis", 0)]
        yield from ["small-table"] * (rows < SMALL_TABLE)
    if node.op_type == "Gather" and stored_tensor(second) is not None:
        yield from ["index-list"] * (shapes[second].shape != ())
    if node.op_type == "Conv" and walk.attribute(node, "group", 1) == 1:
        yield from ["channels-in-threes"] * _is_in_threes(shapes[second].static_shape)
    if node.op_type == "DequantizeLinear" and stored_tensor(first) is not None:
        yield from ["centered"] * any(map(_is_middle_code, inputs[2:]))
    if node.op_type == "Gemm":
        yield from ["leading-ones"] * any(map(has_leading_ones, inputs[2:]))
    if node.op_type in _BROADCASTING:
        ranks = [len(shapes[x].shape or ()) for x in inputs if not has_leading_ones(x)]
        yield from ["leading-ones"] * (
            len(inputs) > len(ranks) and len(result.shape or ()) in ranks
        )


def _is_middle_code(zero_point: ir.Value) -> bool:
    tensor = stored_tensor(zero_point)
    if tensor is None or isinstance(tensor, Unread) or tensor.dtype not in qdq.MIDDLE_CODES:
        return False
    return bool((tensor.numpy() == qdq.MIDDLE_CODES[tensor.dtype]).all())


def _is_in_threes(filters: Sequence[int] | None) -> bool:
    """Whether a vectorized kernel reads these filters' channels in threes, like an image's."""
    if not filters or set(filters[2:]) == {1}:
        return False
    return filters[0] % 4 == 0 and filters[1] > 3 and filters[1] % 3 == 0 and filters[1] % 4 != 0
