"""What tells one node from others of its op. `config/forms.py` reads the same words."""

from collections.abc import Iterator

import onnx_ir as ir

from acdc.ir import families, schemas, walk
from acdc.ir.constants import stored_tensor
from acdc.ir.shapes import Shapes

_NEUTRAL = {"dilations": 1, "strides": 1, "pads": 0, "output_padding": 0}
_NAME_A_TYPE = ("to", "dtype", "output_dtype")
_BROADCASTING = families.ELEMENTWISE - {"Clip"}


def traits(node: ir.Node, shapes: Shapes) -> frozenset[str]:
    schema = schemas.of(node, shapes.model.opset_imports)
    found = (*_of_inputs(node, schema, shapes), *_of_attributes(node, schema))
    version = [f"opset={schema.since}"] if schema else []
    return frozenset((*found, *_of_shapes(node, shapes), *version))


def _of_inputs(node: ir.Node, schema: schemas.Schema | None, shapes: Shapes) -> Iterator[str]:
    """An input that can have only one type, such as the condition of Where, gives none."""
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
            if parameter.name in ("axes", "axis") and min(fact.integers or [0]) < 0:
                yield "negative-axis"


def _of_attributes(node: ir.Node, schema: schemas.Schema | None) -> Iterator[str]:
    defaults = {name: one.default for name, one in schema.attributes.items()} if schema else {}
    for name, value in (defaults | {n: a.value for n, a in node.attributes.items()}).items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        if value is None or not all(isinstance(item, int | float | str) for item in items):
            continue
        if name in ("axes", "axis") and min(items, default=0) < 0:
            yield "negative-axis"
        if name == "pads" and items[: len(items) // 2] != items[len(items) // 2 :]:
            yield "uneven-pads"
        if value != defaults.get(name) and set(items) != {_NEUTRAL.get(name)}:
            yield name
        if name in _NAME_A_TYPE and isinstance(value, int):
            yield f"{name}={ir.DataType(value).name.lower()}"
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
    if any(0 in shape for shape in known):
        yield "empty"
    if any(not isinstance(size, int) for shape in known for size in shape):
        yield "dynamic"
    if not node.domain and node.op_type in _BROADCASTING and made:
        yield from {"broadcast" for shape in given if shape != made[0] and set(shape or ()) - {1}}
