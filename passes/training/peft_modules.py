"""Turns the adapters of an export's weights into those of PyTorch's modules, and back."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import onnx_ir as ir

from acdc.ir import exporters, walk
from acdc.ir.errors import Error
from acdc.ir.files import texts
from acdc.passes.context import Factors
from acdc.passes.training import genai_names, lora, torch_names
from acdc.passes.training.torch_names import Span
from acdc.passes.weights.roles import RESCALED


def by_module(
    model: ir.Model, adapters: Mapping[lora.Adapter, Factors], folder: Path | None
) -> dict[str, Factors]:
    """Returns the adapters by PyTorch module, or refuses. `folder` is the exporter's."""
    is_genai = exporters.is_from_genai(model)
    modules = genai_names.modules(model, folder) if is_genai else _modules(model, folder)
    factors = {_place(adapter.layers[0]): own for adapter, own in adapters.items()}
    covered: dict[tuple[str, str], int] = defaultdict(int)
    found = {}
    for module, spans in modules.items():
        pieces = {}
        for start, span in zip(_starts(spans), spans, strict=False):
            if (place := _place(span.layer)) in factors:
                pieces[start] = _rows(factors[place], span.start, span.size)
                covered[place] += span.size
        if pieces:
            found[module] = _stacked(pieces, _starts(spans)[-1])
    for adapter in adapters:
        _check_is_as_in_pytorch(adapter.layers[0], "use --adapter-format acdc")
        place, *others = set(map(_place, adapter.layers))
        if others or covered[place] != adapter.layers[0].outputs:
            raise Error(
                f"PEFT needs the one module in PyTorch that {adapter.layers[0].names[0]!r} is, and "
                "acdc finds none. Leave that layer out of --lora, or use --adapter-format acdc."
            )
    return found


def by_weight(model: ir.Model, adapters: Mapping[str, Factors]) -> dict[str, Factors]:
    """Returns the adapters of PyTorch's modules by the name of each weight of the model."""
    is_genai = exporters.is_from_genai(model)
    if is_genai:
        namings = [{name: [span] for name, span in genai_names.parts(model).items()}]
    else:
        exported = {layer: torch_names.exported(layer) for layer in lora.layers(model)}
        namings = [_grouped(torch_names.names(model)), _grouped(exported)]
    pieces: dict[str, dict[int, Factors]] = defaultdict(dict)
    outputs = {}
    for module, factors in adapters.items():
        parts = genai_names.parts_of(module) if is_genai else [module]
        spans = [_span_of(part, module, namings) for part in parts]
        starts, (a, b, _) = _starts(spans), factors
        if (a.shape[1:], b.shape) != ((spans[0].layer.inputs,), (starts[-1], len(a))):
            raise Error(
                f"{module!r} has {spans[0].layer.inputs} inputs and {starts[-1]} outputs, but its "
                f"adapter has the shapes {list(a.shape)} and {list(b.shape)}. "
                "Is it another model's?"
            )
        for start, span in zip(starts, spans, strict=False):
            _check_is_as_in_pytorch(span.layer, "load it into the float model, and quantize that")
            if span.start in pieces[span.weight]:
                raise Error(
                    f"it adapts {module!r} and another module, for which the model has the one "
                    f"weight {span.weight!r}. Name the whole model that it was trained from."
                )
            pieces[span.weight][span.start] = _rows(factors, start, span.size)
            outputs[span.weight] = span.layer.outputs
    return {weight: _stacked(own, outputs[weight]) for weight, own in pieces.items()}


def _check_is_as_in_pytorch(layer: lora.Layer, remedy: str) -> None:
    if RESCALED in walk.name(layer.weight):
        raise Error(
            f"--quantize has rescaled the channels of {layer.names[0]!r}, so its adapter is not "
            f"that of PyTorch's layer: {remedy}."
        )


def _place(layer: lora.Layer) -> tuple[str, str]:
    """Returns a key for a layer that is the same in each copy of the model."""
    return walk.name(layer.weight), torch_names.exported(layer)


def _modules(model: ir.Model, folder: Path | None) -> dict[str, list[Span]]:
    """Returns the modules that PEFT can adapt by name: those with a single matrix."""
    grouped = _grouped(torch_names.names(model))
    places = {place for module in grouped for place in module.split(".")}
    if _has_two_halves(folder) and places.isdisjoint(exporters.HALVES):
        raise Error(
            "PEFT needs PyTorch's names for the layers, and the model does not tell where its "
            "encoder or decoder lies there. Train the folder that optimum exported, with both, or "
            "use --adapter-format acdc."
        )
    return {module: spans for module, spans in grouped.items() if len(spans) == 1}


def _has_two_halves(folder: Path | None) -> bool:
    config = folder / "config.json" if folder else None
    return bool(config and config.exists() and texts.read_table(config).get("is_encoder_decoder"))


def _grouped(names: Mapping[lora.Layer, str]) -> dict[str, list[Span]]:
    """For each name, a span for each weight that has it."""
    found: dict[str, dict[str, Span]] = defaultdict(dict)
    for layer, name in names.items():
        found[name][walk.name(layer.weight)] = Span.whole(layer)
    return {name: list(spans.values()) for name, spans in found.items() if name}


def _span_of(part: str, module: str, namings: Sequence[Mapping[str, list[Span]]]) -> Span:
    """Finds the one layer of that name. The export may wrap PEFT's model, or be a part of it."""
    spans = next((naming[part] for naming in namings if part in naming), None) or [
        span
        for name, spans in namings[0].items()
        if name.endswith(f".{part}") or part.endswith(f".{name}")
        for span in spans
    ]
    if (count := len({(span.weight, span.start) for span in spans})) != 1:
        raise Error(
            f"it adapts {module!r}, and the model has {count} such layers. "
            "See `acdc show --weights`."
        )
    return spans[0]


def _starts(spans: Collection[Span]) -> list[int]:
    """Returns where each span starts among the module's outputs, and where the last one ends."""
    return [0, *accumulate(span.size for span in spans)]


def _rows(factors: Factors, start: int, size: int) -> Factors:
    return factors._replace(b=factors.b[start : start + size])


def _stacked(pieces: Mapping[int, Factors], outputs: int) -> Factors:
    """One adapter that makes the change of each piece, in the outputs from its key on.

    Their ranks add up, unless they share their A.
    """
    matrices = {piece.a.tobytes(): piece.a for piece in pieces.values()}
    columns = dict(zip(matrices, accumulate(map(len, matrices.values()), initial=0), strict=False))
    first, a = next(iter(pieces.values())), np.concatenate(list(matrices.values()))
    b, scale = np.zeros((outputs, len(a)), first.b.dtype), first.scale or 1.0
    for row, piece in pieces.items():
        column, (rows, rank) = columns[piece.a.tobytes()], piece.b.shape
        b[row : row + rows, column : column + rank] = piece.b * (piece.scale / scale)
    return Factors(a, b, scale)
