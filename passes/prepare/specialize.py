"""Fixes the sizes of inputs, so that shape arithmetic folds away."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from acdc.ir import exporters, origins, printer, walk
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.shapes import Shapes, forced, forget
from acdc.passes.context import Context
from acdc.passes.prepare.batch import enlarge_batch

_BATCH = "batch"

_Place = tuple[ir.Value, int]
"""An axis of an input."""


def specialize(model: ir.Model, context: Context) -> None:
    """The values that become inputs later get their sizes then."""
    names = {
        (value, axis): name
        for value in model.graph.inputs
        for axis, name in enumerate(map(exporters.size_name, value.shape or ()))
        if name
    }
    fix_sizes(model, context, (a for a in context.options.shape if not is_for_a_cut(a, context)))
    if not (context.options.cut or context.options.outputs):  # which may drop the node that fails
        _check_namesakes(model, names)


def _check_namesakes(model: ir.Model, names: Mapping[_Place, str]) -> None:
    """Sizes of one name may get different lengths, unless a node needs them to agree."""
    lengths = defaultdict(set)
    for place, name in names.items():
        if (length := _fixed(place)) is not None:
            lengths[name].add(length)
    if not (parted := [name for name, found in lengths.items() if len(found) > 1]):
        return
    forget(model)
    shapes = Shapes(model)
    for node in walk.needed_for(model.graph, model.graph.outputs):
        if forced.cannot_run(node, shapes.__getitem__):
            raise Error(
                f"--shape contradicts the model: it gives {parted[0]!r} the lengths "
                f"{sorted(lengths[parted[0]])}, and {origins.blame(node)} cannot run on those."
            )


def is_for_a_cut(assignment: str, context: Context) -> bool:
    return _parse(assignment)[0] in listed(context.options.cut)


def listed(entries: Iterable[str]) -> list[str]:
    return [name.strip() for entry in entries for name in (entry, *entry.split(","))]


def fix_sizes(model: ir.Model, context: Context, assignments: Iterable[str]) -> None:
    """A size is also fixed where other inputs have its name, unless the assignments tell apart."""
    inputs = {walk.name(value): value for value in model.graph.inputs}
    of_inputs: dict[_Place, int] = {}
    of_names: dict[_Place, int] = {}
    for assignment in assignments:
        name, wanted = _parse(assignment)
        if name in inputs and inputs[name].shape is None:
            inputs[name].shape = ir.Shape(wanted)
        chosen = of_inputs if name in inputs else of_names
        for place, length in _places(name, wanted, inputs, assignment):
            may_grow = _fixed(place) == 1 and length > 1 and not place[0].is_initializer()
            is_allowed = may_grow or _fixed(place) in (None, length)
            if not is_allowed or chosen.setdefault(place, length) != length:
                raise _contradiction(assignment, place[0])
    sizes = of_names | of_inputs
    named = {value for value, _ in sizes}
    batch = {place: n for place, n in sizes.items() if _fixed(place) not in (None, n)}
    for (value, axis), length in (_namesakes(sizes, inputs.values()) | sizes).items():
        if (value, axis) not in batch:
            given = enumerate(value.shape or ())
            value.shape = ir.Shape([length if a == axis else size for a, size in given])
    if batch:
        enlarge_batch(model, context, batch)
    context.is_edited = context.awaits_optimizer = True
    context.report.fixed_shapes |= {
        name: [size if isinstance(size, int) else -1 for size in value.shape or ()]
        for name, value in inputs.items()
        if value in named
    }


def _declared(place: _Place) -> int | ir.SymbolicDim:
    value, axis = place
    assert value.shape is not None
    return value.shape[axis]


def _fixed(place: _Place) -> int | None:
    size = _declared(place)
    return size if isinstance(size, int) and size >= 0 else None


def _namesakes(sizes: Mapping[_Place, int], inputs: Iterable[ir.Value]) -> dict[_Place, int]:
    """The length of each place whose name was given just one."""
    lengths = defaultdict(set)
    for place, length in sizes.items():
        lengths[exporters.size_name(_declared(place))].add(length)
    return {
        (value, axis): min(lengths[name])
        for value in inputs
        if isinstance(value.type, ir.TensorType)
        for axis, name in enumerate(map(exporters.size_name, value.shape or ()))
        if name and len(lengths[name]) == 1
    }


def _places(
    name: str, wanted: tuple[int, ...], inputs: dict[str, ir.Value], assignment: str
) -> list[tuple[_Place, int]]:
    if name in inputs:
        if len(inputs[name].shape or ()) != len(wanted) or inputs[name].dtype is None:
            raise _contradiction(assignment, inputs[name])
        return [((inputs[name], axis), length) for axis, length in enumerate(wanted)]
    fed = (
        v for v in inputs.values() if isinstance(v.type, ir.TensorType) and not v.is_initializer()
    )
    declared = {(v, axis): size for v in fed for axis, size in enumerate(v.shape or ())}
    places = [place for place, size in declared.items() if exporters.size_name(size) == name]
    if not places and name == _BATCH:
        firsts = {place: size for place, size in declared.items() if place[1] == 0}
        places = (
            [place for place, size in declared.items() if exporters.names_batch(size)]
            or [place for place, size in firsts.items() if not isinstance(size, int) or size < 0]
            or [place for place in firsts if len(place[0].shape or ()) > 1]
        )
    if not places:
        labels = list(dict.fromkeys(filter(None, map(exporters.size_name, declared.values()))))
        hint = did_you_mean(name, [*inputs, *labels])
        known = f" The inputs are {list(inputs)[:8]}, and their named sizes {labels[:8]}."
        raise Error(f"--shape names {name!r}, which is no input and no size.{hint or known}")
    if len(wanted) != 1:
        raise Error(f"--shape {assignment!r} names one size, so it takes one number.")
    return [(place, wanted[0]) for place in places]


def _contradiction(assignment: str, value: ir.Value) -> Error:
    spelled = printer.type_text(value.type, value.shape)
    return Error(
        f"--shape {assignment!r} contradicts {spelled}, or an earlier --shape. Of the sizes that a "
        "model fixes, only a batch of 1 can change."
    )


def _parse(assignment: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = (part.strip() for part in assignment.rpartition("="))
    if not name or not re.fullmatch(r"[\[(]?\s*\d+(\s*[,x]\s*\d+)*[\s,]*[\])]?", sizes):
        raise Error(f"--shape {assignment!r} is not NAME=SIZES, as in input_ids=8,128 or batch=4.")
    return name, tuple(map(int, re.findall(r"\d+", sizes)))
