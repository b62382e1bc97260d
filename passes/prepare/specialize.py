"""Fixes the sizes of inputs, so that shape arithmetic folds away."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice

import onnx_ir as ir

from acdc.ir import exporters, origins, printer, walk
from acdc.ir.errors import Error, did_you_mean
from acdc.ir.shapes import Shapes, forced, forget
from acdc.passes.context import Change, Context

_BATCH = "batch"

_Place = tuple[ir.Value, int]
"""An axis of an input."""
_Size = int | str
_ENTRY = r"(\d+|[A-Za-z_]\w*)"


def specialize(model: ir.Model, context: Context) -> None:
    """Fixes the sizes of the inputs. The values that a cut makes inputs get theirs then."""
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
    """Raises if sizes of one name got different lengths, and a node needs them to agree."""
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
    """Applies `--shape`, also to the sizes of the same name in inputs that it does not list."""
    inputs = {walk.name(value): value for value in model.graph.inputs}
    of_inputs: dict[_Place, _Size] = {}
    of_names: dict[_Place, _Size] = {}
    for assignment in assignments:
        name, wanted = _parse(assignment)
        if name in inputs and inputs[name].shape is None:
            inputs[name].shape = ir.Shape(wanted)
        chosen = of_inputs if name in inputs else of_names
        for place, length in _places(name, wanted, inputs, assignment):
            is_stored = place[0].is_initializer() and _fixed(place) not in (None, length)
            if is_stored or chosen.setdefault(place, length) != length:
                raise _contradiction(assignment, place[0])
    sizes = of_names | of_inputs
    changed = {place: n for place, n in sizes.items() if _fixed(place) not in (None, n)}
    for (value, axis), length in (_namesakes(sizes, inputs.values()) | sizes).items():
        if (value, axis) not in changed:
            value.shape = ir.Shape(
                [length if a == axis else n for a, n in enumerate(value.shape or ())]
            )
    for (value, axis), length in changed.items():
        is_batch = (value, axis) in of_names or _is_batch((value, axis), changed)
        context.changes.append(Change(walk.name(value), axis, length, is_batch))
    context.is_edited = context.awaits_optimizer = True
    for value in dict.fromkeys(value for value, _ in sizes):
        lengths = (changed.get((value, a), n) for a, n in enumerate(value.shape or ()))
        context.report.fixed_shapes[walk.name(value)] = [
            n if isinstance(n, int) else -1 for n in lengths
        ]


def _is_batch(place: _Place, changed: Mapping[_Place, _Size]) -> bool | None:
    """Whether a changed axis is the batch, or None if it may or may not be.

    A later axis is one if a first axis changes alike, or if it has the input's first size of 1.
    """
    value, axis = place
    firsts = {(_fixed(other), size) for other, size in changed.items() if not other[1]}
    if axis and (_fixed(place), changed[place]) not in firsts:
        return list(value.shape or ()).index(1) == axis if _fixed(place) == 1 else False
    return True if _fixed(place) == 1 else None


def batch_places(inputs: Iterable[ir.Value]) -> list[_Place]:
    declared = _sizes(inputs)
    return (
        [place for place, size in declared.items() if exporters.names_batch(size)]
        or [place for place in declared if place[1] == 0 and _fixed(place) is None]
        or _fixed_batch(declared)
    )


def _sizes(inputs: Iterable[ir.Value]) -> dict[_Place, int | ir.SymbolicDim]:
    fed = (v for v in inputs if isinstance(v.type, ir.TensorType) and not v.is_initializer())
    return {(value, axis): size for value in fed for axis, size in enumerate(value.shape or ())}


def _fixed_batch(declared: Mapping[_Place, int | ir.SymbolicDim]) -> list[_Place]:
    """Guesses the axes of a fixed batch: the first of each input, or the second of a state."""
    tensors = [value for value, axis in declared if axis == 1]
    firsts = [declared[value, 0] for value in tensors]
    count = 1 if 1 in firsts else next(iter(firsts), None)
    places = [
        (v, 0) for v, _ in declared if exporters.names_lengths(walk.name(v)) and v.shape == [count]
    ]
    for value in tensors:
        is_state = any(node.op_type in ("GRU", "LSTM", "RNN") for node in value.consumers())
        axes = (a for a in ((1, 0) if is_state else (0, 1)) if declared[value, a] == count)
        places += [
            (value, axis) for axis in islice(axes, 1) if not axis or len(value.shape or ()) > 2
        ]
    return places


def _declared(place: _Place) -> int | ir.SymbolicDim:
    value, axis = place
    assert value.shape is not None
    return value.shape[axis]


def _fixed(place: _Place) -> int | None:
    size = _declared(place)
    return size if isinstance(size, int) and size >= 0 else None


def _namesakes(sizes: Mapping[_Place, _Size], inputs: Iterable[ir.Value]) -> dict[_Place, _Size]:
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
    name: str, wanted: tuple[_Size, ...], inputs: dict[str, ir.Value], assignment: str
) -> list[tuple[_Place, _Size]]:
    if name in inputs:
        if len(inputs[name].shape or ()) != len(wanted) or inputs[name].dtype is None:
            raise _contradiction(assignment, inputs[name])
        return [((inputs[name], axis), length) for axis, length in enumerate(wanted)]
    declared = _sizes(inputs.values())
    places = [place for place, size in declared.items() if exporters.size_name(size) == name]
    if not places and name == _BATCH:
        places = batch_places(inputs.values())
    if not places:
        labels = list(dict.fromkeys(filter(None, map(exporters.size_name, declared.values()))))
        hint = did_you_mean(name, [*inputs, *labels])
        known = f" The inputs are {list(inputs)[:8]}, and their named sizes {labels[:8]}."
        raise Error(f"--shape names {name!r}, which is no input and no size.{hint or known}")
    if len(wanted) != 1:
        raise Error(f"--shape {assignment!r} names one size, so it takes one number.")
    return [(place, wanted[0]) for place in places]


def _contradiction(assignment: str, value: ir.Value) -> Error:
    type_text = printer.type_text(value.type, value.shape)
    return Error(f"--shape {assignment!r} contradicts {type_text}, or an earlier --shape.")


def _parse(assignment: str) -> tuple[str, tuple[_Size, ...]]:
    name, _, sizes = (part.strip() for part in assignment.rpartition("="))
    listed = re.sub(r"(?<=\d)\s*x\s*(?=\d)", ",", sizes).strip("[]() ,")
    if not name or not re.fullmatch(rf"{_ENTRY}(\s*,\s*{_ENTRY})*", listed):
        raise Error(f"--shape {assignment!r} is not NAME=SIZES, as in input_ids=8,128 or batch=N.")
    return name, tuple(int(n) if n.isdecimal() else n for n in re.findall(_ENTRY, listed))
