"""Carries what training changed in a model over to another file of the same export."""

import glob
from collections.abc import Container
from pathlib import Path

import onnx_ir as ir

from acdc.ir import functions, names, opsets, walk
from acdc.ir.errors import Error, in_file
from acdc.ir.files import load
from acdc.passes.training import held, lora
from acdc.passes.training.modes import switch_to_inference
from acdc.passes.weights import roles
from acdc.passes.weights.stores import stores
from acdc.runtime.folders.duplicates import Duplicate, duplicates


def check(before: ir.Model, path: Path, changing: Container[str]) -> None:
    _matched(before, path, changing)


def carried(before: ir.Model, after: ir.Model, path: Path, changing: Container[str]) -> ir.Model:
    model, found = _matched(before, path, changing)
    values = {store.name: store.tensor for store in stores(after)}
    for store in (store for store in list(stores(model)) if store.name in found):
        name, is_transposed = found[store.name]
        store.write(values[name].numpy().T.copy() if is_transposed else values[name].numpy())
    added = values.keys() - {store.name for store in stores(before)}  # it has the older branches
    new = held.factors_in({name: values[name].numpy() for name in added})
    weights = {walk.name(layer.weight) for layer in lora.layers(model)} & found.keys()
    branches = {weight: new[found[weight].name] for weight in weights if found[weight].name in new}
    adapters = lora.adapters(model, list(map(glob.escape, branches)))
    lora.merge(model, {one: one.fitted(branches[one.weight]) for one in adapters})
    held.inherit(model, after)
    switch_to_inference(model)
    opsets.harmonize(model)
    names.settle(model)
    return model


def _matched(
    before: ir.Model, path: Path, changing: Container[str]
) -> tuple[ir.Model, dict[str, Duplicate]]:
    model = load.load(path)
    with in_file(path):
        functions.inline(model)
        names.settle(model)
        found = duplicates(before, model, changing)
        for name, value in model.graph.initializers.items():
            if name not in found and roles.is_weight(value) and len(value.shape or ()) > 1:
                raise Error(
                    f"its weight {name!r} is in no file that is trained, so it would fall behind. "
                    "Remove this file from the folder."
                )
    return model, {
        name: duplicate for name, duplicate in found.items() if duplicate.name in changing
    }
