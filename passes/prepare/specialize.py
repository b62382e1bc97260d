"""Fixes the sizes of inputs, so that shape arithmetic folds away."""

import re

import onnx_ir as ir

from acdc.ir import printer, walk
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.shapes import Shapes, Size
from acdc.passes.context import Context


def specialize(model: ir.Model, context: Context) -> None:
    """A named size is fixed wherever the inputs have it."""
    inputs = {walk.name(value): value for value in model.graph.inputs}
    shapes, fixed = Shapes(model), {}
    sizes: dict[Size, int] = {}
    for assignment in context.options.shape:
        name, wanted = _parse(assignment, inputs)
        declared = shapes[inputs[name]].shape
        known = wanted if declared is None else declared
        if len(known) != len(wanted) or any(
            (size if isinstance(size, int) else sizes.setdefault(size, length)) != length
            for size, length in zip(known, wanted, strict=True)
        ):
            spelled = printer.type_text(inputs[name].type, inputs[name].shape)
            raise Error(f"--shape {assignment!r} contradicts {spelled}, or an earlier --shape.")
        fixed[name] = ir.Shape(wanted)
    for name, value in inputs.items():
        proven = shapes[value].shape
        if proven is not None and value.shape is not None:
            pairs = zip(proven, value.shape, strict=True)
            value.shape = ir.Shape([sizes.get(size, declared) for size, declared in pairs])
        value.shape = fixed.get(name, value.shape)
    context.is_edited = True
    context.report.fixed_shapes = {name: list(shape.numpy()) for name, shape in fixed.items()}


def _parse(assignment: str, inputs: dict[str, ir.Value]) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = (part.strip() for part in assignment.rpartition("="))
    if not name or not re.fullmatch(r"[\[(]?\s*\d+(\s*[,x]\s*\d+)*[\s,]*[\])]?", sizes):
        raise Error(f"--shape {assignment!r} is not NAME=SIZES, as in input_ids=8,128.")
    if name not in inputs:
        hint = did_you_mean(name, inputs) or f" The inputs are {list(inputs)[:8]}."
        raise Error(f"--shape names {name!r}, which is no input.{hint}")
    return name, tuple(map(int, re.findall(r"\d+", sizes)))
